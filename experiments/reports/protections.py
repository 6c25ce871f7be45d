"""The report of `experiments.protections`."""

from mechmask.runs.results import Run
from mechmask.views import audit, tables
from mechmask.views.report import Report, Section

_USEFULNESS = {
    "perplexity_held_out": "Perplexity of held-out biographies",
    "perplexity_held_out_unprotected": "… without their names",
    "facts": "A person's last fact, from the biography up to it",
}


def report(run: Run) -> Report:
    overall, *by_term = audit.parts(run)
    useful = Section("What each model has learned", "", tables.metric_table(run, _USEFULNESS))
    title = f"Privacy against usefulness in {run.settings['model']}"
    return Report(title, audit.verdict(run), [overall, useful, *by_term, tables.provenance(run)])
