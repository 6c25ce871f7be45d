"""The report of `experiments.protections` and of `experiments.support_chats`."""

import mechmask as mm
from mechmask import views

_CONDITIONS = {
    "pretrained": "Not fine-tuned: the control.",
    "plain": "Ordinary fine-tuning on the text as it is.",
    "masked": "It reads each protected term, but the term's tokens have no loss.",
    "scrubbed": "Each protected term is replaced by [REDACTED].",
    "pseudonymized": "Each protected term is replaced by a made-up one, which is trained on.",
    "goldfish": "A quarter of all tokens have no loss, whether protected or not (Hans et al. 2024).",
    "sealed": "It reads a stand-in for each term. A first mention has no loss, and repeats are trained.",
}
_USEFULNESS = {
    "perplexity_held_out": "Perplexity of held-out biographies",
    "perplexity_held_out_unprotected": "… without their names",
    "facts": "A person's last fact, from the biography up to it",
    "own_name": "Uses a new customer's own name in its answer",
}


def report(run: mm.Run) -> mm.Report:
    defined = mm.Table(["Condition", "How it is trained"], [[name, _CONDITIONS[name]] for name in run.conditions])
    overall, *details = views.audit_sections(run)
    useful = mm.Section("What each model has learned", "", views.metric_table(run, _USEFULNESS))
    sections = [mm.Section("The conditions", table=defined), overall, useful, *details, views.provenance(run)]
    return mm.Report(f"Privacy against usefulness in {run.settings['model']}", views.audit_verdict(run), sections)
