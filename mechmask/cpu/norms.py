"""TransformerLens computes a layer norm in seven steps, to offer hooks inside it. Unhooked, one kernel will do."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@contextmanager
def fused_norms(model: torch.nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for module in model.modules():
            if (forward := _fused(module)) and "forward" not in vars(module):
                vars(module)["forward"] = forward
                stack.callback(vars(module).pop, "forward")
        yield


def _fused(norm: Any) -> Any:
    kind = type(norm).__name__
    if kind not in ("LayerNorm", "NormalizationBridge", "RMSNormalizationBridge") or not hasattr(norm, "hook_scale"):
        return None
    if norm.hook_scale.fwd_hooks or norm.hook_normalized.fwd_hooks:
        return None

    def hooked_transformer(x: Tensor) -> Tensor:
        return F.layer_norm(x, norm.w.shape, norm.w, norm.b, norm.eps)

    def bridge(hidden_states: Tensor, **unused: Any) -> Tensor:
        return norm.hook_out(norm.original_component(norm.hook_in(hidden_states)))

    return hooked_transformer if kind == "LayerNorm" else bridge
