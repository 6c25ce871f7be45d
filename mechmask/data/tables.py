"""Reading rows from files and Hub data sets. Column names are matched whatever their case and outer spaces."""

import csv
import io
import json
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from mechmask.errors import InputError, first_line, require

MOST_BYTES = 500_000_000
TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
TEXT_SUFFIXES = ("", ".txt", ".text", ".md")
_SEPARATORS = ",;\t|"
_ROWS_ABOVE_HEADER = 20

Shapes = Sequence[Sequence[str]]
"""The sets of columns that a caller can use, in order of preference."""


@dataclass(frozen=True)
class Row:
    place: str
    """The file and row, for messages."""
    cells: dict[str, Any]

    def get(self, column: str) -> Any:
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
        """A list, which a CSV file holds as JSON."""
        value = self.get(column) or []
        if isinstance(value, str):
            value = _parse_json(value, f"{self.place}, column {column!r}")
        require(isinstance(value, list), f"{self.place}: column {column!r} must hold a list")
        return value


Table = tuple[Sequence[str], list[Row]]


def column_key(name: str) -> str:
    return " ".join(name.casefold().split())


def read_text(path: Path, encoding: str | None = None) -> str:
    _require_readable(path)
    raw = path.read_bytes()
    try:
        return raw.decode(encoding or json.detect_encoding(raw)).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        hint = "save it as UTF-8, or name its encoding, as in --encoding cp1252"
        raise InputError(f"{path}, line {line}: not {error.encoding.upper()} text; {hint}") from error
    except LookupError as error:
        raise InputError(f"{encoding!r} is not the name of a text encoding") from error


def read_table(source: str | Path, shapes: Shapes, *, split: str = "train", encoding: str | None = None) -> Table:
    """The first of `shapes` that the file or Hub data set has, and its rows that are not empty."""
    path, suffix = Path(source), Path(source).suffix.lower()
    if suffix in (".csv", ".tsv"):
        found = _delimited(path, read_text(path, encoding), shapes)
    elif suffix == ".parquet":
        found = _numbered(source, _parquet(path))
    elif suffix in TABLE_SUFFIXES:
        found = _json(path, read_text(path, encoding))
    else:
        require(not path.is_file(), f"{source}: cannot read this kind of file; use one of {', '.join(TABLE_SUFFIXES)}")
        found = _numbered(source, _hub(str(source), split))
    return _table(source, found, shapes)


def table_of(name: str, rows: Iterable[Any], shapes: Shapes) -> Table:
    """Like `read_table`, for rows in memory."""
    return _table(name, _numbered(name, rows), shapes)


def _table(source: str | Path, found: Iterable[tuple[str, Any]], shapes: Shapes) -> Table:
    rows = []
    for place, cells in found:
        require(isinstance(cells, dict), f"{place}: expected an object with named fields, not {type(cells).__name__}")
        if any(value is not None and value != "" for value in cells.values()):
            rows.append(Row(place, {column_key(name): value for name, value in cells.items()}))
    require(rows, f"{source} has no rows")
    columns = list(dict.fromkeys(name for row in rows for name in row.cells))
    shape = _shape_of(columns, shapes)
    if shape is None:
        raise InputError(f"{source}: {_wanted(shapes)}; it has {', '.join(map(repr, columns[:20]))}")
    return shape, rows


def _require_readable(path: Path) -> None:
    require(path.is_file(), f"{path}: no such file")
    require(path.stat().st_size > 0, f"{path} is empty")
    require(path.stat().st_size <= MOST_BYTES, f"{path} is larger than the limit of {MOST_BYTES // 10**6} MB")


def _shape_of(columns: Sequence[str], shapes: Shapes) -> Sequence[str] | None:
    present = set(map(column_key, columns))
    return next((shape for shape in shapes if present.issuperset(map(column_key, shape))), None)


def _wanted(shapes: Shapes) -> str:
    return "a column is missing: it needs " + ", or ".join(" and ".join(map(repr, shape)) for shape in shapes)


def _numbered(source: str | Path, rows: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"{source}, row {number}", row) for number, row in enumerate(rows, 1))


def _parse_json(text: str, place: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=lambda pairs: _without_repeats(pairs, place))
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text.strip() else ""
        raise InputError(f"{place}: broken JSON ({line}character {error.colno}: {error.msg})") from error


def _without_repeats(pairs: list[tuple[str, Any]], place: str) -> dict[str, Any]:
    fields = dict(pairs)
    require(len(fields) == len(pairs), f"{place}: a field is given twice")
    return fields


def _json(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    lines = [(n, line) for n, line in enumerate(io.StringIO(text, newline=None), 1) if line.strip()]
    one_per_line = path.suffix.lower() != ".json" or (len(lines) > 1 and all(line[0] == "{" for _, line in lines))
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
    for separator in sorted(_SEPARATORS, key=lambda s: s != ("\t" if path.suffix.lower() == ".tsv" else ",")):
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


def _parquet(path: Path) -> list[dict[str, Any]]:
    from pyarrow import ArrowException, parquet

    _require_readable(path)
    try:
        return parquet.read_table(path).to_pylist()
    except (ArrowException, OSError) as error:
        raise InputError(f"{path}: not a readable Parquet file ({first_line(error)})") from error


def _hub(name: str, split: str) -> list[dict[str, Any]]:
    import datasets

    try:
        with tempfile.TemporaryDirectory() as scratch:  # a local folder's text must not stay in the library's cache
            private = {"cache_dir": scratch, "keep_in_memory": True} if Path(name).is_dir() else {}
            table = datasets.load_dataset(name, split=split, **private)
    except Exception as error:  # datasets and the Hub client each raise their own kinds
        raise InputError(f"{name} is neither a file nor a data set that can be loaded: {first_line(error)}") from error
    too_large = f"{name} is larger than the limit of {MOST_BYTES // 10**6} MB; take a part, as in --split 'train[:10%]'"
    require(table.data.nbytes <= MOST_BYTES, too_large)
    return table.to_list()
