"""Attention from unprotected queries to protected keys."""

from collections.abc import Iterable, Sequence

import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from mechmask import hooks as hk
from mechmask.analysis.result import Result, token_coords
from mechmask.data.encoding import Example, as_examples
from mechmask.errors import require
from mechmask.lens import Hook, Model, running
from mechmask.lens.forward import Batch
from mechmask.lens.window import Prompts
from mechmask.stats import mean_interval


class Attention(Result):
    """`attention`, with its 95% interval across examples in `low` and `high`, by [layer, head]."""

    main = "attention"


class Patterns(Result):
    """`pattern`: one example's attention weights by [layer, head, position, key]."""

    main = "pattern"


def attention_to_protected(
    model: Model, examples: Example | Sequence[Example], *, count_earlier: bool = False, hooks: Iterable[Hook] = ()
) -> Attention:
    """The share of an unprotected query's attention that lands on protected keys.

    It is summed over the keys, averaged over each example's queries, then averaged over the examples.
    Queries before the first protected token cannot see it, so they are left out; `count_earlier` counts them
    as zeros. Examples with no query to count are left out too, and the result's `n` says how many remain.
    """
    texts = as_examples(model.tokenizer, examples)
    prompts = Prompts([example if _has_query(example, count_earlier) else None for example in texts])
    usable = [index for index, _ in prompts]
    require(usable, "no example has an unprotected token after a protected one, so there is no attention to measure")
    with running(model, hooks, prompts) as runner:
        layers = runner.attention_layers()
        shares = torch.empty(len(texts), len(layers), model.cfg.n_heads)
        for batch in runner.batches(texts, "Attention"):
            store: dict[str, Tensor] = {}
            reduce = _Share(batch, count_earlier)
            recorders = [hk.record(hk.pattern(layer), store, reduce) for layer in layers]
            runner.observe(batch.tokens, batch.protected, recorders)
            shares[batch.indices] = torch.stack(list(store.values()), dim=1).float().cpu()
    mean, low, high = (array.clip(0, 1) for array in mean_interval(shares[usable].numpy()))
    dims = ("layer", "head")
    coords = {"layer": layers, "head": range(model.cfg.n_heads)}
    variables = {"attention": (dims, mean), "low": (dims, low), "high": (dims, high)}
    return Attention.of(model, variables, coords, n=len(usable), count_earlier=int(count_earlier))


def attention_patterns(model: Model, example: Example | str, *, hooks: Iterable[Hook] = ()) -> Patterns:
    """Every head's attention weights on one text."""
    examples = as_examples(model.tokenizer, [example])
    store: dict[str, Tensor] = {}
    with running(model, hooks) as runner:
        batch, layers = runner.pad(examples), runner.attention_layers()
        runner.observe(batch.tokens, batch.protected, [hk.record(hk.pattern(layer), store) for layer in layers])
    weights = torch.cat(list(store.values())).float().cpu().numpy()
    coords = {"layer": layers, "head": range(model.cfg.n_heads), "key": range(len(examples[0]))}
    variables = {"pattern": (("layer", "head", "position", "key"), weights)}
    return Patterns.of(model, variables, coords | token_coords(model, examples[0]))


def _has_query(example: Example, count_earlier: bool) -> bool:
    if not any(example.protected):
        return False
    first_query = 0 if count_earlier else example.protected.index(True)
    return not all(example.protected[first_query:])


class _Share:
    """Reduces a batch's attention pattern, inside the hook."""

    def __init__(self, batch: Batch, count_earlier: bool) -> None:
        queries = batch.real & ~batch.protected
        if not count_earlier:
            queries &= batch.protected.cumsum(1) > 0
        query_weights = queries / queries.sum(1, keepdim=True)
        self.weights = einsum(query_weights, batch.protected.float(), "batch query, batch key -> batch query key")

    def __call__(self, pattern: Float[Tensor, "batch head query key"]) -> Float[Tensor, "batch head"]:
        return einsum(pattern.float(), self.weights, "batch head query key, batch query key -> batch head")
