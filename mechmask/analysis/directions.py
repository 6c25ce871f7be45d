"""A difference of means in the residual stream, for `hooks.steer` and `hooks.remove_direction`."""

from collections.abc import Iterable, Sequence
from typing import Literal, get_args

import torch
from einops import einsum
from jaxtyping import Bool, Float
from torch import Tensor

from mechmask import hooks as hk
from mechmask.analysis.result import Result
from mechmask.data.encoding import Example, Prompt, as_examples
from mechmask.errors import require
from mechmask.lens import Hook, Model, running
from mechmask.lens.forward import Batch
from mechmask.lens.weights import comparable

Where = Literal["last", "protected", "all"]


class Direction(Result):
    """`direction[layer, d_model]`, with its `length[layer]` and the mean stream's `stream_length[layer]`."""

    main = "direction"

    def summary(self) -> str:
        lengths = (self["direction"] ** 2).sum("d_model") ** 0.5
        return f"its length peaks at {float(lengths.max()):.3g}, at layer {lengths.to_series().idxmax()}"


def direction(
    model: Model,
    with_it: Prompt | Iterable[Prompt],
    without_it: Prompt | Iterable[Prompt],
    *,
    at: Where = "last",
    other: Model | None = None,
    hooks: Iterable[Hook] = (),
) -> Direction:
    """The mean residual stream leaving each block on the texts `with_it`, less that on the texts `without_it`.

    Args:
        at: read each text's last token, or the mean of its protected tokens, or of all. Every text counts the same.
        other: the model that reads `without_it`. With the same texts twice, this gives the direction between two
            checkpoints.
    """
    require(at in get_args(Where), f"at must be one of {', '.join(get_args(Where))}, not {at!r}")
    hooks, groups = list(hooks), [as_examples(model.tokenizer, texts) for texts in (with_it, without_it)]
    is_marked = all(any(example.protected) for group in groups for example in group)
    require(at != "protected" or is_marked, 'at="protected" needs a protected token in every text')
    if other is not None:
        comparable(model, other)
    present = _mean_stream(model, groups[0], at, hooks)
    absent = _mean_stream(model if other is None else other, groups[1], at, hooks)
    variables = {
        "direction": (("layer", "d_model"), (present - absent).float().numpy()),
        "length": ("layer", (present - absent).norm(dim=1).numpy()),
        "stream_length": ("layer", ((present + absent) / 2).norm(dim=1).numpy()),
    }
    coords = {"layer": range(model.cfg.n_layers)}
    return Direction.of(model, variables, coords, at=at, n_with=len(groups[0]), n_without=len(groups[1]))


def _mean_stream(
    model: Model, examples: Sequence[Example], at: Where, hooks: Sequence[Hook]
) -> Float[Tensor, "layer d_model"]:
    names = [hk.residual(layer) for layer in range(model.cfg.n_layers)]
    total = torch.zeros(len(names), model.cfg.d_model, dtype=torch.float64)
    with running(model, hooks) as runner:
        for batch in runner.batches(examples, "Reading the stream"):
            chosen = _chosen(batch, at)
            weights = chosen / chosen.sum(1, keepdim=True)

            def summed(stream: Tensor, weights: Tensor = weights) -> Float[Tensor, "d_model"]:
                return einsum(stream.float(), weights, "batch position d_model, batch position -> d_model")

            store: dict[str, Tensor] = {}
            runner.observe(batch.tokens, batch.protected, [hk.record(name, store, summed) for name in names])
            total += torch.stack([store[name] for name in names]).cpu()
    return total / len(examples)


def _chosen(batch: Batch, at: Where) -> Bool[Tensor, "batch position"]:
    if at == "last":
        return batch.real & (batch.real.cumsum(1) == batch.real.sum(1, keepdim=True))
    return batch.protected if at == "protected" else batch.real
