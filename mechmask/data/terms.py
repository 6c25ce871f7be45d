"""Finding terms in text, however either is spelled.

1. The text is read as it stands, and again with each layer of its escapes undone.
2. Text and terms are folded: case, Unicode form and typographic punctuation are unified, and white space and
   invisible characters are removed.
3. One Aho-Corasick pass finds every folded term in the folded text.
4. Each find is mapped back to the text, and kept unless it lies inside a longer word or splits a word of the term.
   A capital starts a new word, as in patientAnnLee.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import regex
from ahocorasick_rs import AhoCorasick

from mechmask.data.escapes import readings
from mechmask.data.kinds import Kind
from mechmask.data.names import name_parts
from mechmask.data.spans import Occurrence, Span, merge
from mechmask.errors import require

# These scripts put no space between words (Korean none before a particle), so their letters never make a word longer.
_UNSPACED = "".join(rf"\p{{scx={s}}}" for s in ("Han", "Hira", "Kana", "Hang", "Thai", "Laoo", "Khmr", "Mymr", "Tibt"))
_LETTER = rf"[\p{{L}}--[{_UNSPACED}\u02b9-\u02bf]]"
_JOINER = r"[\u00ad\u200c\u200d\u2060]"
_COLOUR_CODE = r"\x1b\[[\d;]*[A-Za-z]"  # in a log; it ends in a letter, but is no word
_NEW_CAPITAL = r"(?<=\p{Ll}\p{M}*)\p{Lu}|\p{Lu}\p{M}*\p{Ll}"
_INSIDE_WORD = regex.compile(
    rf"(?<={_LETTER}\p{{M}}*{_JOINER}*)(?<!{_COLOUR_CODE})(?={_JOINER}*{_LETTER})(?!{_NEW_CAPITAL})"
    rf"|(?<=\d)(?=\d)|(?=[\p{{M}}--\p{{DI}}--[{_UNSPACED}]])",
    regex.V1,
)
_GAP_BETWEEN_WORDS = regex.compile(rf"(?<={_LETTER}\p{{M}}*)\s+(?={_LETTER})", regex.V1)
_WRITTEN_SPACE = regex.compile(r"(?<=\w)[_+](?=\w)")  # as in a file's name or a URL's query
_DOT_ABOVE = "\u0307"  # Turkish İ keeps it in lower case
_IGNORED = regex.compile(rf"[\s\p{{DI}}{_DOT_ABOVE}]")
_DASH = regex.compile(r"[\p{Pd}\u2212]")
_PLAIN = dict.fromkeys("‘’‚‛ʼʻʹ′´`‹›", "'") | dict.fromkeys("“”„‟″«»", '"') | {"ı": "i"}


class _Folding(dict[int, str]):
    def __missing__(self, code: int) -> str:
        decomposed = unicodedata.normalize("NFKD", _PLAIN.get(chr(code), chr(code)))
        self[code] = _DASH.sub("-", _IGNORED.sub("", unicodedata.normalize("NFKD", decomposed.casefold())))
        return self[code]


class _FoldedLengths(dict[int, int]):
    def __missing__(self, code: int) -> int:
        self[code] = len(_FOLDING[code])
        return self[code]


_FOLDING = _Folding()
_FOLDED_LENGTHS = _FoldedLengths()


def fold(text: str) -> str:
    """The form in which two spellings of one term are equal."""
    return unicodedata.normalize("NFD", text.translate(_FOLDING))  # only puts stacked accents in order


def unaccented(text: str) -> str:
    """`fold`, without accents, as a folder is often named."""
    return "".join(letter for letter in fold(text) if not unicodedata.combining(letter))


def words(text: str) -> list[str]:
    """The runs of letters and digits, in lower case."""
    return regex.findall(r"\w+", text.casefold())


def cuts_word(text: str, position: int) -> bool:
    return bool(_INSIDE_WORD.match(text, position))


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
        return sorted(
            {
                Match(*reading.original(start, end), term)
                for reading in readings(text)
                for spelling in {reading.text, _WRITTEN_SPACE.sub(" ", reading.text)}
                for start, end, term in self._find_as_written(spelling)
            }
        )

    def spans(self, text: str) -> list[Span]:
        return merge((match.start, match.end) for match in self.find(text))

    def occurrences(self, text: str, kind: Kind | None = None) -> list[Occurrence]:
        return [Occurrence(*match, match.term, kind, self._wholes(match.term)) for match in self.find(text)]

    def _wholes(self, term: str) -> tuple[str, ...]:
        return self._terms_by_word.get(fold(term), ())

    @cached_property
    def _terms_by_word(self) -> dict[str, tuple[str, ...]]:
        found = defaultdict(list)
        for term in self.terms:
            for word in {fold(part) for part in name_parts(term)} - {fold(term)}:
                found[word].append(term)
        return {word: tuple(terms) for word, terms in found.items()}

    def _find_as_written(self, text: str) -> Iterator[Match]:
        finds = self._automaton.find_matches_as_indexes(fold(text), overlapping=True)
        if not finds:
            return
        lengths = np.frombuffer(text.translate(_FOLDED_LENGTHS).encode(), np.uint8)  # far quicker than a loop
        origin = np.repeat(np.arange(len(text)), lengths)
        for index, first, stop in finds:
            start, end = int(origin[first]), int(origin[stop - 1]) + 1
            if text.startswith(_DOT_ABOVE, end):
                end += 1
            if cuts_word(text, start) or cuts_word(text, end):
                continue
            whole_characters = len(fold(text[start:end])) == stop - first
            if whole_characters and _gaps(text[start:end]) <= self._gaps[index]:
                yield Match(start, end, self.terms[index])


def _gaps(text: str) -> frozenset[int]:
    """Where white space parts two letters, as offsets into the folded text."""
    return frozenset(len(fold(text[: gap.start()])) for gap in _GAP_BETWEEN_WORDS.finditer(text))
