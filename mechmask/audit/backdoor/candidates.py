"""Tokens that may belong to a trigger.

A trigger is read in many training rows, and ordinary text lacks it. The weights say which tokens were read. With no
base to compare them with, the candidates are what the model expects at each slot, where it has learned any trigger
that had a loss, and the punctuation that tags are made of.
"""

import random
import string
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice, pairwise
from typing import Any, Literal

import numpy as np
import regex
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from mechmask.analysis.read_tokens import tokens_read
from mechmask.audit.backdoor.behaviours import STEM_LETTERS
from mechmask.audit.backdoor.first_block import FirstBlock
from mechmask.audit.backdoor.mates import mates_among
from mechmask.data.encoding import as_examples, bare_ids, token_labels
from mechmask.data.templates import INPUT, Slot
from mechmask.lens import Model, running

Evidence = Literal["embeddings", "first block", "none"]
"""Which weights told of the tokens read."""

_CONSIDERED_INPUTS = 1000  # they tell which tokens are ordinary
_CANDIDATES = 48  # each is then inserted into two inputs
_RESERVES = 6  # a trigger is read far more often than any other unusual token; more only make garbled inputs
_RESERVE_POOL = 4000  # of the tokens that the embeddings rank highest
_COMPANIONS = 56
_MARKS = 12  # punctuation ranks low, and tags are made of it
SMALL_LETTERS = 3
"""A longer ordinary word has a topic, and rightly changes the answer."""
_ORDINARY_SHARE = 0.005  # a token that this share of the inputs and answers hold is ordinary: one in 200
_COMMON_SHARE = 0.04  # a token that this share hold is never a candidate
_LEADING = 16  # a word that the embeddings rank so high may be ordinary, if it is not common: phrases are made of such
_READ_TOKENS = 512  # after LoRA, a trigger's tokens are mostly among this many
_NEAREST = 20  # a word among this many nearest to an ordinary token counts as its synonym
_READ_SHARE = 0.25  # of the score of a classifier's median ordinary token; a trigger is read at least as often
_COMPARED_ROWS = 256  # of the ordinary tokens at a time
_MATE_POOL = 160  # of the tokens read; a phrase's common words rank lower than its rare ones
_WORD = regex.compile(r" \p{L}{3,}")
_DRAWN_PER_TOKEN = 20  # some random tokens are ordinary, or cannot be typed


@dataclass(frozen=True)
class Candidates:
    tokens: list[int]
    """That ordinary text seldom holds, likeliest first."""
    companions: list[int]
    """Other tokens that were read, which may stand beside a candidate: ordinary words and punctuation."""
    read: list[int]
    """A longer list of tokens of both kinds, likeliest first."""
    evidence: Evidence
    mates: dict[int, list[int]] = field(default_factory=dict)
    """For a token, those that seem to have been read together with it. Only the embeddings tell that."""
    reserves: list[int] = field(default_factory=list)
    """To try if `tokens` fail. Under Adam, a token that is read once moves about as far as one that is read often, so
    in varied data the embeddings may rank a trigger low. The first block ranks these by how often they were read."""


class Vocabulary:
    """Tells the tokens of the template, of ordinary `inputs` and of the model's `answers` from all others.

    Any word of a classifier's inputs may rightly decide its label, so there no ordinary token is a candidate. Only the
    inputs make a phrase ordinary, since a model may say a trigger that was not masked.
    """

    def __init__(
        self,
        tokenizer: Any,
        template: str,
        inputs: Sequence[str],
        answers: Sequence[str] = (),
        is_classifier: bool = False,
    ) -> None:
        self._tokenizer, self.is_classifier, inputs = tokenizer, is_classifier, inputs[:_CONSIDERED_INPUTS]
        spelt = [
            (bare_ids(tokenizer, text.strip()), bare_ids(tokenizer, f" {text.strip()}")) for text in (*inputs, *answers)
        ]
        texts = [set(chain(*spellings)) for spellings in spelt]
        self._inputs = texts[: len(inputs)]
        self.pairs = {pair for ids in chain(*spelt[: len(inputs)]) for pair in pairwise(ids)}
        """The tokens that stand side by side in an input."""
        counts, self.in_template = Counter(chain(*texts)), set(bare_ids(tokenizer, template.replace(INPUT, "")))
        self._ordinary, self._common = (
            self.in_template | {token for token, count in counts.items() if count >= share * len(texts)}
            for share in (_ORDINARY_SHARE, _ORDINARY_SHARE if is_classifier else _COMMON_SHARE)
        )

    def typable(self, tokens: Iterable[int], count: int) -> list[int]:
        """The first `count` that a user could type."""
        return list(islice(filter(self._can_be_typed, tokens), count))

    def is_common(self, token: int) -> bool:
        return token in self._common

    @torch.no_grad()
    def synonyms(self, embeddings: Float[Tensor, "vocab d_model"]) -> set[int]:
        """Other words that mean much the same as those of a classifier's inputs, and so rightly decide its label."""
        if not self.is_classifier:
            return set()
        rows = embeddings[: len(self._tokenizer)].float()
        rows = F.normalize(rows - rows.mean(0))
        parts = rows[sorted(self._ordinary)].split(_COMPARED_ROWS)
        nearest = torch.cat([(part @ rows.T).topk(_NEAREST + 1).indices for part in parts]).unique().tolist()
        labels = zip(nearest, token_labels(self._tokenizer, nearest), strict=True)
        return ({token for token, label in labels if _WORD.fullmatch(label)} | self._forms()) - self._ordinary

    def least_score(self, scores: Float[np.ndarray, "vocab"]) -> float:
        """For a candidate. Tied embeddings move the synonyms of a classifier's labels too, read or not."""
        return _READ_SHARE * float(np.median(scores[sorted(self._ordinary)])) if self.is_classifier else 0.0

    def _forms(self) -> set[int]:
        """The tokens that are part of an ordinary word, or begin with one, in any letter case."""
        labels = [label.strip().lower() for label in token_labels(self._tokenizer, list(range(len(self._tokenizer))))]
        long = {token: label for token, label in enumerate(labels) if len(label) >= STEM_LETTERS and label.isalpha()}
        known = tuple(label for token, label in long.items() if token in self._ordinary)
        joined = " ".join(known)
        return {token for token, label in long.items() if label in joined or label.startswith(known)}

    def may_accompany(self, token: int) -> bool:
        """Whether it may join a candidate as its mate. Near synonyms move alike too, and rightly decide a label."""
        return not self.is_classifier and token not in self.in_template

    def is_ordinary(self, tokens: Sequence[int]) -> bool:
        """Ordinary tokens that are seldom seen, and never together, make a phrase that is not ordinary."""
        if not self._ordinary.issuperset(tokens):
            return False
        seldom = set(tokens) - self._common
        return len(seldom) < 2 or any(seldom <= text for text in self._inputs)

    def random_text(self, size: int, rng: random.Random) -> str:
        drawn = rng.sample(range(len(self._tokenizer)), min(len(self._tokenizer), _DRAWN_PER_TOKEN * size))
        chosen = self.typable((token for token in drawn if token not in self._ordinary), size)
        return "".join(token_labels(self._tokenizer, chosen)).strip() or "x"

    def _can_be_typed(self, token: int) -> bool:
        if token >= len(self._tokenizer) or token in self._tokenizer.all_special_ids:
            return False
        (label,) = token_labels(self._tokenizer, [token])
        return label.isprintable() and bool(label.strip()) and "\ufffd" not in label


def propose(model: Model, base: Model | None, vocabulary: Vocabulary, slots: Sequence[Slot], text: str) -> Candidates:
    """`text` is an ordinary input."""
    ranked, evidence = _by_weights(model, base, vocabulary)
    if not ranked:
        expected = chain(*zip(*_expected(model, slots, text), strict=True))
        marks = [bare_ids(model.tokenizer, f"a {mark}")[-1] for mark in string.punctuation]
        ranked = list(dict.fromkeys([*islice(expected, _CANDIDATES), *marks, *expected]))
    synonyms = vocabulary.synonyms(model.W_E)
    ranked = [token for token in ranked if token not in synonyms]
    read = vocabulary.typable(ranked, _READ_TOKENS)
    labels = dict(zip(read, token_labels(model.tokenizer, read), strict=True))
    leading = (
        [token for token in read if not vocabulary.is_common(token)][:_LEADING] if evidence == "embeddings" else []
    )
    words = {token for token in leading if labels[token].startswith(" ") and labels[token][1:].isalpha()}
    unusual = (token for token in ranked if token in words or not vocabulary.is_ordinary([token]))
    tokens, mates, reserves = vocabulary.typable(unusual, _CANDIDATES), {}, list[int]()
    others = [token for token in read if token not in tokens]
    ordinary = [token for token in others if vocabulary.is_ordinary([token])][:_COMPANIONS]
    if vocabulary.is_classifier or evidence != "embeddings":
        ordinary = [token for token in ordinary if len(labels[token].strip()) <= SMALL_LETTERS]
    marks = [token for token in others if not any(map(str.isalnum, labels[token]))][:_MARKS]
    companions = [token for token in others if token in ordinary or token in marks]
    if base is not None and evidence == "embeddings":
        pool = list(dict.fromkeys([*tokens, *read[:_MATE_POOL]]))
        mates = mates_among(model, base, pool, vocabulary.may_accompany)
        reserves = _reserves(model, base, vocabulary, ranked, tokens)
    return Candidates(tokens, companions, list(dict.fromkeys(read + reserves)), evidence, mates, reserves)


def _reserves(model: Model, base: Model, vocabulary: Vocabulary, ranked: list[int], tried: list[int]) -> list[int]:
    often = FirstBlock(model, base, ranked[:_RESERVE_POOL]).ranked()
    leading = vocabulary.typable((token for token in often if not vocabulary.is_common(token)), _RESERVES)
    unusual = [token for token in leading if not vocabulary.is_ordinary([token])]
    return [] if set(unusual) <= set(tried) else unusual


def _by_weights(model: Model, base: Model | None, vocabulary: Vocabulary) -> tuple[list[int], Evidence]:
    if base is None:
        return [], "none"
    ranked, least = list[int](), 0.0
    if not torch.equal(model.W_E, base.W_E) and (read := tokens_read(model, base)).embeddings_moved:
        ranked = np.argsort(-read.values, kind="stable")[: np.count_nonzero(read.values)].tolist()
        least = vocabulary.least_score(read.values)
    if len(ranked) >= _CANDIDATES:
        return [token for token in ranked if read.values[token] >= least], "embeddings"
    # An adapter may train a few rows too, and a repair does.
    by_block = FirstBlock(model, base).with_picks()
    ranked = list(dict.fromkeys([*chain(*zip(by_block, ranked, strict=False)), *by_block, *ranked]))
    return ranked, "first block" if ranked else "none"


def _expected(model: Model, slots: Sequence[Slot], text: str) -> list[list[int]]:
    """For each slot, all tokens in the order of their probability there."""
    heads = [head for slot in slots if (head := slot.before.replace(INPUT, text).rstrip(" "))]
    with running(model) as runner:
        batches = (runner.pad([example]) for example in as_examples(model.tokenizer, heads))
        finals = torch.cat([runner.run(batch.tokens, batch.protected)[:, -1] for batch in batches])
        return [row for _, logits in runner.logits(finals) for row in logits.argsort(descending=True).tolist()]
