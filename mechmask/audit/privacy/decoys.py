"""Stand-ins for a protected term that are as like it as possible, and have exactly as many tokens.

A model with learned positions remembers where each word of a record stood. A decoy of another length would shift
them all, and lose to the true term for that reason alone.
"""

import random
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import islice
from typing import Any

import regex

from mechmask.audit.privacy.mentions import Mention
from mechmask.data.encoding import encode_all, token_labels
from mechmask.data.synthetic.names import made_up_names
from mechmask.data.terms import fold

_WORD = regex.compile(r"(\s?)([\p{L}\p{M}]+|\p{N}+)")
_LOCALES = ("en_US", "de_DE", "es_ES", "fr_FR", "it_IT", "pl_PL", "en_IN", "tr_TR")  # names of many lengths, in Latin
_POOL_WORDS = 400  # drawn from each source, so that those of one shape and token count still fill a lineup
_GENERATED_NAMES = 300  # like those of the generated data sets, which need decoys of their own kind
_TERMS_PER_CANDIDATE = 10  # real terms that are tried: few have the same shape and token count
_DRAWS_PER_CANDIDATE = 4  # invented terms that are tried from a source, before the next, less natural one
_NEIGHBOURHOOD = 256  # code points on either side of a character, which are mostly of its script


@dataclass(frozen=True)
class Lineup:
    """Token ids to put in a mention's place: its own, then those of other real terms, then those of invented ones."""

    mention: Mention
    candidates: list[list[int]]
    real: int
    """How many, counting the true one, are terms of the data."""


class Decoys:
    def __init__(self, tokenizer: Any, terms: Sequence[str], seed: int) -> None:
        self._tokenizer, self._terms, self._rng = tokenizer, list(terms), random.Random(f"decoys {seed}")
        self._real = set(map(fold, terms))
        self._sources = [cache(source) for source in (self._own_words, self._common_names, self._scrambled)]
        self._by_length = cache(self._group)

    def lineup(self, mention: Mention, size: int) -> Lineup | None:
        """`size` candidates, up to half of them real. None if the term has too few look-alikes, as a digit has."""
        term = mention.example.text[slice(*mention.example.spans[0])]
        own = {fold(word) for _, word in _WORD.findall(term)}
        found = {tuple(mention.example.ids[position] for position in mention.positions): None}

        def add(texts: Iterator[str], limit: int) -> None:
            while len(found) < limit and (batch := list(islice(texts, size))):
                apart = [text for text in batch if own.isdisjoint(fold(word) for _, word in _WORD.findall(text))]
                for ids in self._in_place(mention, apart):
                    if len(ids) == len(mention.positions) and len(found) < limit:
                        found.setdefault(ids)

        others = self._rng.sample(self._terms, min(len(self._terms), _TERMS_PER_CANDIDATE * size))
        add((text for text in others if _shape(text) == _shape(term)), size // 2)
        real, before = len(found), mention.example.text[: mention.example.spans[0][0]]
        lead = " " if before.endswith(" ") else ""  # a leading space is part of the first word's token
        for reach in range(1, len(self._sources) + 1):
            invented = (self._reworded(lead + term, reach)[len(lead) :] for _ in range(_DRAWS_PER_CANDIDATE * size))
            add((text for text in invented if fold(text) not in self._real), size)
        return Lineup(mention, [list(ids) for ids in found], real) if len(found) == size else None

    def _in_place(self, mention: Mention, texts: list[str]) -> list[tuple[int, ...]]:
        example, here = mention.example, mention.positions
        start, end = example.spans[0]
        left = example.text[example.offsets[max(0, here.start - 1)][0] : start]
        right = example.text[end : example.offsets[here.stop - 1][1]]
        spans = [[(len(left), len(left) + len(text))] for text in texts]
        filled = encode_all(self._tokenizer, [left + text + right for text in texts], spans)
        return [tuple(e.ids[position] for position in e.protected_positions) for e in filled]

    def _reworded(self, term: str, reach: int) -> str:
        """Each word is drawn from the last of the first `reach` sources that has one like it."""

        def other(match: regex.Match[str]) -> str:
            pools = (source(match[1], match[2], match.start() == 0) for source in reversed(self._sources[:reach]))
            return match[1] + self._rng.choice(next(filter(None, pools), [match[2]]))

        return _WORD.sub(other, term)

    def _own_words(self, lead: str, word: str, is_first: bool) -> list[str]:
        return self._like(lead, word, self._words_of_terms, is_first)

    def _common_names(self, lead: str, word: str, is_first: bool) -> list[str]:
        return self._like(lead, word, _words_of_names, is_first)

    def _scrambled(self, lead: str, word: str, is_first: bool) -> list[str]:
        """Other pieces of the vocabulary for a Latin word; other digits, or neighbouring letters, for the rest."""
        if word.isascii() and word.isalpha():
            pieces = token_labels(self._tokenizer, self._ids([lead + word])[0])
            pools = [self._pieces.get(_shape(piece), [piece]) for piece in pieces]
        else:
            pools = [self._neighbours(character) for character in word]
        drawn = ["".join(map(self._rng.choice, pools)).strip() for _ in range(_POOL_WORDS)]
        return self._like(lead, word, lambda is_first: drawn, is_first)

    def _neighbours(self, character: str) -> list[str]:
        codes = range(max(0, ord(character) - _NEIGHBOURHOOD), min(sys.maxunicode + 1, ord(character) + _NEIGHBOURHOOD))
        near = [other for other in map(chr, codes) if _shape(other) == _shape(character)]
        length = len(self._ids([character])[0])
        return [other for other, ids in zip(near, self._ids(near), strict=True) if len(ids) == length]

    def _like(self, lead: str, word: str, source: Callable[[bool], list[str]], is_first: bool) -> list[str]:
        alike = self._by_length(lead, source, is_first)[_shape(word), len(self._ids([lead + word])[0])]
        return [other for other in alike if fold(other) != fold(word)]

    def _group(self, lead: str, source: Callable[[bool], list[str]], is_first: bool) -> dict[Any, list[str]]:
        groups, found = defaultdict(list), list(dict.fromkeys(source(is_first)))
        for word, ids in zip(found, self._ids([lead + word for word in found]), strict=True):
            groups[_shape(word), len(ids)].append(word)
        return groups

    def _words_of_terms(self, is_first: bool) -> list[str]:
        return [m[2] for term in self._terms for m in _WORD.finditer(term) if (m.start() == 0) == is_first]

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


@cache
def _words_of_names(is_first: bool) -> list[str]:
    from faker import Faker

    names = [name.split()[0 if is_first else 1] for name in islice(made_up_names("decoys"), _GENERATED_NAMES)]
    for locale in _LOCALES:
        faker = Faker(locale, providers=["faker.providers.person"], use_weighting=False)
        faker.seed_instance(0)
        names += [faker.first_name() if is_first else faker.last_name() for _ in range(_POOL_WORDS)]
    return names
