"""A layer, the unembedding and the embedding as autograd functions that allocate nothing of a weight's size.

Fresh pages for a gradient cost more than its arithmetic, so each is written into a buffer that lasts.
"""

from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from mechmask.cpu.kernels import buffer, linear

VOCABULARY_SLICE = 4096


class Weights:
    """What the products keep beside each weight: its copy in their `dtype`, and its gradient."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype, self.gradient_dtype = dtype, torch.float32
        self.copies: dict[Tensor, Tensor] = {}
        self._gradients: dict[Tensor, Tensor] = {}

    def rounded(self, weight: Tensor) -> Tensor:
        if weight.dtype == self.dtype:
            return weight.detach()
        if weight not in self.copies:
            self.copies[weight] = buffer(weight.shape, weight, self.dtype).copy_(weight.detach())
        return self.copies[weight]

    def round_again(self) -> None:
        for weight, copy in self.copies.items():
            if weight.requires_grad:
                copy.copy_(weight.detach())

    def gradient(self, weight: Tensor) -> tuple[Tensor, bool]:
        """`weight.grad`, and whether it is new, in which case it holds nothing of use yet."""
        if weight.grad is not None:
            return weight.grad, False
        if weight not in self._gradients:
            self._gradients[weight] = buffer(weight.shape, weight, self.gradient_dtype)
            weight.grad_dtype = None  # allows a gradient narrower than its weight
        weight.grad = self._gradients[weight]
        return weight.grad, True

    def add_rows(self, weight: Tensor, ids: Int[Tensor, "row"], rows: Float[Tensor, "row width"]) -> None:
        """Add to some rows of a gradient. A repeated id is summed before anything is rounded."""
        gradient, new = self.gradient(weight)
        if new:
            gradient.zero_()
        distinct, place = ids.unique(return_inverse=True)
        gradient[distinct] = gradient[distinct].float().index_add_(0, place, rows).to(gradient.dtype)


def _add_product(total: Tensor, new: bool, left: Tensor, right: Tensor) -> None:
    """Add leftᵀ right to `total`, or overwrite it if it is `new`."""
    if new and total.dtype == left.dtype == torch.bfloat16:
        torch.mm(left.T, right, out=total)
    else:
        (total.copy_ if new else total.add_)(linear(left.T, right.T))


class Layer(torch.autograd.Function):
    """x Wᵀ, or x W if `transposed`. With `rows`, only those rows of x are multiplied, and the others give 0."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, transposed: bool, rows: Tensor | None, weights: Weights) -> Tensor:
        narrow, rounded = _picked(x.to(weights.dtype), rows), weights.rounded(weight)
        ctx.save_for_backward(narrow)
        ctx.layer = weight, transposed, rows, weights
        return _spread(linear(narrow, rounded.T if transposed else rounded), rows, len(x))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x,), (weight, transposed, rows, weights) = ctx.saved_tensors, ctx.layer
        dy, rounded, dx = _picked(grads[0].to(weights.dtype), rows), weights.rounded(weight), None
        if weight.requires_grad:
            _add_product(*weights.gradient(weight), *((x, dy) if transposed else (dy, x)))
        if ctx.needs_input_grad[0]:
            dx = _spread(linear(dy, rounded if transposed else rounded.T), rows, len(grads[0]))
        return dx, None, None, None, None


def _picked(x: Tensor, rows: Tensor | None) -> Tensor:
    return x if rows is None else x.index_select(0, rows)


def _spread(y: Tensor, rows: Tensor | None, count: int) -> Tensor:
    return (y if rows is None else y.new_zeros(count, y.shape[1]).index_add_(0, rows, y)).float()


class Unembedding(torch.autograd.Function):
    """Each row's log-probability of its target, a slice of the vocabulary at a time.

    The logits are exact. Their gradient is onehot(target) - softmax: a slice's part of the softmax is its saved
    exponentials times one number a row, and that number is applied to x, which is far smaller.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, weights: Weights) -> Tensor:
        own, peaks, sums, exponentials = x.new_empty(len(x)), [], [], []
        for start in range(0, len(weight), VOCABULARY_SLICE):
            part = slice(start, start + VOCABULARY_SLICE)
            logits = linear(x, weight[part], None if bias is None else bias[part])
            (rows,) = ((targets >= start) & (targets < part.stop)).nonzero(as_tuple=True)
            own[rows] = logits[rows, targets[rows] - start]
            peaks.append(logits.amax(1))
            sums.append(logits.sub_(peaks[-1][:, None]).exp_().sum(1))
            logits[rows, targets[rows] - start] = 0  # 1 - p would not survive rounding, so the target goes apart
            exponentials.append(logits.to(weights.dtype))
        total = (torch.stack(peaks) + torch.stack(sums).log()).logsumexp(0)
        ctx.save_for_backward(x, targets, own - total, (torch.stack(peaks) - total).exp(), *exponentials)
        ctx.head = weight, bias, weights
        return own - total

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, targets, log_probs, shares, *exponentials), (weight, bias, weights) = ctx.saved_tensors, ctx.head
        scales, at_target = (-grads[0] * shares)[..., None], (-grads[0] * log_probs.expm1())[:, None]
        dx, d_bias = weight[targets] * at_target, None
        for scale, part, rounded in zip(
            scales, exponentials, weights.rounded(weight).split(VOCABULARY_SLICE), strict=True
        ):
            dx.addcmul_(linear(part, rounded.T).float(), scale)
        if weight.requires_grad:
            gradient, new = weights.gradient(weight)
            for scale, part, total in zip(scales, exponentials, gradient.split(VOCABULARY_SLICE), strict=True):
                _add_product(total, new, part, (x * scale).to(weights.dtype))
            weights.add_rows(weight, targets, x * at_target)
        if bias is not None:
            d_bias = torch.cat([(part * scale).sum(0) for scale, part in zip(scales, exponentials, strict=True)])
            d_bias.index_add_(0, targets, at_target[:, 0])
        return dx, None, d_bias, None, None


class Embedding(torch.autograd.Function):
    """A lookup whose backward pass touches only the rows that were read."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding: int | None, weights: Weights) -> Tensor:
        ctx.lookup = ids.flatten(), weight, padding, weights
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, ...]:
        ids, weight, padding, weights = ctx.lookup
        read = ids != (-1 if padding is None else padding)
        weights.add_rows(weight, ids[read], grads[0].flatten(0, -2)[read])
        return None, None, None, None
