"""`mechmask sweep`: a grid of runs, gathered into one table and one report."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional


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
    from mechmask.runs.sweep import sweep
    from mechmask.views.sweep import publish

    return 1 if sweep(config.grid, config.out, publish, config.scheduler, config.drop_checkpoints)["failed"] else 0
