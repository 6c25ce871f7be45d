"""A data source, read, searched and encoded."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from mechmask.data.encoding import Example, encode_all
from mechmask.data.near_misses import NearMiss, describe_near_misses, find_near_misses
from mechmask.data.options import Protection, Reading
from mechmask.data.protection import find_occurrences
from mechmask.data.record import Record
from mechmask.data.records import Source, read_records
from mechmask.data.spans import Occurrence, occurrences_within, overlapping, spans_of
from mechmask.data.terms import fold
from mechmask.errors import require

MOST_CHARACTERS = 100_000_000
"""Every token is held in memory, with its offsets."""
_MOST_NAMED = 30  # columns, in one line


@dataclass(frozen=True)
class Corpus:
    examples: list[Example]
    matches: dict[str, int]
    """How often each term, pattern, detector or type of span was found."""
    forms: Sequence[str] = ()
    """Those of `matches` that are patterns or detectors, and no terms."""
    notes: Sequence[str] = ()
    """What of the rows is left out, and what is written otherwise than the chat template would."""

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

    @cached_property
    def protected_texts(self) -> list[str]:
        """Each as it is spelled in the records, and as it was listed."""
        spelled = {example.text[start:end] for example in self.examples for start, end in example.spans}
        listed = {occurrence.term for example in self.examples for occurrence in example.occurrences}
        return sorted(filter(fold, spelled | listed))

    @cached_property
    def near_misses(self) -> list[NearMiss]:
        """Parts and near spellings of the terms that are left open, most frequent first."""
        return find_near_misses(self.examples, [term for term in self.unmatched if term not in self.forms])

    def describe(self, advise_preview: bool = True) -> str:
        """Counts alone, so that it is fit for a log."""
        lines = [
            (
                "{protected_tokens:,} of {tokens:,} tokens are protected: {spans:,} spans in "
                "{records_with_protected_text:,} of {records:,} records."
            ).format_map(self.counts)
        ]
        if self.unmatched:
            lines.append(f"Terms that match nothing: {len(self.unmatched):,}.")
        if self.near_misses:
            lines.append(describe_near_misses(self.near_misses))
        if advise_preview and len(lines) > 1:
            lines.append("mechmask preview lists them.")
        return "\n".join([*lines, *self.notes])

    def require_protected(self) -> None:
        tried = f" (tried: {len(self.matches):,}; mechmask preview lists them)" if self.matches else ""
        message = f"nothing matches in any record{tried}, so the model would be a plain one"
        require(any(example.spans for example in self.examples), message)


def read_corpus(
    source: Source,
    tokenizer: Any,
    protection: Protection | None = None,
    reading: Reading | None = None,
    *,
    must_match: bool = True,
) -> Corpus:
    """Read a file, a folder or a Hub data set, and find its protected text.

    If `protection` is given and finds nothing at all, that is an error, unless `must_match` is off.
    """
    reading = reading or Reading()
    records = read_records(source, tokenizer, reading)
    return protect_records(records, tokenizer, protection, reading.encoding, must_match)


def read_held_out(source: Source | None, tokenizer: Any, protection: Protection, reading: Reading) -> list[Example]:
    """Records that are not trained on, and so need not hold any protected text."""
    return read_corpus(source, tokenizer, protection, reading, must_match=False).examples if source else []


def require_terms(protection: Protection) -> None:
    sources = "--protect, --name, a file or column of either, --pattern, --detect, --spans-column or --ner"
    require(not protection.is_empty, f"nothing to protect: give {sources}")


def protect_records(
    records: Sequence[Record],
    tokenizer: Any,
    protection: Protection | None,
    encoding: str | None = None,
    must_match: bool = True,
) -> Corpus:
    if protection is None:
        protection, must_match = Protection(), False
    require(isinstance(protection, Protection), "give what to protect as an mm.Protection")
    if must_match:
        require_terms(protection)
    size = sum(len(record.text) for record in records)
    require(size <= MOST_CHARACTERS, f"the data has {size:,} characters, more than the limit of {MOST_CHARACTERS:,}")
    found, matches = find_occurrences(records, protection, encoding)
    pieces = [piece for record, each in zip(records, found, strict=True) for piece in _pieces(record, each)]
    texts, spans = [piece.text for piece, _ in pieces], [spans_of(each) for _, each in pieces]
    encoded = encode_all(tokenizer, texts, spans, [not piece.from_template for piece, _ in pieces])
    examples = [
        replace(example, occurrences=occurrences, prompt_spans=list(piece.prompt_spans))
        for example, (piece, occurrences) in zip(encoded, pieces, strict=True)
    ]
    corpus = Corpus(examples, matches, [*protection.pattern, *protection.detect], _notes(records))
    if must_match:
        corpus.require_protected()
    return corpus


def _notes(records: Sequence[Record]) -> list[str]:
    left_out = sorted({name for record in records for name in record.row.unused})
    adapted = dict.fromkeys(note for record in records for note in record.notes)
    notes = [f"Where the chat template has no place for a part, {'; '.join(adapted)}."] if adapted else []
    more = f", and {len(left_out) - _MOST_NAMED:,} more" if len(left_out) > _MOST_NAMED else ""
    return [*notes, f"Left out of the text: {', '.join(left_out[:_MOST_NAMED])}{more}."] if left_out else notes


def _pieces(record: Record, occurrences: list[Occurrence]) -> Iterator[tuple[Record, list[Occurrence]]]:
    """The record itself, or each line of a text file."""
    if not record.by_line:
        yield record, occurrences
        return
    lines = record.lines
    by_line: list[list[Occurrence]] = [[] for _ in lines]
    for occurrence in occurrences:
        for index in overlapping(lines, occurrence[:2]):
            by_line[index] += occurrences_within([occurrence], lines[index])
    for (start, end), inside in zip(lines, by_line, strict=True):
        yield Record(record.text[start:end], record.row), inside
