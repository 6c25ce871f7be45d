"""Each kept token's log-probability, computed with less work than a stock forward pass.

- Only positions whose next token is trained are unembedded, and padding is not multiplied at all.
- In bf16 only the matrix products are rounded. The stream, the norms and the logits stay in fp32: GPT-2's logits
  lie near -110, where bf16 steps by 0.5.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from mechmask.cpu.kernels import FastInference, has_fast_bf16
from mechmask.cpu.products import Embedding, Layer, Unembedding, Weights
from mechmask.training.recipe import Precision
from mechmask.training.rows import IGNORE

BF16_NATS = 0.02
"""The largest mean error in a token's log-probability at which `auto` takes bf16."""
_BF16_WIDTH = 512  # narrower models spend more on rounding than they save
_WORTH_SKIPPING = 0.93  # with more of a batch's positions needed, picking them costs more than it saves

Batch = dict[str, Int[Tensor, "batch position"]]


class StockLoss:
    """The model's own forward pass."""

    precision = "fp32"

    def __init__(self, model: Any) -> None:
        self.model, self.weights = model, Weights(torch.float32)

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


class FastLoss(StockLoss):
    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        super().__init__(model)
        self.weights, self.precision = Weights(dtype), "bf16" if dtype == torch.bfloat16 else "fp32"
        self._rows: dict[torch.Size, Tensor] = {}

    def log_probs(self, batch: Batch) -> Float[Tensor, "kept"]:
        # A position matters only if a trained token comes after it.
        needed = F.pad(batch["labels"][:, 1:] != IGNORE, (0, 1)).flip(1).cummax(1).values.flip(1)
        rows = needed.flatten().argsort(descending=True, stable=True)[: _rounded_up(int(needed.sum()))]
        self._rows = {needed.shape: rows} if len(rows) < _WORTH_SKIPPING * needed.numel() else {}
        return super().log_probs(batch)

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
            forwards[embedding] = lambda ids: Embedding.apply(
                ids, embedding.weight, embedding.padding_idx, self.weights
            )
        with ExitStack() as stack:
            for module, forward in forwards.items():
                vars(module)["forward"] = forward
                stack.callback(vars(module).pop, "forward")
            yield

    def _layer(self, layer: Any, x: Tensor) -> Tensor:
        rows = self._rows.get(x.shape[:-1])
        y = Layer.apply(x.reshape(-1, x.shape[-1]), layer.weight, isinstance(layer, Conv1D), rows, self.weights)
        return (y if layer.bias is None else y.add_(layer.bias)).view(*x.shape[:-1], -1)

    def _score(self, outputs: Float[Tensor, "kept width"], targets: Int[Tensor, "kept"]) -> Float[Tensor, "kept"]:
        head, spare = self.model.get_output_embeddings(), _rounded_up(len(targets)) - len(targets)
        padded = F.pad(outputs, (0, 0, 0, spare))
        scores = Unembedding.apply(padded, head.weight, head.bias, F.pad(targets, (0, spare)), self.weights)
        return scores[: len(targets)]


def _rounded_up(rows: int) -> int:
    """oneDNN compiles a kernel for each shape that it meets, so few shapes are used."""
    return 4 * max(1, math.ceil(rows / 4))


def _dropout(layer: nn.Dropout, x: Tensor) -> Tensor:
    """torch's CPU generator is slow, so each of its 64-bit numbers decides four elements."""
    if not (layer.training and x.is_cpu and 0 < layer.p < 1):
        return F.dropout(x, layer.p, layer.training)
    bits = torch.empty(x.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
    kept = bits[: x.numel()].view(x.shape) >= round(layer.p * 65535) - 32768
    return x * kept.to(x.dtype).div_(1 - layer.p)


@torch.no_grad()
def choose_loss(model: Any, batch: Batch, precision: Precision) -> StockLoss:
    """The fastest way that gives this model's own log-probabilities on `batch`.

    A model that does more to its logits than unembed them, such as capping them, keeps its own forward pass.
    """
    model.eval()

    def scores(loss: StockLoss) -> Tensor:
        with loss.installed():
            return loss.log_probs(batch)

    stock, exact, rounded = StockLoss(model), FastLoss(model, torch.float32), FastLoss(model, torch.bfloat16)
    with FastInference():
        expected = scores(stock)
    pays = has_fast_bf16(model.device) and model.get_input_embeddings().embedding_dim >= _BF16_WIDTH
    if precision == "auto" and pays and (scores(rounded) - expected).abs().mean() < BF16_NATS:
        return rounded
    if not (scores(exact) - expected).abs().mean() < BF16_NATS / 4:
        return stock
    return rounded if precision == "bf16" else exact
