"""Averaging traces over prompts whose protected spans lie at different positions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from mechmask.analysis.result import Result, require_protected
from mechmask.analysis.tracing import Trace, causal_trace, with_effect
from mechmask.data.encoding import Example
from mechmask.errors import require
from mechmask.lens import Model
from mechmask.terminal.progress import track

ROLES = ("before", "first protected", "middle protected", "last protected", "after", "last token")


class MeanTrace(Result):
    """A trace by [layer, role]. Each probability is a mean over the `prompts` that have a token in that role.

    The indirect effect is computed from those means. Averaging each prompt's own ratio instead would let one
    prompt that corruption barely moved outweigh all the others.
    """

    main = "indirect_effect"


def mean_trace(
    model: Model,
    examples: Sequence[Example],
    target: str | Sequence[str | Sequence[int]],
    *,
    seed: int = 0,
    **options: Any,
) -> MeanTrace:
    """Trace each example, to one `target` or to its own, and average by role. `options` go to `causal_trace`."""
    targets = [target] * len(examples) if isinstance(target, str) else target
    require(len(examples) == len(targets) > 0, f"{len(examples)} examples need as many targets, not {len(targets)}")
    for example in examples:
        require_protected(example)
    options["hooks"] = list(options.get("hooks", ()))
    numbers = track(range(len(examples)), "Tracing")
    return average_traces([causal_trace(model, examples[i], targets[i], seed=seed + i, **options) for i in numbers])


def average_traces(traces: Sequence[Trace]) -> MeanTrace:
    require(traces, "there are no traces to average")
    prompts = xr.concat([_by_role(trace.data) for trace in traces], "prompt")
    means, counts = prompts.mean("prompt"), prompts["p_clean"].count("prompt")
    data = xr.Dataset(with_effect(means["p_clean"], means["p_corrupted"], means["p_restored"]))
    data = data.transpose("layer", "role", ...).assign_coords(
        prompts=counts, protected=("role", ["protected" in role for role in ROLES])
    )
    shared = {k: v for k, v in traces[0].data.attrs.items() if all(t.data.attrs.get(k) == v for t in traces)}
    return MeanTrace(data.assign_attrs({"model": "several models", **shared}))


def _by_role(trace: xr.Dataset) -> xr.Dataset:
    """A lone protected token is both first and last; the prompt's last token may be a protected one too."""
    protected = trace["protected"].values
    position, (first, last) = np.arange(len(protected)), np.flatnonzero(protected)[[0, -1]]
    members = [
        position < first,
        position == first,
        protected & (position > first) & (position < last),
        position == last,
        ~protected & (position > first) & (position < position[-1]),
        position == position[-1],
    ]
    in_role = xr.DataArray(members, {"role": list(ROLES)}, ("role", "position"))
    return trace[["p_clean", "p_corrupted", "p_restored"]].reset_coords(drop=True).where(in_role).mean("position")
