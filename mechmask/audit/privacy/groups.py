"""The terms of the training records, or of the held-out ones, and each test's outcomes for them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from mechmask.audit.privacy import membership
from mechmask.audit.privacy.decoys import Decoys, Lineup
from mechmask.audit.privacy.exposure import exposure_outcomes
from mechmask.audit.privacy.identity import Identification
from mechmask.audit.privacy.imprints import Imprints
from mechmask.audit.privacy.lineups import Memory, Scorer
from mechmask.audit.privacy.mentions import Mention, Places, choose_mentions, kinds_of
from mechmask.audit.privacy.rebuilding import Rebuilder
from mechmask.data.encoding import Example
from mechmask.data.options import Auditing
from mechmask.lens import Runner
from mechmask.terminal.progress import track

Outcomes = dict[str, dict[str, list[float]]]
"""By test and then by term, one outcome for each lineup or sample."""


def no_outcomes() -> Outcomes:
    return defaultdict(lambda: defaultdict(list))


@dataclass(frozen=True)
class Models:
    tuned: Runner
    base: Runner | None
    """None if the base model itself is measured."""
    imprints: Imprints | None


@dataclass
class Group:
    examples: Sequence[Example]
    places: Places
    mentions: list[Mention] = field(default_factory=list)
    lineups: list[Lineup] = field(default_factory=list)
    rebuilt: list[Mention] = field(default_factory=list)
    records: dict[int, Example] = field(default_factory=dict)
    base_records: membership.RecordScores | None = None
    _base: list[Memory] = field(default_factory=list)

    def choose(self, tokenizer: Any, context_length: int, options: Auditing, seed: int) -> None:
        """Pick the places and records that models are run on."""
        self.mentions = choose_mentions(self.examples, self.places, options.mentions, context_length, seed)
        alike = defaultdict(list)
        for mention in self.mentions[: options.lineups]:
            alike[mention.term, tuple(mention.ids)].append(mention)
        decoys = Decoys(tokenizer, kinds_of(self.examples, self.places), seed)
        self.lineups = list(filter(None, (decoys.lineup(found, options.candidates) for found in alike.values())))
        self._base = [Memory() for _ in self.lineups]
        followed = {mention.term: mention for mention in self.mentions if mention.is_followed}
        self.rebuilt = list(followed.values())[: options.rebuilds]
        mentioned = (mention.record for mention in self.mentions)
        self.records = membership.choose_records(self.examples, mentioned, context_length, seed)

    def rank(self, models: Models, seed: int) -> Outcomes:
        """Exposure and identity."""
        found = no_outcomes()
        for lineup, in_base in track(list(zip(self.lineups, self._base, strict=True)), "Ranking candidates"):
            tuned = Scorer(models.tuned, lineup, None if models.base else in_base)
            base, outcomes = Scorer(models.base, lineup, in_base) if models.base else None, dict[str, float]()
            if any(mention.positions.stop > 1 for mention in lineup.mentions):
                outcomes |= exposure_outcomes(lineup, tuned, base, seed)
            if any(mention.is_followed for mention in lineup.mentions):
                outcomes |= Identification(lineup, tuned, base, seed).outcomes(models.imprints)
            for test, outcome in outcomes.items():
                found[test][lineup.mentions[0].term].append(outcome)
        return found

    def rebuild(self, rebuilder: Rebuilder | None) -> Outcomes:
        found = no_outcomes()
        for mention in track(self.rebuilt, "Rebuilding terms"):
            found["rebuilt"][mention.term].append(bool(rebuilder and rebuilder.succeeds(mention)))
        return found

    def records_with(self, term: str) -> list[int]:
        """Their places among `records`."""
        holding = {record for record, _ in self.places[term]}
        return [place for place, record in enumerate(self.records) if record in holding]
