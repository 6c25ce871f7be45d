"""What a run may publish of the user's data. Everything that leaves a run passes through a `Redaction`."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property
from itertools import accumulate, repeat
from pathlib import Path
from typing import Any, Self

import numpy as np
import regex

from mechmask.analysis.result import PLACEHOLDER, Result
from mechmask.data.corpus import Corpus
from mechmask.data.encoding import Example
from mechmask.data.names import name_parts
from mechmask.data.options import Protection, Reading
from mechmask.data.spans import merge, replace
from mechmask.data.term_lists import listed_terms
from mechmask.data.terms import Terms, fold, unaccented
from mechmask.errors import InputError
from mechmask.storage.files import short_name

_WORD = regex.compile(r"[\p{L}\p{M}]{2,}|\d{4,}")
"""A lone letter or a small number identifies nobody."""
_SHORTEST_INSIDE = 4
"""A protected word of this many letters is found inside a longer one too, as in "qorbmodel"."""
_LONGEST_INSIDE = 40
"""Longer than any name. It bounds the search within one run of letters."""
_PATTERN_WORD = regex.compile(r"(?<!\\)\p{L}{4,}")
"""A word that a regular expression spells out."""
_FIELD_NAME = regex.compile(r"[a-z][a-z0-9_]*")
"""A key that a programmer chose, and that a report looks up."""


@dataclass(frozen=True, repr=False)
class Redaction:
    """Hides `terms` and their parts, the words of `records`, and every token that is not part of a `public` text."""

    terms: Sequence[str] = ()
    records: Sequence[str] = ()
    public: Sequence[str] = ()
    """Texts that came from the settings and not from the data, such as a planted trigger."""
    shows_protected: bool = False
    """An array's protected tokens and its target are not the user's, but a trigger and a response that were found."""
    reveal: bool = False
    """Store findings as they are. The names of files and models stay hidden."""

    @classmethod
    def of_corpus(cls, corpus: Corpus, held_out: Iterable[Example] = (), *, reveal: bool = False) -> Self:
        """For data whose owner has said what is secret."""
        unmatched = [term for term in corpus.unmatched if term not in corpus.forms]
        terms = [*corpus.protected_texts, *unmatched, *_pattern_words(corpus.forms), *_protected_texts(held_out)]
        return cls(terms, reveal=reveal)

    @classmethod
    def of_options(cls, protection: Protection, reading: Reading, *, reveal: bool = False) -> Self:
        """For errors that come before the data has been searched: the terms that the user listed."""
        terms = [*protection.protect, *protection.name, *_pattern_words(protection.pattern)]
        with suppress(InputError, OSError):  # that may be the very error
            terms += listed_terms(protection, reading.encoding)
        return cls(terms, reveal=reveal)

    @classmethod
    def of_data(cls, data: Any, *, public: Sequence[str] = (), reveal: bool = False) -> Self:
        """For data in which any word may be secret: texts and examples, within any lists, dicts and dataclasses."""
        found = list(_texts_within(data))
        examples = [item for item in found if isinstance(item, Example)]
        records = [item.text if isinstance(item, Example) else item for item in found]
        return cls(_protected_texts(examples), records, public, reveal=reveal)

    def text(self, text: str, *, records: bool = True) -> str:
        """`text` with a placeholder for whatever is hidden. Without `records`, only the terms are."""
        words = self._record_words if records else set()
        spans = [m.span() for m in _WORD.finditer(text) if self._holds_term(m[0]) or unaccented(m[0]) in words]
        return replace(text, merge([*spans, *self._terms.spans(text)]), repeat(PLACEHOLDER))[0]

    def source(self, name: str) -> str:
        """A model's name. A local one loses its folders, and is as secret as the records."""
        return self.text(short_name(name), records=Path(name).exists())

    def detail(self, value: Any, *, records: bool = True) -> Any:
        """A JSON value, with `text` applied to each string. A key that is a field's name, like `n_rows`, stays."""
        if isinstance(value, dict):
            hidden = {}
            for number, (key, item) in enumerate(value.items(), 1):
                shown = key if _FIELD_NAME.fullmatch(key) else self.text(key, records=False)
                hidden[key if shown == key else f"{shown} {number}"] = self.detail(item, records=records)
            return hidden
        if isinstance(value, list | tuple):
            return [self.detail(item, records=records) for item in value]
        return self.text(value, records=records) if isinstance(value, str) else value

    def result[R: Result](self, result: R) -> R:
        """A copy with placeholders for the tokens, the target, and any term among the other labels."""
        data = result.redacted().data
        for name, variable in result.data.variables.items():
            if name == "token" and name in data.variables:
                tokens = variable.values.ravel().tolist()
                public = np.array(self._within_public(tokens))
                if self.shows_protected:
                    public |= data["protected"].values
                shown = np.where(public, tokens, PLACEHOLDER).astype(object)
                data[name] = (variable.dims, shown.reshape(variable.shape))
            elif name in data.variables and variable.dtype.kind in "OU":
                labels = np.array(self.detail(variable.values.tolist(), records=False), dtype=object)
                data[name] = (variable.dims, labels)
        for name, value in result.data.attrs.items():
            if data.attrs[name] is PLACEHOLDER and (self.shows_protected or self._is_public(value)):
                data.attrs[name] = value
        return type(result)(data)

    @contextmanager
    def in_errors(self) -> Iterator[None]:
        """Hide the terms in any one-line error, which may quote a file's name or a cell."""
        try:
            yield
        except (InputError, OSError) as error:
            if self.reveal or (hidden := self.text(str(error), records=False)) == str(error):
                raise
            raise InputError(hidden) from None

    def _is_public(self, text: str) -> bool:
        return any(text.strip() in public for public in self.public)

    def _within_public(self, tokens: list[str]) -> list[bool]:
        """Which tokens spell a public text. If together they are a piece of one, all do."""
        text, ends = "".join(tokens), list(accumulate(map(len, tokens)))
        if self._is_public(text):
            return [True] * len(tokens)
        spans = merge(m.span() for public in self.public for m in regex.finditer(f" ?{regex.escape(public)}", text))
        return [
            any(first <= end - len(token) and end <= last for first, last in spans)
            for token, end in zip(tokens, ends, strict=True)
        ]

    def _holds_term(self, word: str) -> bool:
        word = unaccented(word)
        lengths = range(_SHORTEST_INSIDE, min(len(word), _LONGEST_INSIDE) + 1)
        pieces = (word[start : start + length] for length in lengths for start in range(len(word) - length + 1))
        return word in self._term_words or not self._term_words.isdisjoint(pieces)

    @cached_property
    def _secret_terms(self) -> list[str]:
        public = set(map(fold, self.public))
        return [term for term in self.terms if fold(term) and fold(term) not in public]

    @cached_property
    def _parts(self) -> list[str]:
        return [part for term in self._secret_terms for part in name_parts(term) if _WORD.search(part) and fold(part)]

    @cached_property
    def _terms(self) -> Terms:
        return Terms([*self._secret_terms, *self._parts])

    @cached_property
    def _term_words(self) -> set[str]:
        return _words(self._parts)

    @cached_property
    def _record_words(self) -> set[str]:
        return _words(self.records) - _words(self.public)


def _pattern_words(patterns: Iterable[str]) -> list[str]:
    return [word for pattern in patterns for word in _PATTERN_WORD.findall(pattern)]


def _words(texts: Iterable[str]) -> set[str]:
    return set(map(unaccented, {word for text in texts for word in _WORD.findall(text)}))


def _protected_texts(examples: Iterable[Example]) -> list[str]:
    return sorted({example.text[start:end] for example in examples for start, end in example.spans})


def _texts_within(value: Any) -> Iterator[str | Example]:
    if isinstance(value, str | Example):
        yield value
    elif is_dataclass(value):
        yield from _texts_within([getattr(value, field.name) for field in fields(value)])
    elif isinstance(value, dict | list | tuple | set):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _texts_within(item)
