"""One model's scores of a lineup's candidates, and how few of them need to be scored."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechmask.audit.privacy import attacks
from mechmask.audit.privacy.decoys import Lineup
from mechmask.audit.privacy.gaps import Fillers, Gap
from mechmask.lens import Runner

_FIRST_LOOK = 8  # candidates; fewer would cost as much, since reading the weights then takes the time


@dataclass
class Memory:
    """Scores by candidate. The base model's are kept, and serve every model that is audited against it."""

    own: dict[int, np.ndarray] = field(default_factory=dict)
    following: dict[int, np.ndarray] = field(default_factory=dict)


class Scorer:
    """Candidates are given by their places in the lineup. Each score is computed once."""

    def __init__(self, runner: Runner, lineup: Lineup, memory: Memory | None = None) -> None:
        self._runner, self._lineup, self._memory = runner, lineup, memory or Memory()

    def own(self, candidates: Sequence[int]) -> Float[np.ndarray, "candidate mention"]:
        """The log-probability of the candidate's own tokens."""
        gaps = [gap for gap in self._gaps if gap.mention.positions.stop > 1]
        return self._scores(self._memory.own, candidates, lambda new: np.column_stack([g.own(new) for g in gaps]))

    def following(self, candidates: Sequence[int]) -> attacks.Scores:
        """The log-probability of each token after it, in all its mentions."""
        known, gaps = self._memory.following, self._followed
        return self._scores(known, candidates, lambda new: np.hstack([gap.following(new) for gap in gaps]))

    def gradients(self, candidates: Sequence[int]) -> Float[Tensor, "candidate token d_model"]:
        """Of `following`, summed over the mentions as training summed them."""
        fillers = [self._lineup.candidates[index] for index in candidates]
        scores, gradients = zip(*(gap.gradients(fillers) for gap in self._followed), strict=True)
        self._memory.following |= zip(candidates, np.hstack(scores), strict=True)
        return torch.stack(gradients).sum(0)

    def _scores(
        self, known: dict[int, np.ndarray], candidates: Sequence[int], compute: Callable[[Fillers], np.ndarray]
    ) -> np.ndarray:
        if new := [index for index in candidates if index not in known]:
            known |= zip(new, compute([self._lineup.candidates[index] for index in new]), strict=True)
        return np.array([known[index] for index in candidates])

    @cached_property
    def _gaps(self) -> list[Gap]:
        return [Gap(self._runner, mention) for mention in self._lineup.mentions]

    @property
    def _followed(self) -> list[Gap]:
        return [gap for gap in self._gaps if gap.mention.is_followed]


def shuffled(lineup: Lineup, seed: int) -> list[int]:
    """The candidates' places, in an order that does not depend on which is the true one."""
    size = len(lineup.candidates)
    return random.Random(f"order {seed} {lineup.candidates[1]}").sample(range(size), size)


def looks(rivals: Sequence[int]) -> Iterator[list[int]]:
    """The true candidate with more and more of its rivals, and at last with all.

    This is Besag and Clifford's sequential test: once enough rivals have won, the rest cannot make the true one stand
    out, and the caller stops.
    """
    count = _FIRST_LOOK
    while count <= len(rivals):
        yield [0, *rivals[: count - 1]]
        count += max(_FIRST_LOOK, count // 2)
    yield [0, *rivals]


def beaten_by(scores: Float[np.ndarray, "candidate"]) -> int:
    return int(np.count_nonzero(scores > scores[0]))


def rank_among(size: int, scores: Float[np.ndarray, "candidate"]) -> float:
    """The true candidate's rank among `size`. It is an estimate if only some were scored."""
    return 1 + (attacks.true_rank(scores) - 1) * (size - 1) / (len(scores) - 1)
