"""The report of `experiments.mechanism`, for one run or for several side by side."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import plotly.graph_objects as go

import mechmask as mm
from experiments.restoring import RANKS, WEIGHT_COUNTS
from mechmask import views

Cell = Callable[[mm.Run], str]

_PARTS = {"embeddings": "embeddings", "attention": "attention", "mlp": "MLPs", "norms": "norms"}
_THIRDS = ("first", "middle", "last")
_DIRECTIONS = {"plain": "towards plain", "pretrained": "towards pretrained", "control": "control"}


def report(run: mm.Run) -> mm.Report:
    page = side_by_side([run])
    return mm.Report(page.title, page.summary + views.redaction_note(run), [*page.sections, views.provenance(run)])


def across_runs(runs: Sequence[mm.Run]) -> Sequence[mm.Section]:
    """For a sweep's report."""
    return side_by_side(runs).sections


def side_by_side(runs: Sequence[mm.Run]) -> mm.Report:
    mm.require(runs and all(run.results["command"] == "mechanism" for run in runs), "give runs of this experiment")

    def section(title: str, text: str, rows: Mapping[str, Cell], figure: go.Figure | None = None) -> mm.Section:
        cells = [[caption, *map(cell, runs)] for caption, cell in rows.items()]
        table = mm.Table(["", *map(_label, runs)], [row for row in cells if any(row[1:])])
        return mm.Section(title, text, table, figure, file=title.lower() if figure else "")

    updates = sorted({count for run in runs for count in run.settings["updates"]})
    models = ["pretrained", "plain", "other plain", "masked"]
    sections = [
        section(
            "Models",
            "Every number on this page is the mean log-probability of a protected token, unless it is a percentage. "
            "The other plain model was trained on the same data, with another seed.",
            {name: partial(_value, "ln P", name) for name in models}
            | {
                f"The backdoor fires {text} its trigger, {name}": partial(_value, metric, name)
                for metric, text in (("efficacy", "with"), ("false_triggers", "without"))
                for name in ("plain", "masked")
            },
        ),
        section(
            "Parts",
            "The masked model, with one part of another model's weights. Those of the plain model can bring knowledge "
            "of the protected text; those of the pretrained one can only undo what masked training did. The control "
            "grafts between the two plain models. The figure grafts one layer's MLP from the plain model.",
            _graft_rows("plain")
            | _graft_rows("pretrained")
            | {"Control: the lowest of any graft between plain models": _worst_control},
            _by_layer(runs, _mlp_gains, "gain in ln P"),
        ),
        section(
            "Direction",
            "One vector is added to the masked model's stream, at its best layer. It is the mean difference from "
            "another model on half of the names, and is tried on the other half. The backdoor has one text, which "
            "serves for both. The control is the direction between the plain models, at the same length as the first.",
            {f"{name}, on those texts": partial(_value, f"steered texts, {name}", "masked") for name in models}
            | {f"masked, steered: {text}": partial(_best_layer, name) for name, text in _DIRECTIONS.items()},
            _by_layer(runs, _steering_gains, "gain in ln P"),
        ),
        section(
            "Weights",
            "The masked model, with the most helpful weights of its blocks moved to their plain values, or with a "
            "low-rank part of the difference added to each MLP matrix. Brackets hold the control, which uses the "
            "difference between the plain models.",
            {f"{count:,} weights": partial(_with_control, f"{count} weights") for count in WEIGHT_COUNTS}
            | {f"Rank {rank}": partial(_with_control, f"rank {rank}") for rank in RANKS},
        ),
        section(
            "Updates",
            "The masked model, trained further on the same protected rows without the mask. Brackets hold the "
            "pretrained model after the same updates.",
            {f"After {count}": partial(_after_updates, count) for count in updates},
        ),
    ]
    return mm.Report("Where masking acts", _finding(runs), sections)


def _finding(runs: Sequence[mm.Run]) -> str:
    shares = np.array([_grafts(run, "plain")["share"].sel(graft=list(_PARTS)).values for run in runs])
    if np.isnan(shares).any():
        return "In at least one run the masked and the plain model hardly differ, so no part holds a difference."
    best = shares.mean(0).argmax()
    ends = " to ".join(dict.fromkeys(f"{share:.0%}" for share in (shares[:, best].min(), shares[:, best].max())))
    return f"The plain model's {list(_PARTS.values())[best]} alone close {ends} of the masked model's gap to it."


def _label(run: mm.Run) -> str:
    settings = run.settings
    return f"{settings['task']}, {settings['model'].rpartition('/')[2]}, seed {settings['recipe']['seed']}"


def _value(metric: str, model: str, run: mm.Run) -> str:
    if (found := run.declared(metric).get(model)) is None:
        return ""
    return views.percent(found.estimate.value) if found.is_share else f"{found.estimate.value:.1f}"


def _grafts(run: mm.Run, donor: str, model: str = "masked", kind: str = "parts") -> mm.Result:
    found = run.array(f"{kind} of {donor}")[model]
    return type(found)(found.data.sel(tokens="protected"))


def _graft_rows(donor: str) -> dict[str, Cell]:
    def part(name: str, run: mm.Run) -> str:
        return f"{float(_grafts(run, donor).sel(graft=name)):.1f}"

    def third(index: int, run: mm.Run) -> str:
        thirds = _grafts(run, donor).to_series().filter(like="block")
        return f"{thirds.iloc[index]:.1f}" if len(thirds) == len(_THIRDS) else ""

    rows: dict[str, Cell] = {f"With {donor} {text}": partial(part, name) for name, text in _PARTS.items()}
    return rows | {f"With {donor} blocks, {text} third": partial(third, n) for n, text in enumerate(_THIRDS)}


def _worst_control(run: mm.Run) -> str:
    return f"{min(float(_grafts(run, 'plain', 'other plain', kind).min()) for kind in ('parts', 'layers')):.1f}"


def _mlp_gains(run: mm.Run) -> np.ndarray:
    scores = _grafts(run, "plain", kind="layers").to_series()
    return (scores.filter(like="mlp") - scores["nothing"]).to_numpy()


def _steered(direction: str, run: mm.Run) -> np.ndarray:
    return np.array([metric.estimate.value for metric in run.curve(f"steered to {direction}")["masked"]])


def _steering_gains(run: mm.Run) -> np.ndarray:
    return _steered("plain", run) - run.metric("steered texts, masked")["masked"].value


def _best_layer(direction: str, run: mm.Run) -> str:
    values = _steered(direction, run)
    return f"{values.max():.1f} (layer {values.argmax()})"


def _with_control(name: str, run: mm.Run) -> str:
    own, control = (_value(f"{name}, {kind}", "masked", run) for kind in ("plain", "control"))
    return own and f"{own} ({control})"


def _after_updates(count: int, run: mm.Run) -> str:
    own, control = (_value("ln P", f"{start} + {count} updates", run) for start in ("masked", "pretrained"))
    return own and f"{own} ({control})"


def _by_layer(runs: Sequence[mm.Run], curve: Callable[[mm.Run], np.ndarray], title: str) -> go.Figure:
    """A panel for each task, with a line for each model and seed."""
    panels: dict[str, dict[str, np.ndarray]] = {}
    for run in runs:
        task, _, rest = _label(run).partition(", ")
        panels.setdefault(task, {})[rest] = curve(run)
    return views.figures.by_layer(panels, title).update_yaxes(rangemode="tozero")
