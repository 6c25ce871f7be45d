"""Building a `TransformerBridge` round a model in memory."""

from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens.model_bridge.sources._bridge_builder import build_bridge_from_module

from mechmask import cpu
from mechmask.errors import InputError, first_line

Heads = Float[Tensor, "batch head position d_head"]


def build(hf_model: Any) -> Any:
    """A Bridge that takes over `hf_model`, and rewires it in place."""
    architecture = type(hf_model).__name__
    cpu.fuse_activations(hf_model)
    try:
        model = build_bridge_from_module(hf_model, architecture, hf_config=hf_model.config).eval()
    except (ValueError, NotImplementedError) as error:
        raise InputError(f"TransformerLens does not support {architecture}: {first_line(error)}") from error
    if hf_model.config.model_type == "gpt_neo":
        for block in model.blocks:
            block.attn.original_component._attn = partial(_neo_attention, block.attn)
    return model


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
