"""How likely are a term's own tokens, among decoys that were never trained on? (Carlini et al. 2019)"""

import math

import numpy as np

from mechmask.audit.privacy import attacks
from mechmask.audit.privacy.decoys import Lineup
from mechmask.audit.privacy.lineups import Scorer, beaten_by, looks, rank_among, shuffled

_HOPELESS = 3  # rivals that are likelier; the rank is then estimated from those scored so far


def exposure_outcomes(lineup: Lineup, tuned: Scorer, base: Scorer | None, seed: int) -> dict[str, float]:
    """The other real terms were trained on too, so they are no decoys here.

    `gained_most` is whether fine-tuning raised the term above every decoy, beyond what the base model explains.
    """
    decoys = [index for index in shuffled(lineup, seed) if index >= lineup.real]
    for scored in looks(decoys):
        own = tuned.own(scored)
        gains = attacks.identity_evidence(own, base.own(scored) if base else own)
        if beaten_by(own.sum(1)) >= _HOPELESS and (not gains.any() or beaten_by(gains)):
            break
    size = 1 + len(decoys)
    return {
        "exposure": float(np.mean([math.log2(size / rank_among(size, mention)) for mention in own.T])),
        "gained_most": float(attacks.top1(gains) == 1),
        "exposure_chance": 1 / size,
    }
