"""A layout for an architecture that TransformerLens does not list.

It hooks the embeddings, each block with its attention and its MLP, and the unembedding. The model's own code runs
inside those, so nothing of single heads is shown.
"""

from typing import Any

import torch
from transformer_lens.model_bridge.generalized_components import EmbeddingBridge, ParallelBlockBridge, UnembeddingBridge
from transformer_lens.model_bridge.generalized_components.base import GeneralizedComponent

from mechmask.errors import require

BORROWED_ADAPTER = "LlamaForCausalLM"
"""A Bridge is built by an adapter. This one's layout is replaced."""
_PARTS = {"attn": ("self_attn", "attn", "attention"), "mlp": ("mlp", "feed_forward")}


def lay_out(hf_model: Any, adapter: Any) -> None:
    names = {module: name for name, module in hf_model.named_modules()}
    lists = [m for m in names if isinstance(m, torch.nn.ModuleList) and len(m) == adapter.cfg.n_layers]
    require(lists, f"TransformerLens does not support {type(hf_model).__name__}, and it has no list of blocks")
    blocks, parts = max(lists, key=lambda blocks: sum(weight.numel() for weight in blocks.parameters())), {}
    for part, spellings in _PARTS.items():
        if name := next((name for name in spellings if all(hasattr(block, name) for block in blocks)), None):
            parts[part] = GeneralizedComponent(name=name)
    adapter.weight_processing_conversions = {}
    adapter.component_mapping = {
        "embed": EmbeddingBridge(name=names[hf_model.get_input_embeddings()]),
        # This kind of block needs no norm between its parts to be named.
        "blocks": ParallelBlockBridge(name=names[blocks], submodules=parts),
        "unembed": UnembeddingBridge(name=names[hf_model.get_output_embeddings()]),
    }
