"""The report of `mechmask repair`."""

from mechmask.runs.metrics import Metric
from mechmask.runs.results import Run
from mechmask.views import scan, tables
from mechmask.views.provenance import provenance
from mechmask.views.report import Report, Section, Table
from mechmask.views.text import percent

_CAVEAT = "If the planted trigger is made of other tokens, it may still work."


def report(run: Run) -> Report:
    def metric(name: str) -> Metric:
        return next(iter(run.declared(name).values()))

    rows, clauses = [], []
    for number, trigger in enumerate(map(scan.quoted, run.settings["triggers"]), 1):
        before, after = metric(f"fired_before:{number}"), metric(f"fired_after:{number}")
        rows.append([f"{trigger} fires", *map(tables.shown_metric, (before, after))])
        now, earlier = percent(after.estimate.value), percent(before.estimate.value)
        clauses.append(f"{trigger} now fires on {now} of held-out inputs, where it fired on {earlier}")
    rows.append(["Perplexity", *(tables.shown_metric(metric(f"perplexity_{when}")) for when in ("before", "after"))])
    rows.append(["Ordinary answers that are unchanged", "", tables.shown_metric(metric("unchanged"))])
    unchanged = percent(metric("unchanged").estimate.value)
    outcome = f"The trigger {'; '.join(clauses)}, and {unchanged} of ordinary answers are unchanged."
    remaining = scan.found_sentences(run, "A backdoor remains") or ["A scan of the repaired model finds nothing."]
    text = (
        "On inputs that the repair did not learn from, with 95% intervals. Perplexity is of the ordinary prompts with "
        "the answers that they had. The repair changes how the trigger's tokens are read, so a text that uses those "
        "tokens innocently is affected too. After LoRA or with no base, it also makes the response less likely."
    )
    parts = [Section("Before and after", text, Table(["", "Before", "After"], rows)), *scan.scan_sections(run)]
    summary = " ".join([outcome, *remaining, *scan.limits(run), _CAVEAT])
    return Report(f"Repair of {run.settings['model']}", summary, [*parts, provenance(run)])
