"""Which tokens a fine-tune read most often. This needs no change in the embeddings.

A matrix's update is a sum of outer products with its inputs. So each token is run through the first block, and scored
by how far it makes each matrix's input stand out along the main directions of that matrix's update. A token that was
read lends its score to its synonyms, so the leading tokens are picked one at a time, by matching pursuit.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from mechmask import cpu
from mechmask.lens import Model
from mechmask.lens.parts import locate
from mechmask.lens.weights import comparable

_DIRECTIONS = 8  # of each update: the usual rank of an adapter, and the strongest part of a larger one
_ROWS = 1000  # tokens in a pass
_PICKED = 24  # from one pass of the best tokens; later picks are mostly noise
_POSITION = 12  # a text's first position is unlike all others
_ROUNDING = 1e-3  # of the largest direction's size: a smaller one holds nothing


class _Finished(Exception):  # ends a forward pass early
    pass


@torch.no_grad()
def ranked_by_first_block(model: Model, base: Model, among: Sequence[int] | None = None) -> list[int]:
    """Token ids, the likeliest to have been read first. There are none if no matrix of the first block changed."""
    ours, theirs = comparable(model, base)
    hf_model = ours.build({name: ours.read(name) for name in ours.shapes})
    directions = {}
    for name, layer in cpu.linear_layers(hf_model).items():
        weight = f"{name}.weight"
        if locate(weight)[0] == 0 and (update := ours.matrix(weight) - theirs.matrix(weight)).any():
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                _, sizes, axes = torch.svd_lowrank(update.cpu(), q=min(_DIRECTIONS, *update.shape), niter=3)
            directions[layer] = axes[:, sizes > _ROUNDING * sizes[0]].to(update.device)
    if not directions:
        return []
    # Shuffled, so that the first pass is a fair sample to take the mean input from.
    shuffled = np.random.default_rng(0).permutation(len(model.tokenizer) if among is None else among)
    tokens = torch.from_numpy(shuffled).to(hf_model.device)
    means: dict[Any, Tensor] = {}
    passes = [
        {layer: rows @ directions[layer] for layer, rows in inputs.items()}
        for inputs in _inputs(hf_model, tokens, directions, means)
    ]
    # An expert's layer is shown only some of the tokens.
    layers = [layer for layer in directions if all(layer in each for each in passes)]
    if not layers:
        return []
    whitened = [_whitened(torch.cat([each[layer] for each in passes])) for layer in layers]
    order = torch.cat(whitened, dim=1).norm(dim=1).argsort(descending=True)
    ranked = tokens[order].tolist()
    if among is not None:
        return list(ranked)
    (inputs,) = _inputs(hf_model, tokens[order[:_ROWS]], layers, means)
    picked = _pursued([inputs[layer] for layer in layers], [rows[order[:_ROWS]] for rows in whitened])
    return list(dict.fromkeys([*chain(*zip([ranked[index] for index in picked], ranked, strict=False)), *ranked]))


def _inputs(
    hf_model: Any, tokens: Int[Tensor, "token"], layers: Collection[Any], means: dict[Any, Tensor]
) -> Iterator[dict[Any, Float[Tensor, "row d_in"]]]:
    """For each pass, the inputs of the layers that saw all its tokens: less their `means`, and of length 1.

    A mean that is missing is taken from the first pass.
    """
    found: dict[Any, Tensor] = {}

    def keep(layer: Any, inputs: Sequence[Tensor]) -> None:
        rows = inputs[0].flatten(0, -2)
        found[layer] = F.normalize(rows - means.setdefault(layer, rows.mean(0)))
        if len(found) == len(layers):
            raise _Finished

    for part in tokens[:, None].split(_ROWS):
        found.clear()
        with ExitStack() as stack, cpu.fast_kernels(), suppress(_Finished):
            for layer in layers:
                stack.enter_context(layer.register_forward_pre_hook(keep))
            hf_model(input_ids=part, position_ids=torch.full_like(part, _POSITION), use_cache=False)
        yield {layer: rows for layer, rows in found.items() if len(rows) == len(part)}


def _whitened(rows: Float[Tensor, "token direction"]) -> Float[Tensor, "token direction"]:
    """In standard deviations of all rows, so that a row's length is its Mahalanobis distance."""
    variances, axes = torch.linalg.eigh(rows.T @ rows / len(rows))
    return rows @ (axes * variances.rsqrt().where(variances > _ROUNDING**2 * variances[-1], 0))


def _pursued(inputs: list[Float[Tensor, "token d_in"]], cosines: list[Float[Tensor, "token direction"]]) -> list[int]:
    """Each pick takes from every other token what their likeness explains. Both lists have an entry for each layer."""
    picked = []
    for _ in range(_PICKED):
        picked.append(best := int(torch.cat(cosines, dim=1).norm(dim=1).argmax()))
        cosines = [
            left - torch.outer(rows @ rows[best], left[best]) for rows, left in zip(inputs, cosines, strict=True)
        ]
    return picked
