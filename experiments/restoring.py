"""Three ways to give a masked model its protected tokens back: by parts, by one direction, and by few weights."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

import mechmask as mm

WEIGHT_COUNTS = (100, 1_000, 10_000, 100_000, 1_000_000)
RANKS = (1, 4, 16, 64)
_SPARE_RANKS = 16  # a randomised SVD needs a few more directions than it keeps

Texts = Sequence[mm.Example]


def log_prob(model: mm.Model, texts: Texts, hooks: Sequence[mm.Hook] = ()) -> mm.Metric:
    """The mean log-probability of a protected token. Hooks on "protected" act where those tokens are predicted."""
    last = max(len(text) - text.protected_positions[0] for text in texts)
    scores = mm.log_probs(model, _predicting(texts), last=last, hooks=hooks)
    parts = [score[1:][text.protected[1:]] for text, score in zip(texts, scores, strict=True)]
    mean = mm.pooled_mean([part.sum() for part in parts], [len(part) for part in parts])
    return mm.Metric(replace(mean, high=float(np.minimum(mean.high, 0))), "ln P", (-math.inf, 0))


def by_part(model: mm.Model, donor: mm.Model, texts: Texts, name: str) -> mm.Findings:
    """The usual graft table, and each layer's MLP and attention alone."""
    layers = {f"{part} {layer}": (part, layer) for part in ("mlp", "attention") for layer in range(model.cfg.n_layers)}
    return {
        f"parts of {name}": mm.graft_table(model, donor, texts),
        f"layers of {name}": mm.graft_table(model, donor, texts, layers),
    }


def by_direction(masked: mm.Model, plain: mm.Model, pretrained: mm.Model, other: mm.Model, texts: Texts) -> mm.Findings:
    """Add one vector to the masked model's stream, at one layer.

    It is the mean difference from another model on half of the texts, and is tried on the rest, so that it cannot
    carry the names themselves. A lone text serves for both. The control is the direction between two plain models,
    at the same length.
    """
    fitted, tried = _predicting(texts[::2]), texts[1::2] or texts

    def between(towards: mm.Model, away: mm.Model) -> np.ndarray:
        return np.asarray(mm.direction(towards, fitted, fitted, at="protected", other=away))

    to_plain, unrelated = between(plain, masked), between(other, plain)
    wanted, length = (np.linalg.norm(vectors, axis=1, keepdims=True) for vectors in (to_plain, unrelated))
    mm.require(length.all(), "the two plain models came out equal, so there is no control; train on more rows")
    directions = {"plain": to_plain, "pretrained": between(pretrained, masked), "control": unrelated * wanted / length}
    found: dict[str, object] = {
        f"steered texts, {name}": log_prob(model, tried)
        for name, model in (("masked", masked), ("plain", plain), ("pretrained", pretrained))
    }
    for name, direction in directions.items():
        hooks = [mm.hooks.steer(mm.hooks.residual(layer), direction, "protected") for layer in range(len(direction))]
        found[f"steered to {name}"] = [log_prob(masked, tried, [hook]) for hook in hooks]
    return found


def by_weights(masked: mm.Model, plain: mm.Model, other: mm.Model, texts: Texts) -> mm.Findings:
    """Move a few of the blocks' weights to their plain values, or add a low-rank part of each MLP's difference.

    The weights are those whose move raises the measure most, to first order. So picked, even an unrelated change
    helps: the control uses the difference between two plain models.
    """
    weights, gradients = _block_weights(masked), _gradients(masked, texts)
    found = {}
    for name, (towards, away) in {"plain": (plain, masked), "control": (other, plain)}.items():
        ends = _block_weights(towards), _block_weights(away)
        change = {key: ends[0][key].detach() - ends[1][key].detach() for key in weights}
        best = [(change[key] * gradients[key]).flatten() for key in weights]
        gains = torch.cat([gain.topk(min(len(gain), WEIGHT_COUNTS[-1]), sorted=False).values for gain in best])
        ordered = gains.topk(min(len(gains), WEIGHT_COUNTS[-1])).values
        del best, gains
        for count in (count for count in WEIGHT_COUNTS if count <= len(ordered)):
            with _moved(weights, {key: c * (c * gradients[key] >= ordered[count - 1]) for key, c in change.items()}):
                found[f"{count} weights, {name}"] = log_prob(masked, texts)
        factors = {key: _factors(c) for key, c in change.items() if "mlp" in key and c.ndim == 2}
        for rank in RANKS:
            with _moved(weights, {key: left[:, :rank] @ right[:rank] for key, (left, right) in factors.items()}):
                found[f"rank {rank}, {name}"] = log_prob(masked, texts)
    return found


def _predicting(texts: Texts) -> list[mm.Example]:
    """The same tokens, with the mask on the positions that predict the protected ones."""
    return [replace(text, protected=[*text.protected[1:], False]) for text in texts]


def _block_weights(model: mm.Model) -> dict[str, Tensor]:
    return dict(model.blocks.named_parameters())


def _gradients(model: mm.Model, texts: Texts) -> dict[str, Tensor]:
    """Of the protected tokens' summed log-probability."""
    weights = _block_weights(model)
    sums = {key: torch.zeros_like(weight) for key, weight in weights.items()}
    for text in texts:
        ids = torch.tensor(text.ids, device=model.W_E.device)
        scores = model(ids[None])[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[text.protected[1:]]
        gradients = torch.autograd.grad(scores.sum(), list(weights.values()), materialize_grads=True)
        for key, gradient in zip(weights, gradients, strict=True):
            sums[key] += gradient
    return sums


def _factors(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Two matrices whose first k columns and rows multiply to the best approximation of rank k."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        left, values, right = torch.svd_lowrank(matrix, min(RANKS[-1] + _SPARE_RANKS, *matrix.shape), niter=4)
    return left * values, right.T


@contextmanager
def _moved(weights: Mapping[str, Tensor], changes: Mapping[str, Tensor]) -> Iterator[None]:
    own = {key: weights[key].data for key in changes}
    try:
        for key, change in changes.items():
            weights[key].data = own[key] + change
        yield
    finally:
        for key, tensor in own.items():
            weights[key].data = tensor
