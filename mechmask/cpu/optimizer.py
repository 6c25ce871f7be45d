"""AdamW for the CPU, where an update is bound by memory and not by arithmetic."""

from typing import Any

import torch
from torch import Tensor

from mechmask.cpu.kernels import buffer

_CHUNK = 2**19  # this many weights, with their moments and gradients, fit a processor's last cache


class OnePassAdamW(torch.optim.AdamW):
    """torch's fused AdamW, given one chunk of a weight at a time.

    While the chunk is in cache, its gradient is widened and clipped, and its entry in `copies` is rounded anew.
    The state is AdamW's own, so either optimizer reads the other's checkpoints.
    """

    def __init__(self, groups: Any, copies: dict[Tensor, Tensor], max_norm: float, **options: Any) -> None:
        super().__init__(groups, **options)
        self.copies, self.max_norm, self._wide = copies, max_norm, torch.empty(_CHUNK)
        for group in self.param_groups:
            for weight in group["params"]:
                weight.data = buffer(weight.shape, weight).copy_(weight.data)  # contiguous, and out of the mapped file

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        learning = [(group, w) for group in self.param_groups for w in group["params"] if w.grad is not None]
        divisor = None
        if self.max_norm:
            norms = [torch.linalg.vector_norm(_rows(weight.grad), dim=1) for _, weight in learning]
            divisor = ((torch.cat(norms).double().norm().float() + 1e-6) / self.max_norm).clamp(min=1)
        for group, weight in learning:
            self._update(weight, group, divisor)

    def _update(self, weight: Any, group: dict[str, Any], divisor: Tensor | None) -> None:
        state = self.state[weight]
        if not state:
            state["step"] = torch.zeros(())
            state.update({moment: buffer(weight.shape, weight).zero_() for moment in ("exp_avg", "exp_avg_sq")})
        state["step"] += 1
        options = {key: group[key] for key in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
        options |= {"beta1": group["betas"][0], "beta2": group["betas"][1], "grad_scale": divisor}
        tensors = (weight, weight.grad, state["exp_avg"], state["exp_avg_sq"], self.copies.get(weight, weight))
        for part, gradient, mean, square, copy in zip(*(t.view(-1).split(_CHUNK) for t in tensors), strict=True):
            wide = self._wide[: len(part)].copy_(gradient)
            torch._fused_adamw_([part], [wide], [mean], [square], [], [state["step"]], **options)
            if weight in self.copies:
                copy.copy_(part)


def _rows(gradient: Tensor) -> Tensor:
    """A norm of one long row would take one thread, and lose digits."""
    return gradient.view(len(gradient) if gradient.ndim > 1 else 1, -1)
