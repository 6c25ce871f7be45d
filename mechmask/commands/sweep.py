"""`mechmask sweep`: a grid of runs, gathered into one table and one report."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from tyro.conf import Positional

import mechmask as mm
from mechmask.commands import study
from mechmask.errors import InputError, require
from mechmask.terminal.arguments import parse
from mechmask.terminal.options import options_of
lazy from mechmask.runs.grid import read_grid
lazy from mechmask.runs.sweep import sweep
lazy from mechmask.views.sweep import publish


@dataclass(frozen=True, kw_only=True)
class Config:
    """Run a grid of studies or experiments, and gather one table and one report."""

    grid: Positional[Path]
    """A TOML file with `run`, `[base]` and `[grid]`."""
    out: Path
    """The sweep's folder. Finished cells in it are skipped."""
    scheduler: str | None = None
    """The address of a Dask scheduler. Without it, the cells run here, one after another."""
    drop_checkpoints: bool = False
    """Delete each cell's checkpoints once it has finished."""


def main(config: Config) -> int:
    grid = read_grid(config.grid, partial(_Module, root=Path.cwd(), source=str(config.grid)))
    swept = sweep(grid, config.out, config.scheduler, config.drop_checkpoints)
    across_runs = getattr(_import(grid.name, Path.cwd()), "across_runs", None)
    publish(swept.results, across_runs(swept.runs) if across_runs and swept.runs else [], config.out)
    return 1 if swept.results["failed"] else 0


@dataclass(frozen=True)
class _Module:
    """The study, or an experiment: a module with `Config` and `run`, and perhaps `PRESETS` and `report`."""

    name: str
    preset: str | None
    root: Path
    """Where the sweep was started, and so where a worker finds the module."""
    source: str
    """The sweep's file, for messages."""

    @property
    def path_options(self) -> set[str]:
        return {name for name, option in options_of(_import(self.name, self.root).Config).items() if option.is_path}

    def config(self, values: Mapping[str, Any]) -> Any:
        module = _import(self.name, self.root)
        flags = [] if self.preset is None else [f"--preset={self.preset}"]
        return parse(module.Config, flags, self.name, getattr(module, "PRESETS", None), {self.source: values})

    def run(self, config: Any) -> None:
        module = _import(self.name, self.root)
        getattr(module, "report", mm.views.overview)(module.run(config)).save(config.out / "report.html")


def _import(name: str, root: Path) -> ModuleType:
    if name == "study":
        return study
    require(all(part.isidentifier() for part in name.split(".")), f"{name!r} is not the name of a module")
    if "." not in name and not (root / f"{name}.py").exists():
        name = f"experiments.{name}"
    if str(root) not in sys.path:
        sys.path.append(str(root))
    try:
        module = import_module(name)
    except ModuleNotFoundError as error:
        raise InputError(f"cannot import {name} ({error}); start the sweep from the folder that holds it") from error
    require(hasattr(module, "Config") and hasattr(module, "run"), f"{name} is not an experiment")
    return module
