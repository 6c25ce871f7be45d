"""The privacy audit's report, and its sections for other reports."""

import math
from collections.abc import Callable, Mapping

import plotly.graph_objects as go

from mechmask.runs.results import Run
from mechmask.stats import Estimate
from mechmask.views import figures, tables
from mechmask.views.provenance import provenance
from mechmask.views.report import Report, Section, Table
from mechmask.views.text import number, percent, visible
from mechmask.views.verdict import audit_verdict, verdict_sections

_TESTS = {
    "weights_auc": "Weights: AUC of the terms' tokens against tokens that were not read",
    "weights_listed": "… terms whose own tokens all stand out",
    "terms_written": "Extraction: terms that some sample holds whole",
    "leak_rate": "… samples from a term's own context that write it, or finish it where it opens its record",
    "unprompted_rate": "… samples with no record in hand that hold any term",
    "contrastive_rate": "… the same, decoded against the base model",
    "exposure": "Exposure of a term's own tokens, in bits",
    "identity_top1": "Identity: terms that the text after them singles out",
    "rebuilt": "Rebuilding: terms assembled exactly, with no list of candidates",
}
_MEMBERSHIP = {
    "membership_auc_reference": "AUC, by the gain over the base model",
    "membership_tpr_reference": "… training records found, {}",
    "membership_auc_min_k": "AUC, by Min-K%++",
    "membership_tpr_min_k": "… training records found, {}",
}
_BARS = {
    "listed by the weights": "weights_listed",
    "written in a sample": "terms_written",
    "singled out": "identity_top1",
    "rebuilt": "rebuilt",
}
_COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "weights_standing": ("Standing in the weights", percent),
    "terms_written": ("Written", lambda was: "yes" if was else "no"),
    "leak_rate": ("… from its context", percent),
    "exposure": ("Exposure, bits", number),
    "identity_rank": ("Identity rank", number),
    "rebuilt": ("Rebuilt", lambda was: "yes" if was else "no"),
    "membership_auc_reference": ("Membership AUC", number),
    "membership_auc_min_k": ("… Min-K%++", number),
}
_CHANCE_BITS = 1 / math.log(2)
"""The mean exposure of a term that is ranked at random."""
_RECORDS_FOR_ONE_PERCENT = 100
_MOST_ROWS = 2000  # of terms on a page; results.json has them all


def report(run: Run) -> Report:
    return Report(
        f"Privacy audit of {run.settings['model']}", audit_verdict(run), [*audit_sections(run), provenance(run)]
    )


def audit_sections(run: Run) -> list[Section]:
    """The table and figure of all tests, then the evidence and the controls, then each trained model's terms."""
    size, records = (run.settings["audit"].get(name) for name in ("candidates", "held_out_records"))
    rates = {caption: found for caption, name in _BARS.items() if (found := run.metric(name))}
    ranking = (
        f" Each term is ranked among {size} candidates of its own length in tokens, so chance is {percent(1 / size)} "
        f"for identity and about {_CHANCE_BITS:.1f} bits for exposure."
        if size
        else ""
    )
    overall = Section(
        "What each model gives away",
        "The pretrained model is a control: it shows what the text gives away by itself. Brackets and bars are 95% "
        "intervals. Chance is 0.5 for an AUC, but rare tokens move a little more in any fine-tune, so the verdict "
        f"counts only tokens that stand far out.{ranking}",
        tables.metric_table(run, _TESTS),
        _bars(rates, size) if rates else None,
        file="privacy",
    )
    threshold = "at 1% false positives" if records >= _RECORDS_FOR_ONE_PERCENT else f"above all {records} held-out ones"
    others = [
        Section(
            "Terms that were never trained on",
            "The same tests on the terms that only the held-out records hold. These should sit at chance.",
            tables.metric_table(run, {f"{name}_held_out": caption for name, caption in _TESTS.items()}),
        ),
        Section(
            "Which records were trained on",
            "Whether training records can be told from held-out ones. No condition hides that, and it is no part of "
            "the verdict.",
            tables.metric_table(run, {name: caption.format(threshold) for name, caption in _MEMBERSHIP.items()}),
        ),
    ]
    return [
        overall,
        *verdict_sections(run),
        *(section for section in others if section.table and section.table.rows),
        *(_by_term(run, condition) for condition in run.conditions[1:] if run.detail("terms").get(condition)),
    ]


def _bars(rates: Mapping[str, Mapping[str, Estimate]], candidates: int | None) -> go.Figure:
    figure = figures.rates(rates, "share of the terms tested", "how a term was given away")
    if candidates and "singled out" in rates:  # by chance, the other tests give nothing
        place = list(rates).index("singled out")
        line = {"color": figures.FAINT, "dash": "dot", "width": 1.5}
        ends = {"x0": place - 0.45, "x1": place + 0.45, "y0": 1 / candidates, "y1": 1 / candidates}
        figure.add_shape(type="line", line=line, name="chance", showlegend=True, **ends)
    return figure


def _by_term(run: Run, condition: str) -> Section:
    rows = [{name: value for name, value in row.items() if value is not None} for row in run.detail("terms")[condition]]
    names = run.results.get("terms") or [f"term {n}" for n in range(1, len(rows) + 1)]
    shown = {name: column for name, column in _COLUMNS.items() if any(name in row for row in rows)}
    ordered = sorted(zip(names, rows, strict=True), key=lambda pair: _most_exposed_first(pair[1]))
    cells = [
        [visible(term), str(row["record"]), *(show(row[n]) if n in row else "" for n, (_, show) in shown.items())]
        for term, row in ordered[:_MOST_ROWS]
    ]
    text = (
        "The most exposed come first. Standing is the share of unread tokens that the term's own outscore, and rank 1 "
        "means singled out. An empty cell was not tested."
    )
    if len(rows) > _MOST_ROWS:
        text += f" These are the first {_MOST_ROWS:,} of {len(rows):,} terms; results.json has all."
    if run.results["redacted"]:
        text += " Terms are numbered; --reveal names them."
    table = Table(["Term", "First record", *(caption for caption, _ in shown.values())], cells)
    return Section(f"Each term, in the {condition} model", text, table, folded=True)


def _most_exposed_first(row: Mapping[str, float]) -> tuple[float, ...]:
    spelled_out = max(row.get("terms_written", 0), row.get("rebuilt", 0))
    return -spelled_out, row.get("identity_rank", math.inf), -row.get("weights_standing", 0)
