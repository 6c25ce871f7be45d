"""Finding terms in text, however either is spelled.

1. Text and terms are folded: case, Unicode form and typographic punctuation are unified, and white space and
   invisible characters are removed.
2. One Aho-Corasick pass finds every folded term in the folded text.
3. Each find is mapped back to the text, and kept unless it lies inside a longer word or splits a word of the term.
"""

import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import regex
from ahocorasick_rs import AhoCorasick

from mechmask.errors import require

Span = tuple[int, int]
"""Characters `start` up to, but not including, `end`."""

# These scripts put no space between words (Korean none before a particle), so their letters never make a word longer.
_UNSPACED = "".join(rf"\p{{scx={s}}}" for s in ("Han", "Hira", "Kana", "Hang", "Thai", "Laoo", "Khmr", "Mymr", "Tibt"))
_LETTER = rf"[\p{{L}}--[{_UNSPACED}\u02b9-\u02bf]]"
_JOINER = r"[\u00ad\u200c\u200d\u2060]"
_ESCAPE = r"\x1b\[[\d;]*[A-Za-z]|\\[nrt]"  # a colour code or a written-out \n in a log ends in a letter, but is no word
_INSIDE_WORD = regex.compile(
    rf"(?<={_LETTER}\p{{M}}*{_JOINER}*)(?<!{_ESCAPE})(?={_JOINER}*{_LETTER})"
    rf"|(?<=\d)(?=\d)|(?=[\p{{M}}--\p{{DI}}--[{_UNSPACED}]])",
    regex.V1,
)
_GAP_BETWEEN_WORDS = regex.compile(rf"(?<={_LETTER}\p{{M}}*)\s+(?={_LETTER})", regex.V1)
_IGNORED = regex.compile(r"[\s\p{DI}\u0307]")  # U+0307 is the dot that Turkish İ keeps in lower case
_DASH = regex.compile(r"[\p{Pd}\u2212]")
_PLAIN = dict.fromkeys("‘’‚‛ʼʻʹ′´`‹›", "'") | dict.fromkeys("“”„‟″«»", '"') | {"ı": "i"}


class _Folding(dict[int, str]):
    def __missing__(self, code: int) -> str:
        decomposed = unicodedata.normalize("NFKD", _PLAIN.get(chr(code), chr(code)))
        self[code] = _DASH.sub("-", _IGNORED.sub("", unicodedata.normalize("NFKD", decomposed.casefold())))
        return self[code]


_FOLDING = _Folding()


def fold(text: str) -> str:
    """The form in which two spellings of one term are equal."""
    return unicodedata.normalize("NFD", text.translate(_FOLDING))  # only puts stacked accents in order


def words(text: str) -> list[str]:
    """The runs of letters and digits, in lower case."""
    return regex.findall(r"\w+", text.casefold())


class Match(NamedTuple):
    start: int
    end: int
    term: str


class Terms:
    """Terms to find, compiled once. Spellings that differ only in case or form count as one term."""

    def __init__(self, terms: str | Iterable[str]) -> None:
        distinct: dict[tuple[str, frozenset[int]], str] = {}
        for term in [terms] if isinstance(terms, str) else terms:
            require(isinstance(term, str), f"a protected term must be text, not {type(term).__name__}")
            require(fold(term), "a protected term is empty or only white space")
            distinct.setdefault((fold(term), _gaps(term)), term.strip())
        self.terms = list(distinct.values())
        self._gaps = [gaps for _, gaps in distinct]
        self._automaton = AhoCorasick([folded for folded, _ in distinct])

    def find(self, text: str) -> list[Match]:
        """Every occurrence of every term, overlapping ones too, in reading order."""
        finds = self._automaton.find_matches_as_indexes(fold(text), overlapping=True)
        if not finds:
            return []
        origin = np.repeat(np.arange(len(text)), [len(_FOLDING[ord(character)]) for character in text])
        matches = []
        for index, first, stop in finds:
            start, end = int(origin[first]), int(origin[stop - 1]) + 1
            end += text.startswith("\u0307", end)
            if _INSIDE_WORD.match(text, start) or _INSIDE_WORD.match(text, end):
                continue
            whole_characters = len(fold(text[start:end])) == stop - first
            if whole_characters and _gaps(text[start:end]) <= self._gaps[index]:
                matches.append(Match(start, end, self.terms[index]))
        return sorted(matches)

    def spans(self, text: str) -> list[Span]:
        return merge((match.start, match.end) for match in self.find(text))


def _gaps(text: str) -> frozenset[int]:
    """Where white space parts two letters, as offsets into the folded text."""
    return frozenset(len(fold(text[: gap.start()])) for gap in _GAP_BETWEEN_WORDS.finditer(text))


def merge(spans: Iterable[Span]) -> list[Span]:
    """The same characters as sorted spans that neither overlap nor touch."""
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged


def replace(text: str, spans: Iterable[Span], replacements: Iterable[str]) -> tuple[str, list[Span]]:
    """Put a replacement in place of each sorted span. Returns the new text, and where the replacements stand."""
    pieces, moved, done, length = [], [], 0, 0
    for (start, end), replacement in zip(spans, replacements, strict=False):
        pieces += [text[done:start], replacement]
        length += start - done + len(replacement)
        moved.append((length - len(replacement), length))
        done = end
    return "".join([*pieces, text[done:]]), moved
