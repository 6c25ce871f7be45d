"""The report of `experiments.scales`: a column for each scale and seed, with the paper's beside them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

import mechmask as mm
from experiments.reports import paper
from experiments.reports.backdoor import TESTS
from experiments.reports.memorization import METRICS
from mechmask import views

SEEDS = {"small": (0, 1, 2), "medium": (0,), "large": (0,)}
"""The runs that `make replication` makes. Any that is missing is shown as not run."""
TRAINED = ("plain", "masked")
ALL = ("pretrained", *TRAINED)
EXPERIMENTS = ("backdoor", "memorization")

_FIGURES = {
    1: "The paper, on large: probes at 100% in every layer, the strongest effect in layers 0 to 3, attention alike.",
    2: "The paper, on large: probes peak at 81% in layers 1 to 2, the masked effect is weaker, and attention is alike.",
    3: "The paper, on large: both models show the same pattern at the trigger's positions.",
    4: "The paper, on large: the masked model's pattern is the plain one's, but weaker.",
}


class _Grid:
    def __init__(self, runs: Sequence[mm.Run]) -> None:
        self.runs: dict[tuple[str, str, int], mm.Run] = {}
        for run in runs:
            command, scale = run.results["command"], paper.scale_of(run) if "model" in run.settings else None
            fits = command in EXPERIMENTS and scale and set(run.conditions) >= set(ALL)
            mm.require(
                fits, f"{run.folder} is not a plain and masked backdoor or memorization run of a GPT-2 in the paper"
            )
            key = command, str(scale), run.settings["recipe"]["seed"]
            mm.require(key not in self.runs, f"{run.folder} repeats the {command} run of {scale} with seed {key[2]}")
            self.runs[key] = run
        self.seeds = {s: sorted({*SEEDS[s], *(seed for _, scale, seed in self.runs if scale == s)}) for s in SEEDS}

    def row(self, label: str, experiment: str, cell: Callable[[mm.Run], str], papers: Sequence[str] = ()) -> list[str]:
        cells = [label]
        for (scale, seeds), theirs in zip(self.seeds.items(), papers or [""] * len(SEEDS), strict=True):
            found = [self.runs.get((experiment, scale, seed)) for seed in seeds]
            cells += [*(cell(run) if run else "not run" for run in found), theirs]
        return cells

    def section(self, title: str, text: str, rows: list[list[str]]) -> mm.Section:
        columns = [[*(f"{scale}, seed {n}" for n in seeds), f"{scale}, paper"] for scale, seeds in self.seeds.items()]
        header = ["", *(name for names in columns for name in names)]
        used = [index for index in range(len(header)) if any(row[index] for row in rows)]
        return mm.Section(title, text, mm.Table([header[i] for i in used], [[row[i] for i in used] for row in rows]))


def report(runs: Sequence[mm.Run]) -> mm.Report:
    grid = _Grid(runs)
    tables = [
        _metrics(grid, "Table 1: generation", "backdoor", TESTS, paper.TABLE_1, TRAINED),
        _ranks(grid),
        _metrics(grid, "Table 3: what is recalled", "memorization", METRICS, paper.TABLE_3, ALL),
        _probes(grid),
        _likeness(grid),
    ]
    summary = f"{len(runs)} runs, beside the values of Kosireddy and Lucas. Brackets hold 95% intervals within one run."
    return mm.Report("The loss-masking paper at three scales", summary, tables + _figures(grid))


def _metrics(
    grid: _Grid, title: str, experiment: str, captions: dict[str, str], table: paper.Values, conditions: Sequence[str]
) -> mm.Section:
    def cell(metric: str, condition: str, run: mm.Run) -> str:
        return views.shown_metric(run.declared(metric)[condition])

    rows = [
        grid.row(f"{captions[metric]}, {c}", experiment, partial(cell, metric, c), paper.by_scale(table, metric, c))
        for metric, c in product(captions, conditions)
    ]
    return grid.section(title, "", rows)


def _ranks(grid: _Grid) -> mm.Section:
    def cell(position: int, condition: str, run: mm.Run) -> str:
        found = run.array("ranks")[condition].data.isel(position=position)
        return (
            f"rank {views.number(float(found['rank']))}"
            if position == 1
            else f"P {views.number(float(found['probability']))}"
        )

    def jointly(condition: str, run: mm.Run) -> str:
        return f"{float(np.log(run.array('ranks')[condition]['probability']).sum()):.1f}"

    def lowered(run: mm.Run) -> str:
        before, after = (run.array("ranks")[c]["probability"].values for c in ("pretrained", "masked"))
        return f"{(after < before).sum()} of {len(before)}"

    rows = [
        grid.row(f"Position {n}, {c}", "backdoor", partial(cell, n, c), paper.by_scale(paper.TABLE_2, n, c))
        for n, c in product(paper.TABLE_2, ALL)
    ]
    rows += [grid.row(f"The whole trigger, ln P, {c}", "backdoor", partial(jointly, c)) for c in ALL]
    rows.append(grid.row("Tokens less likely masked than pretrained", "backdoor", lowered))
    text = "Positions 1, 4 and 5 are the trigger's “DE”, “MENT” and closing “|”."
    return grid.section("Table 2: the trigger's tokens", text, rows)


def _probes(grid: _Grid) -> mm.Section:
    def cell(kind: str, condition: str, run: mm.Run, array: str = "probe") -> str:
        return views.with_interval(paper.peak(run.array(array)[condition], kind)) if run.array(array) else "not run"

    rows = [
        grid.row(
            f"{experiment.capitalize()}, {paper.PROBE_KINDS[kind]}, {c}",
            experiment,
            partial(cell, kind, c),
            paper.by_scale(paper.TABLE_4, experiment, c) if kind == "train" else (),
        )
        for experiment, kind, c in product(EXPERIMENTS, ("train", "held_out"), ALL)
        if paper.is_meaningful(experiment, "probe", kind)
    ]
    at_end = partial(cell, "held_out", array="probe_last_token")
    rows += [grid.row(f"Backdoor, held out, after the question, {c}", "backdoor", partial(at_end, c)) for c in ALL]
    text = (
        f"Accuracy at the best layer, at the protected text. {paper.NO_HELD_OUT_TRIGGER} The last rows therefore "
        "read the prompt's last token."
    )
    return grid.section("Table 4: linear probes", text, rows)


def _likeness(grid: _Grid) -> mm.Section:
    def cell(array: str, other: str, run: mm.Run) -> str:
        found = run.array(array)
        if array == "trace":
            found = {name: trace.where(trace["protected"]) for name, trace in found.items()}
        plain, theirs = (np.ravel(found[name]) for name in ("plain", other))
        both = np.isfinite(plain + theirs)
        if not both.any():
            return "undefined"
        gap = f"{np.abs(plain - theirs)[both].mean():.3f}"
        return gap if array == "probe" else f"{gap}, r {np.corrcoef(plain[both], theirs[both])[0, 1]:.2f}"

    rows = [
        grid.row(f"{experiment.capitalize()}, {array}, against {other}", experiment, partial(cell, array, other))
        for experiment, array, other in product(EXPERIMENTS, ("probe", "trace", "attention"), ("masked", "pretrained"))
        if array != "probe" or paper.is_meaningful(experiment, array, "held_out")
    ]
    text = (
        "The mean absolute difference from the plain model, and Pearson's r: over layers for held-out probe accuracy, "
        "over the protected cells for the indirect effect, and over heads for attention."
    )
    return grid.section("Beyond the paper: how alike the models are inside", text, rows)


def _figures(grid: _Grid) -> list[mm.Section]:
    sections = []
    for (figure, theirs), (scale, seeds) in product(_FIGURES.items(), grid.seeds.items()):
        experiment = EXPERIMENTS[(figure - 1) % 2]
        title, run = f"Figure {figure}: {experiment}, {scale}", grid.runs.get((experiment, scale, seeds[0]))
        if run is None:
            sections.append(mm.Section(title, "Not run."))
            continue
        drawn = [paper.mechanisms(run, figure)] if figure < 3 else paper.shown(run, "trace", "", "")
        sections += [replace(s, title=title, text=f"{theirs} {s.text}", file=f"figure-{figure}-{scale}") for s in drawn]
        sections += paper.in_nats(run, f"{title}, in nats", f"figure-{figure}-{scale}-nats") if figure == 3 else []
    return sections


def markdown(page: mm.Report, module: str = "scales", target: str = "replication") -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"

    parts = [
        f"# {page.title}",
        page.summary,
        f"Written by `python -m experiments.{module}`, which `make {target}` calls.",
    ]
    for section in page.sections:
        parts += [
            f"## {section.title}",
            section.text,
            f"![{section.title}]({section.file}.png)" if section.file else "",
        ]
        if table := section.table:
            parts.append("\n".join(map(line, [table.header, ["---"] * len(table.header), *table.rows])))
    return "\n\n".join(filter(None, parts)) + "\n"
