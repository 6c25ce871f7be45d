"""Working with glibc's allocator."""

import ctypes
import gc
import platform

import torch

HAS_GLIBC = platform.libc_ver()[0] == "glibc"
_CPU_FLOATS = 7_000_000  # glibc maps a tensor above 32 MB afresh each time, and its pages must be faulted in
_ACCELERATOR_FLOATS = 128_000_000  # half a gigabyte, so that several fit beside a model


def floats_per_tensor(device: torch.device) -> int:
    """How large the widest activation of a batch should be."""
    return _CPU_FLOATS if device.type == "cpu" else _ACCELERATOR_FLOATS


def release_memory() -> None:
    """Give back what a finished model held. It lies in reference cycles, and below the top of glibc's heap."""
    gc.collect()
    if HAS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
