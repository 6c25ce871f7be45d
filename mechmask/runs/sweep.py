"""`mechmask sweep`: a grid of runs, here or on a Dask cluster, gathered into one table and one report.

A cell is one ordinary run in a folder of its own, so it resumes as any run does. Dask hands a dead worker's
cell to another, which goes on from that folder.
"""

import shutil
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from importlib import import_module
from itertools import product
from pathlib import Path
from typing import Any

from mechmask.data.options import Protection
from mechmask.errors import InputError, first_line, optional, require
from mechmask.runs.results import gather, load_run
from mechmask.storage.files import file_digest
from mechmask.storage.folders import STATE, claim, digest
from mechmask.terminal.arguments import as_flags, parse, read_config
from mechmask.terminal.progress import console

MOST_CELLS = 10_000
_PATH_OPTIONS = ("model", "data", "test_data", "held_out", "protect_file", "name_file", "ner")
_MAY_BE_SECRET = {"data", "held_out", "model", "template", *(field.name for field in fields(Protection))}
_ONE_CELL_AT_A_TIME = threading.Lock()  # training seeds the whole process's random numbers


@dataclass(frozen=True)
class Cell:
    run: str
    flags: list[str]
    shown: dict[str, Any]
    """Its place in the grid, fit to publish."""
    folder: Path
    root: Path
    """Where the sweep was started, and so where its experiment module is."""

    @property
    def finished(self) -> Path:
        return self.folder / STATE / "finished"


def sweep(
    grid: Path, out: Path, publish: Callable[..., None], scheduler: str | None, drop_checkpoints: bool
) -> dict[str, Any]:
    """Run every unfinished cell, then write `results.json`, `table.csv` and `report.html`. Returns the first."""
    out = out.resolve()
    cells = plan(grid, out)
    module, _, _ = _load(cells[0])
    with claim(out, {"command": f"sweep of {cells[0].run}"}):
        waiting = [cell for cell in cells if not cell.finished.exists()]
        console.print(f"{len(cells)} cells, {len(cells) - len(waiting)} of them already finished.")
        failed = []
        for done, (cell, error) in enumerate(_outcomes(waiting, scheduler, drop_checkpoints), 1):
            console.print(f"Cell {done} of {len(waiting)} {cell.shown}: {f'failed: {error}' if error else 'finished'}")
            if error:  # a study's error may quote a protected term
                reason = "see the terminal" if cell.run == "study" else error
                failed.append({"cell": cell.folder.name, "grid": cell.shown, "error": reason})
        finished = [cell for cell in cells if cell.finished.exists()]
        for cell in finished if drop_checkpoints else ():
            _drop_checkpoints(cell)
        runs = [(cell.shown, load_run(cell.folder)) for cell in finished]
        document = gather(cells[0].run, runs) | {"failed": failed}
        across = module.across_runs([run for _, run in runs]) if runs and hasattr(module, "across_runs") else []
        publish(document, across, out)
    return document


def plan(path: Path, out: Path) -> list[Cell]:
    """Every cell of the config, each checked."""
    config = read_config(path)
    unknown = sorted(set(config) - {"run", "preset", "base", "grid"})
    require(not unknown, f"{path}: unknown key {unknown[:1]}; a sweep has run, preset, [base] and [grid]")
    require(isinstance(config.get("run"), str), f'{path}: run must be "study" or an experiment, such as "watermark"')
    require(
        all(isinstance(config.get(part, {}), dict) for part in ("base", "grid")), f"{path}: base and grid are tables"
    )
    base, grid = ({k.replace("-", "_"): v for k, v in config.get(part, {}).items()} for part in ("base", "grid"))
    for key, values in grid.items():
        distinct = isinstance(values, list) and values and len(set(map(repr, values))) == len(values)
        require(distinct, f"{path}: {key} in [grid] must be a list of different values")
        require(key not in base, f"{path}: {key} stands in both [base] and [grid]")
    require(not {"out", "shared", "redraw"} & {*base, *grid}, f"{path}: the sweep sets out, shared and redraw itself")
    for key in {"condition", "conditions"} & set(grid):  # one cell trains them all, and measures its baseline once
        base["conditions"] = grid.pop(key)
    size = 1
    for values in grid.values():
        size *= len(values)
    require(size <= MOST_CELLS, f"{path}: {size:,} cells are more than the limit of {MOST_CELLS:,}")

    cells, blank = [], Cell(config["run"], [], {}, out, Path.cwd())
    _, kind, presets = _load(blank)
    hides = blank.run == "study" and not base.get("reveal")
    for point in (dict(zip(grid, values, strict=True)) for values in product(*grid.values())):
        values = base | point
        local = {
            k: Path(v).resolve() for k in _PATH_OPTIONS if isinstance(v := values.get(k), str) and Path(v).exists()
        }
        flags = as_flags(kind, values | {key: str(value) for key, value in local.items()}, str(path))
        flags += ["--preset", str(config["preset"])] if "preset" in config else []
        parse(kind, flags, str(path), presets)
        contents = {key: file_digest(value) for key, value in local.items()}
        shown = {k: f"#{grid[k].index(v) + 1}" if hides and _is_private(k, local) else v for k, v in point.items()}
        name = digest([values | contents, config.get("preset")])[:12]
        cells.append(replace(blank, flags=flags, shown=shown, folder=out / "cells" / name))
    return cells


def _is_private(key: str, local: dict[str, Path]) -> bool:
    return key in _MAY_BE_SECRET and (key != "model" or key in local)


def _load(cell: Cell) -> tuple[Any, type, Any]:
    """The module that has `run`, its kind of config, and its presets."""
    if cell.run == "study":
        study = import_module("mechmask.commands.study")
        return study, study.Config, None
    name = cell.run if "." in cell.run else f"experiments.{cell.run}"
    if str(cell.root) not in sys.path:
        sys.path.append(str(cell.root))
    try:
        module = import_module(name)
    except ModuleNotFoundError as error:
        raise InputError(f"cannot import {name} ({error}); start the sweep from the folder that holds it") from error
    require(all(hasattr(module, n) for n in ("Config", "PRESETS", "run", "report")), f"{name} is not an experiment")
    return module, module.Config, module.PRESETS


def run_cell(cell: Cell, drop_checkpoints: bool) -> None:
    with _ONE_CELL_AT_A_TIME:
        require((cell.folder.parents[1] / STATE).exists(), "this worker cannot see --out; all must share that folder")
        module, kind, presets = _load(cell)
        config: Any = replace(parse(kind, cell.flags, cell.run, presets), out=cell.folder)
        if hasattr(config, "shared"):
            config = replace(config, shared=cell.folder.parents[1] / "shared")
        module.report(module.run(config)).save(cell.folder / "report.html")
        cell.finished.touch()
        if drop_checkpoints:
            _drop_checkpoints(cell)


def _drop_checkpoints(cell: Cell) -> None:
    for condition in load_run(cell.folder).detail("training"):
        shutil.rmtree(cell.folder / condition, ignore_errors=True)


def _outcomes(
    cells: Sequence[Cell], scheduler: str | None, drop_checkpoints: bool
) -> Iterator[tuple[Cell, str | None]]:
    """Each cell as it ends, with its error if it failed."""
    if scheduler is None:
        for cell in cells:
            try:
                run_cell(cell, drop_checkpoints)
                yield cell, None
            except Exception as error:
                yield cell, _describe(error)
        return
    distributed = optional("distributed", "cluster")
    with distributed.Client(scheduler, set_as_default=False) as client:
        if not client.nthreads():
            console.print("Waiting for a worker to join the scheduler.")
        futures = {client.submit(run_cell, cell, drop_checkpoints, pure=False): cell for cell in cells}
        for future in distributed.as_completed(futures, loop=client.loop):
            require(future.status != "cancelled", "the scheduler was lost; the same command goes on")
            yield futures[future], _describe(future.exception()) if future.status == "error" else None


def _describe(error: BaseException) -> str:
    return first_line(error) if isinstance(error, InputError) else f"{type(error).__name__}: {first_line(error)}"
