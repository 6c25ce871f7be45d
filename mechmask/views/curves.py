"""Metrics that were measured at each layer."""

import math
from collections.abc import Mapping

import numpy as np
import plotly.graph_objects as go

from mechmask.runs.results import Run
from mechmask.views import figures

_MOST_TICKS = 8
_DASHES = ("solid", "dash", "dot")
"""So that lines can be told apart without their colours."""


def curve_figure(run: Run, curves: Mapping[str, str], axis: str = "layer") -> go.Figure:
    """A panel for each model, with a line and its 95% intervals for each of `curves`, which maps names to captions."""
    found = {caption: run.curve(name) for name, caption in curves.items()}
    models = list(dict.fromkeys(model for by_model in found.values() for model in by_model))
    figure = figures.panels(models, shared_yaxes=True, spacing=0.08)
    for index, (caption, by_model) in enumerate(found.items()):
        for place, (model, metrics) in enumerate(by_model.items()):
            value, low, high = np.array([(m.estimate.value, m.estimate.low, m.estimate.high) for m in metrics]).T
            unit, is_share = figures.label(metrics[0].unit), metrics[0].is_share
            figure.add_scatter(
                y=value,
                error_y={"array": high - value, "arrayminus": value - low, "thickness": 0.7},
                mode="lines+markers",
                **figures.hover(f"{figures.label(axis)} %{{x}}", unit, ".1%" if is_share else ".3~g", (low, high)),
                name=figures.label(caption),
                legendgroup=caption,
                showlegend=place == 0,
                line={"color": figures.colour(caption, index), "dash": _DASHES[index % len(_DASHES)]},
                row=1,
                col=models.index(model) + 1,
            )
            figure.update_yaxes(title=unit, col=1)
            if is_share:
                figure.update_yaxes(tickformat=".0%", range=[-0.03, 1.05])
    step = math.ceil(max(len(line.y) for line in figure.data) / _MOST_TICKS)
    return figures.styled(figure.update_xaxes(title=figures.label(axis), dtick=step).update_layout(showlegend=True))
