"""The report of `experiments.protections`."""

import mechmask as mm
from mechmask import views

_USEFULNESS = {
    "perplexity_held_out": "Perplexity of held-out biographies",
    "perplexity_held_out_unprotected": "… without their names",
    "facts": "A person's last fact, from the biography up to it",
}


def report(run: mm.Run) -> mm.Report:
    overall, *by_term = views.audit_sections(run)
    useful = mm.Section("What each model has learned", "", views.metric_table(run, _USEFULNESS))
    numbered = " Terms are numbered; --reveal names them." if run.results["redacted"] else ""
    title = f"Privacy against usefulness in {run.settings['model']}"
    return mm.Report(title, views.audit_verdict(run) + numbered, [overall, useful, *by_term, views.provenance(run)])
