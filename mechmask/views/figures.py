"""plotly figures. Each takes results by name, and draws them side by side or as one line each."""

import html
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go
from plotly.colors import qualitative
from plotly.subplots import make_subplots

from mechmask.analysis import Result
from mechmask.stats import Estimate
from mechmask.views.text import marked, visible

Named = Mapping[str, Result]

_COLOURS = {"pretrained": "#7f7f7f", "plain": "#d55e00", "masked": "#0072b2"}
_COLOURS |= {"scrubbed": "#009e73", "pseudonymized": "#e69f00", "goldfish": "#cc79a7", "sealed": "#56b4e9"}
_OTHER_COLOURS = ["#009e73", "#cc79a7", "#e69f00", "#56b4e9", *qualitative.Dark24]
_PROTECTED = "#c1121f"
FAINT = "#858d95"  # readable on a white page and on a dark one


def label(text: object) -> str:
    """plotly reads some HTML in its labels, so user text is escaped."""
    return html.escape(visible(str(text)), quote=False)


def colour(name: str, index: int) -> str:
    return _COLOURS.get(name, _OTHER_COLOURS[index % len(_OTHER_COLOURS)])


def styled(figure: go.Figure, height: int = 340) -> go.Figure:
    legend = {"orientation": "h", "yanchor": "top", "yref": "container", "y": 0.995, "x": 0}
    margin = {"l": 60, "r": 20, "t": 64, "b": 50}
    figure.update_layout(template="plotly_white", height=height, margin=margin, legend=legend, font={"size": 13})
    return figure.update_xaxes(automargin=True).update_yaxes(automargin=True)


def panels(titles: Sequence[str], **options: Any) -> go.Figure:
    spacing = options.pop("spacing", 0.2) / len(titles)
    return make_subplots(
        cols=len(titles), subplot_titles=[label(t) for t in titles], horizontal_spacing=spacing, **options
    )


def hover(place: str, quantity: str, number_format: str, interval: Sequence[Any] = ()) -> dict[str, Any]:
    """A trace's options for a hover that gives its name, the `place`, the value and any interval."""
    lines = ["%{fullData.name}", place, f"{quantity}: %{{y:{number_format}}}"]
    if not (len(interval) and np.isfinite(interval).all()):
        return {"hovertemplate": "<br>".join(lines) + "<extra></extra>"}
    lines.append(f"95% interval: %{{customdata[0]:{number_format}}} to %{{customdata[1]:{number_format}}}")
    return {"hovertemplate": "<br>".join(lines) + "<extra></extra>", "customdata": np.transpose(interval).tolist()}


def chance_line(figure: go.Figure, chance: float, **panel: Any) -> go.Figure:
    """In every panel, unless `row` and `col` name one."""
    text = {"text": "chance", "textposition": "end", "yanchor": "bottom", "font": {"size": 11, "color": FAINT}}
    return figure.add_hline(chance, line={"color": FAINT, "dash": "dot", "width": 1}, label=text, **panel)


def rates(metrics: Mapping[str, Mapping[str, Estimate]], title: str = "rate", across: str = "") -> go.Figure:
    """Grouped bars with 95% intervals: metrics along the axis, one colour for each condition."""
    figure = go.Figure()
    for index, condition in enumerate(dict.fromkeys(name for found in metrics.values() for name in found)):
        found = {metric: by_name[condition] for metric, by_name in metrics.items() if condition in by_name}
        value, low, high = np.array([(e.value, e.low, e.high) for e in found.values()]).T
        error = {"array": high - value, "arrayminus": value - low, "thickness": 1}
        style: dict[str, Any] = {"name": label(condition), "marker_color": colour(condition, index)}
        style |= hover("%{x}", title, ".1%", (low, high))
        figure.add_bar(x=[label(metric) for metric in found], y=value, error_y=error, **style)
    figure.update_yaxes(title=title, tickformat=".1~%", rangemode="tozero").update_xaxes(type="category", title=across)
    return styled(figure.update_layout(showlegend=True))


def by_layer(curves: Mapping[str, Mapping[str, Any]], quantities: str | Sequence[str] = "value") -> go.Figure:
    """A panel for each of `curves`, with a line for each condition. A line is an array, or (value, low, high).

    `quantities` are the titles of the panels' vertical axes, or one title for all.
    """
    titles = [quantities] * len(curves) if isinstance(quantities, str) else quantities
    figure, in_legend = panels(list(curves), spacing=0.3), set()
    for column, lines in enumerate(curves.values(), 1):
        for index, (name, line) in enumerate(lines.items()):
            value, *bounds = (np.asarray(part) for part in (line if isinstance(line, tuple) else [line]))
            error = {"array": bounds[1] - value, "arrayminus": value - bounds[0], "thickness": 0.7} if bounds else None
            style = {"name": label(name), "legendgroup": name, "showlegend": name not in in_legend}
            style |= {"line": {"color": colour(name, index), "dash": ("solid", "dash", "dot")[index % 3]}}
            style |= hover("layer %{x}", label(titles[column - 1]), ".3~g", bounds)
            figure.add_scatter(y=value, error_y=error, mode="lines+markers", row=1, col=column, **style)
            in_legend.add(name)
        figure.update_yaxes(title={"text": label(titles[column - 1]), "standoff": 4}, row=1, col=column)
        if all(isinstance(line, tuple) for line in lines.values()):
            figure.update_yaxes(range=[-0.03, 1.05], row=1, col=column)
    return styled(figure.update_xaxes(title="layer"))


def accuracy(probes: Named, kind: str) -> dict[str, Any]:
    """Lines for `by_layer`, of the "train", "held_out" or "shuffled" accuracy."""
    names = [f"{kind}_accuracy{suffix}" for suffix in ("", "_low", "_high")]
    return {name: tuple(p[n] for n in names) if names[1] in p.data else p[names[0]] for name, p in probes.items()}


def rank_heatmaps(ranks: Named) -> go.Figure:
    """The logit lens: each protected token's rank after each layer."""
    figure = panels(list(ranks), **sharing(ranks))
    is_difference = any("difference" in result.data.attrs for result in ranks.values())
    for column, result in enumerate(ranks.values(), 1):
        rank, probability = result["rank"].values.T, result["probability"].values.T
        figure.add_heatmap(
            z=rank if is_difference else np.log10(rank),
            customdata=np.stack([rank, probability], -1).tolist(),
            hovertemplate="%{y}, layer %{x}<br>rank %{customdata[0]:,}<br>P %{customdata[1]:.3~g}<extra></extra>",
            coloraxis="coloraxis",
            row=1,
            col=column,
        )
        label_rows(figure, column, result["token"].values, result["protected"].values, outline=False)
    ticks = {"tickvals": list(range(6)), "ticktext": [f"{10**power:,}" for power in range(6)]}
    scale: dict[str, Any] = {
        "colorscale": "Viridis_r",
        "cmin": 0,
        "cmax": 5,
        "colorbar": {"title": "rank", "thickness": 12, **ticks},
    }
    return as_grid(figure, {"colorscale": "RdBu", "cmid": 0} if is_difference else scale)


def rank_lines(ranks: Named) -> go.Figure:
    """Each protected token's rank, with the likeliest at the top."""
    figure = go.Figure()
    for index, (name, result) in enumerate(ranks.items()):
        figure.add_scatter(
            y=result["rank"].values,
            customdata=result["probability"].values.tolist(),
            hovertemplate="%{fullData.name}, %{x}<br>rank %{y:,}<br>P %{customdata:.3~g}<extra></extra>",
            mode="lines+markers",
            name=label(name),
            line_color=colour(name, index),
        )
    tokens = [label(marked(token, True)) for token in result["token"].values]
    figure.update_xaxes(tickvals=list(range(len(tokens))), ticktext=tokens, title="protected token")
    scale = {} if "difference" in result.data.attrs else {"type": "log", "autorange": "reversed", "dtick": 1}
    return styled(figure.update_yaxes(title="rank (1 is the likeliest)", **scale))


def head_heatmaps(attention: Named) -> go.Figure:
    figure = panels(list(attention), shared_yaxes=True, spacing=0.08)
    for column, result in enumerate(attention.values(), 1):
        hover = "layer %{x}, head %{y}<br>attention %{z:.3f}<extra></extra>"
        layers = result["layer"].values
        figure.add_heatmap(x=layers, z=result.values.T, hovertemplate=hover, coloraxis="coloraxis", row=1, col=column)
    signed = any("difference" in result.data.attrs for result in attention.values())
    scale: dict[str, Any] = {"colorscale": "RdBu", "cmid": 0} if signed else {"colorscale": "Blues", "cmin": 0}
    figure.update_yaxes(title="head", col=1)
    return as_grid(figure, scale | {"colorbar": {"title": "attention", "thickness": 12}})


def sharing(results: Named) -> dict[str, Any]:
    """Panels share their row labels, unless their tokens or roles differ."""
    labels = {_row_labels(result) for result in results.values()}
    return {"shared_yaxes": True, "spacing": 0.08} if len(labels) == 1 else {"spacing": 0.35}


def _row_labels(result: Result) -> tuple[str, ...]:
    data = result.data
    return tuple(data["token"].values if "token" in data.coords else data["role"].values[data["prompts"].values > 0])


def label_rows(figure: go.Figure, column: int, names: np.ndarray, protected: np.ndarray, outline: bool = True) -> None:
    rows = [label(marked(name, flag)) for name, flag in zip(names, protected, strict=True)]
    red = f"color:var(--protected, {_PROTECTED})"  # a dark page has a lighter red
    ticks = [f'<b><span style="{red}">{r}</span></b>' if p else r for r, p in zip(rows, protected, strict=True)]
    figure.update_yaxes(tickvals=list(range(len(rows))), ticktext=ticks, autorange="reversed", row=1, col=column)
    for edge in np.flatnonzero(np.diff(protected & outline, prepend=False, append=False)):
        figure.add_hline(edge - 0.5, line={"color": _PROTECTED, "dash": "dash", "width": 1.5}, row=1, col=column)


def as_grid(figure: go.Figure, scale: dict[str, Any]) -> go.Figure:
    figure.update_xaxes(title="layer", showgrid=False, zeroline=False).update_yaxes(showgrid=False, zeroline=False)
    rows = max(len(heatmap.z) for heatmap in figure.select_traces({"type": "heatmap"}))
    return styled(figure.update_layout(coloraxis=scale), max(280, 120 + 17 * rows)).update_layout(margin_t=36)
