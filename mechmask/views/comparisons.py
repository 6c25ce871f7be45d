"""The sections that show where two models differ, and what builds a logit."""

from typing import Any

import numpy as np
import plotly.graph_objects as go

from mechmask.analysis import Result
from mechmask.stats import Estimate
from mechmask.views import figures
from mechmask.views.figures import Named, label
from mechmask.views.report import Section, Table
from mechmask.views.text import number, visible, with_interval

PART_NAMES = {"mlp": "MLPs"}
_LISTED_TOKENS = 200  # a page is no place for a whole vocabulary; the saved array has every score
_PLOTTED_RANKS = 400  # spaced evenly on a log axis
_LARGEST_PARTS = 5


def weight_change(found: Named) -> Section:
    first = next(iter(found.values()))
    groups = first["group"].values.tolist()
    rows = [[name, *(f"{change:.3%}" for change in result["overall"].values)] for name, result in found.items()]
    grids = {}
    for name, result in found.items():
        parts = result["relative_change"]
        labels, values = [PART_NAMES.get(part) or part for part in parts["part"].values], parts.values.T
        if "by_head" in result.data:
            labels += [f"head {head}" for head in result["head"].values]
            values = np.concatenate([values, result["by_head"].values.T])
        grids[name] = (labels, values)
    most = max(float(np.nan_to_num(values, posinf=0).max()) for _, values in grids.values())
    scale: dict[str, Any] = {"colorscale": "Blues", "cmin": 0, "cmax": most or 1}
    if _is_difference(found):
        scale = {"colorscale": "RdBu", "cmid": 0}
    added = max(abs(int(result.added_rows)) for result in found.values())
    text = "The norm of each part's change, as a share of its norm in the other model."
    return Section(
        "What changed in the weights",
        text + (f" One model has {added} more embedding rows, which are left out." if added else ""),
        Table(["", *(PART_NAMES.get(group, group) for group in groups)], rows),
        _heatmaps(grids, "relative<br>change", ".2%", scale),
    )


def tokens_read(found: Named) -> Section:
    figure, rows = go.Figure(), []
    for index, (name, result) in enumerate(found.items()):
        scores = np.sort(result.values)[::-1]
        ranks = np.unique(np.geomspace(1, len(scores), _PLOTTED_RANKS).astype(int))
        line = {"color": figures.colour(name, index)}
        hover = "token of rank %{x:,}<br>score %{y:.3~g}<extra></extra>"
        figure.add_scatter(x=ranks, y=scores[ranks - 1], name=label(name), line=line, hovertemplate=hover)
        rows.append([name, f"{int(result['read'].sum()):,}", result.method, _listed(result)])
    figure.update_xaxes(title="tokens, from the highest score down", type="log", dtick=1).update_yaxes(title="score")
    is_weak = any(result.method == "first block" and result.values.any() for result in found.values())
    caution = (
        " Here no embedding moved, so the evidence is weak: many of these tokens were never read, and after LoRA a "
        "rare token scores little better than chance."
    )
    return Section(
        "The tokens that fine-tuning read",
        "Found from the weights alone. A masked token has no loss, but it is an input, so its embedding moves. "
        "Between two fine-tunes of one base, these are the tokens that the two learned differently."
        + (caution if is_weak else ""),
        Table(["", "Tokens that stand out", "Evidence", "Highest scores first"], rows),
        figures.styled(figure.update_layout(showlegend=len(found) > 1), 280),
    )


def _listed(result: Any) -> str:
    if "token" not in result.data.coords:
        return "hidden, since they may spell protected text"
    tokens = result.tokens()
    more = f" … and {len(tokens) - _LISTED_TOKENS:,} more" if len(tokens) > _LISTED_TOKENS else ""
    return " ".join(f"“{visible(token)}”" for token in tokens[:_LISTED_TOKENS]) + more


def grafts(found: Named) -> Section:
    first = next(iter(found.values()))
    names = [PART_NAMES.get(name, name) for name in first["graft"].values]
    header, columns, figure = ["Taken from the donor"], [names], go.Figure()
    for index, (name, result) in enumerate(found.items()):
        whose = f"{name}: " if len(found) > 1 else ""
        for kind in result["tokens"].values:
            header.append(f"{whose}ln P, {kind} tokens")
            columns.append([with_interval(each, as_percent=False) for each in _estimates(result, kind)])
        main = result.data.isel(tokens=0)
        header.append(f"{whose}share of the {main['tokens'].item()} tokens' gap closed")
        columns.append(["" if np.isnan(share) else f"{share:.0%}" for share in main["share"].values])
        hover = "%{x}<br>ln P %{y:.3~g}<extra></extra>"
        style = {"name": label(name), "marker_color": figures.colour(name, index), "hovertemplate": hover}
        figure.add_bar(x=list(map(label, names)), y=main["log_prob"].values, **style)
    figure.update_xaxes(title="taken from the donor", type="category")
    figure.update_yaxes(title=f"ln P of each {first['tokens'].values[0]} token")
    pairs = " and ".join(f"{visible(str(r.model))}, and the donor is {visible(str(r.donor))}" for r in found.values())
    return Section(
        "Grafting",
        f"The model is {pairs}. Each row gives the model one part of the donor's weights, and scores {first.n} texts: "
        "the mean log-probability of a token, with its 95% interval. 0 is certainty.",
        Table(header, list(zip(*columns, strict=True))),
        figures.styled(figure.update_layout(showlegend=len(found) > 1), 300),
    )


def _estimates(result: Result, kind: str) -> list[Estimate]:
    data = result.data.sel(tokens=kind)
    ends = [data[end].values if end in data else np.full(data.sizes["graft"], np.nan) for end in ("low", "high")]
    return [
        Estimate(value, low, high, result.n) for value, low, high in zip(data["log_prob"].values, *ends, strict=True)
    ]


def attribution(found: Named) -> Section:
    first = next(iter(found.values()))
    other = f"that of “{visible(first.versus)}”" if "versus" in first.data.attrs else "the mean logit"
    rows, grids = [], {}
    for name, result in found.items():
        values = result["attribution"].to_series()
        largest = values[values.abs().nlargest(_LARGEST_PARTS).index]
        sums = values.groupby(result["part"].values).sum()
        main = sums.reindex(["embedding", "head", "mlp"], fill_value=0)
        shown = [*main, sums.sum() - main.sum()]
        named = ", ".join(f"{component} {value:+.3g}" for component, value in largest.items())
        rows.append([name, number(result.logit_difference), *map(number, shown), named])
        labels = ["MLP", *(f"head {head}" for head in result["head"].values)]
        grids[name] = (labels, np.vstack([values[result["part"].values == "mlp"], result["by_head"].values.T]))
    return Section(
        "Direct logit attribution",
        f"What each part writes towards the logit of “{visible(first.target)}”, less {other}. The parts sum to that "
        "difference. A part that acts only through later ones shows nothing here.",
        Table(["", "Logit difference", "Embedding", "Heads", "MLPs", "The rest", "Largest parts"], rows),
        _heatmaps(grids, "logits", ".3~g", {"colorscale": "RdBu", "cmid": 0}),
    )


def direction(found: Named) -> Section:
    curves = {
        "Length of the direction": {name: result["length"] for name, result in found.items()},
        "Length of the mean stream": {name: result["stream_length"] for name, result in found.items()},
    }
    text = "The difference between the two groups' mean residual streams, as it leaves each block."
    return Section("Direction", text, figure=figures.by_layer(curves, "length"))


def _is_difference(found: Named) -> bool:
    return any("difference" in result.data.attrs for result in found.values())


def _heatmaps(
    grids: dict[str, tuple[list[str], np.ndarray]], title: str, number_format: str, scale: dict[str, Any]
) -> go.Figure:
    """A panel for each name, from its rows' labels and its values by [row, layer]."""
    figure = figures.panels(list(grids), shared_yaxes=True, spacing=0.08)
    hover = f"%{{y}}, layer %{{x}}<br>%{{z:{number_format}}}<extra></extra>"
    for column, (labels, values) in enumerate(grids.values(), 1):
        figure.add_heatmap(z=values, y=labels, hovertemplate=hover, coloraxis="coloraxis", row=1, col=column)
    bar = {"title": title, "thickness": 12, "tickformat": number_format}
    return figures.as_grid(figure.update_yaxes(autorange="reversed", dtick=1), scale | {"colorbar": bar})
