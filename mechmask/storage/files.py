"""Writing files so that a stopped program never leaves half of one under its real name, and reading them back."""

import hashlib
import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mechmask.errors import InputError, require
from mechmask.storage.shapes import MOST_DEPTH, Shape, depth, misfit

PARTIAL = ".partial"
"""The ending of a file that is still being written."""


@contextmanager
def whole_file(path: str | Path) -> Iterator[Path]:
    """Yield a path to write to, which takes the name `path` only if the block succeeds."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}{PARTIAL}")
    try:
        yield draft
        publish(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def publish(draft: Path, path: Path) -> None:
    with draft.open("rb+") as file:
        os.fsync(file.fileno())
    draft.replace(path)


def write_text(path: str | Path, text: str) -> None:
    with whole_file(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(_strict(value), indent=1, ensure_ascii=False) + "\n")


def file_digest(path: Path) -> list[str]:
    """The hash of a file, of each file of weights in a model's folder, or of each file in any other folder."""
    files = [path]
    if path.is_dir():
        weights = [each for each in path.iterdir() if each.suffix in (".safetensors", ".bin")]
        files = sorted(weights or filter(Path.is_file, path.rglob("*")))
    hashes = []
    for each in files:
        with each.open("rb") as file:
            hashes.append(hashlib.file_digest(file, "sha256").hexdigest())
    return hashes


def short_name(name: str) -> str:
    """What may be published of a source: a Hub name as it is, and a local one without its folder."""
    return Path(name).resolve().name if Path(name).exists() else name


def read_json(path: Path, shape: Shape = dict) -> Any:
    """The file's value, which must have this `shape`."""
    try:
        value = json.loads(path.read_text(encoding="utf-8"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: it is empty, or is not JSON that can be read") from error
    require(depth(value) <= MOST_DEPTH, f"{path} is damaged: it is nested more than {MOST_DEPTH} deep")
    require_shape(path, value, shape)
    return value


def require_shape(path: Path, value: Any, shape: Shape) -> None:
    place = misfit(value, shape)
    require(place is None, f"{path} is damaged: {place or 'its value'} is missing, or of the wrong kind")


def _strict(value: Any) -> Any:
    """JSON has no NaN, so an undefined number is written as null."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
