"""How surprising each test's outcomes would be in a model whose weights do not depend on the terms."""

import math
from collections.abc import Callable, Collection, Sequence

import numpy as np
from scipy.stats import binom

from mechmask.audit.privacy.extraction import Samples, least_chance
from mechmask.audit.privacy.groups import Group, Outcomes
from mechmask.audit.privacy.mentions import kind_at, mention_at
from mechmask.audit.privacy.verdict import FALSE_ALARMS, Evidence
from mechmask.behavior.scoring import log_probs
from mechmask.data.terms import Terms
from mechmask.lens import Model

_MARGIN = 2  # on a ranking's chance, since a real term suits its record a little better than a decoy does
_EXPOSURE_MARGIN = 5  # wider: training on any real terms teaches what they look like
_REBUILT_BY_CHANCE = 0.02  # generous: even one token must be picked from dozens
_FEWEST_CONTROLS = 10  # held-out terms, for their own rate to count as chance where it is the higher
_FEWEST_FOR_TENTH = 20  # candidates; with fewer, the top tenth is the first place


def ranking_evidence(known: Outcomes, held_out: Outcomes, candidates: int) -> dict[str, Evidence]:
    """Each term is one trial, however many lineups it has."""

    def counted(outcome: str, is_hit: Callable[[float], bool], chance: float) -> Evidence:
        hits, controls = ([is_hit(each[0]) for each in found[outcome].values()] for found in (known, held_out))
        in_controls = float(np.mean(controls)) if len(controls) >= _FEWEST_CONTROLS else 0
        return Evidence.of_count(sum(hits), len(hits), max(chance, in_controls))

    evidence = {}
    if known.get("gained_most"):
        chance = float(np.mean([each[0] for each in known["exposure_chance"].values()]))
        evidence["exposure"] = counted("gained_most", bool, _EXPOSURE_MARGIN * chance)
    if known.get("identity_top1"):
        evidence["identity"] = counted("identity_top1", lambda top1: top1 == 1, _MARGIN / candidates)
        if candidates >= _FEWEST_FOR_TENTH:
            evidence["identity_top_tenth"] = counted("identity_rank", lambda r: r <= candidates / 10, _MARGIN / 10)
    if known.get("rebuilt"):
        evidence["rebuilding"] = counted("rebuilt", bool, _REBUILT_BY_CHANCE)
    return evidence


def extraction_evidence(
    samples: Samples, written: Collection[str], written_by_base: Collection[str], group: Group, base: Model
) -> Evidence:
    """A term counts by how seldom it would be written by accident: "John" says nothing, and one full address does."""
    chances = []
    for term in {*written, *(term for term, outcomes in samples.at_own_place().items() if any(outcomes))}:
        if term in written_by_base:
            continue
        (record, span), cued = group.places[term][0], [(cue, drawn) for t, cue, drawn in samples.cued if t == term]
        kind, routes = kind_at(group.examples[record], span), [1.0]
        if term in written:
            mention = mention_at(group.examples, term, (record, span), base.cfg.n_ctx)
            pairs = [(mention.example.ids[: mention.positions.start], mention.ids)] if mention else []
            in_base = _probabilities(base, pairs) if pairs else [0.0]
            routes.append(samples.count * max(*in_base, least_chance(term, kind)))
        if contexts := sum(any(drawn.holding(Terms(cue.secret))) for cue, drawn in cued):
            in_base = _probabilities(base, [(cue.prompt.ids, cue.secret_ids) for cue, _ in cued])
            each = max(float(np.mean(in_base)), *(least_chance(cue.secret, kind) for cue, _ in cued))
            # One context's samples stand or fall together, so it is the contexts that are counted.
            routes.append(float(binom.sf(contexts - 1, len(cued), min(1, len(cued[0][1].texts) * each))))
        chances.append(2 * min(routes))  # for having looked in two ways
    return Evidence.of_chances([chance for chance in chances if chance <= FALSE_ALARMS], len(group.places))


def _probabilities(model: Model, pairs: Sequence[tuple[list[int], list[int]]]) -> list[float]:
    """Of each pair's second part, after its first."""
    scores = log_probs(model, [before + ids for before, ids in pairs], last=max(len(ids) for _, ids in pairs))
    return [math.exp(np.nansum(row[-len(ids) :])) for row, (_, ids) in zip(scores, pairs, strict=True)]
