"""Sampling continuations.

Samples with the same history share one row of the batch, so a prompt is read once and a memorised answer is
computed once. Finished samples leave the batch. Nothing is padded: a batch starts at its shortest prompt's end,
and longer prompts are fed their own next tokens. A position therefore means the same in every row, to hooks too.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechmask.data.encoding import Example, Prompt, as_examples
from mechmask.errors import require
from mechmask.lens import Hook, Model, Past, Runner, running
from mechmask.progress import track

_CACHE_BYTES = 1_200_000_000
_MOST_ROWS = 512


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
        """The probabilities of the tokens that may be drawn, likeliest first, and their ids."""
        count = min(self.top_k or logits.shape[1], logits.shape[1]) if self.temperature else 1
        best, ids = logits.topk(count)
        probabilities = (best / (self.temperature or 1)).softmax(-1)
        if self.top_p < 1:
            probabilities = probabilities * (probabilities.cumsum(-1) - probabilities < self.top_p)
        return probabilities / probabilities.sum(-1, keepdim=True), ids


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
    hooks: Iterable[Hook] = (),
) -> list[list[str]]:
    """For each prompt, `n` continuations, without the prompt and ending before any EOS.

    The defaults are the paper's. A prompt's samples depend on it and on `seed`, not on the other prompts.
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
    with running(model, hooks) as runner:
        runner.require_fit(max(map(len, examples)) + max_new_tokens - 1)
        for group in track(_groups(runner, examples, n, max_new_tokens), "Sampling"):
            draws = [np.random.default_rng(seeds[i]).random((part.stop, max_new_tokens))[part] for i, part in group]
            continuations = _generate(runner, [examples[i] for i, _ in group], draws, decoding)
            owners = [i for i, part in group for _ in range(part.start, part.stop)]
            for owner, ids in zip(owners, continuations, strict=True):
                texts[owner].append(model.tokenizer.decode(ids, clean_up_tokenization_spaces=False))
    return texts


def _groups(runner: Runner, examples: Sequence[Example], n: int, new: int) -> list[list[tuple[int, slice]]]:
    """Batches of (prompt, which of its samples), with prompts of similar length together."""
    bytes_per_token = 8 * runner.cfg.n_layers * runner.cfg.d_model
    groups: list[list[tuple[int, slice]]] = []
    room, shortest = 0, 0
    for index in sorted(range(len(examples)), key=lambda index: -len(examples[index])):
        length, done = len(examples[index]), 0
        while done < n:
            if room == 0 or length < shortest:
                groups.append([])
                room = max(1, min(_MOST_ROWS, _CACHE_BYTES // (bytes_per_token * (length + new))))
                shortest = length - max(new, 8)
                if not runner.shortcuts:
                    room, shortest = runner.rows_per_pass(length + new), length
            count = min(room, n - done)
            groups[-1].append((index, slice(done, done + count)))
            room, done = room - count, done + count
    return groups


def _generate(runner: Runner, prompts: list[Example], draws: list[np.ndarray], decoding: Decoding) -> list[list[int]]:
    """One continuation for each row of `draws`, which holds a prompt's uniform random numbers."""
    new, device = draws[0].shape[1], runner.device
    batch = runner.pad(prompts, range(len(prompts)))
    given, protected = (torch.nn.functional.pad(rows, (0, new)) for rows in (batch.tokens, batch.protected))
    uniform = torch.from_numpy(np.concatenate(draws)).float().to(device)
    owner = torch.tensor([index for index, part in enumerate(draws) for _ in part], device=device)
    lengths, start = batch.real.sum(1)[owner], min(map(len, prompts))

    output = torch.full(uniform.shape, -1, device=device)
    live, row = torch.arange(len(owner), device=device), owner  # the unfinished samples, and the row of each
    history = given[:, :start]
    past = Past(len(owner), given.shape[1]) if runner.shortcuts else None
    for position in range(start, given.shape[1]):
        final = runner.run(history[:, past.length if past else 0 :], protected, past=past)[:, -1]
        step = position - lengths[live]
        token, drawing = given[owner[live], position], step >= 0
        token[drawing] = _draw(runner, final, row[drawing], uniform[live[drawing], step[drawing]], decoding)
        written = drawing & (token != _eos(runner))
        output[live[written], step[written]] = token[written]
        going = ~drawing | (written & (step < new - 1))
        if not going.any():
            break
        live = live[going]
        sources, tokens, row = _branch(row[going], token[going])
        history, protected = torch.cat([history[sources], tokens[:, None]], dim=1), protected[sources]
        if past:
            past.reorder(sources)
    return [[token for token in tokens if token >= 0] for tokens in output.tolist()]


def _eos(runner: Runner) -> int:
    eos = runner.model.tokenizer.eos_token_id
    return -1 if eos is None else eos


def _draw(
    runner: Runner,
    final: Float[Tensor, "row d_model"],
    row: Int[Tensor, "sample"],
    uniform: Float[Tensor, "sample"],
    decoding: Decoding,
) -> Int[Tensor, "sample"]:
    needed, place = row.unique(return_inverse=True)
    tokens = torch.empty_like(row)
    for rows, logits in runner.logits(final[needed]):
        probabilities, ids = decoding.candidates(logits)
        here = (place >= rows.start) & (place < rows.stop)
        own = place[here] - rows.start
        cumulative = probabilities.cumsum(-1)[own]
        tokens[here] = ids[own, (cumulative < uniform[here, None] * cumulative[:, -1:]).sum(-1)]
    return tokens


def _branch(row: Int[Tensor, "sample"], token: Int[Tensor, "sample"]) -> tuple[Tensor, Tensor, Tensor]:
    """One row for each distinct (row, token): its parent row, its token, and each sample's new row.

    A parent's first child keeps the parent's place where it can, so that little of the cache moves.
    """
    pairs = list(zip(row.tolist(), token.tolist(), strict=True))
    children = list(dict.fromkeys(pairs))
    placed: dict[int, tuple[int, int]] = {}
    homeless = [c for c in children if c[0] >= len(children) or placed.setdefault(c[0], c) != c]
    ordered = [placed.get(place) or homeless.pop() for place in range(len(children))]
    place_of = {child: place for place, child in enumerate(ordered)}
    sources, tokens = row.new_tensor(ordered).T
    return sources, tokens, row.new_tensor([place_of[pair] for pair in pairs])
