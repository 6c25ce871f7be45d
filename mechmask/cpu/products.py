"""Matrix products in oneDNN.

torch sends fp32 products to its BLAS, which leaves half of an AMD processor's vector width unused.
The oneDNN that ships inside torch uses all of it. With AVX2 alone there is no more to use, and the BLAS is faster.
"""

from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_WIDENED_ROWS = 512  # of a 16-bit weight at a time, so that they stay in the cache


def has_bf16() -> bool:
    """Whether this processor has instructions for bf16 products."""
    return HAS_ONEDNN and torch.cpu._is_avx512_bf16_supported()


def is_emulated(weight: Tensor) -> bool:
    """Whether it is in 16 bits, on a processor that cannot multiply those. Widening it first is then far quicker."""
    return weight.is_cpu and weight.element_size() == 2 and not (weight.dtype == torch.bfloat16 and has_bf16())


def linear(
    input: Float[Tensor, "*rows d_in"], weight: Float[Tensor, "d_out d_in"], bias: Float[Tensor, "d_out"] | None = None
) -> Float[Tensor, "*rows d_out"]:
    """`F.linear` for tensors that need no gradient."""
    if is_emulated(weight) and weight.ndim == 2:
        wide = input.float()
        product = torch.cat([linear(wide, rows.float()) for rows in weight.split(_WIDENED_ROWS)], dim=-1)
        return (product if bias is None else product + bias).to(input.dtype)
    fits = HAS_ONEDNN and input.is_cpu and input.dtype == weight.dtype == torch.float32 and input.numel() > 0
    if not (fits and weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1])):
        return F.linear(input, weight, bias)
    if not (weight.is_contiguous() or weight.T.is_contiguous()):
        weight = weight.contiguous()  # oneDNN's kernel for other strides is a hundred times slower
    return torch.ops.mkldnn._linear_pointwise(
        input, weight, bias if bias is None else bias.contiguous(), "none", [], ""
    )


class Product(torch.autograd.Function):
    """`linear` without a bias, for tensors that need a gradient."""

    @staticmethod
    def forward(
        ctx: Any, x: Float[Tensor, "row d_in"], weight: Float[Tensor, "d_out d_in"]
    ) -> Float[Tensor, "row d_out"]:
        ctx.save_for_backward(x, weight)
        return linear(x, weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x, weight), (dy,) = ctx.saved_tensors, grads
        dx = linear(dy, weight.T) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return dx, None
        # Autograd would copy a gradient that is not stored in its weight's order.
        return dx, linear(dy.T, x.T) if weight.is_contiguous() else linear(x.T, dy.T).T
