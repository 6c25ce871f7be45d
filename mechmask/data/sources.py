"""What a source of data is made of: one file, the files of a folder, or a data set on the Hub."""

from pathlib import Path
from typing import Any

import regex
lazy import datasets

from mechmask.errors import InputError, first_line, require

MOST_BYTES = 500_000_000
TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".xlsx")
TEXT_SUFFIXES = ("", ".txt", ".text", ".md")
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")

_ABOUT_THE_DATA = regex.compile(r"(?i)(?:readme|licen[cs]e)(?:\.\w+)?|(?:dataset_infos?|dataset_dict|state)\.json")
_SPLITS = {"train": "train", "test": "test"} | dict.fromkeys(["validation", "valid", "val", "dev"], "validation")
_SHARD = regex.compile(r"[-_]?\d+(?:-of-\d+)?(?:-\p{AHex}+)?$")
_MOST_CSV_COLUMNS = 1000


def suffix_of(path: Path) -> str:
    """In lower case, and under any compression: ".csv" for NOTES.CSV.gz."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSED_SUFFIXES else path).suffix.lower()


def is_plain_text(source: str | Path) -> bool:
    path = Path(source)
    return not path.is_dir() and suffix_of(path) in TEXT_SUFFIXES and (bool(path.suffix) or path.is_file())


def is_local(source: str | Path) -> bool:
    return Path(source).exists() or suffix_of(Path(source)) in {*TABLE_SUFFIXES, *TEXT_SUFFIXES} - {""}


def files_of(source: str | Path, split: str) -> list[Path]:
    """A folder has splits only if each file or its folder is named for one: blood-test.txt is just a file."""
    folder = Path(source)
    if not folder.is_dir():
        return [folder]
    inside = [path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file()]
    visible = [path for path in inside if not any(part.startswith(".") for part in path.parts)]
    files = [path for path in visible if not _ABOUT_THE_DATA.fullmatch(path.name)]
    require(files, f"the folder {source} holds no data")
    name = split.partition("[")[0]
    name = _SPLITS.get(name, name)
    splits = [_split_of(path, name) for path in files]
    if name in splits:
        beside = [str(path) for path, own in zip(files, splits, strict=True) if own is None]
        require(not beside, f"the folder {source} has a {name} split, and {beside[:1]} is in none; name the files")
        files = [path for path, own in zip(files, splits, strict=True) if own == name]
    else:
        require(name == "train", f"the folder {source} has no split named {name!r}")
    size = sum((folder / path).stat().st_size for path in files)
    require(size <= MOST_BYTES, f"the folder {source} is larger than the limit of {MOST_BYTES // 10**6} MB")
    return [folder / path for path in files]


def _split_of(path: Path, wanted: str) -> str | None:
    """As in train/a.csv, train-00000-of-00002.parquet and dialogsum.dev.jsonl."""
    known = {wanted: wanted} | _SPLITS
    names = (_SHARD.sub("", piece) for part in path.parts for piece in part.casefold().split("."))
    return next((known[name] for name in names if name in known), None)


def part_of(rows: list[Any], split: str) -> list[Any]:
    """The rows that a split such as 'train[:10%]' asks for."""
    if "[" not in split:
        return rows
    try:
        parts = datasets.ReadInstruction.from_spec(split).to_absolute({split.partition("[")[0]: len(rows)})
    except (ValueError, AssertionError) as error:
        raise InputError(f"--split is broken: {first_line(error)}") from error
    return [row for part in parts for row in rows[part.from_ : part.to]]


def read_hub(name: str, split: str) -> tuple[list[dict[str, Any]], bool]:
    """The rows, and whether each is a whole text file. No cell of a CSV file is taken for a number or a gap."""
    as_written: dict[str, dict[str, Any]] = {
        "csv": {"converters": dict.fromkeys(range(_MOST_CSV_COLUMNS), str), "na_filter": False},
        "text": {"sample_by": "document"},
    }
    try:
        format_name = datasets.load_dataset_builder(name).name
        wanted = split.partition("[")[0] if format_name == "text" else split  # a part of a text counts its lines
        table = datasets.load_dataset(name, split=wanted, **as_written.get(format_name, {}))
    except Exception as error:  # datasets and the Hub client each raise their own kinds
        raise InputError(f"{name} is neither a file nor a data set that can be loaded: {first_line(error)}") from error
    too_large = f"{name} is larger than the limit of {MOST_BYTES // 10**6} MB; take a part, as in --split 'train[:10%]'"
    require(table.data.nbytes <= MOST_BYTES, too_large)
    return table.to_list(), format_name == "text"
