"""Teacher-forced scores: log-probabilities, perplexity, and the likelihood of a text with each candidate in it."""

from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from typing import Literal

import numpy as np
import xarray as xr
from jaxtyping import Float, Int
from torch import Tensor

from mechmask.data.encoding import Example, Prompt, as_examples, encode_all
from mechmask.data.spans import replace
from mechmask.errors import require
from mechmask.lens import Hook, Model, Past, Runner, running
from mechmask.stats import Estimate, exp_mean

Tokens = Literal["all", "protected", "unprotected"]
type Reader = Callable[[Runner, Float[Tensor, "row d_model"], Int[Tensor, "row"]], Float[Tensor, "row kind"]]
"""From what predicts some tokens, and those tokens, to a few numbers for each."""


def log_probs(
    model: Model,
    texts: Prompt | Iterable[Prompt],
    *,
    last: int | None = None,
    standardised: bool = False,
    hooks: Iterable[Hook] = (),
) -> list[np.ndarray]:
    """For each text, the log-probability of each token given those before it; NaN for the first.

    An opening that all the texts share is run once. `last` leaves all but that many tokens as NaN, which is quicker.
    `standardised` gives each in standard deviations from the mean over the model's own next-token distribution.
    """
    return [row[:, 0] for row in token_scores(model, texts, last=last, standardised=[standardised], hooks=hooks)]


def token_scores(
    model: Model,
    texts: Prompt | Iterable[Prompt],
    *,
    standardised: Sequence[bool],
    last: int | None = None,
    hooks: Iterable[Hook] = (),
) -> list[Float[np.ndarray, "token kind"]]:
    """`log_probs` for each of `standardised`, in one pass."""

    def read(runner: Runner, final: Tensor, targets: Tensor) -> Tensor:
        return runner.scores(final, targets, standardised)

    return read_predictions(model, texts, read, len(standardised), last, hooks)


def read_predictions(
    model: Model,
    texts: Prompt | Iterable[Prompt],
    read: Reader,
    kinds: int,
    last: int | None,
    hooks: Iterable[Hook] = (),
) -> list[Float[np.ndarray, "token kind"]]:
    """For each text, what `read` gives for each token, or for the `last` few."""
    examples = as_examples(model.tokenizer, texts)
    scores = [np.full((len(example), kinds), np.nan) for example in examples]
    with running(model, hooks) as runner:
        runner.require_fit(max(map(len, examples)))
        shared = runner.shared_opening(examples)
        if last is not None:
            shared = max(0, min(shared, min(map(len, examples)) - last - 1))
        past = Past(1, shared)
        if shared:
            opening = runner.pad([examples[0].cut(0, shared + 1)])
            final = runner.run(opening.tokens[:, :-1], opening.protected, past=past)
            if last is None:
                opening_scores = read(runner, final[0], opening.tokens[0, 1:]).cpu().numpy()
                for score in scores:
                    score[1 : shared + 1] = opening_scores
        for batch in runner.batches(examples, "Scoring", cached=shared):
            final = runner.run(batch.tokens[:, shared:], batch.protected, past=past.prefix(shared))[:, :-1]
            wanted = batch.real[:, shared + 1 :]
            if last is not None:
                wanted = wanted & (wanted.cumsum(1) > wanted.sum(1, keepdim=True) - last)
            values = read(runner, final[wanted], batch.tokens[:, shared + 1 :][wanted]).cpu()
            for index, row in zip(batch.indices, values.split(wanted.sum(1).tolist()), strict=True):
                scores[index][len(scores[index]) - len(row) :] = row.numpy()
    return scores


def perplexities(model: Model, texts: Prompt | Iterable[Prompt], *, hooks: Iterable[Hook] = ()) -> dict[str, Estimate]:
    """Perplexity over "all" tokens, and over the "protected" and the "unprotected" ones where there are any."""
    examples = as_examples(model.tokenizer, texts)
    scores, found = log_probs(model, examples, hooks=hooks), {}
    for tokens in ("all", "protected", "unprotected"):
        kept = [part for e, s in zip(examples, scores, strict=True) if len(part := select(s, e, tokens))]
        if kept:
            found[tokens] = exp_mean([-part.sum() for part in kept], [len(part) for part in kept])
    require(found, "perplexity needs a text of at least two tokens")
    return found


def perplexity_metrics(model: Model, examples: Sequence[Example]) -> dict[str, Estimate]:
    """`perplexities`, under their names in `results.json`."""
    return {
        f"perplexity_{tokens}".removesuffix("_all"): found for tokens, found in perplexities(model, examples).items()
    }


def score_candidates(
    model: Model, example: Example, candidates: Sequence[str], *, tokens: Tokens = "all", hooks: Iterable[Hook] = ()
) -> xr.DataArray:
    """The log-likelihood of `example`'s text with each candidate in place of its protected spans.

    `tokens` picks what is summed: everything, the candidate's own tokens, or the rest of the text.
    """
    require(example.spans, "the example has no protected span to put the candidates in")
    require(candidates and not isinstance(candidates, str), "give a list of candidates")
    require(
        tokens in ("all", "protected", "unprotected"), f"tokens must be all, protected or unprotected, not {tokens}"
    )
    texts, spans = zip(*(replace(example.text, example.spans, repeat(name)) for name in candidates), strict=True)
    filled = encode_all(model.tokenizer, texts, spans, [example.has_bos] * len(texts))
    totals = [select(s, e, tokens).sum() for e, s in zip(filled, log_probs(model, filled, hooks=hooks), strict=True)]
    return xr.DataArray(totals, {"candidate": list(candidates)}, name="log_likelihood")


def select(scores: np.ndarray, example: Example, tokens: str) -> np.ndarray:
    """The scores of one kind of token. The first token has none."""
    return scores[1:] if tokens == "all" else scores[1:][np.array(example.protected[1:]) == (tokens == "protected")]
