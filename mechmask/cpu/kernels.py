"""Faster CPU kernels, and memory that is cheap to touch. All is switched on only inside a `with` block.

torch sends fp32 matrix products to its BLAS, which leaves half of an AMD processor's vector width unused.
The oneDNN that ships inside torch uses all of it, on Intel too.
"""

import ctypes
import gc
import math
import platform
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor
from torch.overrides import TorchFunctionMode

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
_HAS_GLIBC = platform.libc_ver()[0] == "glibc"
_CACHE_LINE = 64
_HEAP_BLOCK = 30 * 2**20  # glibc maps anything above 32 MB apart from its heap
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)


def linear(
    input: Float[Tensor, "*rows d_in"], weight: Float[Tensor, "d_out d_in"], bias: Float[Tensor, "d_out"] | None = None
) -> Float[Tensor, "*rows d_out"]:
    """`F.linear` for tensors that need no gradient."""
    fits = _HAS_ONEDNN and input.is_cpu and input.dtype == weight.dtype == torch.float32 and input.numel() > 0
    if not (fits and weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1])):
        return F.linear(input, weight, bias)
    if not (weight.is_contiguous() or weight.T.is_contiguous()):
        weight = weight.contiguous()  # oneDNN's kernel for other strides is a hundred times slower
    return torch.ops.mkldnn._linear_pointwise(
        input, weight, bias if bias is None else bias.contiguous(), "none", [], ""
    )


def buffer(shape: Sequence[int], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """An empty tensor for lasting use. numpy asks Linux for huge pages, which fill far faster than torch's."""
    dtype = dtype or like.dtype
    if not like.is_cpu or not math.prod(shape):
        return like.new_empty(shape, dtype=dtype)
    size = math.prod(shape) * dtype.itemsize
    memory = torch.from_numpy(np.empty(size + _CACHE_LINE, dtype=np.uint8))
    start = -memory.data_ptr() % _CACHE_LINE
    return memory[start : start + size].view(dtype).view(*shape)


@contextmanager
def reused_memory(size: int, device: torch.device) -> Iterator[None]:
    """Inside this block, up to `size` bytes of freed tensors are used again, not handed back and faulted in anew.

    glibc returns only the free top of its heap. So the heap is grown, and its last block held. Pages that are never
    touched cost nothing, and no setting of the allocator changes.
    """
    held = []
    if device.type == "cpu" and _HAS_GLIBC:
        with suppress(MemoryError):  # a cluster may limit even the addresses that are never touched
            np.empty(_HEAP_BLOCK + 4096, dtype=np.uint8)  # once a mapped block is freed, smaller ones use the heap
            held = [np.empty(_HEAP_BLOCK, dtype=np.uint8) for _ in range(size // _HEAP_BLOCK)][-1:]
    yield
    held.clear()


def release_memory() -> None:
    """Give back what a finished model held. It lies in reference cycles, and below the top of glibc's heap."""
    gc.collect()
    if _HAS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and _HAS_ONEDNN and torch.cpu._is_avx512_bf16_supported()


def _addmm(*tensors: Tensor, **options: Any) -> Tensor:
    return torch.addmm(*tensors, **options) if options else linear(tensors[1], tensors[2].T, tensors[0])


def _gelu(input: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "none" or not input.is_cpu:
        return F.gelu(input, approximate=approximate)
    # (1 + tanh u) / 2 = sigmoid 2u, and torch's sigmoid is several times faster than its tanh.
    gate = torch.addcmul(input.new_tensor(_GELU_SLOPE), input, input, value=0.044715 * _GELU_SLOPE)
    return gate.mul_(input).sigmoid_().mul_(input)


_FASTER: dict[Callable[..., Any], Callable[..., Tensor]] = {F.linear: linear, torch.addmm: _addmm, F.gelu: _gelu}


class FastInference(TorchFunctionMode):
    """Inside this context, calls that record no gradient use the kernels above."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _FASTER and not torch.is_grad_enabled():
            func = _FASTER[func]
        return func(*args, **(kwargs or {}))


class RoundedInference(FastInference):
    """The same, but products with any of these weights are taken in bf16. Their results are fp32 again."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__()
        self._addresses, self._copies = {weight.data_ptr() for weight in weights}, dict[Any, Tensor]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.linear, torch.addmm) and not kwargs:
            input, weight, *bias = args if func is F.linear else (args[1], args[2].T, args[0])
            if weight.data_ptr() in self._addresses:
                view = weight.data_ptr(), weight.shape, weight.stride()  # a model reshapes its weights on each call
                if view not in self._copies:
                    self._copies[view] = buffer(weight.shape, weight, torch.bfloat16).copy_(weight)
                product = F.linear(input.bfloat16(), self._copies[view]).to(input.dtype)
                return product.add_(bias[0]) if bias and bias[0] is not None else product
        return super().__torch_function__(func, types, args, kwargs)


def fuse_activations(model: torch.nn.Module) -> None:
    """Replace transformers' GELU of eight separate operations with torch's single one."""
    for module in model.modules():
        for name, child in module.named_children():
            if type(child).__name__ == "NewGELUActivation":
                setattr(module, name, torch.nn.GELU(approximate="tanh"))
