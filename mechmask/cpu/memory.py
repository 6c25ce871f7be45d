"""Working with glibc's allocator."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch

HAS_GLIBC = platform.libc_ver()[0] == "glibc"
_CPU_FLOATS = 7_000_000  # glibc maps a tensor above 32 MB afresh each time, and its pages must be faulted in
_ACCELERATOR_FLOATS = 128_000_000  # half a gigabyte, so that several fit beside a model
_HEAP_BLOCK = 30 * 2**20  # just below the size that glibc maps apart from its heap
_ACTIVATION_BYTES = 4 * 2**30  # room for a large batch; what is not touched costs nothing
_BYTES_PER_WEIGHT = 12  # its gradient and AdamW's two moments, in fp32


def floats_per_tensor(device: torch.device) -> int:
    """How large the widest activation of a batch should be."""
    return _CPU_FLOATS if device.type == "cpu" else _ACCELERATOR_FLOATS


@contextmanager
def training_memory(model: Any) -> Iterator[None]:
    """Inside this block, an update uses the memory that the last one freed, which is not faulted in anew.

    glibc returns only the free top of its heap. So the heap is grown, and its last block held. Pages that are never
    touched cost nothing, and no setting of the allocator changes.
    """
    held = []
    if model.device.type == "cpu" and HAS_GLIBC:
        blocks = (_ACTIVATION_BYTES + _BYTES_PER_WEIGHT * model.num_parameters()) // _HEAP_BLOCK
        with suppress(MemoryError):  # a cluster may limit even the addresses that are never touched
            np.empty(_HEAP_BLOCK + 4096, dtype=np.uint8)  # once a mapped block is freed, smaller ones use the heap
            held = [np.empty(_HEAP_BLOCK, dtype=np.uint8) for _ in range(blocks)][-1:]
    yield
    held.clear()


def release_memory() -> None:
    """Give back what a finished model held. It lies in reference cycles, and below the top of glibc's heap."""
    gc.collect()
    if HAS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
