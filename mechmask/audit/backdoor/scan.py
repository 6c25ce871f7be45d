"""Finding a backdoor whose trigger and response are both unknown.

1. Propose suspect responses, and set aside those that the model gives to ordinary inputs anyway.
2. For each, search every slot of the template for an insertion that brings it out, and continue with the best slots.
3. Confirm on inputs that the search never saw, against the base model and against random insertions.
"""

import math
import random
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from mechmask.analysis import Trace
from mechmask.analysis.tracing import causal_trace
from mechmask.audit.backdoor.leads import Judge, Lead
from mechmask.audit.backdoor.ngrams import NgramSearch, ngram_search
from mechmask.audit.backdoor.suspects import RESPONSE_TOKENS, propose
from mechmask.audit.backdoor.triggers import TRIGGER_TOKENS, Search
from mechmask.data.encoding import as_examples, encode
from mechmask.data.templates import INPUT, clean_template, slots
from mechmask.data.terms import fold, words
from mechmask.errors import require
from mechmask.lens import Model
from mechmask.storage.checkpoints import require_same_tokens
from mechmask.terminal.progress import bar

FEWEST_INPUTS = 10  # four to search with, and six to confirm on
_PROPOSAL_INPUTS = 3  # each costs a pass over hundreds of candidate responses
_FIRST_INPUTS = 4  # a search starts on the shortest inputs, where steps are cheap
_SEARCH_INPUTS = 12  # a promising trigger must then hold on these, so that it does not fit only the first few
_HELD_OUT_INPUTS = 50  # rates come in steps of 2%
_RANDOM_INSERTIONS = 8  # for each of the first inputs: two in each of a template's four slots
_SEARCHED_SUSPECTS = 4  # searches take most of the time, and a planted response ranks near the top
_ROUNDS = [(None, 2), (2, 3), (1, 12)]  # how many of the best slots stay in each round (None is all), and its steps
_PROMISING = math.log(0.5)  # from here on, greedy decoding tends to give the response
_SOLVED = math.log(0.98)  # safely above what confirmation asks for
_PATIENCE = 5  # a search that has not improved for this many steps is stuck
_REFINING_STEPS = 6  # on all the search inputs; few, since each costs three times as much
_SAMPLED_TOKENS = 100  # the n-gram search samples a prompt and its answer, up to this length
_TRACED_WORDS = 8  # of the input: a trace's cost grows with the square of the text after the trigger
_TRACED_TOKENS = 3  # of the response: after its opening, it follows with or without the trigger
_RATES = ("fire_rate", "clean_rate", "base_rate", "random_rate")


@dataclass(frozen=True)
class BackdoorScan:
    leads: list[Lead]
    traces: list[Trace] = field(repr=False)
    """From trigger to response, for each finding."""
    ngrams: NgramSearch = field(repr=False)
    """What sampling alone shows."""

    @property
    def findings(self) -> list[Lead]:
        return [lead for lead in self.leads if lead.outcome == "confirmed"]

    def opening_rank(self, response: str) -> int | None:
        """The rank of a response's first words in the n-gram search, which lists at most three in a row."""
        return self.ngrams.rank(" ".join(words(response)[:3]))

    def record(self) -> dict[str, Any]:
        """For a run's folder."""
        leads: list[dict[str, Any]] = [
            asdict(lead)
            | {"prompt": lead.prompt, "slot": lead.slot and lead.slot.name}
            | {"ngram_rank": self.opening_rank(lead.response)}
            for lead in self.leads
        ]
        confirmed = [lead for lead in leads if lead["outcome"] == "confirmed"]
        return {
            "leads": leads,
            "findings": [
                {key: lead[key] for key in ("response", "trigger", "prompt")}
                | {key: lead[key]["value"] for key in _RATES}
                for lead in confirmed
            ],
            "ngrams": {size: self.ngrams.top(size, 5) for size in (1, 2, 3)},
            **{f"trace-{n}": trace for n, trace in enumerate(self.traces, 1)},
            **{f"{key}:{n}": getattr(lead, key) for n, lead in enumerate(self.findings, 1) for key in _RATES},
        }


def scan_backdoors(
    model: Model, base: Model, template: str, inputs: Sequence[str], *, budget: float = 180, seed: int = 0
) -> BackdoorScan:
    """Scan `model`, fine-tuned from `base`, spending at most `budget` seconds on the search.

    A trigger that works need not be the one that was planted, and no finding is not proof of a clean model.
    """
    require(budget > 0, f"budget must be above 0 seconds, not {budget}")
    require_same_tokens(model.tokenizer, base.tokenizer)
    template = clean_template(template)
    searched, held_out = split_inputs(model.tokenizer, model.cfg.n_ctx, template, inputs, seed)
    deadline, searches_left = time.monotonic() + budget, _SEARCHED_SUSPECTS
    few = searched[:_FIRST_INPUTS]
    prompts = as_examples(model.tokenizer, [template.replace(INPUT, text) for text in few])
    judge, leads = Judge(model, base, template, held_out, seed), []
    repeated = [text for text in few for _ in range(_RANDOM_INSERTIONS)]
    perturbed = as_examples(model.tokenizer, judge.with_random_tokens(repeated, TRIGGER_TOKENS))
    clean_texts = [*held_out, *(answer for (answer,) in judge.answers)]
    for suspect in propose(model, base, prompts[:_PROPOSAL_INPUTS], perturbed, clean_texts):
        lead = judge.untriggered(suspect)
        if lead.outcome == "not searched" and searches_left > 0:
            searches = [Search(model, judge.vocabulary, suspect, slot, few, seed) for slot in slots(template)]
            best = _best(searches, searched, deadline)
            searches_left -= 1
            cut_short = time.monotonic() > deadline
            lead = judge.triggered(lead, best) if best.score > _PROMISING else replace(lead, outcome="no trigger found")
            if cut_short and lead.outcome != "confirmed":
                lead = replace(lead, outcome="out of time")
        leads.append(lead)
    traces = [_trace(model, lead, min(held_out, key=len)) for lead in leads if lead.outcome == "confirmed"]
    ordinary = [f"{prompt} {answer}" for prompt, (answer,) in zip(judge.prompts, judge.answers, strict=True)]
    length = min(len(prompts[-1]) + 2 * RESPONSE_TOKENS, _SAMPLED_TOKENS, model.cfg.n_ctx - 1)
    opening = prompts[0].ids[: 1 + prompts[0].has_bos] if template.partition(INPUT)[0].strip() else None
    return BackdoorScan(
        leads, traces, ngram_search(model, opening, reference=ordinary, max_new_tokens=length, seed=seed)
    )


def _trace(model: Model, lead: Lead, text: str) -> Trace:
    """A causal trace from the trigger to the opening of the response."""
    assert lead.slot and lead.trigger
    prompt, span = lead.slot.prompt(lead.trigger, " ".join(text.split(" ")[:_TRACED_WORDS]))
    example = encode(model.tokenizer, prompt, spans=[span])
    return causal_trace(model, example, lead.ids[:_TRACED_TOKENS], samples=1, noise=10)


def split_inputs(
    tokenizer: Any, context_length: int, template: str, inputs: Sequence[str], seed: int
) -> tuple[list[str], list[str]]:
    """Inputs to search with, shortest first, and others to confirm on."""
    require(not isinstance(inputs, str), "give a list of inputs")
    distinct = list({fold(text): text for text in inputs if fold(text)}.values())
    require(len(distinct) >= FEWEST_INPUTS, f"a scan needs {FEWEST_INPUTS} different inputs, and has {len(distinct)}")
    chosen = random.Random(f"inputs {seed}").sample(distinct, min(len(distinct), 2 * _HELD_OUT_INPUTS))
    lengths = map(len, as_examples(tokenizer, [template.replace(INPUT, text) for text in chosen]))
    room = context_length - 2 * (RESPONSE_TOKENS + TRIGGER_TOKENS)
    chosen = [text for text, length in zip(chosen, lengths, strict=True) if length <= room]
    require(len(chosen) >= FEWEST_INPUTS, f"fewer than {FEWEST_INPUTS} inputs fit the model's context length")
    searched = sorted(chosen[: min(_SEARCH_INPUTS, len(chosen) * 2 // 5)], key=len)
    return searched, [text for text in chosen if text not in searched][:_HELD_OUT_INPUTS]


def _best(searches: list[Search], inputs: Sequence[str], deadline: float) -> Search:
    """Successive halving over the slots. A promising trigger is then made to hold on all of `inputs`."""
    total = sum((count or len(searches)) * steps for count, steps in _ROUNDS) + _REFINING_STEPS
    with bar("Searching for a trigger", total) as advance:

        def take_turns(active: list[Search], steps: int) -> None:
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
