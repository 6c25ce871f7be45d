"""Whether a finished run learned anything, judged by the model before and after it.

The logged losses cannot tell: each is of other rows, under dropout, and none is taken after the last update.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechmask import cpu
from mechmask.errors import require
from mechmask.training.loss import StockLoss
from mechmask.training.rows import IGNORE, Row, collate, kept_labels

DIVERGED_NATS = 1.0
"""A rise in the loss on the training rows that marks a failed run. Perplexity has then nearly tripled."""
_OVERWRITTEN = 20  # a change this many times a model's own size leaves nothing of what it knew
_PROBE_TOKENS = 256  # enough for a mean loss to within a fraction of `DIVERGED_NATS`
_PROBE_ROW_TOKENS = 32  # trained tokens from one row, so that the probe spans several
_PROBE_ROWS = 32  # bounds the cost where rows have long prompts and short answers
_SAMPLED_WEIGHTS = 10_000  # of each matrix; a copy of the whole model would cost too much memory
_ROUNDING = torch.finfo(torch.float32).eps


@dataclass(frozen=True)
class Snapshot:
    """A model's loss on a few training rows, without dropout, and a sample of each of its matrices."""

    loss: float
    weights: dict[str, Float[Tensor, "sampled"]]
    finite: bool

    @classmethod
    @torch.no_grad()
    def of(cls, model: Any, rows: Sequence[Row]) -> "Snapshot":
        loss = StockLoss(model.eval())
        batches = ({key: value.to(model.device) for key, value in collate([row]).items()} for row in _probe(rows))
        with cpu.fast_kernels():
            scores = [score for batch in batches for score in loss.log_probs(batch).tolist()]
        require(scores, "no token is left to train on")
        weights = {
            name: weight.flatten()[:: math.ceil(weight.numel() / _SAMPLED_WEIGHTS)].cpu().double()
            for name, weight in _matrices(model)
            if weight.numel()
        }
        finite = all(weight.sum().isfinite() for weight in model.parameters())
        return cls(-sum(scores) / len(scores), weights, finite)


def _matrices(model: Any) -> Iterator[tuple[str, Tensor]]:
    """Each matrix as it acts: with the update of any LoRA adapter on it, which is not merged yet."""
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and "lora_" not in name:
            owner, adapted, rest = name.partition(".base_layer.")
            is_adapted = adapted and rest == "weight"
            update = model.get_submodule(owner).get_delta_weight("default") if is_adapted else None
            yield name.replace(".base_layer", ""), weight if update is None else weight.float() + update


def require_learned(before: Snapshot, after: Snapshot, updates: int) -> None:
    """Refuse a run that diverged, or that moved the weights by no more than rounding."""
    lower = "try a lower learning rate"
    require(after.finite, f"training diverged: some weights are no longer finite; {lower}")
    losses = f"the loss went from {before.loss:.3g} to {after.loss:.3g}"
    require(after.loss <= before.loss + DIVERGED_NATS, f"training diverged: {losses}; {lower}")
    change = _relative_change(before, after)
    # Under LoRA the last norm and the head are frozen, so they bound the loss of a model that is otherwise noise.
    overwritten = change > _OVERWRITTEN and after.loss > before.loss - DIVERGED_NATS
    require(not overwritten, f"training diverged: the weights grew {change:.0f}-fold, and {losses}; {lower}")
    moved = change > _ROUNDING * math.sqrt(updates)
    require(moved, "training learned nothing: the weights moved by no more than rounding; try a higher learning rate")


def _relative_change(before: Snapshot, after: Snapshot) -> float:
    """The norm of the matrices' change over their own, without the shrinking that weight decay does unaided."""
    changes = []
    for name, old in before.weights.items():
        new = after.weights[name]
        scale = (new @ old / (old @ old)).nan_to_num()
        changes.append(new - scale * old)
    return float(torch.cat(changes).norm() / torch.cat(list(before.weights.values())).norm())


def _probe(rows: Sequence[Row]) -> Iterator[Row]:
    """The openings of a few rows, the same on every call."""
    tokens = 0
    chosen = (rows[index] for index in np.random.default_rng(0).permutation(len(rows)).tolist())
    for row in islice((row for row in chosen if kept_labels([row])), _PROBE_ROWS):
        trained = [position for position, label in enumerate(row["labels"]) if position > 0 and label != IGNORE]
        trained = trained[:_PROBE_ROW_TOKENS]
        yield Row(input_ids=row["input_ids"][: trained[-1] + 1], labels=row["labels"][: trained[-1] + 1])
        tokens += len(trained)
        if tokens >= _PROBE_TOKENS:
            return
