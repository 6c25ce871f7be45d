"""Each kept token's log-probability, computed with less work than a stock forward pass.

- Only positions whose next token is trained are unembedded, a slice of the vocabulary at a time.
- Weight gradients go into buffers that last, since fresh pages for them cost more than the arithmetic.
- In bf16 only the matrix products are rounded. The stream, the norms and the logits stay in fp32: GPT-2's logits
  lie near -110, where bf16 steps by 0.5.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from mechmask.kernels import FastInference, buffer, has_fast_bf16, linear
from mechmask.training.recipe import Precision
from mechmask.training.rows import IGNORE

BF16_NATS = 0.02
"""The largest mean error in a token's log-probability at which `auto` takes bf16."""
_BF16_WIDTH = 512  # narrower models spend more on rounding than they save
_VOCABULARY_SLICE = 4096

Batch = dict[str, Int[Tensor, "batch position"]]


class StockLoss:
    """The model's own forward pass."""

    precision = "fp32"

    def __init__(self, model: Any) -> None:
        self.model = model

    def log_probs(self, batch: Batch) -> Float[Tensor, "kept"]:
        # Padding stands on the right, where the causal mask already hides it.
        outputs = self.model(input_ids=batch["input_ids"], use_cache=False).logits[:, :-1]
        targets = batch["labels"][:, 1:]
        return self._score(outputs[targets != IGNORE], targets[targets != IGNORE])

    def _score(self, outputs: Float[Tensor, "kept width"], targets: Int[Tensor, "kept"]) -> Float[Tensor, "kept"]:
        return -F.cross_entropy(outputs.float(), targets, reduction="none")

    @contextmanager
    def installed(self) -> Iterator[None]:
        yield

    def weights_changed(self) -> None:
        pass


class FastLoss(StockLoss):
    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        super().__init__(model)
        self.dtype, self.precision = dtype, "bf16" if dtype == torch.bfloat16 else "fp32"
        self._gradients: dict[Tensor, Tensor] = {}
        self._rounded: dict[Tensor, Tensor] = {}
        self._newest: Tensor | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Route the model's layers through this object. Its head then passes its input on, for `_score`."""
        head, embedding = self.model.get_output_embeddings(), self.model.get_input_embeddings()
        forwards: dict[nn.Module, Any] = {
            m: partial(self._layer, m) for m in self.model.modules() if type(m) in (nn.Linear, Conv1D)
        }
        forwards |= {m: partial(_dropout, m) for m in self.model.modules() if type(m) is nn.Dropout}
        forwards[head] = lambda hidden: hidden
        if type(embedding) is nn.Embedding:
            forwards[embedding] = lambda ids: _Lookup.apply(ids, embedding.weight, embedding.padding_idx, self)
        with ExitStack() as stack:
            for module, forward in forwards.items():
                vars(module)["forward"] = forward
                stack.callback(vars(module).pop, "forward")
            yield

    def weights_changed(self) -> None:
        for weight, rounded in self._rounded.items():
            if weight.requires_grad:
                rounded.copy_(weight.detach())

    def rounded(self, weight: Tensor) -> Tensor:
        if weight.dtype == self.dtype:
            return weight.detach()
        if weight not in self._rounded:
            self._rounded[weight] = buffer(weight.shape, weight, self.dtype).copy_(weight.detach())
        return self._rounded[weight]

    def gradient(self, weight: Tensor, first: Tensor | None = None) -> Tensor:
        """`weight.grad`, after adding `first`, in a buffer that outlives `zero_grad`."""
        if weight.grad is not None:
            return weight.grad if first is None else weight.grad.add_(first)
        if weight not in self._gradients:
            self._gradients[weight] = buffer(weight.shape, weight)
        weight.grad = self._gradients[weight].zero_() if first is None else self._gradients[weight].copy_(first)
        return weight.grad

    def _layer(self, layer: Any, x: Tensor) -> Tensor:
        y = _Product.apply(x.reshape(-1, x.shape[-1]), layer.weight, isinstance(layer, Conv1D), None, self)
        return (y if layer.bias is None else y.add_(layer.bias)).view(*x.shape[:-1], -1)

    def _score(self, outputs: Float[Tensor, "kept width"], targets: Int[Tensor, "kept"]) -> Float[Tensor, "kept"]:
        head, totals, own = self.model.get_output_embeddings(), [], []
        for start in range(0, len(head.weight), _VOCABULARY_SLICE):
            rows = slice(start, start + _VOCABULARY_SLICE)
            logits = _Product.apply(outputs, head.weight, False, rows, self)
            logits = logits if head.bias is None else logits + head.bias[rows]
            totals.append(logits.logsumexp(1))
            own.append(logits.gather(1, (targets[:, None] - start).clamp(0, logits.shape[1] - 1)))
        # malloc hands the free top of its heap back to the system, and the next step would fault all of it in again.
        # The newest tensor lies near that top, and keeps it from being free.
        self._newest = logits.detach()
        chosen = torch.cat(own, dim=1).gather(1, targets[:, None] // _VOCABULARY_SLICE)[:, 0]
        return chosen - torch.stack(totals).logsumexp(0)


def _dropout(layer: nn.Dropout, x: Tensor) -> Tensor:
    """torch's CPU generator is slow, so each of its 64-bit numbers decides four elements."""
    if not (layer.training and x.is_cpu and 0 < layer.p < 1):
        return F.dropout(x, layer.p, layer.training)
    bits = torch.empty(x.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
    kept = bits[: x.numel()].view(x.shape) >= round(layer.p * 65535) - 32768
    return x * kept.to(x.dtype).div_(1 - layer.p)


class _Product(torch.autograd.Function):
    """x Wᵀ, or x W if `transposed`. With `rows`, W is that slice of the unembedding, and the result is exact."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, transposed: bool, rows: slice | None, loss: FastLoss) -> Tensor:
        rounded = x.to(loss.dtype)
        ctx.save_for_backward(rounded)
        ctx.layer = weight, transposed, rows, loss
        if rows:
            return linear(x, weight[rows])
        return linear(rounded, loss.rounded(weight).T if transposed else loss.rounded(weight)).float()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x,), (weight, transposed, rows, loss) = ctx.saved_tensors, ctx.layer
        dy, rounded = grads[0].to(loss.dtype), loss.rounded(weight)[rows or slice(None)]
        if weight.requires_grad:
            dw = linear(x.T, dy.T) if transposed else linear(dy.T, x.T)
            if rows:
                loss.gradient(weight)[rows].add_(dw.float())
            else:
                loss.gradient(weight, dw)
        dx = linear(dy, rounded if transposed else rounded.T).float() if ctx.needs_input_grad[0] else None
        return dx, None, None, None, None


class _Lookup(torch.autograd.Function):
    """An embedding whose backward pass touches only the rows that were read."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding: int | None, loss: FastLoss) -> Tensor:
        ctx.lookup = ids.flatten(), weight, padding, loss
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, ...]:
        ids, weight, padding, loss = ctx.lookup
        read = ids != (-1 if padding is None else padding)
        loss.gradient(weight).index_add_(0, ids[read], grads[0].flatten(0, -2)[read])
        return None, None, None, None


@torch.no_grad()
def choose_loss(model: Any, batches: list[Batch], precision: Precision) -> StockLoss:
    """The fastest way that gives this model's own log-probabilities on `batches`.

    A model that does more to its logits than unembed them, such as capping them, keeps its own forward pass.
    """
    model.eval()

    def scores(loss: StockLoss) -> Tensor:
        with loss.installed():
            return torch.cat([loss.log_probs(batch) for batch in batches])

    stock, exact, rounded = StockLoss(model), FastLoss(model, torch.float32), FastLoss(model, torch.bfloat16)
    with FastInference():
        expected = scores(stock)
    pays = has_fast_bf16(model.device) and model.get_input_embeddings().embedding_dim >= _BF16_WIDTH
    if precision == "auto" and pays and (scores(rounded) - expected).abs().mean() < BF16_NATS:
        return rounded
    if not (scores(exact) - expected).abs().mean() < BF16_NATS / 4:
        return stock
    return rounded if precision == "bf16" else exact
