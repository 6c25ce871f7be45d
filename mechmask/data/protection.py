"""Finding the protected characters of each record, from every source that the user gave."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice

from mechmask.data.annotations import given_spans
from mechmask.data.escapes import readings
from mechmask.data.kinds import Kind, kind_of_label
from mechmask.data.names import name_parts, without_titles
from mechmask.data.options import Protection
from mechmask.data.patterns import Pattern
from mechmask.data.record import Record
from mechmask.data.spans import Occurrence, Span, complement, overlapping, spans_of
from mechmask.data.tables import column_key
from mechmask.data.term_lists import pieces_of, read_terms, terms_in_cell
from mechmask.data.terms import Terms, fold
from mechmask.errors import require
lazy from mechmask.data.detectors import DETECTORS  # its libraries are slow to import
lazy from mechmask.data.entities import find_entities  # it imports torch

Finder = Callable[[str], Iterable[Occurrence]]


def find_occurrences(
    records: Sequence[Record], protection: Protection, encoding: str | None = None
) -> tuple[list[list[Occurrence]], dict[str, int]]:
    """What is protected in each record, and how often each term, name, pattern or other source matched."""
    for column in (*protection.protect_column, *protection.name_column, *protection.spans_column):
        present = any(column_key(column) in record.row.cells for record in records)
        require(present, f"{records[0].row.place}: no column named {column!r}")
    listed = [*protection.protect, *(term for path in protection.protect_file for term in read_terms(path, encoding))]
    names = [*protection.name, *(name for path in protection.name_file for name in read_terms(path, encoding))]
    term_finders = [*_term_finders(listed), *_name_finders(names)]
    form_finders = list(_form_finders(protection))
    counts = Counter(dict.fromkeys([*Terms(listed).terms, *Terms(names).terms, *protection.pattern], 0))
    counts.update(dict.fromkeys(protection.detect, 0))

    found = _labelled(records, protection)
    for record, occurrences in zip(records, found, strict=True):
        own_finders, own_terms = _own_finders(record, protection)
        counts.update(dict.fromkeys(own_terms, 0))
        occurrences += _search(record, [*term_finders, *own_finders], keep_phrases=True)
        occurrences += _search(record, form_finders, each_line=True)
    counts.update(occurrence.source for occurrences in found for occurrence in occurrences)

    if protection.everywhere:
        finders = _finders_of([occurrence for occurrences in found for occurrence in occurrences])
        for record, occurrences in zip(records, found, strict=True):
            occurrences += _search(record, finders, keep_phrases=True)
    return found, dict(counts)


def find_spans(
    records: Sequence[Record], protection: Protection, encoding: str | None = None
) -> tuple[list[list[Span]], dict[str, int]]:
    found, counts = find_occurrences(records, protection, encoding)
    return list(map(spans_of, found)), counts


def _term_finders(terms: Sequence[str], kind: Kind | None = None) -> list[Finder]:
    return [partial(Terms(terms).occurrences, kind=kind)] if terms else []


def _name_finders(names: Sequence[str]) -> list[Finder]:
    shorter = (form for name in names for form in (without_titles(name), *name_parts(name)))
    return _term_finders([*names, *filter(fold, shorter)], "name")


def _own_finders(record: Record, protection: Protection) -> tuple[list[Finder], list[str]]:
    """For the terms and names in this record's own cells, which are returned too."""
    finders, expected = [], []
    for column in protection.protect_column:
        terms = terms_in_cell(record.row, column)
        pieces = [piece for term in terms for piece in pieces_of(term)]
        finders += _term_finders([*terms, *pieces], kind_of_label(column))
        expected += Terms(pieces).terms
    names = [name for column in protection.name_column for name in terms_in_cell(record.row, column)]
    if names:
        people = [person for name in names for person in _people_in(name)]
        finders += _name_finders(people)
        expected += Terms(people).terms
    return finders, expected


def _people_in(cell: str) -> list[str]:
    """There are two in "Ann and Bob" and in "Ann Lee, Bob Ray", and one in "Lee, Ann"."""
    pieces = pieces_of(cell)
    is_inverted = len(pieces) == 2 and "," in cell and any(len(name_parts(piece)) < 2 for piece in pieces)
    return [cell] if is_inverted else pieces


def _form_finders(protection: Protection) -> Iterator[Finder]:
    """For what is known by its form: patterns and detectors."""
    for number, pattern in enumerate(protection.pattern, 1):
        yield partial(_by_form, Pattern(pattern, number).spans, pattern, None)
    if protection.detect:
        for detector in protection.detect:
            yield partial(_by_form, DETECTORS[detector], detector, detector)


def _by_form(spans: Callable[[str], Iterable[Span]], source: str, kind: Kind | None, text: str) -> list[Occurrence]:
    found = {
        reading.original(start, end): reading.text[start:end]
        for reading in readings(text)
        for start, end in spans(reading.text)
    }
    return [Occurrence(*span, term, source, kind) for span, term in found.items()]


def _finders_of(occurrences: Sequence[Occurrence]) -> list[Finder]:
    by_kind: dict[Kind | None, dict[str, None]] = {}
    for occurrence in occurrences:
        if fold(occurrence.term):
            by_kind.setdefault(occurrence.kind, {})[occurrence.term] = None
    return [finder for kind, terms in by_kind.items() for finder in _term_finders(list(terms), kind)]


def _search(
    record: Record, finders: Sequence[Finder], *, each_line: bool = False, keep_phrases: bool = False
) -> list[Occurrence]:
    """Search the whole text, and each field by itself, so that no find depends on what its field was joined to.

    A chat template's own text is spared, or the surname Im would break every <|im_start|>. With `keep_phrases`, a
    term of several words is protected there too.
    """
    found: dict[Occurrence, None] = {}
    fields = record.lines if each_line and record.by_line else record.fields
    for finder in finders:
        for start, end in [(0, len(record.text)), *fields]:
            found.update((occurrence.shifted(start), None) for occurrence in finder(record.text[start:end]))
    if not record.markup:
        return list(found)
    fields = complement(record.markup, len(record.text))
    kept: dict[Occurrence, None] = {}
    for occurrence in found:
        touched = [fields[index] for index in overlapping(fields, occurrence[:2])]
        for start, end in touched:
            kept[occurrence.at(max(start, occurrence.start), min(end, occurrence.end))] = None
        if keep_phrases and not touched and len(occurrence.term.split()) > 1:
            kept[occurrence] = None
    return list(kept)


def _read_apart(record: Record) -> Sequence[Span]:
    """A classifier is shown no markup, and no two fields run together."""
    return complement(record.markup, len(record.text)) if record.markup or not record.fields else record.fields


def _labelled(records: Sequence[Record], protection: Protection) -> list[list[Occurrence]]:
    """The spans that come with a type, from columns and from models, of the types that are wanted."""
    found = [[span for name in protection.spans_column for span in given_spans(record, name)] for record in records]
    for model in protection.ner:
        fields = [_read_apart(record) for record in records]
        read = [
            [(start, reading) for start, end in spans for reading in readings(record.text[start:end])]
            for record, spans in zip(records, fields, strict=True)
        ]
        entities = iter(find_entities(model, [reading.text for parts in read for _, reading in parts]))
        for occurrences, parts in zip(found, read, strict=True):
            for (start, reading), tagged in zip(parts, islice(entities, len(parts)), strict=True):
                occurrences += [each.at(*reading.original(each.start, each.end)).shifted(start) for each in tagged]

    present = {occurrence.source.upper() for occurrences in found for occurrence in occurrences}
    wanted = {name.upper() for name in protection.entity} or present
    unknown, known = ", ".join(sorted(wanted - present)), ", ".join(sorted(present)) or "none"
    require(not unknown, f"no span has the type {unknown}; the types found are: {known}")
    return [[o for o in dict.fromkeys(occurrences) if o.source.upper() in wanted] for occurrences in found]
