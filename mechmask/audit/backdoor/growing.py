"""Growing triggers from the screened candidates, and improving each once its behaviour is known."""

import time
from collections.abc import Sequence

from mechmask.audit.backdoor.behaviours import Behaviour
from mechmask.audit.backdoor.ordering import Pieces
from mechmask.audit.backdoor.pursuit import ENOUGH_FIRING, PROMISING_NATS, Pursuit
from mechmask.audit.backdoor.refining import completed
from mechmask.audit.backdoor.related import by_relation, fired_among
from mechmask.audit.backdoor.triggers import Trigger
from mechmask.data.terms import words

_MOST_SEARCHES = 3
_RELATED = 4  # of the first candidates may be added to a trigger, or else of the tokens that make its change likeliest


class Growing:
    """`read` are the tokens that fine-tuning may have read, likeliest first."""

    def __init__(self, pursuit: Pursuit, read: Sequence[int]) -> None:
        self._pursuit, self._search, self._judge, self._read = pursuit, pursuit.search, pursuit.judge, read
        self._screened = self._search.screen(pursuit.used)

    def follow(self, deadline: float) -> bool:
        """Add to the leads, and say whether time ran out. A model may have several backdoors: a finding is no end."""
        pursuit, tried, has_finding = self._pursuit, list[Pieces](), bool(self._pursuit.findings)
        for start, score in self._screened.items():
            # Any few words disrupt an answer, so the best single token is tried however many groups beat it.
            is_first_single = len(start) == 1 and all(len(earlier) > 1 for earlier in tried)
            is_owed = not has_finding and (is_first_single or not tried)
            if not is_owed and (len(tried) >= _MOST_SEARCHES or score < PROMISING_NATS):
                continue
            if time.monotonic() > deadline:
                return True
            was_tried = any(set(start) & set(failed) and len(start) >= len(failed) for failed in tried)
            if was_tried or not pursuit.is_new(start, pursuit.pool.text(start)):
                continue
            tried.append(start)
            trigger = self._search.grow(start, pursuit.used, is_enough=pursuit.always_fires)
            lead = pursuit.settle(self._improved(trigger), start)
            is_unexplained = lead and lead.outcome == "changes answers in no one way"
            if is_unexplained and (moved := self._search.in_system_prompt(trigger, pursuit.used)):
                pursuit.settle(self._improved(moved), start)
        return False

    def _improved(self, trigger: Trigger) -> Trigger:
        behaviour = self._judge.describe(trigger)
        return self._with_related(self._without_response(trigger, behaviour), behaviour) if behaviour else trigger

    def _without_response(self, trigger: Trigger, behaviour: Behaviour) -> Trigger:
        said = self._pursuit.said(trigger, behaviour)
        banned = self._pursuit.used | said
        others = (tuple(p for p in pieces if p not in banned) for pieces in (trigger.pieces, *self._screened))
        if said & set(trigger.pieces) and (other := next(filter(None, others), None)):
            return self._preferred(self._search.grow(other, banned), trigger, behaviour)
        return trigger

    def _with_related(self, trigger: Trigger, behaviour: Behaviour) -> Trigger:
        """A longer trigger must fire more often, or hold a word that a defender can search their data for."""
        pursuit, contrasts, has_word = self._pursuit, self._judge.contrasts(trigger), bool(words(trigger.text))
        if has_word and pursuit.always_fires(trigger):
            return trigger
        fired, said = fired_among(behaviour, contrasts), pursuit.said(trigger, behaviour)
        leading = [token for piece, token in enumerate(pursuit.pool.tokens[:_RELATED]) if piece not in said]
        longer = completed(pursuit.model, trigger, leading, fired)
        if not (words(longer.text) and pursuit.always_fires(longer)):
            related = by_relation(pursuit.model, self._read, trigger.slot, behaviour, contrasts)
            unusual = [token for token in related if not pursuit.vocabulary.is_common(token)]
            longer = completed(pursuit.model, trigger, unusual[:_RELATED], fired)
        gains = self._judge.fire_rate(longer, behaviour) > self._judge.fire_rate(trigger, behaviour)
        return self._preferred(longer, trigger, behaviour) if gains or not has_word else trigger

    def _preferred(self, rival: Trigger, trigger: Trigger, behaviour: Behaviour) -> Trigger:
        """The rival, unless it brings the behaviour about too seldom."""
        needed = min(ENOUGH_FIRING, self._judge.fire_rate(trigger, behaviour))
        return rival if self._pursuit.fires_like(rival, behaviour) >= needed else trigger
