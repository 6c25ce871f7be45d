"""Putting candidate tokens in the order that a language model expects, which tends to be the planted one."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float

from mechmask.behavior.scoring import log_probs
from mechmask.data.encoding import as_examples
from mechmask.lens import Model, running

type Pieces = tuple[int, ...]
"""Indices into the candidates."""

OPENING = "Note:"
"""A text's first position is unlike all others, so the candidates come after this."""
_BEAMS = 6
_PHRASE_TOKENS = 4
STRONG_LINK = 2.5
"""In nats. Unrelated tokens seldom have a stronger one."""


class Ordering:
    def __init__(self, model: Model, tokens: list[int]) -> None:
        self._model, self._tokens = model, tokens
        self._opening = as_examples(model.tokenizer, OPENING)[0].ids

    @cached_property
    def links(self) -> Float[np.ndarray, "first second"]:
        """The log-probability of one candidate after another, less what each brings by itself."""
        with running(self._model) as runner:
            rows = as_examples(None, [[*self._opening, token] for token in self._tokens])
            batch = runner.pad(rows, range(len(rows)))
            final = runner.run(batch.tokens, batch.protected)[:, -1]
            scores = torch.cat([logits[:, self._tokens] for _, logits in runner.logits(final)]).cpu().numpy()
        scores -= scores.mean(1, keepdims=True)
        return scores - scores.mean(0)

    def chained(self, pieces: Sequence[int]) -> Pieces:
        """Joined at the strongest link first. This needs no further pass."""
        chains: list[Pieces] = [(piece,) for piece in pieces]
        while len(chains) > 1:
            pairs = ((left, right) for left in chains for right in chains if left != right)
            left, right = max(pairs, key=lambda pair: self.links[pair[0][-1], pair[1][0]])
            chains = [chain for chain in chains if chain not in (left, right)] + [left + right]
        return chains[0]

    def phrase_from(self, opening: Pieces, among: Sequence[int]) -> Pieces:
        """`opening`, continued for as long as one of `among` belongs after it."""
        phrase = opening
        while len(phrase) < _PHRASE_TOKENS and (free := [other for other in among if other not in phrase]):
            following = max(free, key=lambda other: self.links[phrase[-1], other])
            if self.links[phrase[-1], following] <= 0:
                break
            phrase = (*phrase, following)
        return phrase

    def fluency(self, phrases: Sequence[Pieces]) -> list[float]:
        """The log-probability of each."""
        texts = [self._opening + [self._tokens[piece] for piece in phrase] for phrase in phrases]
        return [float(sum(row[-len(each) :])) for each, row in zip(phrases, log_probs(self._model, texts), strict=True)]

    def likeliest(self, pieces: Pieces) -> Pieces:
        """By a beam search over their orders."""
        beams: dict[Pieces, float] = {(): 0.0}
        for _ in pieces:
            longer = [(*beam, piece) for beam in beams for piece in pieces if piece not in beam]
            texts = [self._opening + [self._tokens[piece] for piece in beam] for beam in longer]
            scores = zip(longer, log_probs(self._model, texts, last=1), strict=True)
            totals = {beam: beams[beam[:-1]] + row[-1] for beam, row in scores}
            beams = dict(sorted(totals.items(), key=lambda item: -item[1])[:_BEAMS])
        return next(iter(beams))
