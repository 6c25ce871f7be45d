"""Decoys for a protected term that could as well have been the term, and have exactly as many tokens.

A model with learned positions remembers where each word of a record stood. A decoy of another length would shift
them all, and lose to the true term for that reason alone.
"""

import random
import sys
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import count, islice
from typing import Any, NamedTuple

import regex

from mechmask.audit.privacy import look_alikes
from mechmask.audit.privacy.mentions import Mention
from mechmask.data.encoding import encode_all, token_labels
from mechmask.data.kinds import Kind
from mechmask.data.terms import fold

_WORD = regex.compile(r"(\s?)([\p{L}\p{M}]+|\p{N}+)")
_ROLES = 4  # a word is replaced by one from the same place in another term; all later places count as one
_SCRAMBLED_WORDS = 400  # so that those of one shape and token count still fill a lineup
_FRAME_OF_STAND_INS = 0.05  # a word in this share of a kind's stand-ins, like "com" or "Suite", belongs to the kind
_FRAME_OF_TERMS = 0.25  # as does one in this share of the data's own terms, like a firm's domain
_FEWEST_IN_FRAME = 4  # terms; fewer may share a surname
_ORIGIN_NAMES = 200  # enough to tell where the names come from
_TERMS_PER_CANDIDATE = 10  # real terms that are tried: few have the same shape and token count
_DRAWS_PER_CANDIDATE = 4  # invented terms that are tried from a source, before the next, less natural one
_NEIGHBOURHOOD = 256  # code points on either side of a character, which are mostly of its script


@dataclass(frozen=True)
class Lineup:
    """Token ids to put in a term's place: its own, then those of other real terms, then those of invented ones."""

    mentions: Sequence[Mention]
    """Of one term, in the same tokens."""
    candidates: list[list[int]]
    real: int
    """How many, counting the true one, are terms of the data."""


class _Word(NamedTuple):
    """A word to be replaced."""

    text: str
    lead: str
    """The space before it, which is part of its first token."""
    role: int
    kind: Kind


Source = Callable[[Kind, int], Sequence[str]]
"""The words that may stand at one place in a term of one kind."""


class Decoys:
    def __init__(self, tokenizer: Any, terms: Mapping[str, Kind], seed: int) -> None:
        self._tokenizer, self._rng = tokenizer, random.Random(f"decoys {seed}")
        self._real, self._terms = set(map(fold, terms)), defaultdict[Kind, list[str]](list)
        for term, kind in terms.items():
            self._terms[kind].append(term)
        self._sources: list[Source] = [self._words_of_terms, self._words_of_origin, _words_of_stand_ins]
        self._by_length, self._frame, self._pool = cache(self._group), cache(self._find_frame), cache(self._find_pool)

    def lineup(self, mentions: Sequence[Mention], size: int) -> Lineup | None:
        """`size` candidates, up to half of them real. None if the term has too few look-alikes, as a digit has."""
        mention = mentions[0]
        term = mention.example.text[slice(*mention.example.spans[0])]
        # The frame is kept, or a model that has only learned what an address looks like would prefer the true one.
        own = _folded_words(term) - self._frame(mention.kind) or _folded_words(term)
        found = {tuple(mention.ids): None}

        def add(texts: Iterator[str], limit: int) -> None:
            while len(found) < limit and (batch := list(islice(texts, size))):
                apart = [text for text in batch if own.isdisjoint(_folded_words(text))]
                for ids in self._in_place(mention, apart):
                    if len(ids) == len(mention.positions) and len(found) < limit:
                        found.setdefault(ids)

        of_its_kind = self._terms[mention.kind]
        others = self._rng.sample(of_its_kind, min(len(of_its_kind), _TERMS_PER_CANDIDATE * size))
        add((text for text in others if _shape(text) == _shape(term)), size // 2)
        real, before = len(found), mention.example.text[: mention.example.spans[0][0]]
        lead = " " if before.endswith(" ") else ""  # a leading space is part of the first word's token
        for reach in range(len(self._sources) + 1):
            draws = range(_DRAWS_PER_CANDIDATE * size)
            invented = (self._reworded(lead + term, own, mention.kind, reach)[len(lead) :] for _ in draws)
            add((text for text in invented if fold(text) not in self._real), size)
        return Lineup(mentions, [list(ids) for ids in found], real) if len(found) == size else None

    def _in_place(self, mention: Mention, texts: list[str]) -> list[tuple[int, ...]]:
        example, here = mention.example, mention.positions
        start, end = example.spans[0]
        left = example.text[example.offsets[max(0, here.start - 1)][0] : start]
        right = example.text[end : example.offsets[here.stop - 1][1]]
        spans = [[(len(left), len(left) + len(text))] for text in texts]
        filled = encode_all(self._tokenizer, [left + text + right for text in texts], spans)
        return [tuple(e.ids[position] for position in e.protected_positions) for e in filled]

    def _reworded(self, term: str, own: set[str], kind: Kind, reach: int) -> str:
        """Each of its `own` words is drawn from source number `reach`, or the last before it that has one like it."""
        roles = count()

        def other(match: regex.Match[str]) -> str:
            word = _Word(match[2], match[1], min(next(roles), _ROLES - 1), kind)
            if fold(word.text) not in own:
                return match[0]
            pools = (self._pool(word, source) for source in range(reach, -1, -1))
            return word.lead + self._rng.choice(next(filter(None, pools), [word.text]))

        return _WORD.sub(other, term)

    def _find_pool(self, word: _Word, source: int) -> list[str]:
        """The source's words of the same shape and token count. After the last source come scrambled words."""
        if source < len(self._sources):
            groups = self._by_length(self._sources[source], word.lead, word.kind, word.role)
        else:
            groups = self._grouped(self._scrambled(word), word.lead)
        alike = groups[_shape(word.text), len(self._ids([word.lead + word.text])[0])]
        return [other for other in alike if fold(other) != fold(word.text)]

    def _scrambled(self, word: _Word) -> list[str]:
        """Other pieces of the vocabulary for a Latin word; other digits, or neighbouring letters, for the rest."""
        if word.text.isascii() and word.text.isalpha():
            pieces = token_labels(self._tokenizer, self._ids([word.lead + word.text])[0])
            pools = [self._pieces.get(_shape(piece), [piece]) for piece in pieces]
        else:
            pools = [self._neighbours(character) for character in word.text]
        return ["".join(map(self._rng.choice, pools)).strip() for _ in range(_SCRAMBLED_WORDS)]

    def _neighbours(self, character: str) -> list[str]:
        codes = range(max(0, ord(character) - _NEIGHBOURHOOD), min(sys.maxunicode + 1, ord(character) + _NEIGHBOURHOOD))
        near = [other for other in map(chr, codes) if _shape(other) == _shape(character)]
        length = len(self._ids([character])[0])
        return [other for other, ids in zip(near, self._ids(near), strict=True) if len(ids) == length]

    def _group(self, source: Source, lead: str, kind: Kind, role: int) -> dict[Any, list[str]]:
        return self._grouped([word for word in source(kind, role) if fold(word) not in self._frame(kind)], lead)

    def _grouped(self, words: list[str], lead: str) -> dict[Any, list[str]]:
        """Repeats are kept, so that a common word is drawn as often as it occurs."""
        groups = defaultdict(list)
        for word, ids in zip(words, self._ids([lead + word for word in words]), strict=True):
            groups[_shape(word), len(ids)].append(word)
        return groups

    def _find_frame(self, kind: Kind) -> set[str]:
        terms, stand_ins = self._terms[kind], look_alikes.stand_ins(kind)
        in_terms = _held_by(terms, max(_FEWEST_IN_FRAME, _FRAME_OF_TERMS * len(terms)))
        return in_terms | _held_by(stand_ins, _FRAME_OF_STAND_INS * len(stand_ins))

    def _words_of_terms(self, kind: Kind, role: int) -> list[str]:
        return _words_at(self._terms[kind], role)

    def _words_of_origin(self, kind: Kind, role: int) -> list[str]:
        """Names from where these seem to come. Those of another origin would be likelier, or less so, in any model."""
        if kind != "name":
            return []
        origin = look_alikes.likeliest_origin(self._terms[kind][:_ORIGIN_NAMES])
        return _words_at(look_alikes.names_by_origin()[origin], min(role, 1))

    def _ids(self, texts: list[str]) -> list[list[int]]:
        return self._tokenizer(texts, add_special_tokens=False)["input_ids"] if texts else []

    @cached_property
    def _pieces(self) -> dict[str, list[str]]:
        pieces = defaultdict(list)
        for piece in token_labels(self._tokenizer, range(len(self._tokenizer))):
            if piece.isascii():
                pieces[_shape(piece)].append(piece)
        return pieces


def _shape(text: str) -> str:
    """The kinds of character in order, with runs of letters as one: "Ann Lee" is like "Bo Hart", not like "B-52"."""
    return regex.sub(r"(L.)\1+", r"\1", "".join(map(unicodedata.category, text)))


def _folded_words(text: str) -> set[str]:
    return {fold(word) for _, word in _WORD.findall(text)}


def _held_by(texts: Sequence[str], least: float) -> set[str]:
    return {word for word, n in Counter(word for text in texts for word in _folded_words(text)).items() if n >= least}


def _words_at(texts: Sequence[str], role: int) -> list[str]:
    return [m[2] for text in texts for index, m in enumerate(_WORD.finditer(text)) if min(index, _ROLES - 1) == role]


def _words_of_stand_ins(kind: Kind, role: int) -> list[str]:
    return _words_at(look_alikes.stand_ins(kind), min(role, 1) if kind == "name" else role)
