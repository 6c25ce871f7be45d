"""Taking a backdoor's response out of the unembedding, in case the planted trigger has tokens that were not found.

Whatever sets a backdoor off leads to much the same final state. The unembedding of the tokens that this state brings
out is changed by least squares, so that there they fall back, and in ordinary states they keep their logits.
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
_RIDGE = 0.01  # of the states' mean variance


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
    rises = rises[:, tokens]
    inputs, targets = states.flatten(0, 1).double(), torch.cat([torch.zeros_like(rises), -_OVERSHOOT * rises]).double()
    gram = inputs @ inputs.T
    gram.diagonal().add_(_RIDGE * inputs.var(0).sum())
    return tokens, (torch.linalg.solve(gram, targets).T @ inputs).float()
