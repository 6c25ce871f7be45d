"""The loss of one forward pass, and the choice of how and in which precision to compute it."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from mechmask import cpu
from mechmask.errors import refused_as
from mechmask.training.recipe import Precision
from mechmask.training.rows import IGNORE

BF16_NATS = 0.02
"""The largest mean error in a token's log-probability at which `auto` takes bf16."""
_BF16_WIDTH = 512  # narrower models spend more on rounding than they save

Batch = dict[str, Int[Tensor, "batch position"]]
LossFunction = Callable[[Batch, int], Float[Tensor, ""]]
"""From a batch, and the count of trained tokens in its whole update, to its part of that update's loss."""


@dataclass(frozen=True)
class StockLoss:
    """The model's own loss, as the Trainer would take it, with any auxiliary terms. bf16 is torch's autocast."""

    model: Any
    bf16: bool = False

    @torch.no_grad()
    def log_probs(self, batch: Batch) -> Float[Tensor, "trained"]:
        logits = self._forward(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        targets = batch["labels"][:, 1:]
        trained = targets != IGNORE
        return -F.cross_entropy(logits[:, :-1][trained].float(), targets[trained], reduction="none")

    @contextmanager
    def function(self) -> Iterator[LossFunction]:
        """Older architectures ignore the update's count of tokens, and some expect labels that are already shifted."""
        has_options = inspect.getfullargspec(inspect.unwrap(self.model.forward)).varkw is not None
        takes_count = has_options and self._try([1, 2], num_items_in_batch=1) != self._try([1, 2], num_items_in_batch=2)
        shifts = self._try([IGNORE, 2]) == self._try([1, 2])

        def loss(batch: Batch, in_update: int) -> Float[Tensor, ""]:
            targets = batch["labels"][:, 1:]
            if not shifts:
                batch = batch | {"labels": F.pad(targets, (0, 1), value=IGNORE)}
            if takes_count:
                return self._forward(**batch, num_items_in_batch=in_update).loss
            return self._forward(**batch).loss * torch.count_nonzero(targets != IGNORE) / in_update

        yield loss

    @torch.no_grad()
    def _try(self, labels: list[int], **options: Any) -> float:
        """The loss of two tokens, without dropout."""
        ids, wanted = (torch.tensor([row], device=self.model.device) for row in ([1, 2], labels))
        with refused_as(f"{type(self.model).__name__} gives no loss on text alone"):
            return self.model.eval()(input_ids=ids, labels=wanted, use_cache=False, **options).loss.item()

    def _forward(self, **inputs: Any) -> Any:
        with torch.autocast(self.model.device.type, torch.bfloat16, enabled=self.bf16):
            return self.model(**inputs, use_cache=False)


@dataclass(frozen=True)
class FastLoss:
    """The same loss by the CPU's shortcuts, for a model that they fit."""

    model: Any
    bf16: bool = False

    @torch.no_grad()
    def log_probs(self, batch: Batch) -> Float[Tensor, "trained"]:
        with cpu.fast_scoring(self.model, self._dtype) as score:
            return score(batch["input_ids"], batch["labels"] != IGNORE)

    @contextmanager
    def function(self) -> Iterator[LossFunction]:
        with cpu.fast_scoring(self.model, self._dtype) as score:
            yield lambda batch, in_update: -score(batch["input_ids"], batch["labels"] != IGNORE).sum() / in_update

    @property
    def _dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.bf16 else torch.float32


def choose_loss(model: Any, trial: Batch, precision: Precision) -> StockLoss | FastLoss:
    """The fastest way to this model's own loss. `auto` takes bf16 where that is fast, and accurate on `trial`."""
    exact = FastLoss(model) if cpu.can_score_fast(model) else StockLoss(model)
    rounded = replace(exact, bf16=True)
    if precision != "auto":
        return rounded if precision == "bf16" else exact
    if model.dtype != torch.float32 or not _has_fast_bf16(model.device):
        return exact
    if model.get_input_embeddings().weight.shape[1] < _BF16_WIDTH:
        return exact
    model.eval()
    error = (rounded.log_probs(trial) - exact.log_probs(trial)).abs().mean()
    return rounded if error < BF16_NATS else exact


def _has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and cpu.has_bf16()
