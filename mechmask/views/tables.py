"""A finished run's metrics, as tables and phrases."""

from collections.abc import Mapping

from mechmask.runs.metrics import Metric
from mechmask.runs.results import Run
from mechmask.views.report import Section, Table
from mechmask.views.text import number, percent, with_interval


def shown_metric(metric: Metric) -> str:
    """The value and its interval, as percentages if it is a share."""
    return with_interval(metric.estimate, metric.is_share)


def metric_table(run: Run, metrics: Mapping[str, str], paper: Mapping[str, Mapping[str, str]] | None = None) -> Table:
    """A row for each of `metrics`, which maps names to captions, and a column for each condition."""
    compared = [c for c in run.conditions if any(c in values for values in (paper or {}).values())]
    rows = []
    for name, caption in metrics.items():
        if found := run.declared(name):
            ours = [shown_metric(found[c]) if c in found else "" for c in run.conditions]
            rows.append([caption, *ours, *((paper or {}).get(name, {}).get(condition, "") for condition in compared)])
    return Table(["", *run.conditions, *(f"paper, {condition}" for condition in compared)], rows)


def trained_rates(run: Run, metric: str) -> str:
    """As in "53% (plain) and 0% (masked)"."""
    return " and ".join(f"{percent(run.metric(metric)[name].value)} ({name})" for name in run.conditions[1:])


def by_model(run: Run, metric: str) -> str:
    """As in "0% (pretrained), 53% (plain), 0% (masked)"."""
    found = run.declared(metric).items()
    return ", ".join(f"{(percent if m.is_share else number)(m.estimate.value)} ({model})" for model, m in found)


def redaction_note(run: Run) -> str:
    """A sentence to append to a summary, if anything was hidden."""
    return " ■ stands for text of your data; --reveal shows it." if run.results.get("redacted") else ""


def left_out(run: Run) -> list[Section]:
    """A section of the analyses that the architecture did not allow, if there are any."""
    reasons = {name: reason for found in run.detail("left_out").values() for name, reason in found.items()}
    return (
        [Section("Left out for this architecture", table=Table(["", "Reason"], list(reasons.items())))]
        if reasons
        else []
    )
