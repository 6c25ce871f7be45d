"""Faster passes through a model whose weights need no gradient."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mechmask.cpu.products import Product, linear

_READING_ORDER = {
    "W_Q": ("head d_model d_head", "head d_head d_model"),
    "W_K": ("head d_model d_head", "head d_head d_model"),
    "W_V": ("head d_model d_head", "head d_head d_model"),
    "W_O": ("head d_head d_model", "d_model head d_head"),
    "W_U": ("d_model vocab", "vocab d_model"),
}
"""A HookedTransformer weight's axes, and the order in which the forward pass reads them."""


def laid_out(name: str, weight: Tensor) -> Tensor:
    """A HookedTransformer's weight, stored in the order that it is read. Otherwise every call copies it."""
    kind = name.rpartition(".")[2]
    if kind not in _READING_ORDER:
        return weight
    axes, read = _READING_ORDER[kind]
    return rearrange(rearrange(weight, f"{axes} -> {read}").contiguous(), f"{read} -> {axes}")


def fast_kernels(bf16_weights: Iterable[Tensor] | None = None) -> AbstractContextManager[object]:
    """A context for forward passes, which may be entered many times. Products with `bf16_weights` are taken in bf16."""
    return _FastInference() if bf16_weights is None else _RoundedInference(bf16_weights)


def frozen_kernels() -> AbstractContextManager[object]:
    """`fast_kernels`, for passes that record the gradient at activations. No weight of a layer gets one."""
    return _FrozenWeights()


class _FastInference(TorchFunctionMode):
    """Inside this context, a layer's product that records no gradient goes to oneDNN."""

    differentiates = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        applies = self.differentiates or not torch.is_grad_enabled()
        if func is F.linear and applies:
            return self.linear(*args, **(kwargs or {}))
        if func is torch.addmm and not kwargs and applies:  # GPT-2's Conv1D
            bias, input, weight = args
            return self.linear(input, weight.T, bias)
        return func(*args, **(kwargs or {}))

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(input, weight, bias)


class _FrozenWeights(_FastInference):
    differentiates = True

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        product = Product.apply(input.flatten(0, -2), weight.detach()).unflatten(0, input.shape[:-1])
        return product if bias is None else product + bias.detach()


class _RoundedInference(_FastInference):
    """As `_FastInference`, but products with these weights are taken in bf16, and their results widened again."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__()
        self._addresses = {weight.data_ptr() for weight in weights}
        self._copies: dict[Any, Tensor] = {}

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if weight.data_ptr() not in self._addresses:
            return linear(input, weight, bias)
        view = weight.data_ptr(), weight.shape, weight.stride()  # a model reshapes its weights on each call
        if view not in self._copies:
            self._copies[view] = weight.to(torch.bfloat16, memory_format=torch.contiguous_format)
        product = F.linear(input.bfloat16(), self._copies[view]).to(input.dtype)
        return product if bias is None else product.add_(bias)
