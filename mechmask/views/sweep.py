"""The table and the report of a sweep."""

import csv
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mechmask.runs import results
from mechmask.runs.metrics import Metric
from mechmask.storage.files import whole_file, write_json
from mechmask.views.report import Report, Section, Table
from mechmask.views.tables import shown_metric


def publish(document: dict[str, Any], across: Sequence[Section], out: Path) -> None:
    write_json(out / results.FILE, document)
    _write_csv(document, out / "table.csv")
    cells, failed = document["cells"], document["failed"]
    summary = (
        f"{len(cells)} cells finished and {len(failed)} failed. With several seeds, a value is their mean and its "
        "bracket is the 95% interval across seeds; with one seed, the bracket is that run's own."
    )
    parts = [Section("Results", table=_table(document)), *across]
    if failed:
        rows = [[_place(cell["grid"]), cell["error"]] for cell in failed]
        parts.insert(0, Section("Failed cells", "The same command tries them again.", Table(["Cell", "Error"], rows)))
    folders = [[_place(cell["grid"]), f"cells/{cell['cell']}"] for cell in cells]
    parts.append(Section("Each cell's own report", table=Table(["Cell", "Folder"], folders)))
    Report(f"Sweep of {document['settings']['run']}", summary, parts).publish(out, figures=True)


def _place(grid: dict[str, Any]) -> str:
    return ", ".join(f"{key} {value}" for key, value in grid.items()) or "the only cell"


def _table(document: dict[str, Any]) -> Table:
    rows: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for row in document["metrics"]:
        text = shown_metric(Metric.from_row(row))
        rows[_place(row["grid"]), row["condition"]][row["metric"]] = text
    metrics = list(dict.fromkeys(metric for found in rows.values() for metric in found))
    lines = [[*key, *(found.get(metric, "") for metric in metrics)] for key, found in rows.items()]
    return Table(["Setting", "Condition", *metrics], lines)


def _write_csv(document: dict[str, Any], path: Path) -> None:
    rows = [
        {key: value for key, value in row.items() if key not in ("grid", "range")} | row["grid"]
        for row in document["metrics"]
    ]
    with whole_file(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]) if rows else ["metric"])
        writer.writeheader()
        writer.writerows({key: _inert(value) for key, value in row.items()} for row in rows)


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
