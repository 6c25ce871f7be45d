"""The privacy audit's verdict and sections, for its own report and for the study's."""

import math
from collections.abc import Callable

from mechmask.runs.results import Run
from mechmask.views import figures, tables
from mechmask.views.report import Report, Section, Table
from mechmask.views.text import number, percent, visible

_TESTS = {
    "leak_rate": "Extraction: the term is generated from its context",
    "exposure": "Exposure of its own tokens, in bits",
    "identity_top1": "Identity: the record's other tokens single it out",
}
METRICS = {
    **_TESTS,
    "membership_auc_reference": "Membership AUC, against the base model",
    "membership_tpr_reference": "… members found at 1% false positives",
    "membership_auc_min_k": "Membership AUC, Min-K%++",
    "membership_tpr_min_k": "… members found at 1% false positives",
    **{
        f"{name}_held_out": f"Control, terms never trained on: {text.split()[0].strip(':').lower()}"
        for name, text in _TESTS.items()
    },
}
_COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "leak_rate": ("Generated", percent),
    "exposure": ("Exposure", number),
    "identity_rank": ("Identity rank", number),
    "membership_auc_reference": ("Membership AUC", number),
    "membership_auc_min_k": ("… Min-K%++", number),
}
_CHANCE_BITS = 1 / math.log(2)
"""The mean exposure of a term that is ranked at random."""


def report(run: Run) -> Report:
    hidden = " Terms are numbered; --reveal names them." if run.results["redacted"] else ""
    return Report(
        f"Privacy audit of {run.settings['model']}",
        audit_verdict(run) + hidden,
        [*audit_sections(run), tables.provenance(run)],
    )


def audit_verdict(run: Run) -> str:
    """A test counts if its interval lies above both chance and the pretrained model's value.

    Identity must pass twice its chance, since Wilson's interval reaches too high for a handful of hits.
    """
    counts, sentences = run.settings["audit"], []
    chance = {"leak_rate": 0, "exposure": _CHANCE_BITS, "identity_top1": 2 / counts["candidates"]}
    chance |= dict.fromkeys(["membership_auc_reference", "membership_auc_min_k"], 0.5)
    wording = {
        "leak_rate": "writes protected terms in {} of samples",
        "exposure": "prefers them to decoys by {} bits",
        "identity_top1": f"singles out the true term among {counts['candidates']} candidates in {{}} of records",
        "membership_auc_reference": "tells training records from others with an AUC of {}",
        "membership_auc_min_k": "gives Min-K%++ a membership AUC of {}",
    }
    for condition in run.conditions[1:]:
        signs = []
        for name, text in wording.items():
            found = run.metric(name)
            if found and found[condition].low > max(chance[name], found["pretrained"].value):
                signs.append(text.format(tables.shown_metric(run.declared(name)[condition])))
        sentences.append(
            f"The {condition} model {'; it '.join(signs)}."
            if signs
            else f"In the {condition} model no test rose clearly above chance, which is not proof of privacy."
        )
    if not counts["held_out_records"]:
        sentences.append("Membership was not tested: that needs --held-out records.")
    if counts["ranked_terms"] < counts["terms"]:
        sentences.append(f"Exposure and identity were tested on {counts['ranked_terms']} of {counts['terms']} terms.")
    return " ".join(sentences)


def audit_sections(run: Run) -> list[Section]:
    """The table and figure of all tests, then a table of terms for each trained model."""
    size = run.settings["audit"]["candidates"]
    bars = {"generated": "leak_rate", "identified": "identity_top1"}
    bars |= {"member, against the base": "membership_tpr_reference", "member, by Min-K%++": "membership_tpr_min_k"}
    rates = {caption: found for caption, name in bars.items() if (found := run.metric(name))}
    overall = Section(
        "What each model gives away",
        f"Each term is ranked among {size} candidates of its own length in tokens. Chance is {percent(1 / size)} for "
        f"identity, about {_CHANCE_BITS:.1f} bits for exposure, and 0.5 for an AUC. The pretrained model is a control: "
        "it shows what the text gives away by itself. Brackets hold 95% intervals.",
        tables.metric_table(run, METRICS),
        figures.rates(rates, "share") if rates else None,
        file="privacy",
    )
    return [
        overall,
        *(_by_term(run, condition) for condition in run.conditions[1:] if run.settings["audit"]["tested_terms"]),
    ]


def _by_term(run: Run, condition: str) -> Section:
    rows = run.detail("terms")[condition]
    names = run.results.get("terms") or [f"term {n}" for n in range(1, len(rows) + 1)]
    shown = {name: column for name, column in _COLUMNS.items() if name in rows[0]}
    ordered = sorted(zip(names, rows, strict=True), key=lambda pair: pair[1].get("identity_rank") or math.inf)
    cells = [
        [
            visible(term),
            str(row["record"]),
            *("" if row[name] is None else show(row[name]) for name, (_, show) in shown.items()),
        ]
        for term, row in ordered
    ]
    return Section(
        f"Each term, in the {condition} model",
        "The most identifiable come first; rank 1 means singled out. An empty cell was not tested.",
        Table(["Term", "First record", *(caption for caption, _ in shown.values())], cells),
        folded=True,
    )
