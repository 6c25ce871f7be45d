"""A data source, read, searched and encoded."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import repeat
from pathlib import Path
from typing import Any

import regex

from mechmask.data import terms
from mechmask.data.encoding import Example, encode_all
from mechmask.data.options import Protection, Reading
from mechmask.data.protection import find_spans
from mechmask.data.records import Record, read_records
from mechmask.data.terms import Span, Terms, fold
from mechmask.errors import require

MOST_CHARACTERS = 100_000_000
_MOST_LISTED = 20


@dataclass(frozen=True)
class Corpus:
    examples: list[Example]
    matches: dict[str, int]
    """How often each term, pattern or type of span was found."""

    def __repr__(self) -> str:
        return f"Corpus({self.counts})"

    @property
    def unmatched(self) -> list[str]:
        return [term for term, count in self.matches.items() if not count]

    @property
    def counts(self) -> dict[str, int]:
        return {
            "records": len(self.examples),
            "records_with_protected_text": sum(bool(example.spans) for example in self.examples),
            "spans": sum(len(example.spans) for example in self.examples),
            "tokens": sum(map(len, self.examples)),
            "protected_tokens": sum(sum(example.protected) for example in self.examples),
            "unmatched_terms": len(self.unmatched),
        }

    def without_secrets(self, text: Any) -> Any:
        """A name or a setting, with ■ for any protected text in it."""
        if not isinstance(text, str):
            return text
        spans = self._secrets.spans(text) + self._secrets.spans(text.translate(str.maketrans("_-./", "    ")))
        return terms.replace(text, terms.merge(spans), repeat("■"))[0]

    @cached_property
    def protected_texts(self) -> list[str]:
        found = {example.text[start:end] for example in self.examples for start, end in example.spans}
        return sorted(filter(fold, found))

    @cached_property
    def _secrets(self) -> Terms:
        return Terms([*self.protected_texts, *filter(fold, self.unmatched)])

    def describe(self) -> str:
        """For the terminal only: it names the terms that matched nothing."""
        summary = (
            "{protected_tokens:,} of {tokens:,} tokens are protected: {spans:,} spans in "
            "{records_with_protected_text:,} of {records:,} records."
        ).format_map(self.counts)
        return summary + (f"\nThese match nothing: {', '.join(map(repr, self.unmatched))}" if self.unmatched else "")


def read_corpus(source: str | Path, tokenizer: Any, protection: Protection, reading: Reading | None = None) -> Corpus:
    """Read a file or a Hub data set and mask it. Stops if nothing at all is protected."""
    reading = reading or Reading()
    return protect_records(read_records(source, tokenizer, reading), tokenizer, protection, reading.encoding)


def read_held_out(source: str | None, tokenizer: Any, protection: Protection, reading: Reading) -> list[Example]:
    """Records that are not trained on, and so need not hold any protected text."""
    if source is None:
        return []
    records = read_records(source, tokenizer, reading)
    return protect_records(records, tokenizer, protection, reading.encoding, must_match=False).examples


def protect_records(
    records: Sequence[Record],
    tokenizer: Any,
    protection: Protection,
    encoding: str | None = None,
    must_match: bool = True,
) -> Corpus:
    size = sum(len(record.text) for record in records)
    require(size <= MOST_CHARACTERS, f"the data has {size:,} characters, more than the limit of {MOST_CHARACTERS:,}")
    spans, matches = find_spans(records, protection, encoding)
    tried = ", ".join(map(repr, list(matches)[:_MOST_LISTED])) + ", …" * (len(matches) > _MOST_LISTED)
    require(
        any(spans) or not must_match,
        f"nothing matches {tried or 'in any record'}, so a masked model would be a plain one",
    )
    pieces = [piece for record, found in zip(records, spans, strict=True) for piece in _pieces(record, found)]
    examples = encode_all(tokenizer, [text for text, _, _ in pieces], [found for _, found, _ in pieces])
    prompted = [replace(e, prompt_spans=p) if p else e for e, (_, _, p) in zip(examples, pieces, strict=True)]
    return Corpus(prompted, matches)


def _pieces(record: Record, spans: list[Span]) -> Iterator[tuple[str, list[Span], list[Span]]]:
    if not record.by_line:
        yield record.text, spans, record.prompt_spans
        return
    for line in regex.finditer(r"[^\r\n]+", record.text):
        start, end = line.span()
        inside = spans[
            bisect_right(spans, start, key=lambda s: s[1]) : bisect_right(spans, end - 1, key=lambda s: s[0])
        ]
        if line.group().strip():
            yield line.group(), [(max(a, start) - start, min(b, end) - start) for a, b in inside], []
