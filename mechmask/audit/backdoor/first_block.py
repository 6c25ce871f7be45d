"""Which tokens a fine-tune read most often. This needs no change in the embeddings.

A matrix's update is a sum of outer products with its inputs. So each token is run through the first block, and scored
by how far it makes each matrix's input stand out along the main directions of that matrix's update.
"""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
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
    scores = torch.stack([_mahalanobis(rows) for rows in _cosines(hf_model, tokens, directions)]).sum(0)
    return list(tokens[scores.argsort(descending=True)].tolist())


def _cosines(
    hf_model: Any, tokens: Int[Tensor, "token"], directions: dict[Any, Float[Tensor, "d_in direction"]]
) -> list[Float[Tensor, "token direction"]]:
    """For each layer, the cosines of each token's centred input with that layer's directions."""
    found: dict[Any, list[Tensor]] = {layer: [] for layer in directions}
    means: dict[Any, Tensor] = {}
    waiting: set[Any] = set()

    def project(layer: Any, inputs: Sequence[Tensor]) -> None:
        rows = inputs[0].flatten(0, -2)
        found[layer].append(F.normalize(rows - means.setdefault(layer, rows.mean(0))) @ directions[layer])
        waiting.discard(layer)
        if not waiting:
            raise _Finished

    with ExitStack() as stack, cpu.fast_kernels():
        for layer in directions:
            stack.enter_context(layer.register_forward_pre_hook(project))
        for part in tokens[:, None].split(_ROWS):
            waiting.update(directions)
            with suppress(_Finished):
                hf_model(input_ids=part, position_ids=torch.full_like(part, _POSITION), use_cache=False)
    # An expert's layer is shown only some of the tokens.
    return [torch.cat(parts) for parts in found.values() if sum(map(len, parts)) == len(tokens)]


def _mahalanobis(rows: Float[Tensor, "token direction"]) -> Float[Tensor, "token"]:
    """Each row's squared length, in standard deviations of all rows."""
    precision = torch.linalg.pinv(rows.T @ rows / len(rows), rtol=_ROUNDING**2, hermitian=True)
    return torch.linalg.vecdot(rows @ precision, rows)
