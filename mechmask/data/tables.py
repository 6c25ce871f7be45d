"""Reading rows. Column names are matched whatever their case and outer spaces."""

import ast
import csv
import io
import json
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import fsspec
lazy import datasets
lazy import pandas as pd

from mechmask.data.sources import MOST_BYTES, TABLE_SUFFIXES, files_of, is_local, part_of, read_hub, suffix_of
from mechmask.errors import InputError, first_line, require
lazy from mechmask.data.parquet import read_parquet  # pyarrow is slow to import

_SEPARATORS = ",;\t|"
_SHAPES_LISTED = 8  # more would not fit a line
_ROWS_ABOVE_HEADER = 20  # room for a title, a date and some notes

Shapes = Sequence[Sequence[str]]
"""The sets of columns that a caller can use, in order of preference."""


@dataclass(frozen=True)
class Row:
    place: str
    """The file and row, for messages."""
    cells: dict[str, Any]
    used: set[str] = field(default_factory=set)
    """The columns that have been asked for, so that the others can be named as left out."""
    left_out: set[str] = field(default_factory=set)
    """What else of the row a reader had no use for."""

    @property
    def unused(self) -> set[str]:
        filled = {name for name, value in self.cells.items() if name and value not in (None, "", [], {})}
        return {f"column {name}" for name in filled - self.used} | self.left_out

    def get(self, column: str) -> Any:
        self.used.add(column_key(column))
        return self.cells.get(column_key(column))

    def value(self, column: str) -> Any:
        require(self.get(column) is not None, f"{self.place}: no value in column {column!r}")
        return self.get(column)

    def text(self, column: str) -> str:
        value = self.value(column)
        if type(value) not in (str, int, float):
            raise InputError(f"{self.place}: column {column!r} holds a {type(value).__name__}, not text")
        return str(value)

    def items(self, column: str) -> list[Any]:
        """A list, which a CSV file holds as JSON or, if pandas wrote it, as Python."""
        value = self.get(column) or []
        if isinstance(value, str):
            value = parse_cell(value, f"{self.place}, column {column!r}")
        require(isinstance(value, list), f"{self.place}: column {column!r} must hold a list")
        return value


Table = tuple[Sequence[str], list[Row]]


def column_key(name: str) -> str:
    return " ".join(name.casefold().split())


def read_text(path: Path, encoding: str | None = None) -> str:
    _require_readable(path)
    try:
        with path.open("rb") as file:
            unpack = fsspec.compression.compr[fsspec.utils.infer_compression(path.name)]
            raw = unpack(file, mode="rb").read(MOST_BYTES + 1)
    except Exception as error:  # each kind of compression raises its own
        raise InputError(f"{path} cannot be read: {first_line(error)}") from error
    _require_size(path, len(raw))
    try:
        return raw.decode(encoding or json.detect_encoding(raw)).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        hint = "save it as UTF-8, or name its encoding, as in --encoding cp1252"
        raise InputError(f"{path}, line {line}: not {error.encoding.upper()} text; {hint}") from error
    except LookupError as error:
        raise InputError(f"{encoding!r} is not the name of a text encoding") from error


def read_table(source: str | Path, shapes: Shapes, *, split: str = "train", encoding: str | None = None) -> Table:
    """The first of `shapes` that the file, folder or Hub data set has, and its rows that are not empty."""
    if not is_local(source):
        return table_of(str(source), read_hub(str(source), split)[0], shapes)
    found = [row for path in files_of(source, split) for row in _rows_of(path, shapes, encoding)]
    shape, rows = _table(source, found, shapes)
    return shape, part_of(rows, split)


def _rows_of(path: Path, shapes: Shapes, encoding: str | None) -> Iterable[tuple[str, Any]]:
    suffix = suffix_of(path)
    require(suffix in TABLE_SUFFIXES, f"{path}: cannot read this kind of file; use one of {', '.join(TABLE_SUFFIXES)}")
    if suffix in (".csv", ".tsv"):
        return _delimited(path, read_text(path, encoding), shapes)
    if suffix == ".xlsx":
        return _delimited(path, _sheet_as_csv(path), shapes)
    if suffix == ".arrow":
        return _numbered(path, _arrow(path))
    if suffix == ".parquet":
        _require_readable(path)
        return _numbered(path, read_parquet(path, MOST_BYTES))
    return _json(path, read_text(path, encoding))


def table_of(name: str, rows: Iterable[Any], shapes: Shapes) -> Table:
    """Like `read_table`, for rows in memory."""
    return _table(name, _numbered(name, rows), shapes)


def _table(source: str | Path, found: Iterable[tuple[str, Any]], shapes: Shapes) -> Table:
    rows = []
    for place, cells in found:
        require(isinstance(cells, dict), f"{place}: expected an object with named fields, not {type(cells).__name__}")
        if isinstance(cells.get("data"), dict):  # Label Studio keeps a task's own fields there
            cells = {name: value for name, value in cells.items() if name != "data"} | cells["data"]
        if any(value is not None and value != "" for value in cells.values()):
            rows.append(Row(place, {column_key(str(name)): value for name, value in cells.items()}))
    require(rows, f"{source} has no rows")
    columns = list(dict.fromkeys(name for row in rows for name in row.cells))
    shape = _shape_of(columns, shapes)
    if shape is None:
        raise InputError(f"{source}: {_wanted(shapes)}; it has {', '.join(map(repr, columns[:20]))}")
    return shape, rows


def _require_readable(path: Path) -> None:
    require(path.is_file(), f"{path}: no such file")
    require(path.stat().st_size > 0, f"{path} is empty")
    _require_size(path, path.stat().st_size)


def _require_size(path: Path, size: int) -> None:
    require(size <= MOST_BYTES, f"{path} is larger than the limit of {MOST_BYTES // 10**6} MB")


def _shape_of(columns: Sequence[str], shapes: Shapes) -> Sequence[str] | None:
    present = set(map(column_key, columns))
    return next((shape for shape in shapes if present.issuperset(map(column_key, shape))), None)


def _wanted(shapes: Shapes) -> str:
    listed = [" and ".join(map(repr, shape)) for shape in shapes[:_SHAPES_LISTED]]
    return (
        "a column is missing: it needs "
        + ", or ".join(listed)
        + (", or another usual shape" if len(shapes) > len(listed) else "")
    )


def _numbered(source: str | Path, rows: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"{source}, row {number}", row) for number, row in enumerate(rows, 1))


def _parse_json(text: str, place: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=lambda pairs: _without_repeats(pairs, place))
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text.strip() else ""
        raise InputError(f"{place}: broken JSON ({line}character {error.colno}: {error.msg})") from error
    except RecursionError as error:
        raise InputError(f"{place}: the JSON is nested too deeply") from error
    except InputError:
        raise
    except ValueError as error:  # Python refuses an integer of more than 4,300 digits
        raise InputError(f"{place}: a number is too long; put it in quotation marks") from error


def parse_cell(text: str, place: str) -> Any:
    """A list or an object that was saved as text."""
    try:
        return _parse_json(text, place)
    except InputError as error:
        try:
            return ast.literal_eval(text.strip())
        except ValueError, TypeError, SyntaxError, RecursionError, MemoryError:
            raise error from None


def _without_repeats(pairs: list[tuple[str, Any]], place: str) -> dict[str, Any]:
    fields = dict(pairs)
    require(len(fields) == len(pairs), f"{place}: a field is given twice")
    return fields


def _json(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    lines = [(n, line) for n, line in enumerate(io.StringIO(text, newline=None), 1) if line.strip()]
    one_per_line = suffix_of(path) != ".json" or (len(lines) > 1 and all(line[0] == "{" for _, line in lines))
    if one_per_line and not text.lstrip().startswith("["):
        return ((f"{path}, line {n}", _parse_json(line.lstrip("\ufeff"), f"{path}, line {n}")) for n, line in lines)
    value = _parse_json(text, str(path))
    if isinstance(value, dict):
        value = value["data"] if isinstance(value.get("data"), list) else [value]
    require(isinstance(value, list), f"{path}: expected a list of objects")
    return _numbered(path, value)


def _delimited(path: Path, text: str, shapes: Shapes) -> Iterator[tuple[str, Any]]:
    """The header is the first row that names usable columns, and it shows the separator. Titles may stand above."""
    csv.field_size_limit(MOST_BYTES)
    headers = []
    for separator in sorted(_SEPARATORS, key=lambda s: s != ("\t" if suffix_of(path) == ".tsv" else ",")):
        top = islice(csv.reader(io.StringIO(text[:1_000_000], newline=""), delimiter=separator), _ROWS_ABOVE_HEADER)
        headers += [(index, separator, row) for index, row in enumerate(top) if _shape_of(row, shapes)]
    require(headers, f"{path}: {_wanted(shapes)}, in a header among its first {_ROWS_ABOVE_HEADER} rows")
    above, separator, header = min(headers, key=lambda found: found[0])
    names = [column_key(name) for name in header if name.strip()]
    require(len(set(names)) == len(names), f"{path}: two columns have the same name")

    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, strict=True)
    line = 1
    try:
        for index, cells in enumerate(reader):
            place, line = f"{path}, line {line}", reader.line_num + 1
            if index > above and any(cell.strip() for cell in cells) and cells != header:
                extra = any(cell.strip() for cell in cells[len(header) :])
                require(not extra, f"{place}: more cells than the header has; quote text that holds {separator!r}")
                yield place, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: broken row, perhaps a stray quotation mark ({error})") from error


def _arrow(path: Path) -> list[dict[str, Any]]:
    """As `Dataset.save_to_disk` writes it."""
    _require_readable(path)
    try:
        return list(datasets.Dataset.from_file(str(path)).to_list())
    except (ValueError, OSError) as error:
        raise InputError(f"{path}: not a readable Arrow file ({first_line(error)})") from error


def _sheet_as_csv(path: Path) -> str:
    """A workbook's one sheet, so that titles and empty rows are treated as in a CSV file."""
    _require_readable(path)
    try:
        with zipfile.ZipFile(path) as archive:
            _require_size(path, sum(member.file_size for member in archive.infolist()))
        sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=str, na_filter=False, engine="openpyxl")
    except InputError:
        raise
    except Exception as error:  # the zip, XML and workbook layers each raise their own kinds
        raise InputError(f"{path}: not a readable workbook ({first_line(error)})") from error
    filled = [sheet for sheet in sheets.values() if not sheet.empty]
    require(len(filled) == 1, f"{path} has {len(filled)} sheets that are not empty; save the one to use by itself")
    _require_size(path, sum(map(len, filled[0].to_numpy().flat)))
    return str(filled[0].to_csv(header=False, index=False))
