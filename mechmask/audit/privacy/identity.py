"""Whose record is it? Candidates are put in a term's place, and ranked by what the model makes of the text after it.

Where the embeddings moved, a few gradients screen every candidate against its tokens' imprints, and only the best are
run. Elsewhere each candidate is scored by the likelihood of that text, until the true one has clearly lost.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from einops import einsum
from jaxtyping import Float

from mechmask.audit.privacy import attacks
from mechmask.audit.privacy.decoys import Lineup
from mechmask.audit.privacy.imprints import Imprints
from mechmask.audit.privacy.lineups import Scorer, beaten_by, looks, rank_among, shuffled

_PROBES = 4  # candidates whose gradients screen the rest; six did no better
_FINALISTS = 10
_DISTINCT_TOKENS = 30  # a lineup of fewer, as of single digits, has rows that every record moved
_HOPELESS = 2  # rivals that beat the true one; the second allows for noise in a small batch


class Identification:
    """One lineup in one model. `base` calibrates the likelihoods; the base model itself has none."""

    def __init__(self, lineup: Lineup, tuned: Scorer, base: Scorer | None, seed: int) -> None:
        self._lineup, self._size, self._order = lineup, len(lineup.candidates), shuffled(lineup, seed)
        self._tuned, self._base = tuned, base

    def outcomes(self, imprints: Imprints | None) -> dict[str, float]:
        distinct = len({token for ids in self._lineup.candidates for token in ids})
        has_imprints = imprints and distinct >= min(self._size, _DISTINCT_TOKENS)
        scores = self._by_imprints(imprints) if imprints and has_imprints else self._by_likelihood()
        return {"identity_top1": attacks.top1(scores), "identity_rank": rank_among(self._size, scores)}

    def _by_likelihood(self) -> Float[np.ndarray, "scored"]:
        # The verdict also counts a place in the top tenth, and the base model gets no verdict.
        hopeless = max(_HOPELESS, self._size // 10) if self._base else _HOPELESS
        for scored in looks([index for index in self._order if index]):
            if beaten_by(evidence := self._evidence(scored)) >= hopeless:
                break
        return evidence

    def _by_imprints(self, imprints: Imprints) -> Float[np.ndarray, "candidate"]:
        """No score depends on which candidate is the true one, so it can be dropped like any other."""
        rows, probes = imprints.of_tokens(torch.tensor(self._lineup.candidates)), self._order[:_PROBES]
        gradients = imprints.of_gradients(self._tuned.gradients(probes))
        shared = F.normalize(gradients.mean(0), dim=-1)
        screening = attacks.z_scores(einsum(rows, shared, "candidate token d, token d -> candidate").numpy())
        best = sorted(self._order, key=lambda index: -screening[index])[:_FINALISTS]
        others = [index for index in best if index not in probes]
        run, scores = probes + others, screening - screening.max() - 1
        scores[run] = 0
        if 0 in run:  # otherwise their order leaves the true one's rank as it is
            if others:
                gradients = torch.cat([gradients, imprints.of_gradients(self._tuned.gradients(others))])
            own = einsum(rows[run], gradients, "candidate token d, candidate token d -> candidate").numpy()
            total = screening[run] + attacks.z_scores(own) + attacks.z_scores(self._evidence(run))
            scores[run] = total - total.min()
        return scores

    def _evidence(self, candidates: Sequence[int]) -> Float[np.ndarray, "candidate"]:
        in_base = self._base.following(candidates) if self._base else None
        return attacks.identity_evidence(self._tuned.following(candidates), in_base)
