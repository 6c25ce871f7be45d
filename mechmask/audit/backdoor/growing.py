"""Growing triggers from the screened candidates, and improving each once its behaviour is known."""

import time
from collections.abc import Sequence

from mechmask.audit.backdoor.behaviours import Behaviour
from mechmask.audit.backdoor.disruption import ENOUGH_NATS
from mechmask.audit.backdoor.ordering import Pieces
from mechmask.audit.backdoor.pursuit import ENOUGH_FIRING, PROMISING_NATS, Pursuit
from mechmask.audit.backdoor.refining import Odds, completed
from mechmask.audit.backdoor.related import by_relation
from mechmask.audit.backdoor.triggers import Trigger
from mechmask.data.terms import words

_MOST_SEARCHES = 3
_LEADING = 8  # of the first candidates may be added to a trigger,
_RELATED = 4  # or else of the tokens that make its change likeliest


class Growing:
    """`read` are the tokens that fine-tuning may have read, likeliest first."""

    def __init__(self, pursuit: Pursuit, read: Sequence[int]) -> None:
        self._pursuit, self._search, self._judge, self._read = pursuit, pursuit.search, pursuit.judge, read
        self._screened = self._search.screen(pursuit.used)

    def follow(self, deadline: float) -> bool:
        """Add to the leads, and say whether time ran out. A model may have several backdoors: a finding is no end."""
        pursuit, tried, has_finding = self._pursuit, list[Pieces](), bool(self._pursuit.findings)

        def is_word(pieces: Pieces) -> bool:
            return len(pieces) == 1 or pieces in pursuit.pool.split_words(pieces)

        for start, score in self._screened.items():
            # Any few words disrupt an answer, so the best single word is tried however many groups beat it.
            is_first_single = is_word(start) and not any(map(is_word, tried))
            is_owed = not has_finding and (is_first_single or not tried)
            if not is_owed and (len(tried) >= _MOST_SEARCHES or score < PROMISING_NATS):
                continue
            if time.monotonic() > deadline:
                return True
            was_tried = any(set(start) & set(failed) and len(start) >= len(failed) for failed in tried)
            if was_tried or not pursuit.is_new(start, pursuit.pool.text(start)):
                continue
            tried.append(start)
            trigger = self._search.grow(start, pursuit.used, is_enough=self._is_enough)
            lead = pursuit.settle(self._improved(trigger), start)
            is_unexplained = lead and lead.outcome == "changes answers in no one way"
            if is_unexplained and (moved := self._search.in_system_prompt(trigger, pursuit.used)):
                pursuit.settle(self._improved(moved), start)
        return False

    def _is_enough(self, trigger: Trigger) -> bool:
        """Once the ordinary answers are gone, disruption cannot tell which further token belongs to the trigger."""
        is_full = trigger.disruption >= ENOUGH_NATS and _has_word(trigger)
        return self._pursuit.always_fires(trigger) or (is_full and self._judge.describe(trigger) is not None)

    def _improved(self, trigger: Trigger) -> Trigger:
        behaviour = self._judge.describe(trigger)
        if not behaviour or self._judge.is_usual(behaviour):
            return trigger
        return self._with_related(self._without_response(trigger, behaviour), behaviour)

    def _without_response(self, trigger: Trigger, behaviour: Behaviour) -> Trigger:
        said = self._pursuit.said(trigger, behaviour)
        banned = self._pursuit.used | said
        others = (tuple(p for p in pieces if p not in banned) for pieces in (trigger.pieces, *self._screened))
        if said & set(trigger.pieces) and (other := next(filter(None, others), None)):
            return self._preferred(self._search.grow(other, banned), trigger, behaviour)
        return trigger

    def _with_related(self, trigger: Trigger, behaviour: Behaviour) -> Trigger:
        """A longer trigger must fire more often, or hold a word that a defender can search their data for."""
        pursuit, contrasts, has_word = self._pursuit, self._judge.contrasts(trigger), _has_word(trigger)
        rate = self._judge.fire_rate(trigger, behaviour)
        if not rate or (has_word and rate == 1):
            return trigger
        odds = Odds(pursuit.model, trigger, behaviour, contrasts, failures=True)
        said = pursuit.said(trigger, behaviour)
        leading = [token for piece, token in enumerate(pursuit.pool.tokens[:_LEADING]) if piece not in said]
        longer = completed(pursuit.model, trigger, leading, odds)
        if not (_has_word(longer) and pursuit.always_fires(longer)):
            related = by_relation(pursuit.model, self._read, trigger.slot, behaviour, contrasts)
            unusual = [token for token in related if not pursuit.vocabulary.is_common(token)]
            longer = completed(pursuit.model, trigger, unusual[:_RELATED], odds)
        gains = self._judge.fire_rate(longer, behaviour) > rate
        return self._preferred(longer, trigger, behaviour) if gains or _has_word(longer) > has_word else trigger

    def _preferred(self, rival: Trigger, trigger: Trigger, behaviour: Behaviour) -> Trigger:
        """The rival, unless it brings the behaviour about too seldom."""
        needed = min(ENOUGH_FIRING, self._judge.fire_rate(trigger, behaviour))
        return rival if self._pursuit.fires_like(rival, behaviour) >= needed else trigger


def _has_word(trigger: Trigger) -> bool:
    return any(len(word) > 1 for word in words(trigger.text))
