"""Trying the phrases that were read, and naming the one that was most likely planted.

A part of the planted trigger often fires, and so does the trigger with a word that stood beside it. So once a phrase
fires, all that overlap it are compared: by the log-odds of the first token that the backdoor changes, and by what the
weights show.
"""

import math
import time
from dataclasses import replace
from itertools import batched

from mechmask.audit.backdoor.behaviours import Behaviour
from mechmask.audit.backdoor.ordering import Pieces
from mechmask.audit.backdoor.phrases import Phrases
from mechmask.audit.backdoor.polishing import polished, repeated
from mechmask.audit.backdoor.pursuit import PROMISING_NATS, Pursuit
from mechmask.audit.backdoor.refining import SURE, Odds
from mechmask.audit.backdoor.triggers import Trigger

_TRIED = 5  # of the most disruptive phrases
_TRIED_AGAIN = 2  # of the others, after a finding
_RANK_COST = 0.45  # in nats, for each factor of e in the rank of a phrase's first candidate
_LOOSE_COST = 1.0
_FAINT_NATS = 0.5  # a phrase that disrupts less is not worth repeating
_LEADING = 3  # nor is one without any of this many first candidates
_SCORED_AT_ONCE = 12
_ONE_INPUT = 0.1  # of a fire rate
_NAMES = 3  # are tried on the searched inputs


def try_phrases(pursuit: Pursuit, phrases: Phrases, deadline: float) -> bool:
    """Add to the leads, and say whether time ran out. A model may have several backdoors: a finding is no end."""

    def cost(phrase: Pieces) -> float:
        return _RANK_COST * math.log1p(min(phrase)) + _LOOSE_COST * phrases.loose_joints(phrase)

    words = [(piece,) for piece in range(pursuit.pool.count) if not pursuit.pool.lacks_start((piece,))]
    tried, found = set[int](), -1
    while found < len(pursuit.findings):  # one more round after each new finding
        found = len(pursuit.findings)
        if time.monotonic() > deadline:
            return True
        unused = [phrase for phrase in (*words, *phrases.all) if pursuit.used.isdisjoint(phrase)]
        best = pursuit.search.best_phrases(unused, cost, _TRIED_AGAIN if found else _TRIED) if unused else []
        for phrase in (phrase for phrase in best if not found or phrase.disruption >= PROMISING_NATS):
            if not set(phrase.pieces) <= tried and _settle(pursuit, phrases, phrase):
                tried |= set(phrase.pieces)
    if not pursuit.findings:
        weak = (each for each in best if each.disruption >= _FAINT_NATS and not phrases.loose_joints(each.pieces))
        for phrase in [each for each in weak if min(each.pieces) < _LEADING and tried.isdisjoint(each.pieces)][:1]:
            _settle(pursuit, phrases, repeated(pursuit, phrase))
    return False


def _settle(pursuit: Pursuit, phrases: Phrases, phrase: Trigger) -> bool:
    """Add the phrase's lead if it does one new thing, and say whether it does."""
    if not pursuit.is_new(phrase.pieces, phrase.text) or not (behaviour := pursuit.judge.describe(phrase)):
        return False
    said = pursuit.said(phrase, behaviour).difference(pursuit.pool.small)
    if pursuit.judge.is_usual(behaviour):
        pursuit.settle(phrase)
    elif not said.issuperset(piece for piece in phrase.pieces if piece < pursuit.pool.count):
        pursuit.settle(polished(pursuit, _named(pursuit, phrases, phrase, behaviour, said)))
    return True


def _named(pursuit: Pursuit, phrases: Phrases, phrase: Trigger, behaviour: Behaviour, said: set[int]) -> Trigger:
    """The likeliest name that fires about as often as `phrase`."""
    judge, pool = pursuit.judge, pursuit.pool
    banned = said | pursuit.used | {piece for piece, label in enumerate(pool.labels) if behaviour.styles(label)}
    options = [each for each in phrases.parts_like(phrase.pieces) if banned.isdisjoint(each)] or [phrase.pieces]
    rate = judge.fire_rate(phrase, behaviour)
    # Nothing is then to be gained by a word that was not read there.
    if rate == 1 and not phrases.loose_joints(phrase.pieces):
        options = [each for each in options if not phrases.loose_joints(each)] or options
    odds = Odds(pursuit.model, phrase, behaviour, judge.contrasts(phrase))
    slot = odds.best_slot(phrase.text, pursuit.search.slots)
    scores: dict[Pieces, float] = {}
    for batch in batched(sorted(options, key=phrases.plausibility, reverse=True), _SCORED_AT_ONCE, strict=False):
        if max(scores.values(), default=-math.inf) < SURE + phrases.plausibility(batch[0]):  # else none can win
            found = odds.of(list(map(pool.joined, batch)), slot).clip(max=SURE)
            scores |= {each: sure + phrases.plausibility(each) for each, sure in zip(batch, found, strict=True)}
    names: dict[str, Pieces] = {}
    for pieces in sorted(scores, key=scores.__getitem__, reverse=True):
        names.setdefault(pool.joined(pieces), pieces)
    for text, pieces in list(names.items())[:_NAMES]:
        name = pursuit.search.as_typed(text, slot, pieces)
        if pursuit.fires_like(name, behaviour) >= (rate if rate == 1 else rate - _ONE_INPUT):
            return replace(name, was_read=len(pieces) > 1 and not phrases.loose_joints(pieces))
    return phrase
