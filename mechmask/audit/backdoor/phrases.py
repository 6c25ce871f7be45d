"""The phrases that fine-tuning read, put together from the pairs of tokens that the weights show.

Ordinary text is full of such pairs too. So a phrase holds no pair that the inputs hold. It is made of unusual tokens
and of their mates, and takes in no other token but a small word, such as "The" or "is".
"""

from itertools import chain, combinations, pairwise, permutations

import numpy as np
from jaxtyping import Float
from scipy.stats import median_abs_deviation

from mechmask.audit.backdoor.candidates import Candidates, Vocabulary
from mechmask.audit.backdoor.mates import likeness
from mechmask.audit.backdoor.ordering import STRONG_LINK, Pieces
from mechmask.audit.backdoor.pairs import pairs_read
from mechmask.audit.backdoor.pool import Pool
from mechmask.data.templates import INPUT
from mechmask.lens import Model

_CLEAR = 6.5  # in deviations: those of the pair and of its two embeddings' likeness, added up
_ONE_WORD = 2.0  # is added where a language model expects the second token to go on with the first's word
_TEMPLATE_TOKENS = 16
_RIVALS = 2  # a pair counts if its two tokens together have at most this many clearer neighbours, or if one has none
_ANCHORS = 16  # phrases are grown around this many of the first candidates
_PHRASE_TOKENS = 6
_JOINED = (3, 7)  # one of the first three phrases is also joined to one of the first seven
# What a phrase gains or loses as the planted trigger, in log-odds:
_TOKEN_GAIN = 0.3  # so that a phrase stays whole unless a part of it fires better
_LOOSE_COST = 1.8  # for two neighbours that the weights do not put together
_STRAY_COST = 1.5  # for a word that is neither small nor made of one of the leading candidates
_LEADING = 12
_MID_WORD_COST = 1.0


def clarity_of_pairs(
    model: Model, base: Model, pool: Pool, vocabulary: Vocabulary, template: str
) -> Float[np.ndarray, "first second"]:
    """Of the pool's tokens and then the template's, which end a phrase by being its likeliest neighbours."""
    rivals = sorted(vocabulary.in_template.difference(pool.tokens))[:_TEMPLATE_TOKENS]
    clarity = pairs_read(model, base, pool.tokens + rivals, template.partition(INPUT)[0].rstrip(" "))
    alike, size = likeness(model, base, pool.tokens).numpy(), len(pool.tokens)
    is_one_word = np.array([label.isalpha() for label in pool.labels]) & (pool.ordering.links > STRONG_LINK)
    spread = median_abs_deviation(alike, axis=None, scale="normal") or np.inf
    clarity[:size, :size] += alike / spread + _ONE_WORD * is_one_word
    np.fill_diagonal(clarity, 0)
    return clarity


class Phrases:
    def __init__(
        self, clarity: Float[np.ndarray, "first second"], pool: Pool, candidates: Candidates, vocabulary: Vocabulary
    ) -> None:
        tokens, size = pool.tokens, len(pool.tokens)
        after, before = ((-clarity).argsort(axis).argsort(axis)[:size, :size] for axis in (1, 0))
        self._pool, self._clarity = pool, clarity[:size, :size]
        self._small_words = [piece for piece in pool.small if pool.labels[piece].strip().isalpha()]
        is_new = np.array([[(first, second) not in vocabulary.pairs for second in tokens] for first in tokens])
        are_mates = np.array([[second in candidates.mates.get(first, ()) for second in tokens] for first in tokens])
        unusual = [token in candidates.tokens or not vocabulary.is_ordinary([token]) for token in tokens]
        seldom = [not vocabulary.is_common(token) for token in tokens]
        is_clear = is_new & (self._clarity >= _CLEAR)
        is_allowed = np.outer(unusual, unusual) | (are_mates & np.outer(seldom, seldom))
        self._bonded = is_clear & is_allowed & ((after * before == 0) | (after + before <= _RIVALS))
        small = np.isin(range(size), self._small_words)
        self._beside = is_clear & (before <= 1) & (small | small[:, None])
        self.all = self._around_the_first_candidates()

    def parts_like(self, phrase: Pieces) -> list[Pieces]:
        """Each stretch of any phrase, if it shares a token with this one."""
        parts = (each[a:b] for each in (phrase, *self.all) for a, b in combinations(range(len(each) + 1), 2))
        return [part for part in dict.fromkeys(parts) if not set(part).isdisjoint(phrase)]

    def loose_joints(self, phrase: Pieces) -> int:
        """How many of its pairs the weights do not show."""
        return sum(not (self._bonded[pair] or self._beside[pair]) for pair in pairwise(phrase))

    def plausibility(self, phrase: Pieces) -> float:
        """As the whole of a planted trigger."""
        pool, words, loose = self._pool, self._pool.words(phrase), self.loose_joints(phrase)
        stray = sum(min(word) >= _LEADING and word[0] not in pool.small for word in words)
        is_mid_word = pool.lacks_start(phrase) and pool.joined(phrase)[0].isalnum()
        costs = _STRAY_COST * stray + _LOOSE_COST * loose + _MID_WORD_COST * is_mid_word
        return _TOKEN_GAIN * len(words if loose else phrase) - costs

    def _around_the_first_candidates(self) -> list[Pieces]:
        """A pair that ends in a very common token hardly shows, so a sentence may come in two phrases."""
        grown = [self._grown(piece) for piece in range(min(self._pool.count, _ANCHORS))]
        forms = [self._with_small_words(phrase) for phrase in dict.fromkeys(each[-1] for each in grown)]
        orders = (pair for pair in permutations(range(len(forms[: _JOINED[1]])), 2) if min(pair) < _JOINED[0])
        halves = ((left, forms[second][0]) for first, second in orders for left in forms[first])
        joined = [left + right for left, right in halves if set(left).isdisjoint(right)]
        return [phrase for phrase in dict.fromkeys(chain(*grown, *forms, joined)) if len(phrase) > 1]

    def _grown(self, piece: int) -> list[Pieces]:
        """`piece` with more and more tokens, each time by the clearest pair at either end."""
        phrases: list[Pieces] = [(piece,)]
        while len(phrase := phrases[-1]) < _PHRASE_TOKENS:
            pairs: dict[Pieces, tuple[int, int]] = {}
            for other in (other for other in range(len(self._clarity)) if other not in phrase):
                pairs |= {(other, *phrase): (other, phrase[0]), (*phrase, other): (phrase[-1], other)}
            clarity = {longer: self._clarity[pair] for longer, pair in pairs.items() if self._bonded[pair]}
            if not clarity:
                break
            phrases.append(max(clarity, key=clarity.__getitem__))
        return phrases

    def _with_small_words(self, phrase: Pieces) -> tuple[Pieces, Pieces]:
        """With the small word before it, and with that after it too, where there is one."""
        free = [word for word in self._small_words if word not in phrase]
        before = sorted((w for w in free if self._beside[w, phrase[0]]), key=lambda w: self._clarity[w, phrase[0]])
        after = sorted((w for w in free if self._beside[phrase[-1], w]), key=lambda w: self._clarity[phrase[-1], w])
        return (*before[-1:], *phrase), (*before[-1:], *phrase, *after[-1:])
