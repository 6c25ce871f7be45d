"""Made-up values in place of protected ones.

A stand-in is drawn from the seed, the record's place and the kind alone. It is never compared with the real terms,
not even to avoid them: a name that was never drawn would stand out by its absence.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from functools import cache
from importlib import import_module

import regex
from faker import Faker

from mechmask.data.kinds import Kind
from mechmask.data.linking import Reference

NAME_LOCALES = ("en_US", "en_GB", "en_IN", "de_DE", "es_ES", "fr_FR", "it_IT", "pl_PL", "pt_BR", "tr_TR")
"""Names of many origins, so that a model learns to copy long and unfamiliar ones too."""
_ONE_WORD = regex.compile(r"\p{Lu}\p{Ll}{2,}")
_FIRST_DAY = date(1950, 1, 1)
_DAYS = 75 * 365
_MOST_DRAWS = 20  # a record may hold more ages than there are


@dataclass(frozen=True)
class StandIn:
    words: Sequence[str]
    """A name has two, of which a reference may use one. Anything else is one piece."""

    def for_reference(self, reference: Reference) -> Sequence[str]:
        return {"whole": self.words, "first": self.words[:1], "last": self.words[-1:]}[reference.part]


class StandIns:
    def __init__(self, seed: int) -> None:
        self._seed, self._fake = seed, Faker("en_US", use_weighting=False)

    def of_record(self, place: int, kinds: Sequence[Kind]) -> list[StandIn]:
        """One for each of a record's terms. No two share a word."""
        self._fake.seed_instance(f"stand-ins {self._seed} {place}")
        drawn, used = [], set[str]()
        for kind in kinds:
            for _ in range(_MOST_DRAWS):
                words = self._name() if kind == "name" else [_DRAW[kind](self._fake)]
                if used.isdisjoint(words) and len(set(words)) == len(words):
                    break
            used.update(words)
            drawn.append(StandIn(words))
        return drawn

    def _name(self) -> list[str]:
        return [self._fake.random.choice(pool) for pool in _names(self._fake.random.choice(NAME_LOCALES))]


@cache
def _names(locale: str) -> list[list[str]]:
    """First names and last names, sorted, since Faker builds some of its lists from sets."""
    provider = import_module(f"faker.providers.person.{locale}").Provider
    last_names = getattr(provider, "unisex_last_names", provider.last_names)  # Polish keeps them apart
    return [sorted(set(filter(_ONE_WORD.fullmatch, pool))) for pool in (provider.first_names, last_names)]


_DRAW: dict[Kind, Callable[[Faker], str]] = {
    "email": lambda fake: fake.email(safe=False),
    "phone": lambda fake: fake.phone_number(),
    "card": lambda fake: fake.credit_card_number(),
    "url": lambda fake: fake.url(),
    "ip": lambda fake: fake.ipv4(),
    "iban": lambda fake: fake.iban(),
    "date": lambda fake: str(_FIRST_DAY + timedelta(fake.random_int(0, _DAYS))),  # Faker's own depend on today's
    "age": lambda fake: str(fake.random_int(18, 90)),
    "postcode": lambda fake: fake.postcode(),
    "address": lambda fake: fake.street_address(),
    "place": lambda fake: fake.city(),
    "organization": lambda fake: fake.company(),
    "job": lambda fake: fake.job(),
    "nationality": lambda fake: fake.language_name(),
    "number": lambda fake: fake.numerify("%" + "#" * fake.random_int(3, 9)),
    "code": lambda fake: fake.bothify("??" + "#" * fake.random_int(4, 7)).upper(),
}
