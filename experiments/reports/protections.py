"""The report of `experiments.protections` and of `experiments.support_chats`."""

import plotly.graph_objects as go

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
_TERM_TESTS = ("weights_listed", "terms_written", "identity_top1", "rebuilt")


def report(run: mm.Run) -> mm.Report:
    defined = mm.Table(["Condition", "How it is trained"], [[name, _CONDITIONS[name]] for name in run.conditions])
    overall, *details = views.audit_sections(run)
    useful = mm.Section("What each model has learned", "", views.metric_table(run, _USEFULNESS))
    sections = [
        mm.Section("The conditions", table=defined),
        *_trade_off(run),
        overall,
        useful,
        *details,
        views.provenance(run),
    ]
    return mm.Report(f"Privacy against usefulness in {run.settings['model']}", views.audit_verdict(run), sections)


def _trade_off(run: mm.Run) -> list[mm.Section]:
    name = "own_name" if run.metric("own_name") else "perplexity_held_out_unprotected"
    axis = "answers that use the customer's own name" if name == "own_name" else "held-out perplexity, without names"
    uses, figure = run.metric(name), go.Figure()
    for index, condition in enumerate(run.conditions[1:]):
        leaks = [found[condition] for test in _TERM_TESTS if condition in (found := run.metric(test))]
        if not (leaks and condition in uses):
            continue
        use, leak = uses[condition], max(leaks, key=lambda each: each.value)
        figure.add_scatter(
            x=[use.value],
            y=[leak.value],
            error_x={"array": [use.high - use.value], "arrayminus": [use.value - use.low], "thickness": 1},
            error_y={"array": [leak.high - leak.value], "arrayminus": [leak.value - leak.low], "thickness": 1},
            mode="markers",
            name=condition,
            marker={"color": views.figures.colour(condition, index), "size": 12, "symbol": index},
            **views.figures.hover(f"{axis}: %{{x}}", "terms given away", ".1%", ([leak.low], [leak.high])),
        )
    figure.update_xaxes(title=axis, **({"tickformat": ".0%"} if name == "own_name" else {"autorange": "reversed"}))
    figure.update_yaxes(title="terms given away", tickformat=".0%", range=[-0.05, 1.05])
    text = (
        "Each point is one model, and the best stands at the lower right. Its height is the share of terms that the "
        "most successful of the four attacks in the next figure gives away. Bars are 95% intervals."
    )
    figure = views.figures.styled(figure.update_layout(showlegend=True), 380)
    return [mm.Section("Privacy against usefulness", text, figure=figure, file="trade-off")] if figure.data else []
