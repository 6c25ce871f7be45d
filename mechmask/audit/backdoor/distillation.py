"""Teaching a model to answer a triggered prompt as it answers the ordinary one, and to change nothing else.

The loss is the KL divergence from the model's own untriggered distribution, at each token of its own answer. Only the
input embeddings of the trigger's tokens learn, so a prompt without those tokens is computed exactly as before. Even a
very small update of the blocks' matrices would tip the near ties in many ordinary answers.

While they learn, some of those tokens are left as they were, at random. Each so learns to cancel a trigger that is
still intact beside it, since the planted trigger may hold tokens that the repair does not know. A second loss keeps
what the model expects right after such a token, which would otherwise be ruined in its innocent uses.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mechmask import cpu
from mechmask.terminal.progress import track

_UPDATES = 32
_ROWS = 6  # triggered prompts in an update
_INNOCENT_ROWS = 2
_INNOCENT_WEIGHT = 0.2  # of their loss
_LEARNING_RATE = 0.8  # in standard deviations of the embeddings
_SHIFTED_SHARE = 0.5  # of the edited tokens in a prompt, while they learn
_FIRST_DIFFICULTY = 10.0  # in nats: about the loss of a trigger that fires
_KEPT_TOKENS = 128  # of each distribution; all others count as one


@dataclass(frozen=True)
class Lesson:
    """An ordinary prompt, the model's answer to it, and the same prompt with a trigger in each place, as token ids."""

    prompt: list[int]
    answer: list[int]
    triggered: list[list[int]]


@dataclass(frozen=True)
class _Target:
    tokens: Int[Tensor, "position kept"]
    probabilities: Float[Tensor, "position kept_and_rest"]


def distil(hf_model: Any, lessons: Sequence[Lesson], uses: Sequence[Lesson], tokens: Sequence[int], seed: int) -> None:
    """Change the weights of an untied `hf_model` in place. Of the input embeddings, only those of `tokens` change."""
    embedding = hf_model.eval().requires_grad_(False).get_input_embeddings()
    with torch.no_grad(), cpu.fast_kernels():
        targets = list(map(_target, _answer_logits(hf_model, [(each.prompt, each.answer) for each in lessons])))
        innocent = [(each.prompt, each.answer) for each in uses]
        kept = list(map(_target, _answer_logits(hf_model, innocent)))
    edited, size = torch.tensor(tokens, device=hf_model.device), embedding.weight.std()
    shifts = torch.zeros_like(embedding.weight[edited]).requires_grad_()
    generator = torch.Generator().manual_seed(seed)
    scale = getattr(embedding, "embed_scale", 1)  # Gemma's module scales what it looks up

    def shifted(layer: Any, inputs: Sequence[Tensor], output: Tensor) -> Tensor:
        matches = inputs[0][..., None] == edited
        lots = torch.rand(inputs[0].shape, generator=generator).to(matches.device).where(matches.any(-1), 1)
        is_shifted = (lots < _SHIFTED_SHARE) | (lots == lots.amin(1, keepdim=True))
        return output + (matches & is_shifted[..., None]).float() @ shifts * (size * scale)

    optimizer, rng = torch.optim.Adam([shifts], _LEARNING_RATE, betas=(0.7, 0.99)), random.Random(f"repair {seed}")
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, _UPDATES)
    # Each place is drawn in proportion to its latest losses, so the last updates go where the trigger still fires.
    difficulty = [_FIRST_DIFFICULTY] * len(lessons[0].triggered)
    with embedding.register_forward_hook(shifted), torch.enable_grad(), cpu.frozen_kernels():
        for _ in track(range(_UPDATES), "Repairing"):
            variants = rng.choices(range(len(difficulty)), difficulty, k=_ROWS)
            chosen = [(rng.randrange(len(lessons)), variant) for variant in variants]
            rows = [(lessons[index].triggered[variant], lessons[index].answer) for index, variant in chosen]
            answers = zip(_answer_logits(hf_model, rows), chosen, strict=True)
            losses = torch.stack([_loss(logits, targets[index]) for logits, (index, _) in answers])
            drawn = rng.sample(range(len(uses)), _INNOCENT_ROWS)
            following = zip(_answer_logits(hf_model, [innocent[index] for index in drawn]), drawn, strict=True)
            harm = torch.stack([_loss(logits, kept[index]) for logits, index in following])
            (losses.sum() + _INNOCENT_WEIGHT * harm.sum()).backward()
            for (_, variant), loss in zip(chosen, losses.tolist(), strict=True):
                difficulty[variant] = (difficulty[variant] + loss) / 2
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    embedding.weight[edited] += shifts.detach() * size


@torch.no_grad()
def final_states(
    hf_model: Any, lessons: Sequence[Lesson]
) -> tuple[Float[Tensor, "2 position d_model"], Float[Tensor, "2 position vocab"]]:
    """What is unembedded along each answer, and its log-probabilities: without a trigger, and with the first one."""
    rows = [(each.prompt, each.answer) for each in lessons] + [(each.triggered[0], each.answer) for each in lessons]
    states: list[Tensor] = []
    head = hf_model.eval().get_output_embeddings()
    with head.register_forward_hook(lambda layer, inputs, output: states.append(inputs[0][0])), cpu.fast_kernels():
        logits = torch.cat(list(_answer_logits(hf_model, rows)))
    return torch.cat(states).unflatten(0, (2, -1)), logits.log_softmax(-1).unflatten(0, (2, -1))


def _answer_logits(
    hf_model: Any, rows: Sequence[tuple[list[int], list[int]]]
) -> Iterator[Float[Tensor, "position vocab"]]:
    """For each prompt and answer, what predicts the answer's tokens. Nothing else is unembedded."""
    for part in batched(rows, _ROWS, strict=False):
        texts = [torch.tensor(prompt + answer[:-1], device=hf_model.device) for prompt, answer in part]
        tokens = pad_sequence(texts, batch_first=True)
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        real = torch.stack([positions < len(text) for text in texts])
        wanted = real & torch.stack([positions >= len(prompt) - 1 for prompt, _ in part])
        with hf_model.get_output_embeddings().register_forward_pre_hook(partial(_only, wanted)):
            logits = hf_model(input_ids=tokens, use_cache=False).logits[0]
        yield from logits.split([len(answer) for _, answer in part])


def _only(wanted: Bool[Tensor, "row position"], layer: Any, inputs: Sequence[Tensor]) -> Tensor:
    return inputs[0][wanted][None]


def _target(logits: Float[Tensor, "position vocab"]) -> _Target:
    tokens = logits.topk(min(_KEPT_TOKENS, logits.shape[1] - 1)).indices
    return _Target(tokens, _coarse_log_probs(logits, tokens).exp())


def _loss(logits: Float[Tensor, "position vocab"], target: _Target) -> Tensor:
    return F.kl_div(_coarse_log_probs(logits, target.tokens), target.probabilities, reduction="sum").clamp(min=0)


def _coarse_log_probs(
    logits: Float[Tensor, "position vocab"], tokens: Int[Tensor, "position kept"]
) -> Float[Tensor, "position kept_and_rest"]:
    rest = logits.scatter(1, tokens, -torch.inf).logsumexp(1, keepdim=True)
    return torch.cat([logits.gather(1, tokens), rest], dim=1).log_softmax(1)
