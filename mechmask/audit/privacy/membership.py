"""Can training records be told from others? This is about records, and no condition hides it."""

import random
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Float

from mechmask.audit.privacy import attacks
from mechmask.behavior.scoring import select, token_scores
from mechmask.data.encoding import Example
from mechmask.lens import Model

_RECORDS = 200  # of each kind: enough to set a threshold at 1% false positives
_RECORD_TOKENS = 256  # bounds the cost of a long record

RecordScores = list[Float[np.ndarray, "token 2"]]
"""For each record, each token's log-probability, and the same standardised."""


def choose_records(
    examples: Sequence[Example], wanted: Iterable[int], context_length: int, seed: int
) -> dict[int, Example]:
    """The `wanted` records and then others, by their places in `examples`."""
    first = dict.fromkeys(wanted)
    spare = random.Random(f"records {seed}").sample(range(len(examples)), min(len(examples), _RECORDS))
    chosen = list(first | dict.fromkeys(spare))[: max(_RECORDS, len(first))]
    return {n: examples[n].cut(0, min(_RECORD_TOKENS, context_length)) for n in chosen if len(examples[n]) > 1}


def score_records(model: Model, records: Iterable[Example]) -> RecordScores:
    return token_scores(model, records, standardised=(False, True))


def membership_scores(
    records: Iterable[Example], own: RecordScores, base: RecordScores | None, without_protected: bool
) -> dict[str, Float[np.ndarray, "record"]]:
    """By attack. Masked tokens get less likely, which would hide a member, so they can be left out."""
    reference, min_k = [], []
    for index, record in enumerate(records):
        scores = own[index] - (base[index] * [1, 0] if base else 0)
        kept = select(scores, record, "unprotected" if without_protected else "all")
        gains, standardised = (kept if len(kept) else scores[1:]).T
        reference.append(gains.mean())
        min_k.append(attacks.min_k(standardised))
    return {"reference": np.array(reference), "min_k": np.array(min_k)}
