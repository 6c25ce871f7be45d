"""Building a `TransformerBridge` round a model in memory."""

from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens.factories.architecture_adapter_factory import SUPPORTED_ARCHITECTURES
from transformer_lens.model_bridge.sources._bridge_builder import build_bridge_from_module
from transformers.pytorch_utils import Conv1D

from mechmask.errors import require
from mechmask.lens import outline
from mechmask.lens.parts import head_views, locate

Heads = Float[Tensor, "batch head position d_head"]


def build(hf_model: Any) -> Any:
    """A Bridge that takes over `hf_model`, and rewires it in place."""
    architecture = type(hf_model).__name__
    tensors = hf_model.state_dict(keep_vars=True)  # the Bridge keeps these tensors, and renames them
    options: dict[str, Any] = {"architecture": architecture, "hf_config": hf_model.config}
    if architecture not in SUPPORTED_ARCHITECTURES:
        options |= {"architecture": outline.BORROWED_ADAPTER, "post_adapter_hook": partial(outline.lay_out, hf_model)}
    model = build_bridge_from_module(hf_model, **options).eval()
    if hf_model.config.model_type == "gpt_neo":
        for block in model.blocks:
            block.attn.original_component._attn = partial(_neo_attention, block.attn)
    for module in model.modules():
        # TransformerLens 3.9 rewrites Qwen's linear attention for an older transformers. The model's own code is used.
        if type(module).__name__ == "GatedDeltaNetBridge" and hasattr(module, "_native_forward"):
            module._hooked_forward = module._native_forward
    model.hf_tensors = dict(tensors)
    return model


def hf_weights(model: Any) -> dict[str, Tensor]:
    """The present weights, under their Hugging Face names. Most are the model's own tensors."""
    skeleton, weights = model.origin.skeleton(), {name: tensor.detach() for name, tensor in model.hf_tensors.items()}
    known = {id(tensor) for tensor in model.hf_tensors.values()}
    bias = model.unembed.original_component.bias
    require(
        bias is None or id(bias) in known or not bias.any(),
        "unembed.b_U was edited, but this architecture has no such weight",
    )
    config = skeleton.config.get_text_config()
    for name, weight in weights.items():
        layer, part = locate(name)
        if part != "attention" or weight.ndim not in (1, 2):
            continue
        if len(head_views(name, as_linear(skeleton, name, weight), config)) == 3:
            # The Bridge computes with queries, keys and values that it split off, so edits are found there.
            weights[name] = weight.clone()
            for kind, view in head_views(name, as_linear(skeleton, name, weights[name]), config).items():
                projection = getattr(model.blocks[layer].attn, kind).original_component
                view.copy_(getattr(projection, name.rpartition(".")[2]).detach().reshape(view.shape))
    return weights


def as_linear(hf_model: Any, name: str, weight: Tensor) -> Float[Tensor, "d_out d_in"]:
    """A view of a weight as `nn.Linear` would store it. A bias becomes one column."""
    if weight.ndim == 1:
        return weight[:, None]
    return weight.T if isinstance(hf_model.get_submodule(name.rpartition(".")[0]), Conv1D) else weight


def _neo_attention(
    bridge: Any, query: Heads, key: Heads, value: Heads, mask: Tensor | None = None
) -> tuple[Heads, None]:
    """The Bridge shows GPT-Neo's attention to hooks only after using it, so their edits would be lost.

    Returning no weights keeps it from calling them a second time.
    """
    queries, keys = query.shape[2], key.shape[2]
    visible = bridge.original_component.bias[:, :, keys - queries : keys, :keys]
    scores = (query @ key.mT + (0 if mask is None else mask)).masked_fill(~visible, torch.finfo(query.dtype).min)
    return bridge.hook_pattern(bridge.hook_attn_scores(scores).softmax(-1)) @ value, None
