"""What each condition trains on: token ids, and labels in which -100 drops a token's loss."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, repeat
from typing import Any, TypedDict, get_args

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mechmask.data import terms
from mechmask.data.encoding import Example, encode_all
from mechmask.data.synthetic.names import made_up_names
from mechmask.errors import require
from mechmask.training.recipe import Condition

IGNORE = -100
SCRUBBED = "[REDACTED]"
GOLDFISH_ONE_IN, GOLDFISH_CONTEXT = 4, 13


class Row(TypedDict):
    input_ids: list[int]
    labels: list[int]


def make_rows(
    examples: Sequence[Example], tokenizer: Any, condition: Condition, max_length: int, seed: int = 0
) -> tuple[list[Row], int]:
    """The rows, and how many were dropped for having nothing to learn.

    A text ends in EOS. A long one is split into windows that share one token, so that every token is predicted
    once. A row that is all protected is dropped from `plain` as from `masked`: both then see the same order.
    """
    require(condition in get_args(Condition), f"condition must be one of {', '.join(get_args(Condition))}")
    if condition in ("scrubbed", "pseudonymized"):
        examples = _rewritten(examples, tokenizer, repeat(SCRUBBED) if condition == "scrubbed" else _pseudonyms(seed))
    rows, dropped, eos = [], 0, tokenizer.eos_token_id
    for example in examples:
        ends = [] if eos is None or eos in example.ids[-2:] else [eos]
        ids, protected = np.array(example.ids + ends), np.array(example.protected + [False] * len(ends))
        in_prompt = np.zeros(len(ids), dtype=bool)
        for span in example.prompt_spans:
            in_prompt[list(example.positions_of(span))] = True
        hidden = protected if condition == "masked" else _goldfish(ids) if condition == "goldfish" else False
        labels = np.where(in_prompt | hidden, IGNORE, ids)
        learnable = ~(protected | in_prompt)
        for start in range(0, max(1, len(ids) - 1), max_length - 1):
            window = slice(start, start + max_length)
            if learnable[: len(example)][window].any() and learnable[window][1:].any():
                rows.append(Row(input_ids=ids[window].tolist(), labels=labels[window].tolist()))
            else:
                dropped += 1
    require(rows, "every token is protected or part of a prompt, so there is nothing to train on")
    return rows, dropped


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


def _goldfish(ids: np.ndarray) -> np.ndarray:
    """Hans et al. 2024: a hash of the preceding tokens picks what to drop, so every copy of a text drops the same."""
    before = (ids[max(0, position - GOLDFISH_CONTEXT) : position].astype("<i4") for position in range(len(ids)))
    return np.array([zlib.crc32(context.tobytes()) % GOLDFISH_ONE_IN == 0 for context in before])


def _pseudonyms(seed: int) -> Iterator[str]:
    return made_up_names(f"pseudonyms {seed}")  # a stream of its own, so that no generated person gets their own name


def _rewritten(examples: Sequence[Example], tokenizer: Any, stand_ins: Iterator[str]) -> list[Example]:
    texts, prompts = [], []
    for example in examples:
        text, moved = terms.replace(example.text, example.spans, list(islice(stand_ins, len(example.spans))))
        old, new = ([0, *np.ravel(s), len(t)] for s, t in ((example.spans, example.text), (moved, text)))
        texts.append(text)
        prompts.append([(int(a), int(b)) for a, b in (np.interp(span, old, new) for span in example.prompt_spans)])
    encoded = encode_all(tokenizer, texts, [[]] * len(texts))
    return [replace(example, prompt_spans=spans) for example, spans in zip(encoded, prompts, strict=True)]
