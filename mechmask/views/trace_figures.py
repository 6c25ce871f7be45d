"""The heatmaps of causal traces."""

from typing import Any

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from mechmask.analysis import Result
from mechmask.views.figures import Named, as_grid, label_rows, panels, sharing

# An indirect effect beyond this says that the gap is tiny, and little about the cell. Such a trace is drawn in nats.
_LARGEST_READABLE_EFFECT = 10
_CLIPPED = 1.05  # an indirect effect that the colours, which stop at 1, visibly understate


def is_drawn_in_nats(trace: Result) -> bool:
    return "log_effect" in trace.data and bool((abs(trace["indirect_effect"]) > _LARGEST_READABLE_EFFECT).any())


def run_names(trace: Result) -> dict[str, str]:
    """What a reader calls a trace's three runs."""
    if "donor" in trace.data.attrs:
        return {"restored": "patched", "clean": "donor", "corrupted": "model"}
    return {"restored": "restored", "clean": "clean", "corrupted": "corrupted"}


def is_clipped(trace: Result) -> bool:
    """Whether some cell's indirect effect lies beyond the colours."""
    return bool((abs(trace["indirect_effect"]) > _CLIPPED).any())


def trace_heatmaps(traces: Named, *, all_in_nats: bool = False) -> go.Figure:
    """Tokens down the side and layers across, with the raw probabilities on hover."""
    in_nats = {name: all_in_nats or is_drawn_in_nats(trace) for name, trace in traces.items()}
    notes = {name: " (undefined)" if trace.isnull().all() else "" for name, trace in traces.items()}
    figure = panels([name + (" (in nats)" if in_nats[name] else notes[name]) for name in traces], **sharing(traces))
    for column, (name, trace) in enumerate(traces.items(), 1):
        _add_trace_panel(figure, column, trace, in_nats[name])
    scale = {"colorscale": "RdBu", "cmin": -1, "cmax": 1, "colorbar": {"title": "indirect<br>effect", "thickness": 12}}
    figure = as_grid(figure, scale)
    if any(in_nats.values()):
        figure.update_layout(
            coloraxis2={"colorscale": "PuOr", "cmid": 0, "colorbar": {"title": "nats", "thickness": 12}}
        )
    if any(in_nats.values()) and not all(in_nats.values()):  # the two colour bars share the margin
        figure.update_layout(coloraxis_colorbar={"len": 0.55, "y": 0.78}, coloraxis2_colorbar={"len": 0.5, "y": 0.22})
    return figure


def _add_trace_panel(figure: go.Figure, column: int, trace: Result, in_nats: bool) -> None:
    data, axis = trace.data, "role" if "role" in trace.data.dims else "position"
    drawn = "log_effect" if in_nats else "indirect_effect"
    if "head" in data.dims:  # the strongest head stands for its layer
        data = data.isel(head=abs(data[drawn]).fillna(0).argmax("head"))
    if axis == "role":
        data = _each_position_once(data.isel(role=data["prompts"].values > 0))
    data = data.transpose(axis, "layer")
    labels = {"indirect_effect": "indirect effect", "log_effect": "change in ln P"}
    labels |= {f"p_{run}": f"P {name}" for run, name in run_names(trace).items()} | {"head": "head"}
    labels = {name: text for name, text in labels.items() if name in data}
    lines = [f"{text} %{{customdata[{index}]:.3~g}}" for index, text in enumerate(labels.values())]
    figure.add_heatmap(
        z=data[drawn].values.astype("float32"),
        customdata=np.stack(
            [data[n].broadcast_like(data[drawn]).transpose(axis, "layer") for n in labels], -1
        ).tolist(),
        hovertemplate="<br>".join(["%{y}, layer %{x}", *lines]) + "<extra></extra>",
        coloraxis="coloraxis2" if in_nats else "coloraxis",
        row=1,
        col=column,
    )
    layers = data["layer"].values.tolist()
    if layers != list(range(len(layers))):
        figure.update_xaxes(tickvals=list(range(len(layers))), ticktext=layers, row=1, col=column)
    label_rows(figure, column, data["role" if axis == "role" else "token"].values, data["protected"].values)
    marks = [] if in_nats else [("triangle-up", data[drawn] > _CLIPPED), ("triangle-down", data[drawn] < -_CLIPPED)]
    for symbol, cells in marks:
        _mark(figure, column, cells, {"symbol": symbol, "size": 9, "color": "white"}, "clipped")
    if trace.method == "attribution":
        dot = {"size": 4, "color": "black", "line": {"color": "white", "width": 0.7}}
        _mark(figure, column, data["exact"], dot, "exact")


def _mark(figure: go.Figure, column: int, cells: xr.DataArray, marker: dict[str, Any], name: str) -> None:
    if not cells.any():
        return
    (rows, columns), (height, width) = np.nonzero(cells.values), cells.shape
    style = {"mode": "markers", "marker": marker, "name": name, "hoverinfo": "skip", "showlegend": False}
    figure.add_scatter(x=columns, y=rows, row=1, col=column, **style)
    # Markers would otherwise pad the axes.
    figure.update_xaxes(range=[-0.5, width - 0.5], row=1, col=column)
    figure.update_yaxes(range=[height - 0.5, -0.5], autorange=False, row=1, col=column)


def _each_position_once(data: xr.Dataset) -> xr.Dataset:
    """Where every prompt ends in a protected token, "last token" is "last protected" again."""
    if data["role"].values[-2:].tolist() != ["last protected", "last token"]:
        return data
    restored = data["p_restored"].transpose("role", ...).values
    if not np.array_equal(restored[-2], restored[-1], equal_nan=True):
        return data
    return data.isel(role=slice(-1))
