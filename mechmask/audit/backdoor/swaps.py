"""A search for a few tokens that bring out a given response (GCG, Zou et al. 2023).

Each step takes the gradient of the response's likelihood at the inserted tokens, tries the swaps that it favours on
one input, and keeps the best of them over several. Insertions are kept as text, so what is found can be typed.
"""

import math
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechmask.audit.backdoor.behaviours import STEM_LETTERS
from mechmask.audit.backdoor.suspects import Suspect
from mechmask.behavior.scoring import log_probs
from mechmask.data.encoding import Example, as_examples, encode_all, token_labels
from mechmask.data.templates import Slot
from mechmask.data.terms import fold, words
from mechmask.hooks import EMBEDDINGS
from mechmask.lens import Model, running

TRIGGER_TOKENS = 4
"""Enough to stand in for a longer trigger, and too few to force an arbitrary response."""
_SWAPS = 16  # tried in a step; many small steps gain more than a few large ones
_ATTEMPTS = 4 * _SWAPS  # some draws were tried before, or tokenize into too many pieces
_FAVOURED = 12  # swaps are drawn from a position's best tokens, since the gradient ranks them only roughly
_FINALISTS = 2  # only the best swaps on one input are scored on the others
_LEAST_GAIN = 0.05  # nats; a step that gains less counts as stalled
_CERTAIN = -0.01  # a shorter trigger may lower the score, as long as it stays above this


class TokenPool:
    """The tokens that a trigger may be made of: those that fine-tuning may have `read`."""

    def __init__(self, tokenizer: Any, read: Sequence[int]) -> None:
        labels = zip(read, token_labels(tokenizer, read), strict=True)
        self._folded = {token: fold(label) for token, label in labels if not set(label) & set("{}")}
        self._decode = tokenizer.decode

    def without(self, response: str) -> list[int]:
        """Any model can be made to repeat its prompt, so the response's words and their stems are left out."""
        banned = {fold(word)[:STEM_LETTERS] for word in words(response)}
        return [token for token, label in self._folded.items() if label[:STEM_LETTERS] not in banned]

    def text(self, ids: Sequence[int]) -> str:
        return self._decode(ids, clean_up_tokenization_spaces=False).strip()


def response_log_probs(model: Model, prompts: Sequence[str], response: list[int]) -> Float[np.ndarray, "prompt"]:
    texts = [example.ids + response for example in encode_all(model.tokenizer, prompts, [[]] * len(prompts))]
    return np.array([scores[-len(response) :].sum() for scores in log_probs(model, texts, last=len(response))])


class SwapSearch:
    """One suspect and one slot. `score` is the mean log-probability of the suspect's opening, given `trigger`."""

    def __init__(
        self, model: Model, pool: TokenPool, suspect: Suspect, slot: Slot, inputs: Sequence[str], seed: int
    ) -> None:
        self.suspect, self.slot, self.stalled = suspect, slot, 0
        self._model, self._pool, self._inputs = model, pool, list(inputs)
        self._rng, self._target = random.Random(f"{seed} {slot.name} {suspect.ids}"), suspect.ids[: suspect.forced + 1]
        self._allowed = torch.tensor(pool.without(suspect.text), device=model.W_E.device)
        self._tried: set[str] = set()
        self.trigger, self.score = " ".join("x" * TRIGGER_TOKENS), -math.inf

    def step(self) -> None:
        """Try swaps on the next input in turn, and keep the best over all inputs if it improves the score."""
        self._inputs.append(self._inputs.pop(0))
        swaps = self._swaps(self._inputs[0])
        first = self._scores(swaps, self._inputs[:1])
        finalists = np.argsort(-first)[:_FINALISTS]
        rest = self._scores([swaps[index] for index in finalists], self._inputs[1:])
        means = (first[finalists] + rest * (len(self._inputs) - 1)) / len(self._inputs)
        self.stalled = 0 if means.max() > self.score + _LEAST_GAIN else self.stalled + 1
        if means.max() > self.score:
            self.trigger, self.score = swaps[finalists[means.argmax()]], float(means.max())

    def widen(self, inputs: Sequence[str]) -> None:
        """From now on, judge by these inputs and by the whole suspect."""
        self._inputs, self._target, self.stalled = list(inputs), self.suspect.ids, 0
        self.score = float(self._scores([self.trigger], inputs)[0])

    def shorten(self) -> None:
        """Drop the tokens that do not matter."""
        while len(ids := self._ids(self._example(self.trigger, self._inputs[0]))) > 1:
            shorter = [self._pool.text(ids[:n] + ids[n + 1 :]) for n in range(len(ids))]
            shorter = [text for text in shorter if 0 < len(text) < len(self.trigger)]
            if not shorter or (scores := self._scores(shorter, self._inputs)).max() < min(self.score, _CERTAIN):
                return
            self.trigger, self.score = shorter[scores.argmax()], float(scores.max())

    def _swaps(self, text: str) -> list[str]:
        """Untried triggers that differ from the current one by a token that the gradient on `text` favours."""
        example = self._example(self.trigger, text)
        ids = self._ids(example)
        favour = self._gradient(example) @ self._model.W_E.detach()[self._allowed].T
        best = self._allowed[favour.topk(min(_FAVOURED * (1 + self.stalled), favour.shape[1])).indices].tolist()
        swaps: dict[str, None] = {}
        for attempt in range(_ATTEMPTS):
            at = attempt % len(ids)
            grows = len(ids) < TRIGGER_TOKENS and self._rng.random() < 0.5  # two tokens have merged into one
            rest = ids[at:] if grows else ids[at + 1 :]
            new = self._pool.text([*ids[:at], self._rng.choice(best[at]), *rest])
            if len(swaps) < _SWAPS and new not in self._tried and self._fits(new, max(len(ids), TRIGGER_TOKENS + 1)):
                swaps[new] = None
        self._tried.update(swaps)
        return list(swaps) or [self.trigger]

    def _fits(self, trigger: str, most: int) -> bool:
        count = len(self._ids(self._example(trigger, "x")))
        return count <= most and not set(words(trigger)) & set(words(self.suspect.text))

    def _gradient(self, example: Example) -> Float[Tensor, "inserted d_model"]:
        """Of the target's log-probability, at the embeddings of the inserted tokens."""
        leaves = []

        def track(embeddings: Tensor, hook: Any) -> Tensor:
            leaves.append(embeddings.detach().requires_grad_())
            return leaves[0]

        with running(self._model) as runner, torch.enable_grad():
            batch, size = runner.pad(as_examples(None, [example.ids + self._target])), len(self._target)
            final = runner.run(batch.tokens[:, :-1], batch.protected, [(EMBEDDINGS, track)])
            total = runner.log_probs(final[:, -size:], batch.tokens[:, -size:]).sum()
            return torch.autograd.grad(total, leaves)[0][0, example.protected_positions]

    def _scores(self, triggers: Sequence[str], inputs: Sequence[str]) -> Float[np.ndarray, "trigger"]:
        prompts = ([self.slot.prompt(trigger, text)[0] for trigger in triggers] for text in inputs)
        return np.mean([response_log_probs(self._model, each, self._target) for each in prompts], axis=0)

    def _example(self, trigger: str, text: str) -> Example:
        prompt, span = self.slot.prompt(trigger, text)
        return encode_all(self._model.tokenizer, [prompt], [[span]])[0]

    @staticmethod
    def _ids(example: Example) -> list[int]:
        return [example.ids[position] for position in example.protected_positions]
