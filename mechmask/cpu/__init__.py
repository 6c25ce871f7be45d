"""Every speed-up that is particular to the CPU, and every private operator of torch.

The rest of mechmask uses only the names in `__all__`. None of them changes an answer by more than rounding.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from mechmask.cpu.kernels import (
    FastInference,
    RoundedInference,
    buffer,
    fuse_activations,
    linear,
    release_memory,
    reused_memory,
)
from mechmask.cpu.norms import fused_norms

__all__ = ["analysing", "buffer", "fast_kernels", "fuse_activations", "linear", "release_memory", "reused_memory"]

_ANALYSIS_BYTES = 500_000_000


def fast_kernels(bf16_weights: Iterable[torch.Tensor] | None = None) -> AbstractContextManager[object]:
    """A context for forward passes, which may be entered many times. Products with `bf16_weights` are taken in bf16."""
    return FastInference() if bf16_weights is None else RoundedInference(bf16_weights)


@contextmanager
def analysing(model: torch.nn.Module, device: torch.device) -> Iterator[None]:
    """A context for a whole analysis of a TransformerLens model. Enter it after attaching any hooks."""
    with fused_norms(model), reused_memory(_ANALYSIS_BYTES, device):
        yield
