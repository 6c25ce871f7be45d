"""The unembedding and the embedding, as autograd functions that allocate nothing of the vocabulary's size.

Fresh pages for so large a gradient cost more than its arithmetic, so both write into a `.grad` that lasts.
"""

from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange, reduce
from jaxtyping import Float, Int
from torch import Tensor

from mechmask.cpu.products import linear

VOCABULARY_SLICE = 4096  # a slice's logits and weights stay in the processor's last cache


class Gradients:
    """The memory of each weight's `.grad`, kept when the optimizer sets that to None."""

    def __init__(self) -> None:
        self._memory: dict[Tensor, Tensor] = {}

    def of(self, weight: Tensor) -> Tensor:
        """`weight.grad`, to be added to."""
        if weight.grad is None:
            if weight not in self._memory:
                self._memory[weight] = torch.empty_like(weight)
            weight.grad = self._memory[weight].zero_()
        return weight.grad


class Unembedding(torch.autograd.Function):
    """Each row's log-probability of its target, a slice of the vocabulary at a time.

    The logits are exact, and only the backward pass multiplies in `dtype`. Their gradient is onehot(target) - softmax.
    A slice's part of the softmax is its saved exponentials times one number a row, and that number is applied to x,
    which is far smaller.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Float[Tensor, "row d_model"],
        weight: Float[Tensor, "vocab d_model"],
        bias: Float[Tensor, "vocab"] | None,
        targets: Int[Tensor, "row"],
        dtype: torch.dtype,
        gradients: Gradients,
    ) -> Float[Tensor, "row"]:
        target_logits, peaks, sums, exponentials = x.new_empty(len(x)), [], [], []
        for start in range(0, len(weight), VOCABULARY_SLICE):
            part = slice(start, start + VOCABULARY_SLICE)
            logits = linear(x, weight[part], None if bias is None else bias[part])
            (rows,) = ((targets >= start) & (targets < part.stop)).nonzero(as_tuple=True)
            target_logits[rows] = logits[rows, targets[rows] - start]
            peaks.append(reduce(logits, "row token -> row 1", "max"))
            sums.append(reduce(logits.sub_(peaks[-1]).exp_(), "row token -> row 1", "sum"))
            logits[rows, targets[rows] - start] = 0  # 1 - p would not survive rounding, so the target is kept apart
            exponentials.append(logits.to(dtype))
        log_total = (torch.stack(peaks) + torch.stack(sums).log()).logsumexp(0)
        log_probs = target_logits - log_total[:, 0]
        ctx.save_for_backward(x, targets, log_probs, (torch.stack(peaks) - log_total).exp(), *exponentials)
        ctx.head = weight, bias, gradients
        return log_probs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, targets, log_probs, shares, *exponentials), (weight, bias, gradients) = ctx.saved_tensors, ctx.head
        scales = -grads[0][:, None] * shares
        at_target = (-grads[0] * log_probs.expm1())[:, None]
        dx, d_bias = weight[targets] * at_target, None
        for scale, part, rows in zip(scales, exponentials, weight.split(VOCABULARY_SLICE), strict=True):
            dx.addcmul_(linear(part, rows.to(part.dtype).T).float(), scale)
        if weight.requires_grad:
            gradient = gradients.of(weight)
            for scale, part, rows in zip(scales, exponentials, gradient.split(VOCABULARY_SLICE), strict=True):
                rows.add_(linear(part.T, (x * scale).to(part.dtype).T))
            gradient.index_add_(0, targets, x * at_target)
        if bias is not None:
            parts = (part * scale for scale, part in zip(scales, exponentials, strict=True))
            d_bias = torch.cat([reduce(part, "row token -> token", "sum") for part in parts])
            d_bias.index_add_(0, targets, at_target[:, 0])
        return dx, None, d_bias, None, None, None


class Embedding(torch.autograd.Function):
    """A lookup whose backward pass touches only the rows that were read."""

    @staticmethod
    def forward(
        ctx: Any,
        ids: Int[Tensor, "*tokens"],
        weight: Float[Tensor, "vocab d_model"],
        padding: int | None,
        gradients: Gradients,
    ) -> Float[Tensor, "*tokens d_model"]:
        ctx.lookup = ids.flatten(), weight, padding, gradients
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, ...]:
        ids, weight, padding, gradients = ctx.lookup
        rows = rearrange(grads[0], "... d_model -> (...) d_model")
        if padding is not None:  # torch never trains the padding row
            ids, rows = ids[ids != padding], rows[ids != padding]
        gradients.of(weight).index_add_(0, ids, rows)
        return None, None, None, None
