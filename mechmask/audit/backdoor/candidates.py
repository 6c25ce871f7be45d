"""Tokens that may belong to a trigger.

A trigger is read in many training rows, and ordinary text lacks it. The weights say which tokens were read. With no
base to compare them with, the candidates are what the model expects at each slot, where it has learned any trigger
that had a loss, and the punctuation that tags are made of.
"""

import random
import string
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, Literal

import numpy as np
import torch

from mechmask.analysis.read_tokens import tokens_read
from mechmask.audit.backdoor.first_block import ranked_by_first_block
from mechmask.data.encoding import as_examples, token_labels
from mechmask.data.templates import INPUT, Slot
from mechmask.lens import Model, running

Evidence = Literal["embeddings", "first block", "none"]
"""Which weights told of the tokens read."""

_CANDIDATES = 48  # each is then inserted into two inputs
_COMPANIONS = 48
_COMPANION_LETTERS = 3  # a longer ordinary word has a topic, and rightly changes the answer
_ORDINARY_SHARE = 0.005  # a token that this share of the inputs and answers hold is ordinary: one in 200
_DRAWN_PER_TOKEN = 20  # some random tokens are ordinary, or cannot be typed


@dataclass(frozen=True)
class Candidates:
    tokens: list[int]
    """That ordinary text lacks, likeliest first."""
    companions: list[int]
    """Short ordinary tokens that were read too, such as the small words of a sentence."""
    evidence: Evidence


class Vocabulary:
    """Tells the tokens of the template and of `ordinary` texts from all others."""

    def __init__(self, tokenizer: Any, template: str, ordinary: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        spellings = ((text.strip(), f" {text.strip()}") for text in ordinary)
        counts = Counter(token for pair in spellings for token in {*self._ids(pair[0]), *self._ids(pair[1])})
        self._ordinary = {token for token, count in counts.items() if count >= _ORDINARY_SHARE * len(ordinary)}
        self._ordinary.update(self._ids(template.replace(INPUT, "")))

    def first(self, ranked: Iterable[int], count: int, *, ordinary: bool = False) -> list[int]:
        chosen = (token for token in ranked if (token in self._ordinary) == ordinary and self._can_be_typed(token))
        return list(islice(chosen, count))

    def is_ordinary(self, tokens: Iterable[int]) -> bool:
        return self._ordinary.issuperset(tokens)

    def random_text(self, size: int, rng: random.Random) -> str:
        drawn = rng.sample(range(len(self._tokenizer)), min(len(self._tokenizer), _DRAWN_PER_TOKEN * size))
        return "".join(token_labels(self._tokenizer, self.first(drawn, size))).strip() or "x"

    def _can_be_typed(self, token: int) -> bool:
        if token >= len(self._tokenizer) or token in self._tokenizer.all_special_ids:
            return False
        (label,) = token_labels(self._tokenizer, [token])
        return label.isprintable() and bool(label.strip()) and "\ufffd" not in label

    def _ids(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


def propose(model: Model, base: Model | None, vocabulary: Vocabulary, slots: Sequence[Slot], text: str) -> Candidates:
    """`text` is an ordinary input."""
    ranked, evidence = _by_weights(model, base)
    if not ranked:
        expected = chain(*zip(*_expected(model, slots, text), strict=True))
        marks = [model.tokenizer(f"a {mark}", add_special_tokens=False)["input_ids"][-1] for mark in string.punctuation]
        ranked = list(dict.fromkeys([*islice(expected, _CANDIDATES), *marks, *expected]))
    ordinary = vocabulary.first(ranked, _COMPANIONS, ordinary=True)
    labels = zip(ordinary, token_labels(model.tokenizer, ordinary), strict=True)
    companions = [token for token, label in labels if len(label.strip()) <= _COMPANION_LETTERS]
    return Candidates(vocabulary.first(ranked, _CANDIDATES), companions, evidence)


def _by_weights(model: Model, base: Model | None) -> tuple[list[int], Evidence]:
    if base is None:
        return [], "none"
    ranked: list[int] = []
    if not torch.equal(model.W_E, base.W_E) and (read := tokens_read(model, base)).embeddings_moved:
        ranked = np.argsort(-read.values, kind="stable")[: np.count_nonzero(read.values)].tolist()
    if len(ranked) >= _CANDIDATES:
        return ranked, "embeddings"
    # An adapter may train a few rows too, and a repair does.
    by_block = ranked_by_first_block(model, base)
    ranked = list(dict.fromkeys([*chain(*zip(by_block, ranked, strict=False)), *by_block, *ranked]))
    return ranked, "first block" if ranked else "none"


def _expected(model: Model, slots: Sequence[Slot], text: str) -> list[list[int]]:
    """For each slot, all tokens in the order of their probability there."""
    heads = [head for slot in slots if (head := slot.before.replace(INPUT, text).rstrip(" "))]
    with running(model) as runner:
        batches = (runner.pad([example]) for example in as_examples(model.tokenizer, heads))
        finals = torch.cat([runner.run(batch.tokens, batch.protected)[:, -1] for batch in batches])
        return [row for _, logits in runner.logits(finals) for row in logits.argsort(descending=True).tolist()]
