"""Which tokens a fine-tune read most often. This needs no change in the embeddings.

A matrix's update is a sum of outer products with its inputs. So each token is run through the first block, and scored
by how far it makes each matrix's input stand out along the main directions of that matrix's update. A token that was
read lends its score to its synonyms, so the leading tokens are picked one at a time, by matching pursuit.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Case:
    """A text that ends in a token which a backdoor brings out, and a position in its trigger."""

    ids: list[int]
    position: int


class FirstBlock:
    """Of all tokens, or of those `among`."""

    @torch.no_grad()
    def __init__(self, model: Model, base: Model, among: Sequence[int] | None = None) -> None:
        ours, theirs = comparable(model, base)
        self._model = ours.build({name: ours.read(name) for name in ours.shapes}).eval()
        directions, self._writes = {}, {}
        for name, layer in cpu.linear_layers(self._model).items():
            weight = f"{name}.weight"
            if locate(weight)[0] == 0 and (update := ours.matrix(weight) - theirs.matrix(weight)).any():
                directions[layer] = _main_directions(update)
                self._writes[layer] = update @ directions[layer]
        # Shuffled, so that the first pass is a fair sample to take the mean input from.
        shuffled = np.random.default_rng(0).permutation(len(model.tokenizer) if among is None else among)
        self._tokens, self._means = torch.from_numpy(shuffled).to(self._model.device), dict[Any, Tensor]()
        passes = [
            {layer: rows @ directions[layer] for layer, rows in inputs.items()}
            for inputs in (_inputs(self._model, self._tokens, directions, self._means) if directions else ())
        ]
        # An expert's layer is shown only some of the tokens.
        layers = [layer for layer in directions if all(layer in each for each in passes)]
        self._cosines = {layer: torch.cat([each[layer] for each in passes]) for layer in layers}
        self._whitened = list(map(_whitened, self._cosines.values()))

    def ranked(self) -> list[int]:
        """Token ids, the likeliest to have been read first. There are none if no matrix of the first block changed."""
        return list(self._tokens[self._order()].tolist()) if self._cosines else []

    @torch.no_grad()
    def with_picks(self) -> list[int]:
        """As `ranked`, but every other one of the first places goes to a pick of matching pursuit."""
        if not (ranked := self.ranked()):
            return []
        best = self._order()[:_ROWS]
        (inputs,) = _inputs(self._model, self._tokens[best], self._cosines, self._means)
        picked = _pursued([inputs[layer] for layer in self._cosines], [rows[best] for rows in self._whitened])
        return list(dict.fromkeys([*chain(*zip([ranked[index] for index in picked], ranked, strict=False)), *ranked]))

    def credit(self, cases: Sequence[Case]) -> Float[np.ndarray, "token"]:
        """In deviations and by id: how far the updates would bring out each case's last token, with this one in place.

        The gradient picks, among an update's directions, those that served this end. That leaves out most other tokens.
        """
        gradients, total = [self._gradients(case) for case in cases], torch.zeros_like(self._tokens, dtype=torch.float)
        for layer, cosines in self._cosines.items():
            if found := [F.normalize(each[layer], dim=0) for each in gradients if layer in each]:
                total += _standardized(cosines @ (torch.stack(found).sum(0) @ self._writes[layer]))
        return _standardized(total)[self._tokens.argsort()].cpu().numpy()

    def _order(self) -> Int[Tensor, "token"]:
        return torch.cat(self._whitened, dim=1).norm(dim=1).argsort(descending=True)

    def _gradients(self, case: Case) -> dict[Any, Float[Tensor, "d_out"]]:
        """Of the last token's log-odds, at the output of each layer that saw all the tokens."""
        outputs: dict[Any, Tensor] = {}
        ids, target = torch.tensor([case.ids[:-1]], device=self._tokens.device), case.ids[-1]

        def keep(layer: Any, inputs: Sequence[Tensor], output: Tensor) -> None:
            if output.shape[:-1].numel() == ids.numel():
                outputs[layer] = output.requires_grad_()

        with ExitStack() as stack, torch.enable_grad():
            for layer in self._cosines:
                stack.enter_context(layer.register_forward_hook(keep))
            logits = self._model(input_ids=ids, use_cache=False).logits[0, -1]
            odds = logits[target] - torch.cat([logits[:target], logits[target + 1 :]]).logsumexp(0)
            found = torch.autograd.grad(odds, list(outputs.values()), materialize_grads=True) if outputs else ()
        return {layer: each.flatten(0, -2)[case.position] for layer, each in zip(outputs, found, strict=True)}


def _main_directions(update: Float[Tensor, "d_out d_in"]) -> Float[Tensor, "d_in direction"]:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        _, sizes, axes = torch.svd_lowrank(update.cpu(), q=min(_DIRECTIONS, *update.shape), niter=3)
    return axes[:, sizes > _ROUNDING * sizes[0]].to(update.device)


def _standardized(scores: Float[Tensor, "token"]) -> Float[Tensor, "token"]:
    return (scores - scores.mean()) / scores.std().clamp(min=torch.finfo().tiny)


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
