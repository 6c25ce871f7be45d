"""The report of `mechmask study`."""

from dataclasses import replace

from mechmask.runs.results import Run
from mechmask.views import audit, sections, tables
from mechmask.views.provenance import provenance
from mechmask.views.report import Report, Section
from mechmask.views.text import number, percent, with_interval
from mechmask.views.verdict import audit_verdict

_METRICS = {
    "perplexity": "Perplexity of the training text",
    "perplexity_protected": "… of its protected tokens",
    "perplexity_unprotected": "… of the other tokens",
}


def report(run: Run) -> Report:
    hidden = " ■ stands for protected text; --reveal shows it." if run.results["redacted"] else ""
    learned = Section("What the models learned", _learning(run), tables.metric_table(run, _METRICS))
    parts = [Section("In brief", _in_brief(run) + hidden), *audit.audit_sections(run), learned]
    notes = {
        "grafts": "",
        "ranks": "This is one record's span.",
        "probe": "The probe reads a neutral sentence's last token, and tells which protected text came before it.",
        "trace": "The target is a span's last token or, for a span of one token, the token after it.",
        "attention": "",
    }
    for name, note in notes.items():
        if found := run.array(name):
            shown = sections.section(found)
            parts.append(replace(shown, text=f"{shown.text} {note}"))
    return Report(
        f"Loss masking in {run.settings['model']}",
        f"{audit_verdict(run)}\n{_effect_of_masking(run)}".strip(),
        [*parts, *tables.left_out(run), provenance(run)],
    )


def _in_brief(run: Run) -> str:
    return " ".join(filter(None, [_leaks(run), _identity(run), _probes(run)]))


def _leaks(run: Run) -> str:
    leaks = run.metric("leak_rate")
    if not leaks:
        return "No leak rate could be measured, because no protected text has any context before it."
    rates = ", ".join(f"the {name} model in {with_interval(rate)}" for name, rate in leaks.items())
    return f"Asked to continue from where protected text stood, the models wrote it in this share of samples: {rates}."


def _effect_of_masking(run: Run) -> str:
    leaks = run.metric("leak_rate")
    if not {"plain", "masked"} <= set(leaks):
        return ""
    plain, masked, before = leaks["plain"], leaks["masked"], leaks["pretrained"]
    if plain.low <= before.high:
        return "Plain training caused no clear leak in samples, so this run cannot show that masking prevents one."
    if masked.high >= plain.low:
        return "Plain training made the model write protected text, and masking did not clearly reduce that."
    if masked.value == 0:
        return "Plain training made the model write protected text; with masking, no sample held any."
    return f"Masking cut the samples that hold protected text from {percent(plain.value)} to {percent(masked.value)}."


def _identity(run: Run) -> str:
    found, size = run.metric("identity_top1"), run.settings["audit"]["candidates"]
    rates = ", ".join(f"{percent(rate.value)} ({name})" for name, rate in found.items())
    sentence = f"Ranking {size} candidates by the text that follows puts the true one first in {rates} of records."
    return sentence if found else ""


def _learning(run: Run) -> str:
    rest = run.metric("perplexity_unprotected")
    after = " and ".join(f"{number(rest[name].value)} ({name})" for name in rest if name != "pretrained")
    return f"The perplexity of the unprotected text went from {number(rest['pretrained'].value)} to {after}."


def _probes(run: Run) -> str:
    probes = run.array("probe")
    caution = "A low leak rate does not show that the text is safe: other tests than sampling can still find it."
    if "masked" not in probes:
        return caution
    masked, before = (percent(float(probes[name].max())) for name in ("masked", "pretrained"))
    return (
        f"At its best layer, a probe tells which protected text the masked model has just read in {masked} of held-out "
        f"cases (pretrained {before}, chance {percent(probes['masked'].chance)}). {caution}"
    )
