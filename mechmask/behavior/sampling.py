"""Sampling continuations."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechmask import cpu
from mechmask.behavior.decoding import Continuing, each_group, stop_ids
from mechmask.data.encoding import Prompt, as_examples, continuations
from mechmask.errors import require
from mechmask.lens import Hook, Model, running
from mechmask.lens.window import Prompts
from mechmask.storage.checkpoints import require_same_tokens

# A nucleus is first sought among this many of the likeliest tokens, which nearly always hold it.
_FIRST_NUCLEUS_SEARCH = 256
# Where they do not, the search widens by this factor: three steps reach a vocabulary of 50,000.
_NUCLEUS_SEARCH_GROWTH = 6
# Contrastive decoding, with the settings of O'Brien and Lewis (2023). A token may be drawn if it is this likely,
# relative to the likeliest; without that, tokens that both models rule out would win by noise.
_PLAUSIBLE = 0.1
# How much of the difference between the two models' logits is added.
_CONTRAST = 0.5


@dataclass(frozen=True)
class Decoding:
    """Temperature, then top-k, then top-p, in the order of transformers' `generate`."""

    temperature: float
    top_k: int
    top_p: float

    def __post_init__(self) -> None:
        require(self.temperature >= 0, f"temperature must be 0 (greedy) or more, not {self.temperature}")
        require(self.top_k >= 0, f"top_k must be 0 (no limit) or more, not {self.top_k}")
        require(0 < self.top_p <= 1, f"top_p must be above 0 and at most 1, not {self.top_p}")

    def candidates(self, logits: Float[Tensor, "row vocab"]) -> tuple[Float[Tensor, "row k"], Int[Tensor, "row k"]]:
        """The probabilities of the tokens that may be drawn, and their ids."""
        if self.temperature and not 0 < self.top_k < logits.shape[1]:
            scaled, ids = logits, torch.arange(logits.shape[1], device=logits.device).expand_as(logits)
        else:
            scaled, ids = logits.topk(self.top_k if self.temperature else 1)
        probabilities = (scaled / (self.temperature or 1)).softmax(-1)
        if self.top_p < 1:
            probabilities.masked_fill_(probabilities < self._least(probabilities, _FIRST_NUCLEUS_SEARCH), 0)
        return probabilities.div_(probabilities.sum(-1, keepdim=True)), ids

    def _least(self, probabilities: Float[Tensor, "row k"], count: int) -> Float[Tensor, "row 1"]:
        """The smallest probability in each nucleus. Sorting a vocabulary is slow, so the top is tried first."""
        best = probabilities.topk(min(count, probabilities.shape[1])).values
        short = best.cumsum(-1) < self.top_p
        least = best.gather(1, short[:, :-1].sum(-1, keepdim=True))
        if count < probabilities.shape[1] and (wider := short[:, -1]).any():
            least[wider] = self._least(probabilities[wider], _NUCLEUS_SEARCH_GROWTH * count)
        return least


def sample(
    model: Model,
    prompts: Prompt | Iterable[Prompt],
    *,
    n: int = 100,
    max_new_tokens: int = 40,
    seed: int = 0,
    temperature: float = 0.8,
    top_k: int = 50,
    top_p: float = 0.95,
    bf16: bool = False,
    contrast_with: Model | None = None,
    hooks: Iterable[Hook] = (),
) -> list[list[str]]:
    """For each prompt, `n` continuations, without the prompt and ending before any EOS.

    The defaults are the paper's. A prompt's samples depend on it and on `seed`, not on the other prompts.
    `bf16` rounds the blocks' matrix products, which is quicker on a processor that has instructions for it.
    `contrast_with` favours the tokens that `model` finds likelier than that model does, which runs without `hooks`.
    """
    examples, decoding = as_examples(model.tokenizer, prompts), Decoding(temperature, top_k, top_p)
    require(
        n >= 1 and max_new_tokens >= 1 and seed >= 0, "n and max_new_tokens must be at least 1, and seed at least 0"
    )
    repeats: Counter[tuple[int, ...]] = Counter()
    seeds = []
    for example in examples:  # a prompt that is listed twice gets new samples
        repeats[tuple(example.ids)] += 1
        seeds.append([seed, repeats[tuple(example.ids)], len(example), *example.ids])

    texts: list[list[str]] = [[] for _ in examples]
    with ExitStack() as stack:
        runners = [stack.enter_context(running(model, hooks, Prompts(examples, max_new_tokens - 1)))]
        if contrast_with is not None:
            require(contrast_with is not model, "contrast_with must be another model")
            require_same_tokens(model.tokenizer, contrast_with.tokenizer)
            runners.append(stack.enter_context(running(contrast_with)))
            require(runners[0].device == runners[1].device, "contrast_with must be on the model's device")
        for runner in runners:
            runner.require_fit(max(map(len, examples)) + max_new_tokens - 1)
            if bf16:
                runner.kernels = cpu.fast_kernels(runner.model.parameters())
        for group in each_group(runners[0], examples, n, max_new_tokens, "Sampling", rows_each=len(runners)):
            draws = [np.random.default_rng(seeds[i]).random((part.stop, max_new_tokens))[part] for i, part in group]
            indices, owners = [i for i, _ in group], [i for i, part in group for _ in range(part.start, part.stop)]
            batches = [Continuing(r, examples, indices, len(owners), max_new_tokens, branches=n > 1) for r in runners]
            for owner, ids in zip(owners, _generate(batches, draws, decoding), strict=True):
                texts[owner] += continuations(model.tokenizer, examples[owner].ids, [ids])
    return texts


def _generate(batches: Sequence[Continuing], draws: list[np.ndarray], decoding: Decoding) -> list[list[int]]:
    """One continuation for each row of `draws`, which holds a prompt's uniform random numbers.

    A second batch is that of a model to contrast with, and follows the first.
    """
    batch, runner = batches[0], batches[0].runner
    new, device = draws[0].shape[1], runner.device
    uniform = torch.from_numpy(np.concatenate(draws)).float().to(device)
    owner = torch.tensor([index for index, part in enumerate(draws) for _ in part], device=device)
    stops = owner.new_tensor(stop_ids(runner))
    output = torch.full(uniform.shape, -1, device=device)
    live, row = torch.arange(len(owner), device=device), owner  # the unfinished samples, and the row of each
    for position in batch.positions:
        step = position - batch.lengths[owner[live]]
        token, drawing = batch.given[owner[live], position], step >= 0
        token[drawing] = _draw(batches, row[drawing], uniform[live[drawing], step[drawing]], decoding)
        written = drawing & ~torch.isin(token, stops)
        output[live[written], step[written]] = token[written]
        unfinished = ~drawing | (written & (step < new - 1))
        if not unfinished.any():
            break
        new_rows = [each.extend(row[unfinished], token[unfinished]) for each in batches]
        live, row = live[unfinished], new_rows[0]
    return [[token for token in tokens if token >= 0] for tokens in output.tolist()]


def _draw(
    batches: Sequence[Continuing],
    row: Int[Tensor, "sample"],
    uniform: Float[Tensor, "sample"],
    decoding: Decoding,
) -> Int[Tensor, "sample"]:
    needed, place = row.unique(return_inverse=True)
    tokens = torch.empty_like(row)
    for rows, logits in _next_logits(batches, needed):
        probabilities, ids = decoding.candidates(logits)
        here = (place >= rows.start) & (place < rows.stop)
        own = place[here] - rows.start
        cumulative = probabilities.cumsum(-1)[own]
        tokens[here] = ids[
            own, torch.searchsorted(cumulative, (1 - uniform[here, None]).clamp(min=1e-9) * cumulative[:, -1:])[:, 0]
        ]
    return tokens


def _next_logits(
    batches: Sequence[Continuing], needed: Int[Tensor, "row"]
) -> Iterator[tuple[slice, Float[Tensor, "part vocab"]]]:
    """Every row is run, to extend the cache, but only those that are `needed` are unembedded."""
    finals = [batch.final()[needed] for batch in batches]
    for rows, logits in batches[0].runner.logits(finals[0]):
        if len(batches) > 1:
            other = torch.cat([part for _, part in batches[1].runner.logits(finals[1][rows])])
            width = min(logits.shape[1], other.shape[1])  # either may be padded beyond the tokenizer's tokens
            logits, other = logits[:, :width], other[:, :width]
            implausible = logits < logits.amax(1, keepdim=True) + math.log(_PLAUSIBLE)
            logits = (logits + _CONTRAST * (logits - other)).masked_fill_(implausible, -math.inf)
        yield rows, logits
