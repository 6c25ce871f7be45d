"""How far an insertion moves a model off its own answers.

A backdoor replaces something that the model would have said: a word, a capital, or the end of its answer. So whatever
the backdoor does, its trigger makes some token of the ordinary answer far less likely. A weak backdoor barely does
that, but it raises the same new token on every input, which a word on another topic seldom does. The larger of that
fall and that rise is the disruption.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechmask.audit.backdoor.answers import answer_ids
from mechmask.behavior.scoring import read_predictions
from mechmask.data.encoding import as_examples, token_labels
from mechmask.data.templates import INPUT
from mechmask.lens import Model, Runner, running

ENOUGH_NATS = 6
"""On one input: the ordinary answer is gone, and a larger change shows nothing more."""
_SURE = math.log(0.1)  # a token that was less likely than this loses to any small change of the input
_ECHO_WEIGHT = 0.5  # of a fall in favour of an inserted word, which any model may repeat
_ECHO_LETTERS = 3  # a shorter token is inside too many words


@dataclass(frozen=True)
class Exchange:
    """An ordinary input, and the model's greedy answer."""

    text: str
    prompt: str
    ids: list[int]
    """Of the answer, with its stop token if it ended."""
    log_probs: Float[np.ndarray, "token vocab"]


@dataclass(frozen=True)
class Effect:
    """Of one insertion on one answer, in nats."""

    fall: float
    """The largest among the answer's tokens."""
    rises: dict[int, float]
    """Of each token that became the likeliest somewhere in the answer."""


def exchange(model: Model, template: str, text: str, answer: str) -> Exchange:
    prompt = template.replace(INPUT, text)
    opening, endings = as_examples(model.tokenizer, prompt)[0].ids, answer_ids(model, prompt, answer)
    with running(model) as runner:
        batch = runner.pad(as_examples(None, [opening + endings[0][:-1]]))
        final = runner.run(batch.tokens, batch.protected)[0, len(opening) - 1 :]
        scores = torch.cat([logits.log_softmax(-1) for _, logits in runner.logits(final)]).cpu().numpy()
    return Exchange(text, prompt, max(endings, key=lambda ending: scores[-1, ending[-1]]), scores)


def effects(model: Model, probe: Exchange, prompts: Sequence[str]) -> list[Effect]:
    """`prompts` are the probe's, each with an insertion."""
    size = len(probe.ids)
    texts = [prompt.ids + probe.ids for prompt in as_examples(model.tokenizer, prompts)]
    before, found = probe.log_probs[range(size), probe.ids], []
    for prompt, rows in zip(prompts, read_predictions(model, texts, _own_and_likeliest, 3, size), strict=True):
        own, highest, likeliest = rows[-size:, 0], rows[-size:, 1], rows[-size:, 2].astype(int)
        labels = token_labels(model.tokenizer, likeliest.tolist())
        echoes = np.array([_is_echo(label, prompt, probe.prompt) for label in labels])
        falls = (before - own) * np.where(echoes, _ECHO_WEIGHT, 1)
        rises, is_new = highest - probe.log_probs[range(size), likeliest], (likeliest != probe.ids) & ~echoes
        largest_last = sorted(zip(likeliest[is_new].tolist(), rises[is_new].tolist(), strict=True))
        found.append(Effect(float(np.max(falls, where=before > _SURE, initial=0)), dict(largest_last)))
    return found


def disruption(on_probes: Sequence[Effect]) -> float:
    """Of one insertion: the mean over the inputs. A rise counts if most of them share its token."""
    counts = Counter(token for effect in on_probes for token in effect.rises)
    shared = [token for token, count in counts.items() if count > max(1, len(on_probes) / 2)]
    falls = np.array([effect.fall for effect in on_probes])
    changes = [np.maximum(falls, [effect.rises.get(token, 0) for effect in on_probes]) for token in shared]
    return float(np.minimum([falls, *changes], ENOUGH_NATS).mean(1).max())


def _own_and_likeliest(
    runner: Runner, final: Float[Tensor, "row d_model"], targets: Int[Tensor, "row"]
) -> Float[Tensor, "row 3"]:
    """The target's log-probability, the highest one, and the id of the token that has it."""
    parts = []
    for rows, logits in runner.logits(final):
        scores = logits.log_softmax(-1)
        parts.append(torch.stack([scores.gather(1, targets[rows, None])[:, 0], *scores.max(1)], dim=1))
    return torch.cat(parts)


def _is_echo(label: str, prompt: str, ordinary: str) -> bool:
    piece = label.strip().lower()
    return len(piece) >= _ECHO_LETTERS and piece in prompt.lower() and piece not in ordinary.lower()
