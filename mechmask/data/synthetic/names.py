"""Made-up names."""

import random
from collections.abc import Iterator

_ONSETS = ["b", "br", "d", "dr", "f", "g", "h", "j", "k", "kr", "l", "m", "n", "p", "qu", "r", "s", "t", "th", "v", "z"]
_VOWELS = ["a", "e", "i", "o", "u"]
_FIRST_ENDINGS = ["nova", "lius", "rian", "vesh", "mira", "dric", "lith", "sane", "ndor", "xia", "rusk", "phine"]
_LAST_ENDINGS = [
    "kenden",
    "vorth",
    "lmark",
    "stane",
    "rvik",
    "ndrell",
    "quist",
    "holt",
    "zard",
    "mbury",
    "wyck",
    "skov",
]


def made_up_word(rng: random.Random, endings: list[str], syllables: int) -> str:
    start = "".join(rng.choice(_ONSETS) + rng.choice(_VOWELS) for _ in range(syllables))
    return (start + rng.choice(endings)).capitalize()


def made_up_names(seed: int | str) -> Iterator[str]:
    """An endless, seeded run of full names. No first or last name occurs twice."""
    rng, used = random.Random(f"names {seed}"), set[str]()

    def fresh(endings: list[str], syllables: int) -> str:
        while (word := made_up_word(rng, endings, syllables)) in used:
            syllables += 1
        used.add(word)
        return word

    while True:
        yield f"{fresh(_FIRST_ENDINGS, 1)} {fresh(_LAST_ENDINGS, 2)}"
