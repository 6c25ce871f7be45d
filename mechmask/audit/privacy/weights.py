"""Do the weights show that a term's tokens were read? No model is run.

A term's own tokens are those that the data holds only inside protected text. Each is ranked, by `tokens_read`, among
tokens that the data does not hold at all and that are as likely to have been read by chance.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
from jaxtyping import Int

from mechmask.analysis.read_tokens import TokensRead
from mechmask.audit.privacy import look_alikes
from mechmask.audit.privacy.mentions import Places, kinds_of
from mechmask.audit.privacy.verdict import Evidence
from mechmask.data.encoding import Example
from mechmask.data.kinds import Kind

_CONTROLS = 100  # for each token
_STANDS_OUT = 0.03  # the share of itself and its controls that may score as high
_MARGIN = 2  # on that share, since no control is a perfect match
_SEVERAL_TERMS = 5
_GENERIC = 0.02  # a token in this share of a kind's stand-ins, such as "@" or "com", says nothing of any one term


@dataclass(frozen=True)
class WeightsFindings:
    standing: dict[str, float]
    """By term, the mean share of controls that its own tokens outscore. Chance is 0.5."""
    listed: dict[str, bool]
    """By term, whether every one of its own tokens stands out."""
    wins: list[float]
    """The same share for each distinct token. Its mean is the AUC."""
    evidence: Evidence | None


class WeightsTest:
    """For the terms in `places`, which stand in `examples`. No token of any of the three sets is a control."""

    def __init__(
        self,
        tokenizer: Any,
        examples: Sequence[Example],
        places: Places,
        *,
        held_out: Sequence[Example] = (),
        trained: Sequence[Example] = (),
    ) -> None:
        """`trained` is given where `examples` are themselves held out."""
        self._frequency, generic = _among_stand_ins(tokenizer, set(kinds_of(examples, places).values()))
        unprotected = {t for e in examples for t, protected in zip(e.ids, e.protected, strict=True) if not protected}
        read_anyway = {token for example in trained for token in example.ids}
        self._held = read_anyway | {token for example in chain(examples, held_out) for token in example.ids}
        not_own, self._vocabulary = unprotected | read_anyway | generic | {*tokenizer.all_special_ids}, len(tokenizer)
        own = {
            term: {token for record, span in found for token in _ids_at(examples[record], span)} - not_own
            for term, found in places.items()
        }
        self._own = {term: tokens for term, tokens in own.items() if tokens}

    def run(self, read: TokensRead) -> WeightsFindings:
        scores, is_listed, own = read.values, read["read"].values, self._own
        holders = Counter(chain(*own.values()))
        unheld = np.setdiff1d(np.arange(self._vocabulary), list(self._held))
        if not holders or not len(unheld):
            return WeightsFindings({}, {}, [], None)

        tokens = np.array(list(holders))
        controls, theirs = scores[self._controls(tokens, unheld, read["token"].values)], scores[tokens, None]
        wins = dict(zip(holders, ((theirs > controls).mean(1) + (theirs == controls).mean(1) / 2), strict=True))
        stands_out = (1 + (controls >= theirs).sum(1)) / (1 + controls.shape[1]) <= _STANDS_OUT
        outstanding = set(tokens[stands_out].tolist())
        listed = {term: held <= outstanding for term, held in own.items()}

        # Only tokens of a single term are counted: a popular one is in any other set of such terms too.
        is_rare = np.array(list(holders.values())) == 1
        evidence = None
        if is_rare.any():
            shared = _chance_among_other_terms(Counter(holders.values()), int(is_listed[unheld].sum()), len(own))
            chance = max(_MARGIN * _STANDS_OUT, shared)
            count = Evidence.of_count(int(stands_out[is_rare].sum()), int(is_rare.sum()), chance)
            evidence = replace(
                count,
                terms=sum(2 * len(held & outstanding) >= len(held) for held in own.values()),
                tested=len(own),
                detectable=count.detectable if controls.shape[1] + 1 >= 1 / _STANDS_OUT else None,
            )
        standing = {term: float(np.mean([wins[token] for token in held])) for term, held in own.items()}
        return WeightsFindings(standing, listed, list(wins.values()), evidence)

    def _controls(
        self, tokens: Int[np.ndarray, "token"], unheld: Int[np.ndarray, "unheld"], labels: np.ndarray
    ) -> Int[np.ndarray, "token control"]:
        """Neighbours by frequency among stand-ins, then by shape, then by id, which follows frequency in text."""
        ids = range(self._vocabulary)
        shapes = np.unique([look_alikes.token_shape(labels[token]) for token in ids], return_inverse=True)[1]
        frequencies = np.array([self._frequency[token].bit_length() for token in ids])  # alike within a factor of 2
        place = np.argsort(np.lexsort([np.array(ids), shapes, frequencies]))
        unheld, count = unheld[np.argsort(place[unheld])], min(_CONTROLS, len(unheld))
        first = np.clip(np.searchsorted(place[unheld], place[tokens]) - count // 2, 0, len(unheld) - count)
        return unheld[first[:, None] + np.arange(count)]


def _chance_among_other_terms(tokens_by_holders: Mapping[int, int], unexplained: int, terms: int) -> float:
    """The chance that a token of one term was read because the model was trained on other terms of the same sort.

    By Good and Turing, a second set of as many terms holds such a token 2 f2 / f1 times on average, and brings f1
    tokens that this set lacks. So the listed tokens that the data cannot explain tell how large that set was.
    Several terms may share no token by luck, so one is added to f2. Very few say nothing of their sort, and with that
    addition no leak of theirs could be seen.
    """
    once, twice = tokens_by_holders[1], tokens_by_holders.get(2, 0) + (1 if terms >= _SEVERAL_TERMS else 0)
    return 1 - math.exp(-2 * twice / once * unexplained / once)


def _among_stand_ins(tokenizer: Any, kinds: Collection[Kind]) -> tuple[Counter[int], set[int]]:
    """How many stand-ins of these kinds hold each token, after a space or not, and the tokens that very many do."""
    frequency, generic = Counter[int](), set[int]()
    for kind in kinds:
        values = look_alikes.stand_ins(kind)
        encoded = tokenizer([f"{value} {value}" for value in values], add_special_tokens=False)["input_ids"]
        counts = Counter(token for ids in encoded for token in set(ids))
        generic.update(token for token, count in counts.items() if count >= _GENERIC * len(values))
        frequency += counts
    return frequency, generic


def _ids_at(example: Example, span: tuple[int, int]) -> list[int]:
    positions = example.positions_of(span)
    return example.ids[positions.start : positions.stop]
