"""The section that shows each kind of result. Reports, the inspector and notebooks all use these."""

from collections.abc import Callable

from mechmask import analysis
from mechmask.analysis import Result
from mechmask.errors import require
from mechmask.views import comparisons, figures
from mechmask.views.figures import Named
from mechmask.views.report import Report, Section
from mechmask.views.traces import tracing
from mechmask.views.widgets import attention_widget, token_widget


def attention(shares: Named) -> Section:
    earlier = "counted as zeros" if next(iter(shares.values())).count_earlier else "left out"
    return Section(
        "Attention to protected tokens",
        "The share of an unprotected query's attention that lands on protected keys. Queries before the first "
        f"protected token cannot see it, and are {earlier}. Many heads rest on position 0, whatever stands there.",
        figure=figures.head_heatmaps(shares),
    )


def probes(found: Named) -> Section:
    first = next(iter(found.values()))
    titles = {"train": "On its training set", "held_out": "Held out", "shuffled": "Shuffled labels (control)"}
    kinds = [kind for kind in titles if f"{kind}_accuracy" in first.data and first[f"{kind}_accuracy"].notnull().any()]
    figure = figures.by_layer({titles[kind]: figures.accuracy(found, kind) for kind in kinds}, "accuracy")
    text = f"Accuracy of a linear probe on each layer's stream, with 95% intervals. Chance is {first.chance:.1%}."
    if "held_out_accuracy" in first.data and "held_out" not in kinds:
        text += " Nothing could be held out, because the examples of a label are the same up to the token that is read."
    if "difference" not in first.data.attrs:
        figures.chance_line(figure, first.chance)
    return Section("Linear probes", text, figure=figure)


def ranks(found: Named) -> Section:
    if "layer" in next(iter(found.values())).dims:
        text = "Each protected token's rank if the model ended after this layer. Nothing predicts position 0."
        return Section("Ranks, layer by layer (logit lens)", text, figure=figures.rank_heatmaps(found))
    text = "How the model ranks each protected token, given what precedes it. Nothing predicts position 0."
    return Section("Ranks of protected tokens", text, figure=figures.rank_lines(found))


def patterns(found: Named) -> Section:
    text = "Protected tokens are in ⟦ ⟧. Each row is a query, and each column a key."
    return Section("Attention patterns", text, widgets=[attention_widget(*item) for item in found.items()])


def predictions(found: Named) -> Section:
    text = (
        "Deeper red is likelier; hover for the model's own guesses, which circuitsvis numbers from #0. Protected "
        "tokens are in ⟦ ⟧. In a difference, blue is likelier in the model named first, and red in the other."
    )
    return Section("Log-probabilities", text, widgets=[token_widget(*item) for item in found.items()])


_SECTIONS: dict[type, Callable[[Named], Section]] = {
    analysis.Trace: tracing,
    analysis.MeanTrace: tracing,
    analysis.Attention: attention,
    analysis.Probes: probes,
    analysis.Ranks: ranks,
    analysis.Patterns: patterns,
    analysis.Predictions: predictions,
    analysis.WeightDiff: comparisons.weight_change,
    analysis.TokensRead: comparisons.tokens_read,
    analysis.Grafts: comparisons.grafts,
    analysis.Attribution: comparisons.attribution,
    analysis.Direction: comparisons.direction,
}


def section(found: Named) -> Section:
    kinds = {type(result) for result in found.values()}
    require(len(kinds) == 1 and kinds <= set(_SECTIONS), "only results of one kind can stand side by side")
    return _SECTIONS[kinds.pop()](found)


def view(*results: Result | Named, title: str = "") -> Report:
    """A page with a section for each result, or for each dict of results to stand side by side.

    It shows itself in a notebook, and `save(path)` writes it.
    """
    return Report(title, sections=[section({r.model: r} if isinstance(r, Result) else r) for r in results])
