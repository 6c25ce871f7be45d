"""A grid of runs, here or on a Dask cluster.

A cell is one ordinary run in a folder of its own, so it resumes as any run does. Dask hands a dead worker's
cell to another, which resumes from that folder.
"""

import shutil
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mechmask.errors import InputError, first_line, optional, require
from mechmask.runs.grid import Grid, Point, Program
from mechmask.runs.results import Run, gather, load_run
from mechmask.storage.folders import STATE, claim, numbered
from mechmask.storage.signing import NO_KEY, current_key, signing_with
from mechmask.terminal.progress import console

_ONE_CELL_AT_A_TIME = threading.Lock()
"""Training seeds the whole process's random numbers."""


@dataclass(frozen=True, repr=False)  # Dask logs a failed task's arguments
class Cell:
    program: Program
    point: Point
    folder: Path
    key: bytes
    """The key of whoever started the sweep, so that any worker can resume any other's cell."""

    @property
    def finished(self) -> Path:
        return self.folder / STATE / "finished"


@dataclass(frozen=True)
class Sweep:
    results: dict[str, Any]
    """What the sweep's own `results.json` holds."""
    runs: list[Run]
    """Those of the finished cells."""


def sweep(grid: Grid, out: Path, scheduler: str | None = None, drop_checkpoints: bool = False) -> Sweep:
    """Run every unfinished cell, and gather them all."""
    out, key = out.resolve(), current_key() if grid.is_secret else NO_KEY
    with signing_with(key), claim(out, {"command": f"sweep of {grid.name}"}):
        folders = numbered(out / "cells", [point.identity for point in grid.points])
        cells = [Cell(grid.program, point, folder, key) for point, folder in zip(grid.points, folders, strict=True)]
        waiting = [cell for cell in cells if not cell.finished.exists()]
        console.print(f"{len(cells)} cells, {len(cells) - len(waiting)} of them already finished.")
        failed = []
        for done, (cell, error) in enumerate(_outcomes(waiting, scheduler, drop_checkpoints), 1):
            outcome = f"failed: {error}" if error else "finished"
            console.print(f"Cell {done} of {len(waiting)} {cell.point.shown}: {outcome}")
            if error:  # it may quote the data, or name its file
                reason = "see the terminal" if grid.is_secret else error
                failed.append({"cell": cell.folder.name, "grid": cell.point.shown, "error": reason})
        finished = [cell for cell in cells if cell.finished.exists()]
        for cell in finished if drop_checkpoints else ():
            _drop_checkpoints(cell)
        runs = [(cell.point.shown, load_run(cell.folder)) for cell in finished]
    return Sweep(gather(grid.name, runs) | {"failed": failed}, [run for _, run in runs])


def run_cell(cell: Cell, drop_checkpoints: bool) -> None:
    out = cell.folder.parents[1]
    with _ONE_CELL_AT_A_TIME, signing_with(cell.key):
        require((out / STATE).exists(), "this worker cannot see --out; all must share that folder")
        config = replace(cell.program.config(cell.point.values), out=cell.folder)
        if hasattr(config, "shared"):
            config = replace(config, shared=out / "shared")
        cell.program.run(config)
        cell.finished.touch()
        if drop_checkpoints:
            _drop_checkpoints(cell)


def _drop_checkpoints(cell: Cell) -> None:
    for record in cell.folder.glob("*/training.json"):
        shutil.rmtree(record.parent, ignore_errors=True)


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
            require(future.status != "cancelled", "the scheduler was lost; the same command resumes")
            yield futures[future], _describe(future.exception()) if future.status == "error" else None


def _describe(error: BaseException) -> str:
    return first_line(error) if isinstance(error, InputError) else f"{type(error).__name__}: {first_line(error)}"
