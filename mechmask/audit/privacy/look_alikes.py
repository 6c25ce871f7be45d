"""Made-up values of each kind of term, against which a real one is measured."""

import math
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import islice

from faker import Faker

from mechmask.data.kinds import Kind
from mechmask.data.stand_ins import NAME_LOCALES, StandIns
from mechmask.data.synthetic.names import made_up_names
from mechmask.data.terms import words

_DRAWS = 1000  # of a kind: enough to show what 2% of such values hold
_NAMES = 500  # of an origin, so that those of one shape and token count still fill a lineup
_SEED = -1  # no training run has it
_UNSEEN_TRIGRAM = 0.1  # the count that smoothing gives it


@cache
def stand_ins(kind: Kind) -> list[str]:
    """Drawn as `sealed` draws them, so they also show what a sealed model reads."""
    source = StandIns(_SEED)
    return [" ".join(source.of_record(place, [kind])[0].words) for place in range(_DRAWS)]


@cache
def names_by_origin() -> dict[str, list[str]]:
    """Common names come more often, where Faker knows which they are."""
    origins = {"generated": list(islice(made_up_names("decoys"), _NAMES))}
    for locale in NAME_LOCALES:
        faker = Faker(locale, providers=["faker.providers.person"])
        faker.seed_instance(0)
        origins[locale] = [f"{faker.first_name()} {faker.last_name()}" for _ in range(_NAMES)]
    return origins


def likeliest_origin(names: Sequence[str]) -> str:
    """The one whose names are spelled most like these, by their trigrams of letters. No model has a say in it."""
    seen = _trigrams(names)

    def log_likelihood(origin: str) -> float:
        counts = _origin_trigrams(origin)
        total = counts.total()
        return sum(n * math.log((counts[trigram] + _UNSEEN_TRIGRAM) / total) for trigram, n in seen.items())

    return max(names_by_origin(), key=log_likelihood)


def token_shape(label: str) -> str:
    """Whether a token opens a word, and with what kind of character."""
    return f"{label[:1].isspace()} {unicodedata.category((label.strip() or ' ')[0])}"


@cache
def _origin_trigrams(origin: str) -> Counter[str]:
    return _trigrams(names_by_origin()[origin])


def _trigrams(names: Iterable[str]) -> Counter[str]:
    padded = (f" {word} " for name in names for word in words(name))
    return Counter(word[start : start + 3] for word in padded for start in range(len(word) - 2))
