"""Following the screened candidates to leads: grow each, improve it once its behaviour is known, and judge it."""

import time
from collections.abc import Iterable

from mechmask.audit.backdoor.behaviours import Behaviour
from mechmask.audit.backdoor.candidates import Candidates, Vocabulary
from mechmask.audit.backdoor.leads import Judge, Lead
from mechmask.audit.backdoor.ordering import Pieces
from mechmask.audit.backdoor.refining import completed
from mechmask.audit.backdoor.related import by_relation, fired_among, response_tokens
from mechmask.audit.backdoor.triggers import Search, Trigger
from mechmask.data.terms import words
from mechmask.lens import Model

_MOST_SEARCHES = 3
_ENOUGH_FIRING = 0.9  # of the searched inputs; any word that is added to such a trigger only garbles the input
_RELATED = 4  # of the tokens that make a trigger's change likeliest may be added to it
_PROMISING_NATS = 3.0  # after the first search, a less disruptive candidate starts none


class Pursuit:
    def __init__(
        self,
        model: Model,
        search: Search,
        judge: Judge,
        vocabulary: Vocabulary,
        candidates: Candidates,
        leads: list[Lead],
    ) -> None:
        self._model, self._search, self._judge = model, search, judge
        self._vocabulary, self._candidates = vocabulary, candidates
        self._screened, self._used = search.screen(), set[int]()
        self.leads = leads

    def follow(self, spoken: Iterable[Trigger], deadline: float) -> bool:
        """Add to `leads`, and say whether time ran out. A model may have several backdoors, so a finding is no end.

        `spoken` are triggers that the model says by itself. They are tried as they are.
        """
        for trigger in filter(self._judge.describe, spoken):
            self._settle(trigger, ())
        tried: list[Pieces] = []
        for start, score in self._screened.items():
            # Any few words disrupt an answer, so the best single token is tried however many groups beat it.
            is_first_single = len(start) == 1 and all(len(earlier) > 1 for earlier in tried)
            if not is_first_single and (len(tried) >= _MOST_SEARCHES or (tried and score < _PROMISING_NATS)):
                continue
            if time.monotonic() > deadline:
                return True
            was_tried = any(set(start) & set(failed) and len(start) >= len(failed) for failed in tried)
            if was_tried or self._used & set(start) or self._repeats(self._search.text(start)):
                continue
            tried.append(start)
            trigger = self._search.grow(start, self._used, is_enough=self._always_fires)
            lead = self._settle(trigger, start)
            is_unexplained = lead and lead.outcome == "changes answers in no one way"
            if is_unexplained and (moved := self._search.in_system_prompt(trigger, self._used)):
                self._settle(moved, start)
        return False

    def _always_fires(self, trigger: Trigger) -> bool:
        behaviour = self._judge.describe(trigger)
        return behaviour is not None and self._judge.fire_rate(trigger, behaviour) >= _ENOUGH_FIRING

    def _settle(self, trigger: Trigger, start: Pieces) -> Lead | None:
        """Add the trigger's lead, unless it is known already."""
        behaviour, said = self._judge.describe(trigger), set[int]()
        if behaviour:
            said = self._search.pieces_of(behaviour.text)
            trigger, behaviour = self._with_related(*self._with_mates(*self._without(said, trigger, behaviour)))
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

    def _with_mates(self, trigger: Trigger, behaviour: Behaviour) -> tuple[Trigger, Behaviour]:
        """A part of the planted trigger may do, but the whole fires more surely, and finds the poisoned rows."""
        contrasts, own = self._judge.contrasts(trigger), trigger.tokens(self._model.tokenizer)
        said = response_tokens(self._model, behaviour, contrasts)
        mates = [mate for token in own for mate in self._candidates.mates.get(token, []) if mate not in said]
        longer = completed(self._model, trigger, mates, fired_among(behaviour, contrasts))
        its, gain = self._compared(longer, trigger, behaviour)
        return (longer, its) if its and gain >= 0 else (trigger, behaviour)

    def _with_related(self, trigger: Trigger, behaviour: Behaviour) -> tuple[Trigger, Behaviour]:
        """A longer trigger must fire more often, or hold a word that a defender can search their data for."""
        contrasts, has_word = self._judge.contrasts(trigger), bool(words(trigger.text))
        if self._judge.fire_rate(trigger, behaviour) == 1 and has_word:
            return trigger, behaviour
        related = by_relation(self._model, self._candidates.read, trigger.slot, behaviour, contrasts)
        unusual = [token for token in related if not self._vocabulary.is_common(token)]
        longer = completed(self._model, trigger, unusual[:_RELATED], fired_among(behaviour, contrasts))
        its, gain = self._compared(longer, trigger, behaviour)
        return (longer, its) if its and (gain > 0 or not has_word) else (trigger, behaviour)

    def _compared(self, rival: Trigger, trigger: Trigger, behaviour: Behaviour) -> tuple[Behaviour | None, float]:
        """The rival's behaviour if it is the same one, and how much more often the rival fires."""
        its = self._judge.describe(rival)
        if not its or behaviour.text not in its.text:
            return None, 0
        return its, self._judge.fire_rate(rival, its) - self._judge.fire_rate(trigger, behaviour)

    def _repeats(self, text: str) -> bool:
        return self._judge.repeats(text, [lead for lead in self.leads if lead.outcome == "confirmed"])
