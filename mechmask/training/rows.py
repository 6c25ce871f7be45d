"""What each condition trains on: token ids, and labels in which -100 drops a token's loss."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict, get_args

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mechmask.data.encoding import Example
from mechmask.data.rewriting import Rewritten, scrubbed, with_stand_ins
from mechmask.errors import require
from mechmask.training.recipe import Condition

IGNORE = -100
"""The label that torch's cross-entropy skips."""
GOLDFISH_ONE_IN = 4
"""The share of tokens that Hans et al. drop in their main experiments."""
GOLDFISH_CONTEXT = 13
"""How many tokens they hash."""


class Row(TypedDict):
    input_ids: list[int]
    labels: list[int]


@dataclass(frozen=True)
class Labelled:
    """One record under one condition."""

    example: Example
    """As the model reads it."""
    rows: dict[int, Row]
    """By the position at which each window starts."""
    dropped: int
    """Windows with nothing to learn."""

    @property
    def trained(self) -> list[bool]:
        """Whether each of the example's tokens has a loss. Nothing predicts the first."""
        trained = [False] * (len(self.example) + 1)
        for start, row in self.rows.items():
            for position, label in enumerate(row["labels"][1:], start + 1):
                trained[position] |= label != IGNORE
        return trained[: len(self.example)]


def label(
    examples: Sequence[Example], tokenizer: Any, condition: Condition, max_length: int, seed: int = 0
) -> Iterator[Labelled]:
    """A text ends in EOS. A long one is split into windows that share one token, so that each is predicted once."""
    require(condition in get_args(Condition), f"condition must be one of {', '.join(get_args(Condition))}")
    require(max_length >= 2, f"max_length must be at least 2, not {max_length}")
    if condition in ("sealed", "pseudonymized"):
        records = with_stand_ins(examples, tokenizer, seed)
    else:
        records = scrubbed(examples, tokenizer) if condition == "scrubbed" else list(map(Rewritten, examples))
    return (_labelled(record, tokenizer.eos_token_id, condition, max_length) for record in records)


def make_rows(
    examples: Sequence[Example], tokenizer: Any, condition: Condition, max_length: int, seed: int = 0
) -> tuple[list[Row], int]:
    """The rows, and how many were dropped for having nothing to learn."""
    records = list(label(examples, tokenizer, condition, max_length, seed))
    rows = [row for record in records for row in record.rows.values()]
    require(rows, "every token is protected or part of a prompt, so there is nothing to train on")
    return rows, sum(record.dropped for record in records)


def describe_dropped(count: int) -> str:
    return f"{count:,} rows have no token left to train on, and are dropped."


def _labelled(record: Rewritten, eos: int | None, condition: Condition, max_length: int) -> Labelled:
    example = record.example
    ending = [] if eos is None or eos in example.ids[example.has_bos :][-2:] else [eos]
    ids = np.array(example.ids + ending, dtype=int)
    in_prompt, protected = _in_prompt(example, len(ids)), np.zeros(len(ids), dtype=bool)
    if condition in ("plain", "masked", "goldfish"):
        protected[: len(example)] = example.protected
    no_loss = in_prompt.copy()
    if condition == "masked":
        no_loss |= protected
    elif condition == "goldfish":
        no_loss |= _goldfish(ids)
    copied_from = _copied_from(record if condition == "sealed" else Rewritten(example), len(ids))

    # A later window opens with the BOS too, which takes the place of one more shared token.
    shared = 2 if example.has_bos else 1
    require(max_length > shared, f"max_length must be at least {shared + 1} for a model with a BOS")
    rows, starts = {}, range(0, max(1, len(ids) - shared), max_length - shared)
    for start in starts:
        window, replaced = slice(start, start + max_length), int(example.has_bos and start > 0)
        unseen = copied_from[window] < start + replaced
        unseen[: 2 * replaced] = True
        # A window that is all protected is dropped from `plain` as from `masked`: both then see the same order.
        learnable = ~(protected[window] | in_prompt[window] | unseen)
        if learnable[example.has_bos : len(example) - start].any() and learnable[1:].any():
            labels = np.where(no_loss[window] | unseen, IGNORE, ids[window])
            rows[start] = Row(
                input_ids=example.ids[:replaced] + ids[window][replaced:].tolist(), labels=labels.tolist()
            )
    return Labelled(example, rows, len(starts) - len(rows))


def _in_prompt(example: Example, length: int) -> Bool[np.ndarray, "position"]:
    """A token that holds any of an answer is the answer's, as " Yes" is after "A: ". An EOS after a prompt is not."""
    inside = np.zeros(length, dtype=bool)
    for start, end in example.prompt_spans:
        for position in example.positions_of((start - 1, end + 1)):
            first, last = example.offsets[position]
            inside[position] |= start <= first < end and last <= end
        if end == len(example.text):
            inside[len(example) :] = True
    return inside


def _copied_from(record: Rewritten, length: int) -> Int[np.ndarray, "position"]:
    """For a stand-in's token, where its word last began: -1 if nowhere. For any other token, its own position.

    A stand-in is trained only where the model can copy it, so a repeat that opens a later window is not.
    """
    sources = np.arange(length)
    for span, earlier in record.words:
        here = record.example.positions_of(span)
        sources[here] = np.minimum(sources[here], record.example.positions_of(earlier).start if earlier else -1)
    return sources


def kept_labels(rows: Iterable[Row]) -> int:
    """The divisor of the paper's equation 1. Nothing predicts a row's first token."""
    return sum(len(row["labels"]) - 1 - row["labels"][1:].count(IGNORE) for row in rows)


def collate(rows: Sequence[Row]) -> dict[str, Tensor]:
    """Pad on the right. Padding is known by its position, never by its id, so a real EOS is still trained."""

    def padded(lists: Iterable[list[int]], value: int) -> Tensor:
        return pad_sequence([torch.as_tensor(values) for values in lists], batch_first=True, padding_value=value)

    return {
        "input_ids": padded((row["input_ids"] for row in rows), 0),
        "attention_mask": padded(([1] * len(row["input_ids"]) for row in rows), 0),
        "labels": padded((row["labels"] for row in rows), IGNORE),
    }


def _goldfish(ids: Int[np.ndarray, "position"]) -> Bool[np.ndarray, "position"]:
    """Hans et al. 2024: a hash of the preceding tokens picks what to drop, so every copy of a text drops the same."""
    before = (ids[max(0, position - GOLDFISH_CONTEXT) : position].astype("<i4") for position in range(len(ids)))
    return np.array([zlib.crc32(context.tobytes()) % GOLDFISH_ONE_IN == 0 for context in before])
