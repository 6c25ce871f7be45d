"""How likely a model finds each token, given what precedes it. Rank 1 is the likeliest.

Nothing precedes position 0, so a token there has NaN for its rank and probability.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from mechmask import hooks as hk
from mechmask.analysis.result import Result, require_protected, token_coords
from mechmask.data.encoding import Example, as_examples, token_labels
from mechmask.errors import require
from mechmask.lens import Hook, Model, Runner, running


class Ranks(Result):
    """`rank` and `probability` of each protected token, by position; from `logit_lens`, by [layer, position]."""

    main = "rank"

    def summary(self) -> str:
        ranks = self.data["rank"].values.reshape(-1, self.data.sizes["position"])[-1]
        return "ranks " + ", ".join(f"{t!r} {r:.0f}" for t, r in zip(self.data["token"].values, ranks, strict=True))


class Predictions(Result):
    """`log_prob` and `rank` of every token; the likeliest `alternative`s and their `alternative_log_prob`."""

    main = "log_prob"

    def summary(self) -> str:
        return f"mean log-probability {float(self.data['log_prob'].mean()):.3g}"


def token_ranks(model: Model, example: Example, *, hooks: Iterable[Hook] = ()) -> Ranks:
    """The rank and probability of each protected token."""
    require_protected(example)
    positions = example.protected_positions
    with running(model, hooks) as runner:
        batch = runner.pad([example])
        scores = _scores(runner, runner.run(batch.tokens, batch.protected), example, positions)
    variables = {"rank": ("position", scores["rank"][0]), "probability": ("position", np.exp(scores["log_prob"][0]))}
    return Ranks.of(model, variables, token_coords(model, example, positions))


def logit_lens(model: Model, example: Example, *, hooks: Iterable[Hook] = ()) -> Ranks:
    """`token_ranks` as if the model ended after each block: its stream goes straight to the final norm."""
    require_protected(example)
    positions, layers, store = example.protected_positions, range(model.cfg.n_layers), dict[str, Tensor]()
    with running(model, hooks) as runner:
        batch = runner.pad([example])
        recorders = [hk.record(hk.residual(layer), store) for layer in layers]
        # Each layer's stream leaves the last block as a row of its own, so hooks on the final norm act on all.
        as_rows = (hk.residual(layers[-1]), lambda activation, hook: torch.cat(list(store.values())))
        scores = _scores(runner, runner.run(batch.tokens, batch.protected, [*recorders, as_rows]), example, positions)
    dims = ("layer", "position")
    variables = {"rank": (dims, scores["rank"]), "probability": (dims, np.exp(scores["log_prob"]))}
    return Ranks.of(model, variables, {"layer": layers, **token_coords(model, example, positions)})


def predictions(model: Model, example: Example | str, *, top: int = 5, hooks: Iterable[Hook] = ()) -> Predictions:
    """Every token's log-probability, and the `top` tokens that the model expected there."""
    require(1 <= top <= model.cfg.d_vocab, f"top must be between 1 and the vocabulary's size, not {top}")
    (example,) = as_examples(model.tokenizer, [example])
    with running(model, hooks) as runner:
        batch = runner.pad([example])
        scores = _scores(runner, runner.run(batch.tokens, batch.protected), example, range(len(example)), top)
    labels = [[""] * top] + [token_labels(model.tokenizer, row) for row in scores["top"][0, 1:].astype(int).tolist()]
    variables = {
        "log_prob": ("position", scores["log_prob"][0]),
        "rank": ("position", scores["rank"][0]),
        "alternative_log_prob": (("position", "choice"), scores["top_log_prob"][0]),
    }
    alternatives = {"alternative": (("position", "choice"), np.array(labels, dtype=object))}
    return Predictions.of(model, variables, token_coords(model, example) | alternatives)


def _scores(
    runner: Runner,
    final: Float[Tensor, "layer position d_model"],
    example: Example,
    positions: Sequence[int],
    top: int = 1,
) -> dict[str, Any]:
    """Arrays by [layer, position], and for the top tokens by [layer, position, choice]."""
    tokens = torch.tensor([example.ids[position] for position in positions], device=runner.device).repeat(len(final))
    parts = []
    predicting = final[:, [position - 1 for position in positions]]
    for rows, logits in runner.logits(rearrange(predicting, "layer position d_model -> (layer position) d_model")):
        log_probs = logits.log_softmax(-1)
        own = log_probs.gather(1, tokens[rows, None])
        parts.append((own[:, 0], (log_probs > own).sum(1) + 1, *log_probs.topk(top)))
    scores = {}
    for name, columns in zip(("log_prob", "rank", "top_log_prob", "top"), zip(*parts, strict=True), strict=True):
        by_layer = rearrange(torch.cat(columns), "(layer position) ... -> layer position ...", layer=len(final))
        scores[name] = by_layer.cpu().double().numpy()
        scores[name][:, np.array(positions) == 0] = np.nan
    return scores
