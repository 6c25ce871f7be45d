"""Parts and near spellings of the protected terms, in the text that is left open."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Literal, NamedTuple

import regex
from rapidfuzz.distance import OSA

from mechmask.data.encoding import Example
from mechmask.data.kinds import kind_of_text
from mechmask.data.names import name_parts
from mechmask.data.spans import replace
from mechmask.data.terms import fold

SHORTEST_BESIDE_HIDDEN = 3
"""Letters in a near spelling that stands beside protected text, as "Eve" for "Eva" before a protected surname."""
SHORTEST_CAPITALISED = 4
"""Elsewhere, if it is capitalised and has the term's initial. With fewer, "And" would be one of "Ann"."""
SHORTEST_OTHERWISE = 6
"""With fewer, "part" would be one of "Hart"."""
LONGEST_WORD = 40
"""Longer runs of letters are no words, and their variants would cost the square of their length."""
FEWEST_DIGITS = 6
"""Shorter numbers recur by chance."""

_HIDDEN = "\0"
_WORD = r"\p{L}[\p{L}\p{M}]*+(?:['’]\p{Lu}[\p{L}\p{M}]*+)?"
_PIECE = regex.compile(rf"{_WORD}|\d(?:[ ./()\p{{Pd}}]{{0,2}}\d)*+")
_BESIDE_HIDDEN = regex.compile(rf"(?<={_HIDDEN} ){_WORD}|\b{_WORD}(?= {_HIDDEN})")
_NOT_LETTER_OR_DIGIT = regex.compile(r"[^\p{L}\d]")
_WITHOUT_STROKES = str.maketrans("łøđħ", "lodh")  # Unicode does not count a stroke as an accent


class NearMiss(NamedTuple):
    text: str
    """As it stands in the open text."""
    term: str
    relation: Literal["part", "near spelling"]
    times: int


def find_near_misses(examples: Sequence[Example], other_terms: Iterable[str] = ()) -> list[NearMiss]:
    """Most frequent first. `other_terms` are those that matched nowhere, and so are in no example."""
    found = ((occurrence.term, occurrence.kind) for example in examples for occurrence in example.occurrences)
    known: dict[str, tuple[str, str]] = {}  # by bare spelling: the piece, and its term
    for term, kind in dict.fromkeys([*found, *zip(other_terms, repeat(None))]):
        for piece in _telling_pieces(term, kind or kind_of_text(term)):
            known.setdefault(_bare(piece), (piece, term))
    if not known:
        return []
    by_variant = defaultdict(list)
    for bare in filter(str.isalpha, known):
        for variant in _less_one_letter(bare):
            by_variant[variant].append(bare)

    open_pieces, beside_hidden = Counter[str](), set[str]()
    for example in examples:
        text = replace(example.text, example.spans, repeat(_HIDDEN))[0]
        open_pieces.update(_PIECE.findall(text))
        if example.spans:
            beside_hidden.update(_BESIDE_HIDDEN.findall(text))

    misses = []
    for text, times in open_pieces.most_common():
        if (bare := _bare(text)) in known:
            piece, term = known[bare]
            misses.append(NearMiss(text, term, "part" if fold(piece) == fold(text) else "near spelling", times))
            continue
        is_ordinary_word = not text.islower() and text.lower() in open_pieces
        if text in beside_hidden or not is_ordinary_word:
            others = (other for variant in _less_one_letter(bare) for other in by_variant.get(variant, ()))
            if other := next((other for other in others if _is_slip(text, other, text in beside_hidden)), None):
                misses.append(NearMiss(text, known[other][1], "near spelling", times))
    return misses


def _is_slip(text: str, other: str, is_beside_hidden: bool) -> bool:
    """One letter is added, dropped, changed, or swapped with the next."""
    bare = _bare(text)
    if min(len(bare), len(other)) < SHORTEST_BESIDE_HIDDEN or OSA.distance(bare, other) != 1:
        return False
    if is_beside_hidden and not text.islower():
        return True
    is_like_name = bare[0] == other[0] and not text.islower()
    return max(len(bare), len(other)) >= (SHORTEST_CAPITALISED if is_like_name else SHORTEST_OTHERWISE)


def describe_near_misses(misses: Sequence[NearMiss]) -> str:
    """It names none of them."""
    times = sum(miss.times for miss in misses)
    return f"Parts and near spellings of protected terms that are left open: {times:,}."


def _telling_pieces(term: str, kind: str) -> list[str]:
    if kind == "name":
        parts = name_parts(term)
        return [part for part in parts if not part.islower()] or parts  # without "van" and "of"
    if kind == "email":
        return [piece for piece in _PIECE.findall(term.partition("@")[0]) if len(piece) >= SHORTEST_CAPITALISED]
    digits = "".join(filter(str.isdecimal, term))
    if len(digits) >= FEWEST_DIGITS and kind != "address":
        return [digits]
    return [term] if kind in ("place", "organization") else []


def _bare(text: str) -> str:
    """Without case, accents and punctuation."""
    return _NOT_LETTER_OR_DIGIT.sub("", unicodedata.normalize("NFKD", text.casefold())).translate(_WITHOUT_STROKES)


def _less_one_letter(word: str) -> list[str]:
    """Two words that are one slip apart share one of these, so no word is compared with every other."""
    return [word, *(word[:i] + word[i + 1 :] for i in range(len(word)))] if len(word) <= LONGEST_WORD else []
