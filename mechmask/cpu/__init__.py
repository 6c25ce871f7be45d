"""Every speed-up that is particular to the CPU, and every private operator of torch.

The rest of mechmask uses only the names in `__all__`. None of them changes an answer by more than rounding.
Each speed-up saves at least a tenth of some job's time, as `python -m benchmarks.tricks` measures.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch

from mechmask.cpu.inference import fast_kernels, laid_out
from mechmask.cpu.memory import floats_per_tensor, release_memory, training_memory
from mechmask.cpu.products import has_bf16, linear
from mechmask.cpu.training import can_score_fast, fast_scoring

__all__ = [
    "analysing",
    "buffer",
    "can_score_fast",
    "fast_kernels",
    "fast_scoring",
    "floats_per_tensor",
    "fuse_activations",
    "has_bf16",
    "laid_out",
    "linear",
    "release_memory",
    "reused_memory",
    "training_memory",
]


def analysing(model: torch.nn.Module, device: torch.device) -> AbstractContextManager[None]:
    return nullcontext()


def reused_memory(size: int, device: torch.device) -> AbstractContextManager[None]:
    return nullcontext()


def buffer(shape: Sequence[int], like: torch.Tensor) -> torch.Tensor:
    return like.new_empty(shape)


def fuse_activations(model: torch.nn.Module) -> None:
    pass
