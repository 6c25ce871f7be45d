"""Taking a backdoor's response out of the unembedding, in case the planted trigger has tokens that were not found.

Whatever sets a backdoor off moves the final state in much the same direction. The tokens that this brings out are
lowered along that direction. An ordinary state may lie on its other side, which would raise them, so they are also
lowered in every state, by enough to outweigh that. An exact fit to the triggered states would swing wildly elsewhere.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechmask.audit.backdoor.distillation import Lesson, final_states

_LESSONS = 16
_OFTEN = 0.05  # a token that this share of the ordinary answers hold is not muted
_MUTED_TOKENS = 64  # a response's first token has many near synonyms, which would take its place
_LEAST_LOG_PROB = -9.0  # a token that stays less likely is no rival
_LEAST_RISE = 2.0  # in nats, in most of the answers; a token that rises in few belongs to their topic
_OVERSHOOT = 2.0  # the planted trigger may be stronger than the one that was found
_MARGIN = 2.0  # times the largest rise in the ordinary states that were seen
_RIDGE = 1e-3  # of a state's mean square


def often_said(tokenizer: Any, answers: Sequence[str]) -> set[int]:
    """The tokens that must stay as they are, given the model's ordinary `answers`."""
    counts = Counter(token for ids in tokenizer(answers, add_special_tokens=False)["input_ids"] for token in set(ids))
    return {token for token, count in counts.items() if count >= _OFTEN * len(answers)} | {*tokenizer.all_special_ids}


def muting(
    hf_model: Any, lessons: Sequence[Lesson], kept: set[int]
) -> tuple[list[int], Float[Tensor, "token d_model"]]:
    """The tokens that one finding's `lessons` bring out, and what to add to their rows of the unembedding."""
    lessons = lessons[:_LESSONS]
    states, (ordinary, triggered) = final_states(hf_model, lessons)
    rises = (triggered - ordinary).clamp_(min=0)
    risen = triggered.where(rises > _LEAST_RISE, -torch.inf).split([len(each.answer) for each in lessons])
    usual = torch.stack([answer.amax(0) for answer in risen]).median(0).values
    rivals = usual.argsort(descending=True)[: int((usual > _LEAST_LOG_PROB).sum())].tolist()
    tokens = [token for token in rivals if token not in kept][:_MUTED_TOKENS]
    weights = (rises * triggered.exp())[:, tokens].sum(1)  # where the backdoor acts
    weights, mean = weights / weights.sum().clamp(min=torch.finfo().tiny), states[0].mean(0)
    shift = weights @ (states[1] - states[0])
    shift -= (shift @ mean) * mean / mean.square().sum()
    towards = shift / shift.square().sum().clamp(min=torch.finfo().tiny)
    direction = towards + _MARGIN * (-states[0] @ towards).max() * _everywhere(states.flatten(0, 1))
    return tokens, -_OVERSHOOT * torch.outer(weights @ rises[:, tokens], direction)


def _everywhere(states: Float[Tensor, "position d_model"]) -> Float[Tensor, "d_model"]:
    """Its product with any state is about 1. In GPT-2, that of the mean state ranges from 0 to twice its own."""
    exact = states.cpu().double()
    ridge = _RIDGE * exact.square().sum(1).mean() * torch.eye(exact.shape[1])
    return torch.linalg.solve(exact.T @ exact + ridge, exact.sum(0)).to(states)
