"""A finished run, as it lies in its folder: `results.json`, and its arrays. Reading it needs no model."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from mechmask.analysis import Result, load_result
from mechmask.errors import require
from mechmask.stats import Estimate, bounded_mean
from mechmask.storage.files import read_json

FORMAT = 1
FILE = "results.json"


def array_path(out: Path, condition: str, name: str) -> Path:
    return out / "arrays" / condition / f"{name}.nc"


def is_rate(metric: str) -> bool:
    return not metric.startswith(("perplexity", "rouge", "exposure", "membership_auc"))


def estimate_of(row: dict[str, Any]) -> Estimate:
    value, low, high = (float("nan") if row[key] is None else row[key] for key in ("value", "low", "high"))
    return Estimate(value, low, high, row["n"])


@dataclass(frozen=True)
class Run:
    folder: Path
    results: dict[str, Any]

    def __repr__(self) -> str:
        return f"Run({self.results['command']} in {self.folder}: {', '.join(self.conditions)})"

    @property
    def settings(self) -> dict[str, Any]:
        return self.results["settings"]

    @property
    def conditions(self) -> list[str]:
        return list(dict.fromkeys(row["condition"] for row in self.results["metrics"]))

    def metric(self, name: str) -> dict[str, Estimate]:
        """One metric, by condition. Empty if it was not measured."""
        return {row["condition"]: estimate_of(row) for row in self.results["metrics"] if row["metric"] == name}

    def array(self, name: str) -> dict[str, Result]:
        """One analysis, by condition. Empty if it was not run."""
        conditions = [condition for condition, names in self.results["arrays"].items() if name in names]
        return {condition: load_result(array_path(self.folder, condition, name)) for condition in conditions}

    def detail(self, name: str) -> dict[str, Any]:
        """Anything else that was recorded, by condition."""
        return {condition: found[name] for condition, found in self.results["details"].items() if name in found}


def load_run(folder: str | Path) -> Run:
    path = Path(folder) / FILE
    require(path.exists(), f"{folder} holds no finished run: it has no {FILE}")
    results = read_json(path)
    require(
        results.get("format") == FORMAT, f"{path} is in format {results.get('format')}; this version reads {FORMAT}"
    )
    return Run(Path(folder), results)


def gather(name: str, runs: Sequence[tuple[dict[str, Any], Run]]) -> dict[str, Any]:
    """A sweep's results, from each run and its place in the grid. Runs that differ only in seed are pooled."""
    pooled: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for place, run in runs:
        grid = {key: value for key, value in place.items() if key != "seed"}
        for row in run.results["metrics"]:
            pooled[repr((grid, row["condition"], row["metric"]))].append({**row, "grid": grid})
    metrics = []
    for rows in pooled.values():
        most = 1 if is_rate(rows[0]["metric"]) else float("inf")
        across = asdict(bounded_mean([row["value"] for row in rows], most)) if len(rows) > 1 else {}
        metrics.append({**rows[0], **across, "seeds": len(rows)})
    return {
        "format": FORMAT,
        "command": "sweep",
        "settings": {"run": name},
        "versions": runs[0][1].results["versions"] if runs else {},
        "metrics": metrics,
        "cells": [{"cell": run.folder.name, "grid": place} for place, run in runs],
    }
