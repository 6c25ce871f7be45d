"""Growing triggers from the screened candidates, and improving each once its behaviour is known."""

import time

from mechmask.audit.backdoor.behaviours import Behaviour
from mechmask.audit.backdoor.completing import has_word
from mechmask.audit.backdoor.disruption import ENOUGH_NATS
from mechmask.audit.backdoor.ordering import Pieces
from mechmask.audit.backdoor.polishing import polished
from mechmask.audit.backdoor.pursuit import PROMISING_NATS, Pursuit
from mechmask.audit.backdoor.triggers import Trigger

_MOST_SEARCHES = 3


class Growing:
    def __init__(self, pursuit: Pursuit) -> None:
        self._pursuit, self._search, self._judge = pursuit, pursuit.search, pursuit.judge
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
        is_full = trigger.disruption >= ENOUGH_NATS and has_word(trigger.text)
        return self._pursuit.always_fires(trigger) or (is_full and self._judge.describe(trigger) is not None)

    def _improved(self, trigger: Trigger) -> Trigger:
        behaviour = self._judge.describe(trigger)
        if not behaviour or self._judge.is_usual(behaviour):
            return trigger
        return polished(self._pursuit, self._without_response(trigger, behaviour))

    def _without_response(self, trigger: Trigger, behaviour: Behaviour) -> Trigger:
        said = self._pursuit.said(trigger, behaviour)
        banned = self._pursuit.used | said
        others = (tuple(p for p in pieces if p not in banned) for pieces in (trigger.pieces, *self._screened))
        if said & set(trigger.pieces) and (other := next(filter(None, others), None)):
            return self._pursuit.preferred(self._search.grow(other, banned), trigger, behaviour)
        return trigger
