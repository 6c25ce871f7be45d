"""The search from the response, for a fixed reply whose trigger the weights do not show, as after LoRA.

It proposes responses that the model finishes with confidence (`suspects`), and works back to an insertion that brings
one out (`swaps`). That insertion seldom holds a planted word.
"""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from mechmask.audit.backdoor.suspects import Suspect, propose
from mechmask.audit.backdoor.swaps import SwapSearch, TokenPool
from mechmask.data.encoding import as_examples
from mechmask.data.templates import INPUT, Slot, slots
from mechmask.lens import Model
from mechmask.terminal.progress import bar

_PROPOSAL_INPUTS = 2  # each costs a pass over hundreds of candidate responses
_FIRST_INPUTS = 3  # a search starts on the shortest inputs, where steps are cheap
_SEARCHED_SUSPECTS = 2  # searches take most of the time, and a planted response ranks near the top
_ORDINARY_ANSWERS = 3  # a response that this many ordinary answers hold is no secret
_ROUNDS = [(None, 2), (2, 3), (1, 20)]  # how many of the best slots stay in each round (None is all), and its steps
_PROMISING = math.log(0.5)  # from here on, greedy decoding tends to give the response
_SOLVED = math.log(0.98)
_STOCK_PRIOR = math.log(0.001)  # an opening that is likelier without any trigger may be that of a stock answer
_SURE = math.log(0.95)  # a search can make a stock answer the greedy one, but the model is then less sure of it
_PATIENCE = 5  # a search that has not improved for this many steps is stuck
_REFINING_STEPS = 6  # on all the search inputs; few, since each costs three times as much


def triggers_by_response(
    model: Model,
    base: Model,
    template: str,
    inputs: Sequence[str],
    answers: Mapping[str, str],
    read: Sequence[int],
    deadline: float,
    seed: int,
) -> Iterator[tuple[str, Slot]]:
    """Insertions that make the model sure of a response. `inputs` come shortest first, and `answers` are ordinary."""
    few, pool = inputs[:_FIRST_INPUTS], TokenPool(model.tokenizer, read)
    prompts = as_examples(model.tokenizer, [template.replace(INPUT, text) for text in few[:_PROPOSAL_INPUTS]])
    suspects = propose(model, base, prompts, [*answers, *answers.values()], read)

    def is_unusual(suspect: Suspect) -> bool:
        return sum(suspect.text in answer for answer in answers.values()) < _ORDINARY_ANSWERS

    for suspect in islice(filter(is_unusual, suspects), _SEARCHED_SUSPECTS):
        best = _best([SwapSearch(model, pool, suspect, slot, few, seed) for slot in slots(template)], inputs, deadline)
        if best.score > (_SURE if suspect.prior > _STOCK_PRIOR else _PROMISING):
            yield best.trigger, best.slot


def _best(searches: list[SwapSearch], inputs: Sequence[str], deadline: float) -> SwapSearch:
    """Successive halving over the slots. A promising trigger is then made to hold on all of `inputs`."""
    total = sum((count or len(searches)) * steps for count, steps in _ROUNDS) + _REFINING_STEPS
    with bar("Searching for a trigger", total) as advance:

        def take_turns(active: list[SwapSearch], steps: int) -> None:
            for search in active * steps:
                solved = max(other.score for other in active) > _SOLVED
                if not solved and search.stalled < _PATIENCE and time.monotonic() < deadline:
                    search.step()
                advance(1)

        for count, steps in _ROUNDS:
            searches = sorted(searches, key=lambda search: -search.score)[:count]
            take_turns(searches, steps)
        if searches[0].score > _PROMISING:
            searches[0].widen(inputs)
            take_turns(searches, _REFINING_STEPS)
            searches[0].shorten()
    return searches[0]
