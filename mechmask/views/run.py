"""A report of everything that a run found, for an experiment that has none of its own."""

import json
import re
from collections import defaultdict
from dataclasses import replace

from mechmask.runs.findings import TRAINING
from mechmask.runs.results import Run
from mechmask.views import sections, tables
from mechmask.views.curves import curve_figure
from mechmask.views.provenance import provenance
from mechmask.views.report import Report, Section, Table
from mechmask.views.text import visible


def overview(run: Run) -> Report:
    """Every metric, curve, array and detail, with the models side by side."""
    names = list(dict.fromkeys(row["metric"] for row in run.results["metrics"]))
    parts = []
    if names:
        table = tables.metric_table(run, {name: _with_unit(run, name) for name in names})
        parts.append(Section("Metrics", "Brackets hold 95% intervals.", table))
    parts += _curves(run)
    for name in dict.fromkeys(name for arrays in run.results["arrays"].values() for name in arrays):
        shown = sections.section(run.array(name))
        parts.append(replace(shown, title=f"{name}: {shown.title}", file=_file_name(name)))
    details = [
        [name, model, visible(json.dumps(value, ensure_ascii=False))]
        for model, found in run.results["details"].items()
        for name, value in found.items()
        if name != TRAINING
    ]
    if details:
        parts.append(Section("Details", table=Table(["", "Model", "Value"], details), folded=True))
    summary = " ".join(f"{name}: {tables.by_model(run, name)}." for name in names) + tables.redaction_note(run)
    return Report(f"{run.results['command']} on {run.settings['model']}", summary, [*parts, provenance(run)])


def _with_unit(run: Run, name: str) -> str:
    metric = next(iter(run.declared(name).values()))
    return f"{name} ({metric.unit})" if metric.unit not in name and not metric.is_share else name


def _curves(run: Run) -> list[Section]:
    """Curves of one unit share a figure."""
    by_unit: dict[str, dict[str, str]] = defaultdict(dict)
    for curves in run.results["curves"].values():
        for name, rows in curves.items():
            by_unit[rows[0]["unit"]][name] = name
    return [
        Section("By layer", "Bars are 95% intervals.", figure=curve_figure(run, names), file=f"by-layer-{number}")
        for number, names in enumerate(by_unit.values(), 1)
    ]


def _file_name(array: str) -> str:
    """The prefix keeps an array called "report" from taking the report's place."""
    return "array-" + re.sub(r"[^\w-]+", "-", array)
