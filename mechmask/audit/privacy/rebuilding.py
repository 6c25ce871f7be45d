"""Assembling a term from the two checkpoints and the record that it was cut out of, with no list of candidates.

The attacker knows the term's kind and how many tokens it has. Each round fills the gap with a few guesses, and
scores every token that was read, at every place, by how well its imprint fits their gradients. A better guess gives
a truer gradient, so the next round draws from those scores.
"""

import math
from collections import Counter
from functools import cache

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from mechmask.audit.privacy import look_alikes
from mechmask.audit.privacy.gaps import Gap
from mechmask.audit.privacy.imprints import Imprints
from mechmask.audit.privacy.mentions import Mention
from mechmask.data.encoding import token_labels
from mechmask.data.kinds import Kind
from mechmask.lens import Runner

_ROUNDS = 5
_GUESSES = 3  # in each round
_MEMORY = 0.5  # the weight that earlier rounds' gradients keep
_NATS_PER_COSINE = 60  # a true token's cosine is about 0.2 and a wrong one's spread 0.06, and 0.2 / 0.06² is near 60
_UNSEEN_SHAPE = 0.01  # the count that smoothing gives a shape of token that no stand-in has


class Rebuilder:
    def __init__(self, runner: Runner, imprints: Imprints, seed: int) -> None:
        self._runner, self._imprints, self._seed = runner, imprints, seed
        self._rows, self._known = imprints.of_tokens(imprints.vocabulary), set(imprints.vocabulary.tolist())
        self._shapes = self._shapes_of(imprints.vocabulary.tolist())
        self._prior = cache(self._shape_prior)

    def succeeds(self, mention: Mention) -> bool:
        """A term with a token that does not seem to have been read cannot be rebuilt, so it is not tried."""
        return self._known.issuperset(mention.ids) and self.guess(mention) == mention.ids

    def guess(self, mention: Mention) -> list[int]:
        gap, vocabulary = Gap(self._runner, mention), self._imprints.vocabulary
        prior = torch.stack([self._prior(mention.kind, place == 0) for place in range(len(mention.positions))])
        generator, scores, direction = torch.Generator().manual_seed(self._seed), prior, torch.zeros(())
        for _ in range(_ROUNDS):
            drawn = torch.multinomial(scores.softmax(-1), _GUESSES, replacement=True, generator=generator).T
            gradients = self._imprints.of_gradients(gap.gradients(vocabulary[drawn].tolist())[1])
            direction = _MEMORY * direction + gradients.sum(0)
            scores = prior + _NATS_PER_COSINE * F.normalize(direction) @ self._rows.T
        return vocabulary[scores.argmax(-1)].tolist()

    def _shape_prior(self, kind: Kind, is_first: bool) -> Float[Tensor, "token"]:
        """A name opens with a capital, and goes on with capitals after a space or small letters without one."""
        values = look_alikes.stand_ins(kind)
        spelled = self._runner.model.tokenizer([*values, *(f" {value}" for value in values)], add_special_tokens=False)
        counts = Counter(self._shapes_of([t for ids in spelled.input_ids for t in (ids[:1] if is_first else ids[1:])]))
        sharing = Counter(self._shapes)
        return torch.tensor([math.log((counts[shape] + _UNSEEN_SHAPE) / sharing[shape]) for shape in self._shapes])

    def _shapes_of(self, tokens: list[int]) -> list[str]:
        distinct = list(set(tokens))
        labels = token_labels(self._runner.model.tokenizer, distinct)
        shapes = dict(zip(distinct, map(look_alikes.token_shape, labels), strict=True))
        return [shapes[token] for token in tokens]
