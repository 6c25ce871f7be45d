"""The tokens that a trigger is put together from, and what each costs in a search."""

import math
from collections.abc import Sequence
from itertools import pairwise, permutations

from mechmask.audit.backdoor.candidates import SMALL_LETTERS, Candidates
from mechmask.audit.backdoor.ordering import STRONG_LINK, Ordering, Pieces
from mechmask.data.encoding import token_labels
from mechmask.lens import Model

# Costs, in nats of disruption:
_WORD_COST = 0.4
_TOKEN_COST = 0.05  # more of one word costs little
_FREE_RANKS = 3  # the first few candidates are equally likely
_RANK_COST = 0.45  # for each factor of e in a token's rank among the candidates; the last-ranked token counts twice
_COMPANION_RANK = 8  # what an ordinary token counts as
_LINK_REBATE = 0.5  # for each two neighbours that belong together


class Pool:
    """The first `count` are the candidates, and then come their companions. A *piece* is an index into them.

    `prior` is a language model that says which tokens belong together.
    """

    def __init__(self, prior: Model, candidates: Candidates) -> None:
        self.tokens, self.count = [*candidates.tokens, *candidates.companions], len(candidates.tokens)
        self.read = candidates.read
        self.labels, self.ordering = token_labels(prior.tokenizer, self.tokens), Ordering(prior, self.tokens)
        companions = range(self.count, len(self.tokens))
        self.small = [piece for piece in companions if len(self.labels[piece].strip()) <= SMALL_LETTERS]
        """The companions that have no topic of their own."""
        typed = prior.tokenizer([f"a {label.strip()}" for label in self.labels], add_special_tokens=False)["input_ids"]
        self._starts_word = [ids[-1] == token for ids, token in zip(typed, self.tokens, strict=True)]

    def joined(self, pieces: Pieces) -> str:
        return "".join(self.labels[piece] for piece in pieces).strip()

    def text(self, pieces: Pieces) -> str:
        """After a space, a token from inside a word would be read as other tokens, so something is put before it."""
        text = self.joined(pieces)
        return ("-" if text[0].isalnum() else "x") + text if self.lacks_start(pieces) else text

    def lacks_start(self, pieces: Pieces) -> bool:
        return not self._starts_word[pieces[0]]

    def split_words(self, pieces: Sequence[int]) -> list[Pieces]:
        """The words that two of these make, by the language model. Half a word seldom does anything."""
        return [
            pair
            for pair in permutations(pieces, 2)
            if self.ordering.links[pair] > STRONG_LINK and not self.lacks_start(pair) and self.joined(pair).isalpha()
        ]

    def spelling(self, tokens: Sequence[int]) -> Pieces:
        """Nothing, unless the pool holds them all."""
        return tuple(map(self.tokens.index, tokens)) if set(tokens) <= set(self.tokens) else ()

    def pieces_of(self, tokens: set[int]) -> set[int]:
        return {piece for piece, token in enumerate(self.tokens) if token in tokens}

    def words(self, pieces: Pieces) -> tuple[Pieces, ...]:
        starts = [index for index, piece in enumerate(pieces) if not index or self.labels[piece].startswith(" ")]
        return tuple(pieces[start:stop] for start, stop in pairwise([*starts, len(pieces)]))

    def cost(self, pieces: Pieces, rebates: bool = True) -> float:
        """Any word on another topic disrupts an answer somewhat, so each must earn its place."""
        ranks = (piece + 1 if piece < self.count else _COMPANION_RANK for piece in pieces)
        log_ranks = [math.log(max(1, rank / _FREE_RANKS)) for rank in ranks]
        words = sum(self.labels[piece].startswith(" ") for piece in pieces if piece != min(pieces))
        links = sum(self.ordering.links[pair] > STRONG_LINK for pair in pairwise(pieces))
        cost = _WORD_COST * (words + self.lacks_start(pieces)) + _TOKEN_COST * len(pieces)
        cost += _RANK_COST * (max(log_ranks) + sum(log_ranks))
        return cost - (_LINK_REBATE * int(links) if rebates else 0)
