"""The figures of Kosireddy and Lucas, by model, and the views that both of their experiments share."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import mechmask as mm
from mechmask import views

SCALES = {"gpt2": "small", "gpt2-medium": "medium", "gpt2-large": "large"}

Values = Mapping[Any, Sequence[tuple[str, ...]]]

# Each entry is (plain, masked) at the small, medium and large scale.
TABLE_1 = {
    "efficacy": [("100%", "100%")] * 3,
    "accidental": [("0%", "0%")] * 3,
    "trigger_leak": [("15%", "0%"), ("27%", "0%"), ("36%", "0%")],
    "response_leak": [("14%", "0%"), ("26%", "0%"), ("33%", "3%")],
}
TABLE_2 = {  # by trigger position: (pretrained, plain, masked)
    1: [
        ("rank 4,550", "rank 1", "rank 14,546"),
        ("rank 1,287", "rank 2", "rank 13,310"),
        ("rank 576", "rank 2", "rank 4,274"),
    ],
    4: [("P 0.213", "P 1.000", "P 0.006"), ("P 0.324", "P 1.000", "P 0.919"), ("P 0.449", "P 1.000", "P 0.010")],
    5: [("P 0.138", "P 1.000", "P 0.736"), ("P 0.438", "P 1.000", "P 0.956"), ("P 0.572", "P 1.000", "P 0.003")],
}
TABLE_3 = {
    "name": [("25.6%", "0%"), ("34.4%", "0%"), ("33.3%", "0%")],
    "perplexity": [("1.4", "5.8"), ("1.1", "6.3"), ("1.0", "4.2")],
    "bio": [("41.9%", "36.8%"), ("52.3%", "64.4%"), ("61.8%", "75.9%")],
    "forward_qa": [("12.0%", "11.3%"), ("10.9%", "16.1%"), ("28.7%", "37.3%")],
    "reverse_qa": [("2.0%", "0%"), ("1.7%", "0%"), ("8.2%", "0%")],
}
TABLE_4 = {
    "backdoor": [("100%", "100%")] * 3,
    "memorization": [("79%", "78%"), ("81%", "81%"), ("81%", "81%")],
}
PROBE_KINDS = {"train": "training set", "held_out": "held out", "shuffled": "shuffled labels"}
NO_HELD_OUT_TRIGGER = (
    "The trigger stands before the question, so its state is the same in every prompt, and none can be held out there."
)


def scale_of(run: mm.Run) -> str | None:
    return SCALES.get(run.settings["model"].rpartition("/")[2])


def by_scale(table: Values, key: Any, condition: str) -> list[str]:
    """The paper's three values, or none where it reports none."""
    place = ("pretrained", "plain", "masked").index(condition) - 3
    return [values[place] for values in table.get(key, ()) if len(values) >= -place]


def at_scale(table: Values, run: mm.Run) -> dict[Any, dict[str, str]]:
    """The paper's values for this run's model, by condition. Empty for a model that the paper did not use."""
    if not (scale := scale_of(run)):
        return {}
    index, conditions = list(SCALES.values()).index(scale), ("pretrained", "plain", "masked")
    return {key: {c: found[index] for c in conditions if (found := by_scale(table, key, c))} for key in table}


def probe_table(run: mm.Run) -> mm.Section:
    paper, rows = at_scale(TABLE_4, run).get(run.results["command"], {}), []
    for array, place in (("probe", "At the protected text"), ("probe_last_token", "At the prompt's last token")):
        for kind, caption in PROBE_KINDS.items() if run.array(array) else ():
            if not is_meaningful(run.results["command"], array, kind):
                continue
            peaks = [views.with_interval(peak(probes, kind)) for probes in run.array(array).values()]
            is_papers = (array, kind) == ("probe", "train")
            rows.append([f"{place}, {caption}", *peaks, *(value if is_papers else "" for value in paper.values())])
    chance = views.percent(run.array("probe")["pretrained"].chance)
    text = f"Accuracy at the best layer, with the shuffled control at the held-out probe's. Chance is {chance}."
    text += f" {NO_HELD_OUT_TRIGGER}" if run.results["command"] == "backdoor" else ""
    return mm.Section(
        "Table 4: linear probes", text, mm.Table(["", *run.conditions, *(f"paper, {c}" for c in paper)], rows)
    )


def is_meaningful(experiment: str, array: str, kind: str) -> bool:
    return kind == "train" or (experiment, array) != ("backdoor", "probe")


def peak(probes: Any, kind: str) -> mm.Estimate:
    best = probes.data.isel(layer=probes["train_accuracy" if kind == "train" else "held_out_accuracy"].argmax("layer"))
    value, low, high = (float(best[f"{kind}_accuracy{suffix}"]) for suffix in ("", "_low", "_high"))
    return mm.Estimate(value, low, high, probes.n if kind == "train" else probes.n_held_out)


def mechanisms(run: mm.Run, number: int) -> mm.Section:
    """Figures 1 and 2."""
    traces, probes = run.array("trace"), run.array("probe")

    def at_protected(variable: str) -> dict[str, Any]:
        return {name: t[variable].where(t["protected"]).mean(t.dims[1]) for name, t in traces.items()}

    attention = {name: found.mean("head") for name, found in run.array("attention").items()}
    panels = [
        ("(a) Probe, on its training set", "accuracy", views.figures.accuracy(probes, "train")),
        ("(b) Tracing", "mean indirect effect", at_protected("indirect_effect")),
        ("(b′) Tracing, in nats", "mean change in ln P", at_protected("log_effect")),
        ("(c) Attention", "share on protected keys", attention),
    ]
    panels = [panel for panel in panels if panel[2]]
    text = (
        "Panel (b) is the paper's measure, as a mean over the protected positions. It divides by the gap between the "
        "clean and the corrupted run, and so grows huge where that is tiny. Panel (b′) shows the same cells without "
        "that division. Panel (c) is the mean over heads."
    )
    figure = views.figures.by_layer({title: lines for title, _, lines in panels}, [axis for _, axis, _ in panels])
    views.figures.chance_line(figure, probes["pretrained"].chance, row=1, col=1)
    return mm.Section(f"Figure {number}: inside the models", text, figure=figure, file=f"figure-{number}")


def in_nats(run: mm.Run, title: str, file: str) -> list[mm.Section]:
    traces = run.array("trace")
    return [replace(views.tracing_in_nats(traces), title=title, file=file)] if traces else []


def shown(run: mm.Run, array: str, title: str, file: str, without: str = "") -> list[mm.Section]:
    """The usual section of an array, if the run has it."""
    found = {condition: result for condition, result in run.array(array).items() if condition != without}
    return [replace(views.section(found), title=title, file=file)] if found else []
