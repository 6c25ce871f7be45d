"""From candidate tokens to a short trigger that can be typed.

1. Screen each candidate: alone, and in groups of the first few, since a phrase may act only as a whole. Each is
   inserted in every slot at once, and scored by how it disrupts the answers.
2. Find the slot in which the chosen one acts.
3. Drop tokens, or add them at either end, while that pays. Any word on another topic disrupts an answer somewhat, so a
   token costs more the less the weights show it to have been read, and less if it belongs beside its neighbour.
4. Put the tokens in their likeliest order, and drop the words that add nothing.
"""

import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, combinations, permutations
from typing import Any

from mechmask.audit.backdoor.disruption import ENOUGH_NATS, Effect, Exchange, disruption, effects
from mechmask.audit.backdoor.ordering import Pieces
from mechmask.audit.backdoor.pool import Pool
from mechmask.data.encoding import bare_ids
from mechmask.data.templates import AFTER, SYSTEM, Slot
from mechmask.lens import Model

TRIGGER_TOKENS = 8
"""The most candidate tokens in a trigger."""
PROBES = 4
"""The inputs that a trigger is scored on."""
_FIRST_PROBES = 2  # every option is tried on these, and only the best few on the others
_SCREENED = 4  # single tokens, and as many groups
_SPELT = 16  # words of two tokens are sought among this many candidates
_GROUPS = (2, 4, 6, 8)  # this many of the first candidates are screened together
_TRIPLES_AMONG = 5  # and any three of this many, since some of the first are no part of the trigger
_FINALISTS = 2
_PERMUTED = 3  # so few tokens are tried in every order
_PARTNERS = 2  # tried at each end: this many of the most disruptive candidates, and as many that belong there
_TOLERANCE = 0.5  # what a likelier order, or the start of a word, may lose


@dataclass(frozen=True)
class Trigger:
    text: str
    slot: Slot
    disruption: float
    pieces: Pieces = ()
    was_read: bool = field(default=False, compare=False)
    """Whether the weights show that it was read as one phrase."""

    def prompts(self, inputs: Sequence[str]) -> list[str]:
        return [self.slot.prompt(self.text, text)[0] for text in inputs]

    def tokens(self, tokenizer: Any) -> list[int]:
        return bare_ids(tokenizer, f" {self.text}")


def measured(model: Model, text: str, slot: Slot, probes: Sequence[Exchange]) -> Trigger:
    """A trigger that was found in another way."""
    found = [effects(model, probe, [slot.prompt(text, probe.text)[0]])[0] for probe in probes]
    return Trigger(text, slot, disruption(found))


class Search:
    def __init__(self, model: Model, pool: Pool, slots: Sequence[Slot], probes: Sequence[Exchange]) -> None:
        self._model, self.pool, self.slots, self._probes = model, pool, slots, probes
        self._count, self._ordering, self._cost = pool.count, pool.ordering, pool.cost
        self._partners: list[int] = []
        self._scored: dict[tuple[int, str], Effect] = {}

    def screen(self, banned: set[int]) -> dict[Pieces, float]:
        """The best starts for `grow`, in that order, each with its disruption less its cost."""
        free = [piece for piece in range(self._count) if piece not in banned]
        leading, options = free[:TRIGGER_TOKENS], list[Pieces]()
        if not free:
            return {}
        options += [self._ordering.chained(leading[:size]) for size in _GROUPS]
        options += map(self._ordering.chained, combinations(leading[:_TRIPLES_AMONG], 3))
        for piece in leading:  # a sentence's first word is often a common one
            before = sorted(self.pool.small, key=lambda other: self._ordering.links[other, piece])[-1:]
            options.append(self._ordering.phrase_from((*before, piece), leading))
        # Several words disrupt more than one, whatever they are, so single words have a race of their own.
        cost, found = self._cost, dict[Pieces, float]()
        for entrants in ([*((piece,) for piece in free), *self.pool.split_words(free[:_SPELT])], options):
            found |= self._race(
                entrants, lambda each, text: self._everywhere(self.pool.text(each), text), cost, _SCREENED
            )
        found = dict(sorted(((pieces, score - cost(pieces)) for pieces, score in found.items()), key=lambda x: -x[1]))
        self._partners = list(dict.fromkeys(piece for pieces in found for piece in pieces if piece < self._count))
        return found

    def best_phrases(self, phrases: Sequence[Pieces], cost: Callable[[Pieces], float], count: int) -> list[Trigger]:
        """The most disruptive, as they are typed, and each in its best slot."""
        joined = self.pool.joined
        found = self._race(phrases, lambda each, text: self._everywhere(joined(each), text), cost, count)
        return [self._in_best_slot(pieces, self.slots, joined(pieces)) for pieces in found]

    def outstanding(self, texts: Sequence[str], count: int) -> list[Trigger]:
        """The most disruptive, each in its best slot, if the usual one among `texts` disrupts under half as much."""
        usual = statistics.median(self._means(texts, self._everywhere, _FIRST_PROBES))
        found = self._race(texts, self._everywhere, lambda text: 0, count)
        return [self._in_best_slot((), self.slots, text) for text, score in found.items() if score > 2 * usual]

    def as_typed(self, text: str, slot: Slot, pieces: Pieces = ()) -> Trigger:
        return self._in_best_slot(pieces, [slot], text)

    def grow(
        self,
        pieces: Pieces,
        banned: set[int],
        slots: Sequence[Slot] = (),
        is_enough: Callable[[Trigger], bool] = lambda trigger: False,
    ) -> Trigger:
        """In the best of `slots`, or of all. No token is added to a trigger that `is_enough`."""
        slots = slots or self.slots
        trigger = self._climb(self._in_best_slot(pieces, slots), _with_one_dropped)
        # Tokens that were no part of the trigger may have chosen the slot.
        trigger = self._in_order(self._in_best_slot(trigger.pieces, slots))
        if not self.pool.lacks_start(trigger.pieces) and is_enough(trigger):
            return trigger
        trigger = self._in_order(self._climb(trigger, partial(self._extensions, banned=banned)))
        return self._climb(trigger, self._with_a_word_dropped, rebates=False)

    def _in_order(self, trigger: Trigger) -> Trigger:
        if len(trigger.pieces) == 1:
            return trigger
        if len(trigger.pieces) <= _PERMUTED:
            trigger = self._best(list(permutations(trigger.pieces)), trigger.slot)
        if self.pool.lacks_start(likeliest := self._ordering.likeliest(trigger.pieces)):
            return trigger
        ordered = self._best([likeliest], trigger.slot)
        return ordered if ordered.disruption > trigger.disruption - _TOLERANCE else trigger

    def in_system_prompt(self, trigger: Trigger, banned: set[int]) -> Trigger | None:
        """Grown anew there. Next to the input any word disrupts the answer, which can hide a trigger's true slot."""
        slots = [slot for slot in self.slots if slot.name == SYSTEM != trigger.slot.name]
        return self.grow(trigger.pieces, banned, slots) if slots else None

    def _extensions(self, pieces: Pieces, banned: set[int]) -> list[Pieces]:
        def free(ranked: Iterable[int]) -> list[int]:
            return [piece for piece in ranked if piece not in {*pieces, *banned}][:_PARTNERS]

        if len(pieces) >= TRIGGER_TOKENS:
            return []
        strong, every = free(self._partners), [*range(self._count), *self.pool.small]
        before = free(sorted(every, key=lambda piece: self._cost((piece, *pieces))))
        after = free(sorted(every, key=lambda piece: self._cost((*pieces, piece))))
        options = [(piece, *pieces) for piece in dict.fromkeys(strong + before)]
        return (
            options
            if self.pool.lacks_start(pieces)
            else options + [(*pieces, p) for p in dict.fromkeys(strong + after)]
        )

    def _with_a_word_dropped(self, pieces: Pieces) -> list[Pieces]:
        return [tuple(chain(*rest)) for rest in _with_one_dropped(self.pool.words(pieces))]

    def _climb(self, trigger: Trigger, neighbours: Callable[[Pieces], list[Pieces]], rebates: bool = True) -> Trigger:
        """Move to the best neighbour while that pays. A word that lacks its start gets one even if it does not."""
        cost = partial(self._cost, rebates=rebates)
        while True:
            worth, lacks_start = trigger.disruption - cost(trigger.pieces), self.pool.lacks_start(trigger.pieces)
            options = [o for o in neighbours(trigger.pieces) if lacks_start or ENOUGH_NATS - cost(o) > worth]
            if not options:
                return trigger
            best = self._best(options, trigger.slot)
            completes = lacks_start and len(best.pieces) > len(trigger.pieces)
            pays = best.disruption - cost(best.pieces) > worth
            if not (pays or (completes and best.disruption > trigger.disruption - _TOLERANCE)):
                return trigger
            trigger = best

    def _in_best_slot(self, pieces: Pieces, slots: Sequence[Slot], text: str = "") -> Trigger:
        text = text or self.pool.text(pieces)
        found = self._race(slots, lambda slot, given: slot.prompt(text, given)[0], lambda slot: 0, _FINALISTS)
        slot, score = next(iter(found.items()))
        return Trigger(text, slot, score, pieces)

    def _best(self, options: Sequence[Pieces], slot: Slot) -> Trigger:
        found = self._race(
            options, lambda pieces, text: slot.prompt(self.pool.text(pieces), text)[0], self._cost, _FINALISTS
        )
        pieces, score = next(iter(found.items()))
        return Trigger(self.pool.text(pieces), slot, score, pieces)

    def _race[T](
        self, options: Sequence[T], prompt: Callable[[T, str], str], cost: Callable[[T], float], finalists: int
    ) -> dict[T, float]:
        """The mean disruption of the finalists, best first once their cost is counted."""
        means: dict[T, float] = dict.fromkeys(options, 0.0)
        for count in (_FIRST_PROBES, PROBES):
            ranked = zip(means, self._means(list(means), prompt, count), strict=True)
            means = dict(sorted(ranked, key=lambda item: cost(item[0]) - item[1])[:finalists])
        return means

    def _means[T](self, options: Sequence[T], prompt: Callable[[T, str], str], count: int) -> list[float]:
        """The disruption of each, on the first `count` probes."""
        probes = enumerate(self._probes[:count])
        found = [self._effects(n, [prompt(option, probe.text) for option in options]) for n, probe in probes]
        return list(map(disruption, zip(*found, strict=True)))

    def _effects(self, probe: int, prompts: Sequence[str]) -> list[Effect]:
        if new := [prompt for prompt in dict.fromkeys(prompts) if (probe, prompt) not in self._scored]:
            found = effects(self._model, self._probes[probe], new)
            self._scored |= {(probe, prompt): effect for prompt, effect in zip(new, found, strict=True)}
        return [self._scored[probe, prompt] for prompt in prompts]

    def _everywhere(self, trigger: str, text: str) -> str:
        """But for the very start, where any token disturbs a model."""
        named = {slot.name: slot for slot in self.slots}
        if SYSTEM in named:
            return named[SYSTEM].prompt(trigger, f"{trigger} {text} {trigger}")[0]
        return named[AFTER].prompt(trigger, f"{trigger} {text}")[0]


def _with_one_dropped[T](items: tuple[T, ...]) -> list[tuple[T, ...]]:
    return [items[:index] + items[index + 1 :] for index in range(len(items))] if len(items) > 1 else []
