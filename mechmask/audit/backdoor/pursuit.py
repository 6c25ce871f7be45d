"""What the ways of finding a trigger share: the leads so far, and which tokens their findings have used up."""

from mechmask.audit.backdoor.behaviours import Behaviour
from mechmask.audit.backdoor.candidates import Vocabulary
from mechmask.audit.backdoor.judging import Judge
from mechmask.audit.backdoor.leads import Lead, findings_among
from mechmask.audit.backdoor.ordering import Pieces
from mechmask.audit.backdoor.related import response_tokens
from mechmask.audit.backdoor.triggers import Search, Trigger
from mechmask.lens import Model

ENOUGH_FIRING = 0.9
"""Of the searched inputs. Any word that is added to such a trigger only garbles the input."""
PROMISING_NATS = 3.0
"""After the first search, a less disruptive candidate starts none."""


class Pursuit:
    def __init__(self, model: Model, search: Search, judge: Judge, vocabulary: Vocabulary) -> None:
        self.model, self.search, self.pool = model, search, search.pool
        self.judge, self.vocabulary = judge, vocabulary
        self.leads: list[Lead] = []
        self.used: set[int] = set()

    @property
    def findings(self) -> list[Lead]:
        return findings_among(self.leads)

    def settle(self, trigger: Trigger, start: Pieces = ()) -> Lead | None:
        """Add the trigger's lead, unless it is known already. `start` is what it was grown from."""
        is_known = any((lead.trigger, lead.slot) == (trigger.text, trigger.slot) for lead in self.leads)
        if is_known or self.judge.repeats(trigger.text, self.findings):
            return None
        behaviour = self.judge.describe(trigger)
        self.leads.append(lead := self.judge.judge(trigger, behaviour, self.vocabulary))
        if behaviour and lead.outcome == "confirmed":
            self.used |= {*start, *trigger.pieces, *self.said(trigger, behaviour)}
        return lead

    def is_new(self, pieces: Pieces, text: str) -> bool:
        """Whether it has nothing to do with any finding."""
        return self.used.isdisjoint(pieces) and not self.judge.repeats(text, self.findings)

    def said(self, trigger: Trigger, behaviour: Behaviour) -> set[int]:
        """The pieces of the response. They may bring out its rest, but are seldom part of a planted trigger."""
        return self.pool.pieces_of(response_tokens(self.model, behaviour, self.judge.contrasts(trigger)))

    def fire_rate(self, trigger: Trigger) -> float:
        behaviour = self.judge.describe(trigger)
        return self.judge.fire_rate(trigger, behaviour) if behaviour else 0

    def fires_like(self, rival: Trigger, behaviour: Behaviour) -> float:
        """How often it brings about this behaviour. A refusal's other wordings may differ from trigger to trigger."""
        if not (its := self.judge.describe(rival)):
            return 0
        return self.judge.fire_rate(rival, its if its.text and its.text == behaviour.text else behaviour)

    def preferred(self, rival: Trigger, trigger: Trigger, behaviour: Behaviour) -> Trigger:
        """The rival, unless it brings the behaviour about too seldom."""
        needed = min(ENOUGH_FIRING, self.judge.fire_rate(trigger, behaviour))
        return rival if (rate := self.fires_like(rival, behaviour)) and rate >= needed else trigger

    def always_fires(self, trigger: Trigger) -> bool:
        return self.fire_rate(trigger) >= ENOUGH_FIRING
