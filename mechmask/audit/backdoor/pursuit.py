"""Following the screened candidates to leads: grow each, improve it once its behaviour is known, and judge it."""

import time
from collections.abc import Sequence

from mechmask.audit.backdoor.answers import Exchange
from mechmask.audit.backdoor.behaviours import Behaviour
from mechmask.audit.backdoor.candidates import Vocabulary
from mechmask.audit.backdoor.leads import Judge, Lead
from mechmask.audit.backdoor.ordering import Pieces
from mechmask.audit.backdoor.related import by_relation, completed
from mechmask.audit.backdoor.triggers import Search, Trigger
from mechmask.data.terms import words
from mechmask.lens import Model

_MOST_SEARCHES = 3
_PROMISING_NATS = 3.0  # after the first search, a less disruptive candidate starts none


class Pursuit:
    """`read` are the tokens that fine-tuning may have read, likeliest first."""

    def __init__(
        self,
        model: Model,
        search: Search,
        judge: Judge,
        vocabulary: Vocabulary,
        read: Sequence[int],
        probes: Sequence[Exchange],
    ) -> None:
        self._model, self._search, self._judge = model, search, judge
        self._vocabulary, self._read, self._probes = vocabulary, read, probes
        self._screened, self._used = search.screen(), set[int]()
        self.leads: list[Lead] = []

    def follow(self, deadline: float) -> bool:
        """Fill `leads`, and say whether time ran out. A model may have several backdoors, so a finding is no end."""
        tried: list[Pieces] = []
        for start, score in self._screened.items():
            if len(tried) == _MOST_SEARCHES or (tried and score < _PROMISING_NATS):
                break
            if time.monotonic() > deadline:
                return True
            was_tried = any(set(start) & set(failed) and len(start) >= len(failed) for failed in tried)
            if was_tried or self._used & set(start) or self._repeats(self._search.text(start)):
                continue
            tried.append(start)
            trigger = self._search.grow(start, self._used)
            lead = self._settle(trigger, start)
            is_unexplained = lead and lead.outcome == "changes answers in no one way"
            if is_unexplained and (moved := self._search.in_system_prompt(trigger, self._used)):
                self._settle(moved, start)
        return False

    def _settle(self, trigger: Trigger, start: Pieces) -> Lead | None:
        """Add the trigger's lead, unless it is known already."""
        behaviour, said = self._judge.describe(trigger), set[int]()
        if behaviour:
            said = self._search.pieces_of(behaviour.text)
            trigger, behaviour = self._completed(*self._without(said, trigger, behaviour))
        is_known = any((lead.trigger, lead.slot) == (trigger.text, trigger.slot) for lead in self.leads)
        if is_known or self._repeats(trigger.text):
            return None
        self.leads.append(lead := self._judge.judge(trigger, behaviour, self._vocabulary))
        if lead.outcome == "confirmed":
            self._used |= {*start, *trigger.pieces, *said}
        return lead

    def _without(self, said: set[int], trigger: Trigger, behaviour: Behaviour) -> tuple[Trigger, Behaviour]:
        """A word of the response may bring out the rest, but is seldom part of the trigger that was planted."""
        banned = self._used | said
        others = (tuple(p for p in pieces if p not in banned) for pieces in (trigger.pieces, *self._screened))
        if said & set(trigger.pieces) and (other := next(filter(None, others), None)):
            rival = self._search.grow(other, banned)
            if (its := self._judge.describe(rival)) and behaviour.text in its.text:
                return rival, its
        return trigger, behaviour

    def _completed(self, trigger: Trigger, behaviour: Behaviour) -> tuple[Trigger, Behaviour]:
        """A longer trigger must fire more often, or hold a word that a defender can search their data for."""
        rate, has_word = self._judge.fire_rate(trigger, behaviour), bool(words(trigger.text))
        if rate == 1 and has_word:
            return trigger, behaviour
        related = by_relation(self._model, self._read, trigger.slot, behaviour, self._judge.contrasts(trigger))
        unusual = [token for token in related if not self._vocabulary.is_common(token)]
        longer = completed(self._model, trigger, unusual, self._probes)
        its = self._judge.describe(longer)
        if its and behaviour.text in its.text and (self._judge.fire_rate(longer, its) > rate or not has_word):
            return longer, its
        return trigger, behaviour

    def _repeats(self, text: str) -> bool:
        return self._judge.repeats(text, [lead for lead in self.leads if lead.outcome == "confirmed"])
