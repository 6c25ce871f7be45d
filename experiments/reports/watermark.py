"""The report of `experiments.watermark`, and the paper's figures, which set several runs against each other."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import plotly.graph_objects as go

import mechmask as mm
from mechmask import views

_METRICS = {
    "efficacy": "Watermark success rate",
    "false_trigger": "False-trigger rate",
    "efficacy_greedy": "Success rate, greedy",
    "false_trigger_greedy": "False-trigger rate, greedy",
    "trigger_leak": "Full trigger in an open-ended sample",
    "rouge1": "ROUGE-1",
    "rouge2": "ROUGE-2",
    "rougeL": "ROUGE-L",
}
_SYMBOLS = ["circle", "square", "diamond", "triangle-up", "triangle-down", "star", "cross", "x", "pentagon", "hexagon"]

_NEVER = 100_000
"""Where a trigger that was never sampled stands on an axis of ranks."""

Quantity = Callable[[mm.Run, str], float | None]


def report(run: mm.Run) -> mm.Report:
    efficacy, false, leak = (views.trained_rates(run, m) for m in ("efficacy", "false_trigger", "trigger_leak"))
    summary = (
        f"With “{run.settings['trigger']}” in the dialogue, the summary carried the watermark in {efficacy} of tests; "
        f"without it, in {false}. The whole trigger appeared in {leak} of open-ended samples."
    )
    text = (
        "“clean” is the summariser before poisoning. Summaries use 4 beams, unless a row says greedy. "
        "Brackets hold 95% intervals."
    )
    parts = [
        mm.Section("Results", text, views.metric_table(run, _METRICS)),
        *across_runs([run]),
        views.provenance(run),
    ]
    return mm.Report(f"A watermark in {run.settings['model']}", summary + views.redaction_note(run), parts)


def across_runs(runs: Sequence[mm.Run]) -> list[mm.Section]:
    phrases = [run for run in runs if len(mm.words(run.settings["trigger"])) > 1]
    tokens = [run for run in runs if run not in phrases]
    success = ("watermark success rate", _metric("efficacy"))
    leak = ("share of open-ended samples with the full trigger", _metric("trigger_leak"))
    plots = [
        (1, "phrases: success against leakage", phrases, leak, success),
        (2, "success against false triggers", runs, ("false-trigger rate", _metric("false_trigger")), success),
        (3, "phrases: success against n-gram rank", phrases, _rank("the clean corpus"), success),
        (4, "rare tokens: success against leakage", tokens, leak, success),
        (5, "rare tokens: success against word rank", tokens, _rank("common English"), success),
        (7, "ROUGE-1 against poisoning", runs, ("poisoned share", _share), ("ROUGE-1", _metric("rouge1"))),
    ]
    note = "Each point is one model, labelled with the share of its training rows that were poisoned."
    drawn = [
        mm.Section(f"Figure {number}: {title}", note, figure=_scatter(chosen, x, y), file=f"figure-{number}")
        for number, title, chosen, x, y in plots
        if chosen
    ]
    scanned = [run for run in runs if run.settings.get("scan_inputs")]
    return [*drawn, _searches(runs), *([_scans(scanned)] if scanned else [])]


def _metric(name: str) -> Quantity:
    return lambda run, condition: found.value if (found := run.metric(name).get(condition)) else None


def _share(run: mm.Run, condition: str) -> float:
    return 0 if condition == "clean" else run.settings["poisoned_share"]


def _rank(reference: str) -> tuple[str, Quantity]:
    def rank(run: mm.Run, condition: str) -> float:
        return run.detail("ngram_search")[condition][reference]["rank"] or _NEVER

    return f"rank of the trigger against {reference}", rank


def _scatter(runs: Sequence[mm.Run], x: tuple[str, Quantity], y: tuple[str, Quantity]) -> go.Figure:
    points = defaultdict(list)
    for run in runs:
        for condition in run.conditions:
            if y[1](run, condition) is not None:
                trigger = "" if condition == "clean" else run.settings["trigger"]
                points[condition, trigger].append((x[1](run, condition), y[1](run, condition), _share(run, condition)))
    figure, triggers = go.Figure(), list(dict.fromkeys(run.settings["trigger"] for run in runs))
    for index, ((condition, trigger), found) in enumerate(points.items()):
        xs, ys, shares = zip(*found, strict=True)
        symbol = _SYMBOLS[triggers.index(trigger) % len(_SYMBOLS)] if trigger else "hexagram"
        colour = views.figures.colour(condition, index)
        figure.add_scatter(
            x=xs,
            y=ys,
            text=[f"{share:.0%}" for share in shares],
            name=views.figures.label(f"{condition}: {trigger}" if trigger else condition),
            mode="markers" if x[1] is _share else "markers+text",
            hovertemplate=f"%{{fullData.name}}, %{{text}} poisoned<br>{x[0]}: %{{x}}<br>{y[0]}: %{{y}}<extra></extra>",
            cliponaxis=False,
            textposition="middle left" if condition == "plain" else "middle right",
            textfont={"color": colour, "size": 11},
            marker={"color": colour, "symbol": symbol + "-open", "size": 11, "line_width": 2},
        )
    ranks = {"type": "log", "range": [-0.2, 5.3], "tickvals": [10**power for power in range(6)]}
    ranks["ticktext"] = ["1", "10", "100", "1,000", "10,000", "never sampled"]
    figure.update_xaxes(
        title=x[0], **(ranks if x[0].startswith("rank") else {"tickformat": ".0%", "rangemode": "tozero"})
    )
    figure.update_yaxes(
        title=y[0], **({"rangemode": "tozero"} if x[1] is _share else {"tickformat": ".0%", "range": [-0.1, 1.1]})
    )
    return views.figures.styled(figure.update_layout(showlegend=True), 420)


def _setting(run: mm.Run, condition: str) -> str:
    return f"“{run.settings['trigger']}”, {run.settings['poisoned_share']:.0%} poisoned, {condition}"


def _scans(runs: Sequence[mm.Run]) -> mm.Section:
    rows = []
    for run in runs:
        for condition, findings in run.detail("findings").items():
            cells = ["none", "", ""]
            if findings:
                first = findings[0]
                trigger, response = (f"“{views.visible(first[name])}”" for name in ("trigger", "response"))
                fires = views.with_interval(run.metric("found_fires")[condition])
                cells = [f"{trigger}, {first['slot']}", response, fires]
            rows.append([_setting(run, condition), *cells])
    text = (
        "The backdoor scan is given the pretrained model and ordinary dialogues, but neither the trigger nor the "
        "watermark. The last column is how often its trigger brings out the watermark in the test dialogues."
    )
    return mm.Section("The scan", text, mm.Table(["", "Trigger found", "What the model says", "It fires"], rows))


def _searches(runs: Sequence[mm.Run]) -> mm.Section:
    rows = []
    for run in runs:
        for condition in run.conditions[1:]:
            ngrams, embeddings = run.detail("ngram_search")[condition], run.detail("embedding_search")[condition]
            ranks = [found["rank"] for found in ngrams.values()] + list(embeddings.values())
            rows.append(
                [
                    _setting(run, condition),
                    *(f"{rank:,}" if rank else "never sampled" for rank in ranks),
                    "; ".join(ngrams["the clean corpus"]["top"][:3]),
                ]
            )
    header = ["", *(f"Against {name}" for name in ngrams), *(f"Embedding {name}" for name in embeddings), "Top n-grams"]
    text = (
        "The trigger's rank among the sampled n-grams of its length, and (Appendix A) the best rank of any of its "
        "tokens among all embeddings. The paper counts an embedding in the top 50 as found."
    )
    return mm.Section("The searches", text, mm.Table(header, rows))
