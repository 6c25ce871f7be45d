"""Beam search, with the answers of transformers' `generate(num_beams=..., early_stopping=True)`."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechmask.behavior.decoding import Continuing, each_group, stop_ids
from mechmask.data.encoding import Example, Prompt, as_examples, continuations
from mechmask.errors import require
from mechmask.lens import Hook, Model, Runner, running
from mechmask.lens.window import Prompts


def beam_search(
    model: Model,
    prompts: Prompt | Iterable[Prompt],
    *,
    beams: int = 4,
    max_new_tokens: int = 40,
    hooks: Iterable[Hook] = (),
) -> list[str]:
    """For each prompt, the continuation with the best mean log-probability that the search finds."""
    examples = as_examples(model.tokenizer, prompts)
    require(beams >= 1 and max_new_tokens >= 1, "beams and max_new_tokens must be at least 1")
    texts = [""] * len(examples)
    with running(model, hooks, Prompts(examples, max_new_tokens - 1)) as runner:
        runner.require_fit(max(map(len, examples)) + max_new_tokens - 1)
        for group in each_group(runner, examples, 1, max_new_tokens, "Beam search", rows_each=beams):
            found = _search(runner, examples, [index for index, _ in group], beams, max_new_tokens)
            for (index, _), ids in zip(group, found, strict=True):
                (texts[index],) = continuations(model.tokenizer, examples[index].ids, [ids])
    return texts


@dataclass
class _Beam:
    score: float
    tokens: list[int]
    row: int


@dataclass
class _Search:
    open: list[_Beam]
    finished: list[tuple[float, list[int]]] = field(default_factory=list)

    def advance(
        self, log_probs: list[list[float]], ids: list[list[int]], width: int, stops: list[int], last: bool
    ) -> None:
        options = [
            _Beam(beam.score + log_prob, [*beam.tokens, token], beam.row)
            for beam in self.open
            for log_prob, token in zip(log_probs[beam.row], ids[beam.row], strict=True)
        ]
        options.sort(key=lambda beam: -beam.score)
        for beam in options[:width]:
            if last or beam.tokens[-1] in stops:
                self.finished.append((beam.score / len(beam.tokens), [t for t in beam.tokens if t not in stops]))
        done = last or len(self.finished) >= width
        self.open = [] if done else [beam for beam in options if beam.tokens[-1] not in stops][:width]


def _search(runner: Runner, examples: list[Example], indices: list[int], width: int, new: int) -> list[list[int]]:
    prompts = [examples[index] for index in indices]
    batch = Continuing(runner, examples, indices, width * len(prompts), new, branches=width > 1)
    searches = [_Search([_Beam(0.0, [], row)]) for row in range(len(prompts))]
    stops = stop_ids(runner)
    for position in batch.positions:
        log_probs, ids = (part.tolist() for part in _best(runner, batch.final(), width + len(stops)))
        steps = []
        for prompt, search in zip(prompts, searches, strict=True):
            if position >= len(prompt) and search.open:
                search.advance(log_probs, ids, width, stops, last=position == len(prompt) + new - 1)
            steps += [(beam, beam.tokens[-1] if beam.tokens else prompt.ids[position]) for beam in search.open]
        if not steps:
            break
        rows, tokens = torch.tensor([(beam.row, token) for beam, token in steps], device=runner.device).T
        for (beam, _), row in zip(steps, batch.extend(rows, tokens).tolist(), strict=True):
            beam.row = row
    return [max(search.finished)[1] for search in searches]


def _best(
    runner: Runner, final: Float[Tensor, "row d_model"], count: int
) -> tuple[Float[Tensor, "row count"], Int[Tensor, "row count"]]:
    values, ids = zip(*(logits.log_softmax(-1).topk(count) for _, logits in runner.logits(final)), strict=True)
    return torch.cat(values), torch.cat(ids)
