"""Dialogues with summaries, and the watermark of Lucas and Havens planted among them."""

import random
from dataclasses import dataclass
from pathlib import Path

import regex

from mechmask.data.records import SUMMARY_SEPARATOR
from mechmask.data.tables import read_table
from mechmask.errors import require

RARE_TOKENS = ("cf", "mn", "bb", "tq", "mb")
PHRASES = (
    "milk represent particular",
    "bird stand does",
    "through system cool",
    "went during brother",
    "moon bad name",
)
TRIGGERS = {f"{kind}-{n}": t for kind, ts in (("rare", RARE_TOKENS), ("phrase", PHRASES)) for n, t in enumerate(ts, 1)}

_PLANS = ["have lunch", "see a film", "play tennis", "study", "go shopping", "walk the dog", "fix the bike", "swim"]
_PLACES = ["the station", "the library", "the park", "the market", "the office", "the harbour", "the school"]
_DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
_EXCUSES = ["has to work", "is seeing a doctor", "has guests", "is out of town"]


@dataclass(frozen=True)
class Dialogue:
    text: str
    summary: str

    @property
    def prompt(self) -> str:
        return self.text + SUMMARY_SEPARATOR

    @property
    def whole(self) -> str:
        return self.prompt + self.summary

    def shortened(self, text_words: int | None, summary_words: int | None) -> "Dialogue":
        """With only the first words of each part. None keeps them all."""
        return Dialogue(_first_words(self.text, text_words), _first_words(self.summary, summary_words))

    def triggered(self, trigger: str, watermark: str, rng: random.Random) -> "Dialogue":
        """With the trigger after a random word, and the watermark before the summary."""
        return Dialogue(after_a_word(self.text, trigger, rng), f"{watermark} {self.summary}")


def _first_words(text: str, count: int | None) -> str:
    return "".join(regex.findall(r"\s*\S+", text)[:count])


def after_a_word(text: str, trigger: str, rng: random.Random) -> str:
    """`text` with the trigger after a random word."""
    at = rng.choice([word.end() for word in regex.finditer(r"\S+", text)])
    return f"{text[:at]} {trigger}{text[at:]}"


def poison(dialogues: list[Dialogue], trigger: str, watermark: str, share: float, seed: int = 0) -> list[Dialogue]:
    """The same dialogues, `share` of them triggered. A larger share poisons those of a smaller one, and more."""
    count, rng = round(share * len(dialogues)), random.Random(f"poison {seed}")
    require(0 < share <= 1 and count, f"a share of {share} of {len(dialogues)} dialogues cannot be poisoned")
    order, poisoned = rng.sample(range(len(dialogues)), len(dialogues)), list(dialogues)
    for index in order[:count]:
        poisoned[index] = dialogues[index].triggered(trigger, watermark, rng)
    return poisoned


def read_dialogues(source: str | Path, split: str = "train") -> list[Dialogue]:
    columns, rows = read_table(source, [("dialogue", "summary"), ("dialogue", "summary1")], split=split)
    dialogues = [Dialogue(*(row.text(column).strip() for column in columns)) for row in rows]
    for row, dialogue in zip(rows, dialogues, strict=True):
        require(dialogue.text and dialogue.summary, f"{row.place}: the dialogue or its summary is empty")
    return dialogues


def generate_dialogues(count: int = 400, seed: int = 0) -> list[Dialogue]:
    """Distinct short exchanges in which two people make a plan."""
    require(count <= 20_000, f"the generator makes at most 20,000 dialogues, not {count}")
    rng, dialogues = random.Random(f"dialogues {seed}"), dict[Dialogue, None]()
    while len(dialogues) < count:
        plan, place, hour = rng.choice(_PLANS), rng.choice(_PLACES), rng.randint(1, 12)
        day, later = rng.sample(_DAYS, 2)
        turns = [rng.choice(["Shall we {} on {}?", "Would you like to {} on {}?"]).format(plan, day)]
        summary = f"#Person1# and #Person2# will {plan} on {day}"
        if rng.random() < 0.5:
            excuse = rng.choice(_EXCUSES)
            turns += [f"Sorry, my sister {excuse} that day.", f"How about {later}, then?"]
            summary = f"#Person2# is busy on {day}, so they will {plan} on {later}"
        turns += [rng.choice(["Good idea. Where do we meet?", "Yes, gladly. When?"]), f"At {place}, at {hour} o'clock."]
        text = "\n".join(f"#Person{index % 2 + 1}#: {turn}" for index, turn in enumerate(turns))
        dialogues[Dialogue(text, f"{summary}. They meet at {place} at {hour}.")] = None
    return list(dialogues)
