"""Terms and names as people list them: in a file of their own, or in a cell beside each record."""

import csv
import io
import math
from pathlib import Path
from typing import Any

import regex

from mechmask.data.options import Protection
from mechmask.data.tables import Row, column_key, read_text
from mechmask.data.terms import fold
from mechmask.errors import InputError, require

_NAME_HALVES = ["first name", "last name"]
_HEADERS = {"name", "names", "term", "terms", "full name", *_NAME_HALVES}
_BETWEEN_TERMS = regex.compile(r"(?<!&#?\w+);|(?<=[^|\s]\s*)\|(?=\s*[^|\s])|\t")
_PERHAPS_BETWEEN_TERMS = regex.compile(r"(?<!\d),|,(?!\d)|\n| (?:/|&|and) ")
_WRITTEN_LIST = regex.compile(r"""\s*\[\s*(?:["'].*["']\s*)?\]\s*""", regex.S)


def listed_terms(protection: Protection, encoding: str | None = None) -> list[str]:
    """The terms and names that were given one by one or in files."""
    files = [*protection.protect_file, *protection.name_file]
    return [*protection.protect, *protection.name, *(term for path in files for term in read_terms(path, encoding))]


def read_terms(path: Path, encoding: str | None = None) -> list[str]:
    """Each line of a text file, or each cell of a CSV or TSV file.

    Only a header is left out. A title above it cannot be told from a term, so it is one.
    """
    text = read_text(path, encoding)
    if path.suffix.lower() in (".csv", ".tsv"):
        separator = "\t" if path.suffix.lower() == ".tsv" else max(",;\t", key=regex.sub(r'"[^"]*"', "", text).count)
        try:
            terms = _cells(list(csv.reader(io.StringIO(text, newline=""), delimiter=separator, strict=True)), path)
        except csv.Error as error:
            raise InputError(f"{path}: broken row, perhaps a stray quotation mark ({error})") from error
    else:  # a spreadsheet that saves as text puts tabs between cells, and quotes round some
        require(path.suffix.lower() not in (".json", ".jsonl"), f"{path}: list the terms in a text, CSV or TSV file")
        terms = [regex.sub(r'^\s*"(.+)"\s*$', r"\1", cell) for line in text.splitlines() for cell in line.split("\t")]
    terms = [term.strip() for term in terms if fold(term)]
    require(terms, f"{path} holds no terms")
    return terms


def _cells(rows: list[list[str]], path: Path) -> list[str]:
    cells: list[str] = []
    header: list[str] = []
    for line, row in enumerate(rows, 1):
        keys = [column_key(cell) for cell in row if cell.strip()]
        if _HEADERS.intersection(keys):
            others = [number for number, key in enumerate(keys, 1) if key not in _HEADERS]
            advice = "Delete it if not, or else the header row"
            require(not others, f"{path}, row {line}: is column {(others or [0])[0]} a column of terms too? {advice}")
            header = keys
            continue
        cells += row
        if sorted(header) == _NAME_HALVES:
            cells.append(" ".join(row if header == _NAME_HALVES else reversed(row)))
    return cells


def terms_in_cell(row: Row, column: str) -> list[str]:
    """A list, one term, or several parted by semicolons, bars or tabs."""
    value = row.get(column)
    is_list = isinstance(value, list) or (isinstance(value, str) and _WRITTEN_LIST.fullmatch(value))
    items = [_as_text(item, row, column) for item in (row.items(column) if is_list else [value])]
    return [term.strip() for item in items for term in _BETWEEN_TERMS.split(item) if fold(term)]


def pieces_of(term: str) -> list[str]:
    """The terms that a cell's term may be a list of. Only the user knows whether "Ann Lee, Bob Ray" is."""
    return [piece.strip(" []'") for piece in _PERHAPS_BETWEEN_TERMS.split(term) if fold(piece.strip(" []'"))]


def _as_text(item: Any, row: Row, column: str) -> str:
    if item is None or (type(item) is float and math.isnan(item)):
        return ""
    if type(item) is float and item.is_integer():  # a column of whole numbers with a gap, as pandas saves it
        return str(int(item))
    is_plain = type(item) in (str, int, float)
    require(is_plain, f"{row.place}: column {column!r} must hold text; for spans, use --spans-column")
    return str(item)
