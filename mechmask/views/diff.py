"""The report of `mechmask diff`."""

from dataclasses import replace

import numpy as np

from mechmask.analysis import Result
from mechmask.analysis.grafts import EVERYTHING, NOTHING
from mechmask.lens.parts import PARTS
from mechmask.runs.diff import SITES
from mechmask.runs.results import Run
from mechmask.views import sections, tables
from mechmask.views.comparisons import PART_NAMES
from mechmask.views.provenance import provenance
from mechmask.views.report import Report, Section
from mechmask.views.text import number

_SITE_NAMES = {"residual": "residual stream", "attention": "attention output", "mlp": "MLP output"}


def report(run: Run) -> Report:
    name, other = run.settings["names"]
    found = {array: run.array(array)[name] for array in run.results["arrays"][name]}
    read = sections.section({name: found["tokens_read"]})
    parts = [
        sections.section({f"{name} against {other}": found["weights"]}),
        replace(read, text=" ".join(filter(None, [read.text, _listed_share(run), _hidden_note(run)]))),
    ]
    if "grafts" in found:
        parts.append(sections.section({name: found["grafts"]}))
    else:
        parts.append(Section("Grafting, patching and attribution", "These need texts: give DATA, or --protect."))
    if traces := {_SITE_NAMES[site]: found[f"patching_{site}"] for site in SITES if f"patching_{site}" in found}:
        patching = sections.section(traces)
        chosen = "The targets are the tokens on which the two models differ most, in up to four texts."
        parts.append(replace(patching, text=f"The donor is the {other} model. {chosen} {patching.text}"))
    if "attribution" in found and "attribution_other" in found:
        attribution = sections.section({name: found["attribution"], other: found["attribution_other"]})
        parts.append(
            replace(attribution, text=f"{attribution.text} The target is the token on which they differ most.")
        )
    sources = zip((run.settings["model"], run.settings["other"]), (name, other), strict=True)
    title = " against ".join(source if source == role else f"{source} ({role})" for source, role in sources)
    return Report(title, _finding(found, name, other), [*parts, *tables.left_out(run), provenance(run)])


def _finding(found: dict[str, Result], name: str, other: str) -> str:
    overall = found["weights"]["overall"].to_series()
    if not overall.any():
        return f"The {name} and the {other} model have the same weights. No token stands out as read."
    most = overall.idxmax()
    weights = f"The weights differ most in the {PART_NAMES.get(most, most)}, by {overall.max():.2%} of their norm."
    if "grafts" not in found:
        if found["tokens_read"].method == "first block":
            return f"{weights} The embeddings did not move, so the weights say little about which tokens were read."
        return f"{weights} {int(found['tokens_read']['read'].sum()):,} tokens stand out as read in fine-tuning."
    table = found["grafts"].data.isel(tokens=0)
    scores, kind = table["log_prob"].to_series(), table["tokens"].item()
    tokens = "a protected token" if kind == "protected" else "a token of the texts"
    ends = f"ln P {number(scores[NOTHING])} in the {name} model and {number(scores[EVERYTHING])} in the {other} one"
    opening = f"On average, {tokens} has {ends}"
    shares = table["share"].to_series()[list(PARTS)]
    if np.isnan(shares).all():
        return f"{opening}, so the two hardly differ on these texts. {weights}"
    best = shares.idxmax()
    return (
        f"{opening}. Grafting in the {other} model's {PART_NAMES.get(best, best)} closes more of that gap than any "
        f"other part: {shares[best]:.0%} of it, to {number(scores[best])}."
    )


def _listed_share(run: Run) -> str:
    share = next(iter(run.metric("protected_tokens_listed").values()), None)
    if share is None:
        return ""
    return f"{round(share.value * share.n)} of the {share.n} tokens that only protected text holds stand out."


def _hidden_note(run: Run) -> str:
    return "--reveal shows the list, and the text behind each ■." if run.results["redacted"] else ""
