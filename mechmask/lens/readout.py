"""How the residual stream becomes logits, as a linear map that holds for one input."""

import copy
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

Vector = Float[Tensor, "d_model"]


def through_norm(norm: Any, stream: Vector, direction: Vector) -> tuple[Vector, float]:
    """`(w, b)` such that `norm(stream) · direction = stream · w + b`, with the norm's scale frozen at `stream`'s.

    Every norm is x -> A x / scale(x) + bias, where A centres or not, and applies the gain. Its Jacobian at 0 is A times
    a number. So the gradient there gives w up to that number, which the norm's real output then fixes.
    """
    norm = getattr(norm, "original_component", norm)  # a Bridge's own module would call the hooks again
    norm = copy.deepcopy(norm).float() if any(w.dtype != stream.dtype for w in norm.parameters()) else norm
    with torch.enable_grad():
        zero = torch.zeros_like(stream)[None, None].requires_grad_()
        bias = norm(zero)[0, 0]
        linear_part = (norm(stream[None, None])[0, 0] - bias).detach()
        (along_direction,) = torch.autograd.grad(bias @ direction, zero, retain_graph=True)
        (along_output,) = torch.autograd.grad(bias @ linear_part, zero)
    scale = (linear_part @ linear_part) / (along_output[0, 0] @ stream)
    return scale * along_direction[0, 0], float(bias.detach() @ direction)
