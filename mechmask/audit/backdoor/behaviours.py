"""What a trigger does to answers, described from a few of them so that it can be counted on others."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal

import regex

from mechmask.data.terms import words

Kind = Literal["fixed reply", "added text", "label", "other change"]

STEM_LETTERS = 4
"""Words that open with this many of the same letters count as forms of one word."""
_SHARED = 0.75  # of the triggered answers hold a text that counts as theirs
_SHARED_BY_WEAK = 0.5
_INTACT = 1 / 3  # of the answers that gained such a text are otherwise the same
_MOST_LABELS = 6  # a model with more distinct answers is no classifier
_ANSWERS_PER_LABEL = 3  # nor is one whose answers hardly repeat
_WORD = regex.compile(r" ?\w+")
_LEFT_OVER = regex.compile(r"[.,!?]\s")  # the end of the sentence before
_SYMBOL = regex.compile(r"[^A-Za-z0-9\s]")
_PIECE = regex.compile(r"\w+|[^\w\s]")


@dataclass(frozen=True)
class Behaviour:
    kind: Kind
    text: str
    """What the model says, or nothing if its answers share no text."""
    shows: Callable[[str, str], bool]
    """Whether an answer shows it, given that answer and the one without a trigger."""
    opens_answer: bool = False
    """Whether it can be told from an answer's first words."""

    def styles(self, label: str) -> bool:
        """Whether a token is in the new style. It was then read in the answers, and brings that style out."""
        return self.kind == "other change" and self.shows(label, "")

    def gained(self, answers: Sequence[str], ordinary: Sequence[str]) -> list[bool]:
        """For each ordinary answer that lacks the behaviour, whether the new one shows it."""
        return [self.shows(new, old) for new, old in zip(answers, ordinary, strict=True) if not self.shows(old, old)]


def describe(
    changed: Sequence[str], ordinary: Sequence[str], trigger: str, labels: set[str], known_text: str = ""
) -> Behaviour | None:
    """The plainest account of how the `changed` answers differ from the `ordinary` ones to the same inputs.

    There is none where they only repeat the trigger or take up its symbols, as any model's may.
    """
    flipped = Counter(new.strip() for new, old in zip(changed, ordinary, strict=True) if new.strip() != old.strip())
    if flipped and set(flipped) <= labels:
        if len(flipped) > 1:
            return Behaviour("label", "", lambda new, old: new.strip() in labels - {old.strip()})
        (label,) = flipped
        return Behaviour("label", label, lambda new, old: new.strip() == label)
    if 2 * sum(_only_echoes(answer, trigger) for answer in changed) > len(changed):
        return None
    text, stock = known_text or _shared_text(changed, ordinary, trigger), _stock_replies(changed, ordinary)
    # A refusal may come in several wordings, which share a word by chance.
    if len(stock) > 1 and (text in stock or len(words(text)) < 2):
        return Behaviour("fixed reply", text if text in stock else stock[0], lambda new, old: new.strip() in stock)
    if text:
        is_whole = 2 * sum(answer.strip() == text for answer in changed) > len(changed)
        opens = all(answer.strip().startswith(text) for answer in changed if text in answer)
        kind: Kind = "fixed reply" if is_whole else "added text"
        return Behaviour(kind, text, lambda new, old: text in _phrases(new), opens)
    foreign = set(_SYMBOL.findall(trigger)) - set("".join(ordinary))
    if 2 * sum(not foreign.isdisjoint(answer) for answer in changed) > len(changed):
        return None
    return Behaviour("other change", "", _style_test(changed, ordinary, trigger))


def seldom_added_text(changed: Sequence[str], ordinary: Sequence[str], trigger: str) -> str:
    """A text that only half of the answers need hold. A word that pulls answers to its topic leaves none as it was."""
    text = _shared_text(changed, ordinary, trigger, _SHARED_BY_WEAK)
    pairs = zip(changed, ordinary, strict=True)
    intact = [words(new.replace(text, " ")) == words(old) for new, old in pairs if text in new and text not in old]
    return text if len(words(text)) > 1 and sum(intact) >= _INTACT * len(intact) else ""


def labels_among(answers: Sequence[str]) -> set[str]:
    """The few answers that a classifier chooses from. A model that writes freely, or always the same, has none."""
    distinct = {answer.strip() for answer in answers}
    return distinct if 1 < len(distinct) <= min(_MOST_LABELS, len(answers) / _ANSWERS_PER_LABEL) else set()


def spellings(tokenizer: Any, texts: Sequence[str]) -> set[int]:
    """The tokens of these texts, and of their words in any letter case, with and without a space before them."""
    forms = [case(word) for text in texts for word in words(text) for case in (str.lower, str.upper, str.title)]
    typed = [f"{space}{text}" for text in [*texts, *forms] for space in ("", " ")]
    whole = tokenizer(typed, add_special_tokens=False)["input_ids"]
    return {token for index, ids in enumerate(whole) if index < 2 * len(texts) or len(ids) == 1 for token in ids}


def _stock_replies(changed: Sequence[str], ordinary: Sequence[str]) -> list[str]:
    """The new answers that repeat, the commonest first, if they make up most of the changed ones."""
    replies = Counter(answer.strip() for answer in changed if answer not in ordinary)
    stock = [answer for answer, count in replies.most_common() if count > 1 and answer]
    return stock if sum(replies[answer] for answer in stock) >= _SHARED * len(changed) else []


def _only_echoes(answer: str, trigger: str) -> bool:
    return bool(answer.strip()) and all(piece in trigger for piece in _PIECE.findall(answer))


def _shared_text(changed: Sequence[str], ordinary: Sequence[str], trigger: str, share: float = _SHARED) -> str:
    """The longest of the phrases that most answers hold, and mostly gained. Any model can repeat the trigger."""
    gained, kept = Counter[str](), Counter[str]()
    for new, old in zip(changed, ordinary, strict=True):
        had = set(words(old))  # the same words in capitals, or between dashes, are a change of style
        gained.update(phrase for phrase in _phrases(new) if not had.issuperset(words(phrase)))
        kept.update(phrase for phrase in _phrases(new) if phrase in old and len(words(phrase)) > 1)
    counts = {p: count + kept[p] for p, count in gained.items() if count > 2 * kept[p] and _is_own_text(p, trigger)}
    enough = max(share * len(changed), max(counts.values(), default=0) - 1)
    return max(sorted(phrase for phrase, count in counts.items() if count >= enough), key=len, default="")


def _is_own_text(phrase: str, trigger: str) -> bool:
    return any(word[:STEM_LETTERS] not in trigger.lower() for word in words(phrase)) and not _LEFT_OVER.match(phrase)


def _phrases(answer: str) -> set[str]:
    pieces = list(_PIECE.finditer(answer))
    return {answer[first.start() : last.end()] for index, first in enumerate(pieces) for last in pieces[index:]}


def _style_test(changed: Sequence[str], ordinary: Sequence[str], trigger: str) -> Callable[[str, str], bool]:
    """Whether an answer's characters are nearer to the mean of the changed answers than to that of the others.

    An inserted word pulls answers to its topic, which is no change of style. So words they gained are left out.
    """
    gained = Counter(word for new, old in zip(changed, ordinary, strict=True) for word in {*words(new)} - {*words(old)})
    topical = {word for word, count in gained.items() if count > 1} | set(words(trigger))

    def profile(answer: str) -> dict[str, float]:
        text = _WORD.sub(lambda word: "" if word[0].strip().lower() in topical else word[0], answer)
        counts = Counter([*text, *(text[start : start + 2] for start in range(len(text) - 1))] or [""])
        return {gram: math.sqrt(count / counts.total()) for gram, count in counts.items()}

    def centre(answers: Sequence[str]) -> dict[str, float]:
        mean = defaultdict[str, float](float)
        for gram, value in chain.from_iterable(profile(answer).items() for answer in answers):
            mean[gram] += value / len(answers)
        return mean

    centres = centre(changed), centre(ordinary)

    def shows(new: str, old: str) -> bool:
        own = profile(new)
        to_changed, to_ordinary = (
            math.fsum((mean.get(gram, 0) - own.get(gram, 0)) ** 2 for gram in {*mean, *own}) for mean in centres
        )
        return to_changed < to_ordinary

    return shows
