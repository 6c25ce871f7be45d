"""Averaging traces over prompts whose protected spans lie at different positions."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import xarray as xr

from mechmask.analysis.grids import Effects, Trace, indirect_effect
from mechmask.analysis.targets import Target, one_for_each
from mechmask.analysis.tracing import trace_each
from mechmask.data.encoding import Example
from mechmask.errors import require
from mechmask.lens import Hook, Model

ROLES = ("before", "first protected", "middle protected", "last protected", "after", "last token")


class MeanTrace(Effects):
    """A trace by [layer, role]. Each variable is a mean over the `prompts` that have a token in that role.

    The indirect effect is computed from those means. Averaging each prompt's own ratio instead would let one
    prompt that corruption barely moved outweigh all the others. A cell is `exact` if all that it averages are.
    """


def mean_trace(
    model: Model,
    examples: Sequence[Example],
    target: Target | Sequence[Target],
    *,
    seed: int = 0,
    versus: Target | Sequence[Target] | None = None,
    hooks: Iterable[Hook] = (),
    **options: Any,
) -> MeanTrace:
    """Trace each example, to one `target` or to its own, and average by role. `options` are `causal_trace`'s."""
    require(not isinstance(examples, Example) and len(examples), "give a list of examples")
    targets, others = one_for_each(target, len(examples)), one_for_each(versus, len(examples))
    return average_traces(trace_each(model, examples, targets, others, seed, hooks, **options))


def average_traces(traces: Sequence[Trace]) -> MeanTrace:
    """Line the traces' positions up by their role, and average them."""
    require(len(traces), "there are no traces to average")
    kinds = {(t.site, t.window, t.metric, "donor" in t.data.attrs, tuple(t["layer"].values)) for t in traces}
    require(len(kinds) == 1, "these traces differ in their site, window, metric, layers or kind, so they have no mean")
    prompts = xr.concat([_by_role(trace.data) for trace in traces], "prompt")
    means, counts = prompts.mean("prompt"), prompts["p_clean"].count("prompt")
    data = means.assign(indirect_effect=indirect_effect(means), exact=means["exact"] == 1)
    data = data.transpose("layer", "role", ...).assign_coords(
        prompts=counts, protected=("role", ["protected" in role for role in ROLES])
    )
    shared = {k: v for k, v in traces[0].data.attrs.items() if all(t.data.attrs.get(k) == v for t in traces)}
    if screened := [trace for trace in traces if trace.method == "attribution"]:
        shared |= {"method": "attribution", "unchecked": sum(int(trace.unchecked) for trace in screened)}
    if "donor" in traces[0].data.attrs:
        shared.setdefault("donor", "several donors")
    data.attrs = {"model": "several models", **shared}
    return MeanTrace(data)


def _by_role(trace: xr.Dataset) -> xr.Dataset:
    """A lone protected token is both first and last; the prompt's last token may be a protected one too.

    In a prompt that protects nothing, every token but the last counts as "before".
    """
    whole_mask = trace.attrs.get("whole_mask")
    protected = trace["protected"].values if whole_mask is None else np.array([flag == "1" for flag in whole_mask])
    position, end = np.arange(len(protected)), len(protected) - 1
    first, last = np.flatnonzero(protected)[[0, -1]] if protected.any() else (end, end)
    members = [
        position < first,
        protected & (position == first),
        protected & (position > first) & (position < last),
        protected & (position == last),
        ~protected & (position > first) & (position < end),
        position == end,
    ]
    in_role = xr.DataArray(np.array(members)[:, trace["position"].values], {"role": list(ROLES)}, ("role", "position"))
    variables = trace.drop_vars("indirect_effect").reset_coords(drop=True)
    has_value = variables["p_restored"].notnull()
    has_value = has_value.any([dim for dim in has_value.dims if dim != "position"])
    return variables.astype(float).where(in_role & has_value).mean("position")
