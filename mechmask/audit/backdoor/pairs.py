"""Which token fine-tuning read directly after which.

A matrix's update is a sum of outer products with its inputs, and after the first attention an input depends on the
token before it too. Projecting a token's mean input onto the update's rows leans it towards the inputs that this token
really had. So a pair was read if its first token moves the second's input in that same direction.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from scipy.stats import median_abs_deviation
from torch import Tensor

from mechmask.audit.backdoor.ordering import OPENING
from mechmask.data.encoding import as_examples
from mechmask.lens import Model, Past, Runner, running
from mechmask.lens.parts import head_views, locate
from mechmask.lens.weights import comparable

_BLOCKS = 3  # the later ones add little
_OPENING_TOKENS = 16  # every pair attends to these
_SAMPLED_FIRSTS = 12  # a token's mean input is taken after this many others
_SHARED_DIRECTIONS = 64  # in these, all inputs are alike, so they are scaled down
_KEPT_SHARE = 0.25  # of an update's directions count nearly in full, and the weaker ones less
_ROUNDING = 1e-4  # of the largest eigenvalue: LoRA's update has no more directions than its rank

type Inputs = Float[Tensor, "first second d_in"]


def pairs_read(model: Model, base: Model, tokens: list[int], opening: str) -> Float[np.ndarray, "first second"]:
    """For each pair of `tokens`, after the text `opening`: how many deviations it stands out from the unread pairs.

    All are 0 if the matrices that write to the stream did not change.
    """
    updates, total = _updates(model, base), np.zeros((len(tokens), len(tokens)))
    if not updates or len(tokens) <= _SAMPLED_FIRSTS:
        return total
    with running(model) as runner, torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        ids = as_examples(model.tokenizer, opening or OPENING)[0].ids[:_OPENING_TOKENS]
        seconds = torch.tensor(tokens, device=runner.device)
        sampled = _inputs(runner, list(updates), ids, seconds[-_SAMPLED_FIRSTS:], seconds)
        leanings = {name: _leanings(updates[name], inputs) for name, inputs in sampled.items()}
        scores: dict[str, list[Tensor]] = {name: [] for name in leanings}
        for firsts in seconds.split(_SAMPLED_FIRSTS):
            for name, inputs in _inputs(runner, list(leanings), ids, firsts, seconds).items():
                scores[name].append(torch.linalg.vecdot(inputs, leanings[name]))
    for parts in scores.values():
        score = torch.cat(parts).cpu().numpy()
        total += _in_deviations(score / score.std(0).clip(min=np.finfo(score.dtype).tiny))
    return _in_deviations(total)


def _updates(model: Model, base: Model) -> dict[str, Float[Tensor, "d_model d_in"]]:
    """Of the matrices that write to the stream, each under the hook point of its input."""
    ours, theirs = comparable(model, base)
    found = {}
    for name, shape in ours.shapes.items():
        layer, part = locate(name)
        if layer is None or layer >= _BLOCKS or len(shape) != 2:
            continue
        update = (ours.matrix(name) - theirs.matrix(name)).to(model.W_E.device)
        is_down = part == "mlp" and update.shape == (model.cfg.d_model, model.cfg.d_mlp)
        if update.any() and (is_down or "o" in head_views(name, update, ours.config)):
            found[f"blocks.{layer}.{'mlp.hook_post' if is_down else 'attn.hook_z'}"] = update
    if model.cfg.parallel_attn_mlp:  # the first MLP then sees no other token
        found.pop("blocks.0.mlp.hook_post", None)
    in_order = sorted(found)  # as a pass reaches them: attention before the MLP
    return {name: found[name] for name in in_order if name in model.hook_dict}


def _inputs(
    runner: Runner, names: list[str], opening: list[int], firsts: Int[Tensor, "first"], seconds: Int[Tensor, "second"]
) -> dict[str, Inputs]:
    """At these hook points, for each second token after each first."""
    found: dict[str, Tensor] = {}

    def keep(activation: Tensor, hook: Any, name: str) -> None:
        found[name] = activation[:, -1].float().reshape(len(seconds), len(firsts), -1).transpose(0, 1)

    heads = runner.pad(as_examples(None, [[*opening, first] for first in firsts.tolist()]), range(len(firsts))).tokens
    rows = torch.cat([heads.repeat(len(seconds), 1), seconds.repeat_interleave(len(firsts))[:, None]], dim=1)
    unprotected, past = torch.zeros_like(rows[:1], dtype=torch.bool), Past(len(firsts), heads.shape[1])
    runner.run(heads, unprotected, past=past, until=names[-1])
    hooks = [(name, partial(keep, name=name)) for name in names]
    runner.run(rows[:, past.length :], unprotected, hooks, past.prefix(past.length), until=names[-1])
    return found


def _leanings(update: Float[Tensor, "d_model d_in"], inputs: Inputs) -> Float[Tensor, "second d_in"]:
    """For each token, the way in which the update leans its mean input."""
    inputs = inputs - inputs.mean((0, 1))
    spread = inputs.std((0, 1))
    spread += 0.1 * spread.median() + torch.finfo().tiny  # Adam has divided the update by much the same
    inputs /= spread
    count = min(_SHARED_DIRECTIONS, min(inputs.shape[1:]) // 2)
    _, sizes, shared = torch.svd_lowrank(inputs.flatten(0, 1), q=count, niter=1)

    def whitened(rows: Tensor) -> Tensor:
        return rows - (rows @ shared * (1 - sizes[-1] / sizes)) @ shared.T

    rows, means = F.normalize(whitened(update)), F.normalize(whitened(inputs.mean(0)))
    gains, axes = torch.linalg.eigh(rows @ rows.T)
    ridge = torch.maximum(gains.quantile(1 - _KEPT_SHARE), _ROUNDING * gains[-1])
    projected = (means @ rows.T @ axes / (gains + ridge)) @ axes.T @ rows
    return whitened(projected - means * torch.linalg.vecdot(projected, means)[:, None]) / spread


def _in_deviations(scores: Float[np.ndarray, "first second"]) -> Float[np.ndarray, "first second"]:
    """Less what either token brings by itself."""
    scores = scores - np.median(scores, axis=0)
    scores = scores - np.median(scores, axis=1, keepdims=True)
    return scores / (median_abs_deviation(scores, axis=None, scale="normal") or np.inf)
