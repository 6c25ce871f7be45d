"""Which protected spans of one record refer to the same thing.

1. Occurrences that overlap become one.
2. A name's part belongs to the fuller name that stood last before it, or else first after it, or else to a listed one.
3. Parts of one name that follow each other, as in "van der Berg", become one.

What comes out holds no letter of any term, nor how many words a name has.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

import regex

from mechmask.data.encoding import Example
from mechmask.data.kinds import Kind, kind_of_text
from mechmask.data.names import name_words
from mechmask.data.spans import Occurrence, spans_of
from mechmask.data.terms import fold

Part = Literal["whole", "first", "last"]
Words = tuple[str, ...]

_INSIDE_NAME = regex.compile(r"[\s\p{Pd}·・]*")
_NOT_DIGIT = regex.compile(r"\D")


class Reference(NamedTuple):
    start: int
    end: int
    kind: Kind
    referent: int
    """The record's terms are numbered from 0, in the order in which they first appear."""
    part: Part


def references(example: Example) -> list[Reference]:
    """In reading order. Together they cover every protected character."""
    found = _disjoint(example)
    kinds = [occurrence.kind or kind_of_text(occurrence.term) for occurrence in found]
    words = [_words(occurrence.term, kind) for occurrence, kind in zip(found, kinds, strict=True)]
    names = [index for index, kind in enumerate(kinds) if kind == "name"]
    full = dict(zip(names, _full_names([found[i] for i in names], [words[i] for i in names]), strict=True))

    referents: dict[Words, tuple[Kind, int]] = {}
    linked: list[Reference] = []
    held: Words = ()
    for index, occurrence in enumerate(found):
        whole, start = full.get(index, words[index]), occurrence.start
        kind, referent = referents.setdefault(whole, (kinds[index], len(referents)))
        continues = (
            linked
            and linked[-1].referent == referent
            and whole.index(held[-1]) < whole.index(words[index][0])
            and _INSIDE_NAME.fullmatch(example.text, linked[-1].end, start)
        )
        start, held = (linked.pop().start, held + words[index]) if continues else (start, words[index])
        linked.append(Reference(start, occurrence.end, kind, referent, _part(held, whole)))
    return linked


def _disjoint(example: Example) -> list[Occurrence]:
    """`example.spans` have the last word: one that no occurrence accounts for is a term of its own."""
    known = set(spans_of(example.occurrences))
    given = [Occurrence(*span, example.text[slice(*span)], "") for span in example.spans if span not in known]
    found: list[Occurrence] = []
    for occurrence in sorted([*example.occurrences, *given], key=_outermost_first):
        if not found or occurrence.start >= found[-1].end:
            found.append(occurrence)
        elif occurrence.end > found[-1].end:
            text = example.text[found[-1].start : occurrence.end]
            found[-1] = found[-1]._replace(end=occurrence.end, term=text, part_of=())
    return found


def _outermost_first(occurrence: Occurrence) -> tuple[int, int, bool, str]:
    """Among equals, one of a known kind leads, and a card before the phone number that it also resembles."""
    return occurrence.start, -occurrence.end, occurrence.kind is None, occurrence.kind or ""


def _words(term: str, kind: Kind) -> Words:
    """What two spellings of one term share."""
    if kind == "name" and (words := tuple(map(fold, name_words(term)))):
        return words
    if kind in ("number", "phone", "card") and (digits := _NOT_DIGIT.sub("", term)):
        return (digits,)
    return (fold(term),)


def _full_names(found: Sequence[Occurrence], words: Sequence[Words]) -> list[Words]:
    holders: dict[str, list[Words]] = defaultdict(list)
    for name in dict.fromkeys(words):
        for word in name:
            holders[word].append(name)

    def containing(name: Words) -> list[Words]:
        rarest = min((holders[word] for word in name), key=len)
        return [other for other in rarest if set(name) <= set(other)]

    fullest = {name for name in set(words) if not any(set(name) < set(other) for other in containing(name))}
    last_seen: dict[Words, int] = {}
    full = []
    for index, (occurrence, name) in enumerate(zip(found, words, strict=True)):
        candidates = [other for other in containing(name) if other in fullest]
        chosen = max(candidates, key=lambda other: last_seen.get(other, -1))
        if chosen == name and occurrence.part_of:
            listed = [other for term in occurrence.part_of if set(name) <= set(other := _words(term, "name"))]
            chosen = max(listed, key=lambda other: sum(word in holders for word in other), default=name)
        last_seen[chosen] = index
        full.append(chosen)
    return full


def _part(held: Words, whole: Words) -> Part:
    if whole[0] not in held:
        return "last"
    return "whole" if held == whole or (whole[-1] in held and len(held) > 1) else "first"
