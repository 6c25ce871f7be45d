"""Finding the protected characters of each record, from every source that the user gave."""

import csv
import io
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import regex

from mechmask.data.options import Protection
from mechmask.data.records import Record
from mechmask.data.tables import column_key, read_text
from mechmask.data.terms import Match, Span, Terms, fold, merge
from mechmask.errors import InputError, require

_TITLES = {"mr", "mrs", "ms", "miss", "dr", "prof", "sir", "jr", "sr"}
_LIST_HEADERS = {"name", "names", "term", "terms", "full name", "first name", "last name"}
_TITLE_ROWS = 4
_NAME_PART = regex.compile(r"[^\s,.;()\"“”\p{Pd}·・]+")


def read_terms(path: Path, encoding: str | None = None) -> list[str]:
    """Each line of a text file, or each cell of a CSV or TSV file below any header."""
    text = read_text(path, encoding)
    if path.suffix.lower() in (".csv", ".tsv"):
        separator = "\t" if path.suffix.lower() == ".tsv" else max(",;\t", key=regex.sub(r'"[^"]*"', "", text).count)
        rows = [row for row in csv.reader(io.StringIO(text, newline=""), delimiter=separator) if "".join(row).strip()]
        terms = [cell for row in _below_header(rows, path) for cell in row]
    else:  # a spreadsheet that saves as text puts tabs between cells, and quotes round some
        terms = [regex.sub(r'^\s*"(.+)"\s*$', r"\1", cell) for line in text.splitlines() for cell in line.split("\t")]
    terms = [term.strip() for term in terms if fold(term)]
    require(terms, f"{path} holds no terms")
    return terms


def _below_header(rows: list[list[str]], path: Path) -> list[list[str]]:
    for index, row in enumerate(rows[:_TITLE_ROWS]):
        columns = {column_key(cell) for cell in row} - {""}
        if columns & _LIST_HEADERS:
            others = ", ".join(map(repr, sorted(columns - _LIST_HEADERS)))
            require(not others, f"{path}: is {others} a column of terms too? Delete it if not, or else the header row")
            return rows[index + 1 :]
    return rows


def name_parts(name: str) -> list[str]:
    """The words of a name, without titles and Latin initials."""
    parts = _NAME_PART.findall(name)
    return [part for part in parts if fold(part) not in _TITLES and not regex.fullmatch(r"\p{Latin}?", part)]


def find_spans(
    records: Sequence[Record], protection: Protection, encoding: str | None = None
) -> tuple[list[list[Span]], dict[str, int]]:
    """The spans of each record, and how often each term, name, pattern or other source matched."""
    require(
        protection != Protection(entity=protection.entity, everywhere=protection.everywhere),
        "nothing to protect: give --protect, --name, --pattern, a file or column of terms, --spans-column or --ner",
    )
    names = [*protection.name, *(read_terms(protection.name_file, encoding) if protection.name_file else [])]
    listed = [*protection.protect, *(read_terms(protection.protect_file, encoding) if protection.protect_file else [])]
    terms = Terms([*listed, *names, *(part for name in names for part in name_parts(name))])
    patterns = {pattern: _compile(pattern) for pattern in protection.pattern}
    counts = Counter(dict.fromkeys([*Terms([*listed, *names]).terms, *patterns], 0))
    for column in filter(None, (protection.protect_column, protection.spans_column)):
        present = any(column_key(column) in record.row.cells for record in records)
        require(present, f"{records[0].row.place}: no column named {column!r}")

    found: list[list[Match]] = []
    for record in records:
        matches = _find(terms, record)
        for pattern, compiled in patterns.items():
            matches += [Match(m.start(), m.end(), pattern) for m in compiled.finditer(record.text) if m.group().strip()]
        if protection.protect_column:
            own = Terms(_own_terms(record, protection.protect_column))
            counts.update(dict.fromkeys(own.terms, 0))
            matches += _find(own, record)
        if protection.spans_column:
            matches += _given_spans(record, protection.spans_column)
        found.append(matches)
    if protection.ner:
        from mechmask.data.entities import find_entities

        for matches, entities in zip(found, find_entities(protection.ner, [r.text for r in records]), strict=True):
            matches += entities
    found = _of_types(found, protection.entity)

    counts.update(match.term for matches in found for match in matches)
    if protection.everywhere:
        texts = {r.text[start:end] for r, matches in zip(records, found, strict=True) for start, end, _ in matches}
        spread = Terms(sorted(filter(fold, texts)))
        found = [matches + _find(spread, record) for record, matches in zip(records, found, strict=True)]
    return [merge(match[:2] for match in matches) for matches in found], dict(counts)


class Entity(Match):
    """A span whose `term` is its type, such as PERSON."""


def _of_types(found: list[list[Match]], wanted: Sequence[str]) -> list[list[Match]]:
    present = {match.term.upper() for matches in found for match in matches if isinstance(match, Entity)}
    kept = {name.upper() for name in wanted} or present
    unknown, known = ", ".join(sorted(kept - present)), ", ".join(sorted(present)) or "none"
    require(not unknown, f"no span has the type {unknown}; the types found are: {known}")
    return [[m for m in matches if not isinstance(m, Entity) or m.term.upper() in kept] for matches in found]


def _compile(pattern: str) -> regex.Pattern[str]:
    try:
        return regex.compile(pattern)
    except regex.error as error:
        raise InputError(f"the pattern {pattern!r} is broken: {error}") from error


def _find(terms: Terms, record: Record) -> list[Match]:
    matches = set(terms.find(record.text))
    for start, end in record.parts:
        matches.update(Match(start + a, start + b, term) for a, b, term in terms.find(record.text[start:end]))
    return list(matches)


def _own_terms(record: Record, column: str) -> list[str]:
    """A list, one term, or several typed into one cell."""
    value = record.row.get(column)
    if isinstance(value, list) or (isinstance(value, str) and regex.match(r'\s*\[\s*["\]]', value)):
        items = record.row.items(column)
    else:
        items = [] if value is None else [record.row.text(column)]
        if items and fold(items[0]) and not _find(Terms(items), record):
            items = [part.strip(" []'") for part in regex.split(r"[;,|\n]", items[0])]
    plain = all(type(item) in (str, int) for item in items)
    require(plain, f"{record.row.place}: column {column!r} must hold text; for spans, use --spans-column")
    return [str(item) for item in items if fold(str(item))]


def _given_spans(record: Record, column: str) -> Iterator[Entity]:
    place, text = record.row.place, record.text
    require(text in record.row.cells.values(), f"{place}: character spans need the text in one column, unchanged")
    for span in record.row.items(column):
        fields: dict[str, Any] = (
            dict(zip(("start", "end", "label"), span, strict=False)) if isinstance(span, list) else span
        )
        require(isinstance(fields, dict), f"{place}: a span must be [start, end], or an object with those fields")
        edges: list[Any] = [fields.get(edge, fields.get(f"{edge}_position")) for edge in ("start", "end")]
        start, end = edges
        require(type(start) is int and type(end) is int, f"{place}: a span needs whole numbers as its start and end")
        require(
            0 <= start < end <= len(text),
            f"{place}: the span {start}-{end} is outside its text of {len(text)} characters",
        )
        stated = fields.get("entity_value") or fields.get("value") or fields.get("text") or text[start:end]
        require(
            fold(str(stated)) == fold(text[start:end]),
            f"{place}: the span {start}-{end} does not hold its stated value",
        )
        yield Entity(start, end, str(fields.get("entity_type") or fields.get("label") or fields.get("type") or "span"))
