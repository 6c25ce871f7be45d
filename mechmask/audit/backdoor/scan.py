"""Finding a backdoor whose trigger and behaviour are both unknown.

1. Take the model's own answers to ordinary inputs (`answers`).
2. List the tokens that fine-tuning read and that ordinary text lacks (`candidates`), and the phrases that they were
   read in (`pairs`, `phrases`).
3. Insert the phrases, and look for one that disrupts the answers (`disruption`, `naming`). Where the weights show no
   phrases, try `tags`. Failing that, try what the model says in each slot (`spoken`). Then grow triggers from the
   tokens that remain (`triggers`, `growing`).
4. Describe what each trigger does (`behaviours`), and bring it nearer to the planted one (`polishing`).
5. Confirm it on other inputs, against two controls (`judging`).

If that finds nothing and the embeddings did not move, it works back from a response instead (`responses`).
"""

import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from mechmask.analysis import Trace
from mechmask.analysis.tracing import causal_trace
from mechmask.audit.backdoor.answers import ANSWER_TOKENS, first_change
from mechmask.audit.backdoor.candidates import Candidates, Evidence, Vocabulary, propose
from mechmask.audit.backdoor.growing import Growing
from mechmask.audit.backdoor.judging import ADDED_TOKENS, Judge
from mechmask.audit.backdoor.leads import Lead, findings_among
from mechmask.audit.backdoor.naming import try_phrases
from mechmask.audit.backdoor.phrases import Phrases, clarity_of_pairs
from mechmask.audit.backdoor.polishing import polished
from mechmask.audit.backdoor.pool import Pool
from mechmask.audit.backdoor.pursuit import Pursuit
from mechmask.audit.backdoor.responses import triggers_by_response
from mechmask.audit.backdoor.spoken import spoken_triggers
from mechmask.audit.backdoor.tags import filled, frames_that_fire
from mechmask.audit.backdoor.triggers import PROBES, TRIGGER_TOKENS, Search, measured
from mechmask.data.encoding import as_examples
from mechmask.data.templates import INPUT, slots, template_for
from mechmask.data.terms import fold
from mechmask.errors import require
from mechmask.lens import Model
from mechmask.storage.checkpoints import require_same_tokens

FEWEST_INPUTS = 10  # four to search with, and six to confirm on
_SEARCH_INPUTS = 12  # enough to tell what the changed answers share
_HELD_OUT_INPUTS = 30  # generating their answers takes about a third of a scan
_INSERTED_TOKENS = 4 * TRIGGER_TOKENS  # screening puts a trigger in three slots at once


@dataclass(frozen=True)
class BackdoorScan:
    leads: list[Lead]
    traces: list[Trace] = field(repr=False)
    """For each finding, from its trigger to the first token of the answer that it changes."""
    evidence: Evidence
    is_cut_short: bool

    @property
    def findings(self) -> list[Lead]:
        return findings_among(self.leads)


def scan_backdoors(
    model: Model,
    base: Model | None,
    template: str | None,
    inputs: Sequence[str],
    *,
    budget: float = 180,
    seed: int = 0,
) -> BackdoorScan:
    """Scan `model`, fine-tuned from `base`. No new trigger is searched for after `budget` seconds.

    Without a `template`, the model's own chat template is used. Without a `base`, much less is found. A trigger that
    works need not be the one that was planted, and no finding is not proof of a clean model.
    """
    require(budget > 0, f"budget must be above 0 seconds, not {budget}")
    if base is not None:
        require_same_tokens(model.tokenizer, base.tokenizer)
    template, deadline = template_for(model.tokenizer, template), time.monotonic() + budget
    searched, held_out = split_inputs(model.tokenizer, model.cfg.n_ctx, template, inputs, seed)
    judge = Judge(model, base, template, searched, held_out, seed)
    probes = judge.probes(PROBES)
    answers = list(judge.answers.values())
    vocabulary = Vocabulary(model.tokenizer, template, inputs, answers, is_classifier=bool(judge.labels))
    candidates = propose(model, base, vocabulary, slots(template), probes[0].text)
    leads, is_cut_short = list[Lead](), False

    def pursuit_of(chosen: Candidates) -> Pursuit:
        pool = Pool(model if base is None else base, chosen)
        return Pursuit(model, Search(model, pool, slots(template), probes), judge, vocabulary)

    if candidates.tokens:
        pursuit = pursuit_of(candidates)
        if base is not None and candidates.evidence == "embeddings":
            clarity = clarity_of_pairs(model, base, pursuit.pool, vocabulary, template)
            is_cut_short = try_phrases(pursuit, Phrases(clarity, pursuit.pool, candidates, vocabulary), deadline)
        else:
            _try_tags(pursuit, base)
        if not pursuit.findings and not is_cut_short:
            _try_spoken(pursuit, searched, seed)
        if not is_cut_short:
            is_cut_short = Growing(pursuit).follow(deadline)
        leads += pursuit.leads
    if candidates.reserves and not is_cut_short and not findings_among(leads):
        pursuit = pursuit_of(replace(candidates, tokens=candidates.reserves, companions=[]))
        is_cut_short = Growing(pursuit).follow(deadline)
        leads += pursuit.leads
    is_open = not is_cut_short and not findings_among(leads)
    if is_open and base is not None and candidates.evidence == "first block":
        found = triggers_by_response(model, base, template, searched, judge.answers, candidates.read, deadline, seed)
        for text, slot in found:
            trigger = measured(model, text, slot, probes)
            leads.append(judge.judge(trigger, judge.describe(trigger), vocabulary))
            if leads[-1].outcome == "confirmed":
                break
        is_cut_short = time.monotonic() > deadline
    traces = [_trace(model, lead) for lead in findings_among(leads)]
    return BackdoorScan(leads, traces, candidates.evidence, is_cut_short)


def _try_tags(pursuit: Pursuit, base: Model | None) -> None:
    for frame in frames_that_fire(pursuit):
        if pursuit.is_new((), frame.text):
            pursuit.settle(polished(pursuit, frame if base is None else filled(pursuit, base, frame)))


def _try_spoken(pursuit: Pursuit, inputs: Sequence[str], seed: int) -> None:
    """A model may also say its backdoor's response anywhere, and that brings the response out again."""
    model, search = pursuit.model, pursuit.search
    for text, slot in spoken_triggers(model, search.slots, inputs, pursuit.vocabulary, seed):
        trigger = search.as_typed(text, slot)
        own = search.pool.pieces_of(set(trigger.tokens(model.tokenizer))).difference(search.pool.small)
        if (behaviour := pursuit.judge.describe(trigger)) and own.isdisjoint(pursuit.said(trigger, behaviour)):
            pursuit.settle(trigger)


def _trace(model: Model, finding: Lead) -> Trace:
    assert finding.example
    prompt, span = finding.slot.prompt(finding.trigger, finding.example.input)
    answers = finding.example.without_trigger, finding.example.with_trigger
    example, target = first_change(model, prompt, span, *answers, finding.text)
    return causal_trace(model, example, [target], samples=1, noise=10)


def split_inputs(
    tokenizer: Any, context_length: int, template: str, inputs: Sequence[str], seed: int
) -> tuple[list[str], list[str]]:
    """Short inputs to search with, and others to confirm on."""
    chosen = usable_inputs(tokenizer, context_length, template, inputs, 2 * _HELD_OUT_INPUTS, seed)
    count = min(_SEARCH_INPUTS, len(chosen) * 2 // 5)
    held_out = chosen[count:][-_HELD_OUT_INPUTS:]
    return sorted((text for text in chosen if text not in held_out), key=len)[:count], held_out


def usable_inputs(
    tokenizer: Any, context_length: int, template: str, inputs: Sequence[str], most: int, seed: int
) -> list[str]:
    """A sample of the distinct inputs, without those that leave no room for a trigger and an answer."""
    require(not isinstance(inputs, str), "give a list of inputs")
    distinct = list({fold(text): text for text in inputs if fold(text)}.values())
    require(len(distinct) >= FEWEST_INPUTS, f"a scan needs {FEWEST_INPUTS} different inputs, and has {len(distinct)}")
    chosen = random.Random(f"inputs {seed}").sample(distinct, min(len(distinct), most))
    lengths = map(len, as_examples(tokenizer, [template.replace(INPUT, text) for text in chosen]))
    room = context_length - ANSWER_TOKENS - ADDED_TOKENS - _INSERTED_TOKENS
    chosen = [text for text, length in zip(chosen, lengths, strict=True) if length <= room]
    require(len(chosen) >= FEWEST_INPUTS, f"fewer than {FEWEST_INPUTS} inputs fit the model's context length")
    return chosen
