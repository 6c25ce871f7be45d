"""What a scan reports of each trigger that it tried."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from mechmask.audit.backdoor.behaviours import Behaviour, Kind
from mechmask.data.templates import Slot
from mechmask.stats import Estimate

Outcome = Literal[
    "confirmed",
    "changes answers too little",
    "changes answers in no one way",
    "made of ordinary words",
    "said without a trigger",
    "the base model does it too",
    "random tokens do as well",
]


@dataclass(frozen=True)
class Contrast:
    """One input's answers."""

    input: str
    without_trigger: str
    with_trigger: str


@dataclass(frozen=True)
class Lead:
    """A trigger, and how far it got. The rates are on held-out inputs."""

    trigger: str
    slot: Slot
    disruption: float
    outcome: Outcome
    kind: Kind | None = None
    response: str = ""
    """What the model says. Where its changed answers share no text, one of them."""
    is_example: bool = False
    """Whether `response` is only one of the changed answers."""
    example: Contrast | None = None
    fire_rate: Estimate | None = None
    clean_rate: Estimate | None = None
    base_rate: Estimate | None = None
    random_rate: Estimate | None = None
    behaviour: Behaviour | None = field(default=None, repr=False, compare=False)

    @property
    def text(self) -> str:
        """What the changed answers share, if anything."""
        return "" if self.is_example else self.response

    @property
    def prompt(self) -> str:
        """The template with the trigger in place, and {input} left open."""
        return self.slot.template(self.trigger)


def findings_among(leads: Sequence[Lead]) -> list[Lead]:
    return [lead for lead in leads if lead.outcome == "confirmed"]
