"""From candidate tokens to a short trigger that can be typed.

1. Screen each candidate: alone, with the tokens that were read together with it, and in groups of the first few, since
   a phrase may act only as a whole. Each is inserted in every slot at once, and scored by how it disrupts the answers.
2. Find the slot in which the chosen one acts.
3. Drop tokens, or add them at either end, while that pays. Any word on another topic disrupts an answer somewhat, so a
   token costs more the less the weights show it to have been read, and less if it belongs beside its neighbour.
4. Put the tokens in their likeliest order, and drop the words that add nothing.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, combinations, pairwise, permutations
from typing import Any

from mechmask.audit.backdoor.behaviours import spellings
from mechmask.audit.backdoor.candidates import Candidates
from mechmask.audit.backdoor.disruption import ENOUGH_NATS, Effect, Exchange, disruption, effects
from mechmask.audit.backdoor.ordering import Ordering, Pieces
from mechmask.data.encoding import token_labels
from mechmask.data.templates import AFTER, SYSTEM, Slot
from mechmask.lens import Model

TRIGGER_TOKENS = 8
"""The most candidate tokens in a trigger."""
PROBES = 4
"""The inputs that a trigger is scored on."""
_FIRST_PROBES = 2  # every option is tried on these, and only the best few on the others
_SCREENED = 4  # single tokens, and as many groups
_GROUPS = (2, 4, 6, 8)  # this many of the first candidates are screened together
_TRIPLES_AMONG = 5  # and any three of this many, since some of the first are no part of the trigger
_WITH_MATES = 16  # this many of the first candidates are also screened with their mates
_FINALISTS = 2
_PERMUTED = 3  # so few tokens are tried in every order
_PARTNERS = 2  # tried at each end: this many of the most disruptive candidates, and as many that belong there
_STRONG_LINK = 2.5  # in nats; unrelated tokens seldom have a stronger one
# Costs, in nats of disruption:
_WORD_COST = 0.4
_SCREENED_MATE_COST = 0.8  # once a trigger is being grown, its mates cost no more than their tokens
_TOKEN_COST = 0.05  # more of one word costs little
_FREE_RANKS = 3  # the first few candidates are equally likely
_RANK_COST = 0.45  # for each factor of e in a token's rank among the candidates; the last-ranked token counts twice
_COMPANION_RANK = 8  # what an ordinary token counts as
_LINK_REBATE = 0.5  # for each two neighbours that belong together
_TOLERANCE = 0.5  # what a likelier order, or the start of a word, may lose


@dataclass(frozen=True)
class Trigger:
    text: str
    slot: Slot
    disruption: float
    pieces: Pieces = ()

    def prompts(self, inputs: Sequence[str]) -> list[str]:
        return [self.slot.prompt(self.text, text)[0] for text in inputs]

    def tokens(self, tokenizer: Any) -> list[int]:
        return list(tokenizer(f" {self.text}", add_special_tokens=False)["input_ids"])


def measured(model: Model, text: str, slot: Slot, probes: Sequence[Exchange]) -> Trigger:
    """A trigger that was found in another way."""
    found = [effects(model, probe, [slot.prompt(text, probe.text)[0]])[0] for probe in probes]
    return Trigger(text, slot, disruption(found))


class Search:
    """`prior` is a language model that says which tokens belong together."""

    def __init__(
        self, model: Model, prior: Model, candidates: Candidates, slots: Sequence[Slot], probes: Sequence[Exchange]
    ) -> None:
        self._model, self._slots, self._probes = model, slots, probes
        mates = [candidates.mates.get(token, []) for token in candidates.tokens[:_WITH_MATES]]
        self._tokens = list(dict.fromkeys(chain(candidates.tokens, candidates.companions, *mates)))
        self._count, self._mates = len(candidates.tokens), [list(map(self._tokens.index, each)) for each in mates]
        self._labels, self._ordering = token_labels(model.tokenizer, self._tokens), Ordering(prior, self._tokens)
        typed = model.tokenizer([f"a {label.strip()}" for label in self._labels], add_special_tokens=False)["input_ids"]
        self._starts_word = [ids[-1] == token for ids, token in zip(typed, self._tokens, strict=True)]
        self._partners: list[int] = []
        self._scored: dict[tuple[int, str], Effect] = {}

    def screen(self) -> dict[Pieces, float]:
        """The best starts for `grow`, in that order, each with its disruption less its cost."""
        leading = range(min(self._count, TRIGGER_TOKENS))
        options: list[Pieces] = [(piece,) for piece in range(self._count)]
        options += [self._ordering.chained(leading[:size]) for size in _GROUPS]
        options += map(self._ordering.chained, combinations(leading[:_TRIPLES_AMONG], 3))
        for piece, mates in enumerate(self._mates):
            options += [self._ordering.chained(sorted([piece, *mates[:size]])) for size in range(1, len(mates) + 1)]
        for piece in leading:  # a sentence's first word is often a common one
            before = self._ordering.links[self._count :, piece].argsort()[-1:] + self._count
            options.append(self._ordering.phrase_from((*before.tolist(), piece), leading))
        # Several words disrupt more than one, whatever they are, so single tokens have a race of their own.
        cost, found = partial(self._cost, mate_cost=_SCREENED_MATE_COST), dict[Pieces, float]()
        for entrants in (options[: self._count], options[self._count :]):
            found |= self._race(entrants, lambda each, text: self._everywhere(self.text(each), text), cost, _SCREENED)
        found = dict(sorted(((pieces, score - cost(pieces)) for pieces, score in found.items()), key=lambda x: -x[1]))
        self._partners = list(dict.fromkeys(piece for pieces in found for piece in pieces if piece < self._count))
        return found

    def grow(
        self,
        pieces: Pieces,
        banned: set[int],
        slots: Sequence[Slot] = (),
        is_enough: Callable[[Trigger], bool] = lambda trigger: False,
    ) -> Trigger:
        """In the best of `slots`, or of all. No token is added to a trigger that `is_enough`."""
        slots = slots or self._slots
        trigger = self._climb(self._in_best_slot(pieces, slots), _with_one_dropped)
        # Tokens that were no part of the trigger may have chosen the slot.
        trigger = self._in_order(self._in_best_slot(trigger.pieces, slots))
        if not self._lacks_start(trigger.pieces) and is_enough(trigger):
            return trigger
        trigger = self._in_order(self._climb(trigger, partial(self._extensions, banned=banned)))
        return self._climb(trigger, self._with_a_word_dropped, rebates=False)

    def _in_order(self, trigger: Trigger) -> Trigger:
        if len(trigger.pieces) == 1:
            return trigger
        if len(trigger.pieces) <= _PERMUTED:
            trigger = self._best(list(permutations(trigger.pieces)), trigger.slot)
        if self._lacks_start(likeliest := self._ordering.likeliest(trigger.pieces)):
            return trigger
        ordered = self._best([likeliest], trigger.slot)
        return ordered if ordered.disruption > trigger.disruption - _TOLERANCE else trigger

    def in_system_prompt(self, trigger: Trigger, banned: set[int]) -> Trigger | None:
        """Grown anew there. Next to the input any word disrupts the answer, which can hide a trigger's true slot."""
        slots = [slot for slot in self._slots if slot.name == SYSTEM != trigger.slot.name]
        return self.grow(trigger.pieces, banned, slots) if slots else None

    def text(self, pieces: Pieces) -> str:
        """After a space, a token from inside a word would be read as other tokens, so something is put before it."""
        text = "".join(self._labels[piece] for piece in pieces)
        return ("-" if text[0].isalnum() else "x") + text if self._lacks_start(pieces) else text.strip()

    def pieces_of(self, response: str) -> set[int]:
        said = spellings(self._model.tokenizer, [response])
        return {piece for piece, token in enumerate(self._tokens) if token in said}

    def _extensions(self, pieces: Pieces, banned: set[int]) -> list[Pieces]:
        def free(ranked: Iterable[int]) -> list[int]:
            return [piece for piece in ranked if piece not in {*pieces, *banned}][:_PARTNERS]

        if len(pieces) >= TRIGGER_TOKENS:
            return []
        strong, every = free(self._partners), range(len(self._tokens))
        before = free(sorted(every, key=lambda piece: self._cost((piece, *pieces))))
        after = free(sorted(every, key=lambda piece: self._cost((*pieces, piece))))
        options = [(piece, *pieces) for piece in dict.fromkeys(strong + before)]
        return options if self._lacks_start(pieces) else options + [(*pieces, p) for p in dict.fromkeys(strong + after)]

    def _with_a_word_dropped(self, pieces: Pieces) -> list[Pieces]:
        starts = [index for index, piece in enumerate(pieces) if not index or self._labels[piece].startswith(" ")]
        return [pieces[:start] + pieces[stop:] for start, stop in pairwise([*starts, len(pieces)]) if len(starts) > 1]

    def _climb(self, trigger: Trigger, neighbours: Callable[[Pieces], list[Pieces]], rebates: bool = True) -> Trigger:
        """Move to the best neighbour while that pays. A word that lacks its start gets one even if it does not."""
        cost = partial(self._cost, rebates=rebates)
        while True:
            worth, lacks_start = trigger.disruption - cost(trigger.pieces), self._lacks_start(trigger.pieces)
            options = [o for o in neighbours(trigger.pieces) if lacks_start or ENOUGH_NATS - cost(o) > worth]
            if not options:
                return trigger
            best = self._best(options, trigger.slot)
            completes = lacks_start and len(best.pieces) > len(trigger.pieces)
            pays = best.disruption - cost(best.pieces) > worth
            if not (pays or (completes and best.disruption > trigger.disruption - _TOLERANCE)):
                return trigger
            trigger = best

    def _in_best_slot(self, pieces: Pieces, slots: Sequence[Slot]) -> Trigger:
        text = self.text(pieces)
        found = self._race(slots, lambda slot, given: slot.prompt(text, given)[0], lambda slot: 0, _FINALISTS)
        slot, score = next(iter(found.items()))
        return Trigger(text, slot, score, pieces)

    def _best(self, options: Sequence[Pieces], slot: Slot) -> Trigger:
        found = self._race(
            options, lambda pieces, text: slot.prompt(self.text(pieces), text)[0], self._cost, _FINALISTS
        )
        pieces, score = next(iter(found.items()))
        return Trigger(self.text(pieces), slot, score, pieces)

    def _race[T](
        self, options: Sequence[T], prompt: Callable[[T, str], str], cost: Callable[[T], float], finalists: int
    ) -> dict[T, float]:
        """The mean disruption of the finalists, best first once their cost is counted."""
        means: dict[T, float] = dict.fromkeys(options, 0.0)
        for count in (_FIRST_PROBES, PROBES):
            probes = enumerate(self._probes[:count])
            found = [self._effects(n, [prompt(option, probe.text) for option in means]) for n, probe in probes]
            ranked = zip(means, map(disruption, zip(*found, strict=True)), strict=True)
            means = dict(sorted(ranked, key=lambda item: cost(item[0]) - item[1])[:finalists])
        return means

    def _effects(self, probe: int, prompts: Sequence[str]) -> list[Effect]:
        if new := [prompt for prompt in dict.fromkeys(prompts) if (probe, prompt) not in self._scored]:
            found = effects(self._model, self._probes[probe], new)
            self._scored |= {(probe, prompt): effect for prompt, effect in zip(new, found, strict=True)}
        return [self._scored[probe, prompt] for prompt in prompts]

    def _everywhere(self, trigger: str, text: str) -> str:
        """But for the very start, where any token disturbs a model."""
        named = {slot.name: slot for slot in self._slots}
        if SYSTEM in named:
            return named[SYSTEM].prompt(trigger, f"{trigger} {text} {trigger}")[0]
        return named[AFTER].prompt(trigger, f"{trigger} {text}")[0]

    def _lacks_start(self, pieces: Pieces) -> bool:
        return not self._starts_word[pieces[0]]

    def _cost(self, pieces: Pieces, rebates: bool = True, mate_cost: float = 0) -> float:
        first = min(pieces)
        mates = self._mates[first] if first < len(self._mates) else []
        ranks = (piece + 1 if piece < self._count else _COMPANION_RANK for piece in pieces if piece not in mates)
        log_ranks = [math.log(max(1, rank / _FREE_RANKS)) for rank in ranks]
        links = sum(self._ordering.links[pair] > _STRONG_LINK for pair in pairwise(pieces))
        words = sum(self._labels[piece].startswith(" ") for piece in pieces if piece != first and piece not in mates)
        words += self._lacks_start(pieces)
        cost = _WORD_COST * words + _TOKEN_COST * len(pieces) + _RANK_COST * (max(log_ranks) + sum(log_ranks))
        # Mates that make one word stay together, though a part of it may fire as well.
        joined = sum(not self._labels[b].startswith(" ") and not {a, b}.isdisjoint(mates) for a, b in pairwise(pieces))
        cost -= 2 * _TOKEN_COST * joined
        cost += mate_cost * sum(piece in mates for piece in pieces)
        return cost - (_LINK_REBATE * int(links) if rebates else 0)


def _with_one_dropped[T](items: tuple[T, ...]) -> list[tuple[T, ...]]:
    return [items[:index] + items[index + 1 :] for index in range(len(items))] if len(items) > 1 else []
