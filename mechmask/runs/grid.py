"""A sweep's config file, as the checked options of each of its cells."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, Protocol

from mechmask.data.options import Protection
from mechmask.errors import require
from mechmask.runs.experiment import DATA_OPTIONS
from mechmask.storage.files import file_digest
from mechmask.terminal.options import read_config

MOST_CELLS = 10_000
"""Each cell's options are checked before any runs, and this many take about a minute."""

_SECRET_OPTIONS = {*DATA_OPTIONS, "held_out", "template", *(field.name for field in fields(Protection))}
"""These name the user's data or terms."""
_SOURCE_OPTIONS = {*DATA_OPTIONS, "held_out", "model", "ner"}
"""These are a Hub name or a path. Any option of the type `Path` is a path too."""


class Program(Protocol):
    """What a sweep runs in each cell. It is sent to the workers."""

    @property
    def path_options(self) -> set[str]: ...

    def config(self, values: Mapping[str, Any]) -> Any:
        """A dataclass with the field `out`. Bad values are refused."""

    def run(self, config: Any) -> None:
        """Leave a finished run in `config.out`."""


@dataclass(frozen=True, repr=False)
class Point:
    values: dict[str, Any]
    """The cell's options, with absolute paths."""
    identity: Any
    """The same with each file's contents in place of its path, and the preset."""
    shown: dict[str, Any]
    """Its place in the grid, fit to publish."""


@dataclass(frozen=True)
class Grid:
    name: str
    program: Program
    points: list[Point]
    is_secret: bool
    """The cells read the user's own data or terms."""


def read_grid(path: Path, find_program: Callable[[str, str | None], Program]) -> Grid:
    """`find_program` is given the file's `run` and `preset`."""
    config = read_config(path)
    base, axes = _tables(config, path)
    program = find_program(config["run"], config.get("preset"))
    paths, contents = _SOURCE_OPTIONS | program.path_options, cache(file_digest)
    is_secret = bool(_SECRET_OPTIONS & {*base, *axes})
    revealed = base.get("reveal") is True

    points, copies = [], Counter[str]()
    for place in (dict(zip(axes, values, strict=True)) for values in product(*axes.values())):
        given = base | place
        values = {key: _with_paths(v, str) if key in paths else v for key, v in given.items()}
        program.config(values)
        identity = {key: _with_paths(v, contents) if key in paths else v for key, v in given.items()}
        hidden = {key for key in place if key in _SECRET_OPTIONS or identity[key] != given[key]}
        numbers = {key: f"#{axes[key].index(place[key]) + 1}" for key in hidden if is_secret and not revealed}
        # Two files of the same contents are still two cells.
        copies[repr(identity)] += 1
        points.append(Point(values, [identity, config.get("preset"), copies[repr(identity)]], place | numbers))
    return Grid(config["run"], program, points, is_secret)


def _tables(config: dict[str, Any], path: Path) -> tuple[dict[str, Any], dict[str, list[Any]]]:
    """The options that all cells share, and the values of each axis."""
    unknown = sorted(set(config) - {"run", "preset", "base", "grid"})
    require(not unknown, f"{path}: unknown key {unknown[:1]}; a sweep has run, preset, [base] and [grid]")
    require(isinstance(config.get("run"), str), f'{path}: run must be "study" or an experiment, such as "watermark"')
    require(isinstance(config.get("preset", ""), str), f"{path}: preset must be a name")
    tables = [config.get(part, {}) for part in ("base", "grid")]
    require(all(isinstance(table, dict) for table in tables), f"{path}: base and grid are tables")
    base, axes = ({key.replace("-", "_"): value for key, value in table.items()} for table in tables)
    require(list(map(len, tables)) == [len(base), len(axes)], f"{path}: a key is given twice, with - and with _")
    for key, values in axes.items():
        distinct = isinstance(values, list) and values and len(set(map(repr, values))) == len(values)
        require(distinct, f"{path}: {key} in [grid] must be a list of different values")
        require(key not in base, f"{path}: {key} stands in both [base] and [grid]")
    require(not {"out", "shared", "redraw"} & {*base, *axes}, f"{path}: the sweep sets out, shared and redraw itself")
    require("reveal" not in axes, f"{path}: reveal belongs in [base]")
    for key in {"condition", "conditions"} & set(axes):  # one cell trains them all, and measures its baseline once
        require("conditions" not in base, f"{path}: list the conditions in one place")
        base["conditions"] = axes.pop(key)
    size = math.prod(map(len, axes.values()))
    require(size <= MOST_CELLS, f"{path}: {size:,} cells are more than the limit of {MOST_CELLS:,}")
    return base, axes


def _with_paths(value: Any, convert: Callable[[Path], Any]) -> Any:
    """`value`, or each of its items, with `convert` applied to whatever names a local file or folder."""
    if isinstance(value, list):
        return [_with_paths(item, convert) for item in value]
    is_local = isinstance(value, str) and value and Path(value).exists()
    return convert(Path(value).resolve()) if is_local else value
