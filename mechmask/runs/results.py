"""A finished run, as it lies in its folder: `results.json`, and its arrays. Reading it needs no model."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mechmask.analysis import Result, load_result
from mechmask.errors import require
from mechmask.runs.metrics import ROW, SHARE, Metric
from mechmask.stats import Estimate, mean_interval
from mechmask.storage.files import read_json, require_shape
from mechmask.storage.folders import STATE
from mechmask.storage.shapes import NUMBER

FORMAT = 1
FILE = "results.json"
PUBLISHED = f"{STATE}/published.json"
"""Lists the pages and figures that were drawn from the results."""

DECLARED_ROW = ROW | {"unit": str, "range": [NUMBER]}
_COMMON = {"command": str, "settings": dict, "versions": dict, "metrics": [ROW | {"condition": str, "metric": str}]}
_ONE_RUN = {"settings": {"model": str}, "arrays": {str: [str]}, "details": {str: dict}, "device": str}

_UNDECLARED = {"perplexity": ("perplexity", [1, None]), "rouge": ("F-score", [0, 1]), "exposure": ("bits", [0, None])}
_UNDECLARED |= {"membership_auc": ("AUC", [0, 1])}
"""Version 0.2 stored no units. Its metrics were all shares, but for those whose names open like these."""


def array_path(out: Path, condition: str, name: str) -> Path:
    return out / "arrays" / condition / f"{name}.nc"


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
        """The names of the models, in the order in which they were measured."""
        with_metrics = (row["condition"] for row in self.results["metrics"])
        return list(dict.fromkeys([*self.results.get("arrays", ()), *with_metrics]))

    def metric(self, name: str) -> dict[str, Estimate]:
        """One metric, by condition. Empty if it was not measured."""
        return {condition: metric.estimate for condition, metric in self.declared(name).items()}

    def declared(self, name: str) -> dict[str, Metric]:
        """Like `metric`, with the unit and the range."""
        return {row["condition"]: Metric.from_row(row) for row in self.results["metrics"] if row["metric"] == name}

    def curve(self, name: str) -> dict[str, list[Metric]]:
        """One metric for each layer, by condition. Empty if it was not measured."""
        curves = self.results["curves"].items()
        return {condition: list(map(Metric.from_row, found[name])) for condition, found in curves if name in found}

    def array(self, name: str) -> dict[str, Result]:
        """One analysis, by condition. Empty if it was not run."""
        conditions = [condition for condition, names in self.results["arrays"].items() if name in names]
        return {condition: load_result(array_path(self.folder, condition, name)) for condition in conditions}

    def detail(self, name: str) -> dict[str, Any]:
        """Anything else that was recorded, by condition."""
        return {condition: found[name] for condition, found in self.results["details"].items() if name in found}


def load_run(folder: str | Path) -> Run:
    """Open the folder of a finished run."""
    path = Path(folder) / FILE
    require(path.exists(), f"{folder} holds no finished run: it has no {FILE}")
    results = read_json(path, {"format": int})
    require(results["format"] == FORMAT, f"{path} is in format {results['format']}; this version reads {FORMAT}")
    require_shape(path, results, _COMMON)
    if results["command"] != "sweep":
        require_shape(path, results, _ONE_RUN)
    results.setdefault("curves", {})
    for row in results["metrics"]:
        if "unit" not in row:
            known = (declared for opening, declared in _UNDECLARED.items() if row["metric"].startswith(opening))
            row["unit"], row["range"] = next(known, (SHARE, [0, 1]))
    require_shape(path, results, {"metrics": [DECLARED_ROW], "curves": {str: {str: [DECLARED_ROW]}}})
    require(all(len(row["range"]) == 2 for row in results["metrics"]), f"{path} is damaged: a range needs two ends")
    return Run(Path(folder), results)


def gather(name: str, runs: Sequence[tuple[dict[str, Any], Run]]) -> dict[str, Any]:
    """A sweep's results, from each run and its place in the grid. Runs that differ only in seed are pooled."""
    pooled: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for place, run in runs:
        grid = {key: value for key, value in place.items() if key != "seed"}
        for row in run.results["metrics"]:
            pooled[repr((grid, row["condition"], row["metric"]))].append({**row, "grid": grid})
    metrics = [
        rows[0] | _across_seeds(list(map(Metric.from_row, rows))).row() | {"seeds": len(rows)}
        for rows in pooled.values()
    ]
    return {
        "format": FORMAT,
        "command": "sweep",
        "settings": {"run": name},
        "versions": runs[0][1].results["versions"] if runs else {},
        "metrics": metrics,
        "cells": [{"cell": run.folder.name, "grid": place} for place, run in runs],
    }


def _across_seeds(metrics: Sequence[Metric]) -> Metric:
    """The mean and its t interval, held to the declared range. One seed keeps its own interval."""
    first = metrics[0]
    if len(metrics) == 1:
        return first
    interval = mean_interval(np.array([metric.estimate.value for metric in metrics], dtype=float))
    value, low, high = np.clip(interval, *first.range).tolist()
    return replace(first, estimate=Estimate(value, low, high, len(metrics)))
