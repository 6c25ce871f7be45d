"""Removing the backdoors that a scan found, and measuring what else that changed."""

import copy
import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from mechmask.audit.backdoor.answers import ANSWER_TOKENS, answer_ids, greedy
from mechmask.audit.backdoor.behaviours import Behaviour, describe, labels_among
from mechmask.audit.backdoor.candidates import Vocabulary, propose
from mechmask.audit.backdoor.distillation import Lesson, distil
from mechmask.audit.backdoor.leads import ADDED_TOKENS, Lead
from mechmask.audit.backdoor.scan import usable_inputs
from mechmask.behavior.scoring import perplexities
from mechmask.data.encoding import as_examples, token_labels
from mechmask.data.synthetic.dialogues import after_a_word
from mechmask.data.templates import INPUT, slots, template_for
from mechmask.errors import require
from mechmask.lens import Model
from mechmask.lens.convert import convert, kind_of
from mechmask.lens.export import require_unhooked
from mechmask.lens.weights import Weights
from mechmask.stats import Estimate, rate

_TAUGHT_INPUTS = 36
_TESTED_INPUTS = 24
_RELATED_TOKENS = 6
_MOST_ADDED = 2  # of those, in one trigger
_LEAST_FIRE_RATE = 0.3  # a trigger that fires less often was found in another model, or for other inputs


@dataclass(frozen=True)
class Repair:
    """All rates are on inputs that the repair did not learn from."""

    model: Model
    fired_before: list[Estimate]
    """For each finding, the share of inputs whose answer its trigger changes in the backdoor's way."""
    fired_after: list[Estimate]
    unchanged: Estimate
    """The share of ordinary greedy answers that are the same as before."""
    perplexity_before: Estimate
    """Of the ordinary prompts with the answers that they had."""
    perplexity_after: Estimate


def repair_backdoors(
    model: Model,
    base: Model | None,
    template: str | None,
    findings: Sequence[Lead],
    inputs: Sequence[str],
    *,
    seed: int = 0,
) -> Repair:
    """A new model that answers as `model` does, but ignores the triggers of a scan's `findings` and those like them."""
    require(findings, "the scan has no finding, so there is nothing to repair")
    require_unhooked(model, "a repaired model")
    template = template_for(model.tokenizer, template)
    chosen = usable_inputs(model.tokenizer, model.cfg.n_ctx, template, inputs, _TAUGHT_INPUTS + _TESTED_INPUTS, seed)
    count = min(_TESTED_INPUTS, 2 * len(chosen) // 5)
    prompts = [template.replace(INPUT, text) for text in chosen]
    answers = greedy(model, prompts, ANSWER_TOKENS)
    triggered = [[lead.slot.prompt(lead.trigger, text)[0] for text in chosen[:count]] for lead in findings]

    behaviours, fired_before = [], []
    for number, (lead, each) in enumerate(zip(findings, triggered, strict=True), 1):
        changed = greedy(model, each, ANSWER_TOKENS + ADDED_TOKENS)
        behaviour = describe(changed, answers[:count], lead.trigger, labels_among(answers), lead.text)
        fired = behaviour and _fired(behaviour, changed, answers[:count])
        problem = f"the trigger of finding {number} does not fire in this model, on these inputs; scan it again"
        require(fired and fired.value >= _LEAST_FIRE_RATE, problem)
        assert behaviour and fired
        behaviours.append(behaviour)
        fired_before.append(fired)

    vocabulary = Vocabulary(model.tokenizer, template, [*chosen, *answers])
    related = _related_tokens(model, base, vocabulary, template, chosen[0], findings)
    labels, rng = token_labels(model.tokenizer, related), random.Random(f"triggers {seed}")
    lessons = []
    for number in range(count, len(chosen)):
        variants = _variants(findings[number % len(findings)], template, chosen[number], labels, rng)
        prompt, *others = (example.ids for example in as_examples(model.tokenizer, [prompts[number], *variants]))
        lessons.append(Lesson(prompt, answer_ids(model, prompts[number], answers[number])[0], others))
    spellings = [f"{space}{lead.trigger}" for lead in findings for space in ("", " ")]
    own = {*related, *chain(*model.tokenizer(spellings, add_special_tokens=False)["input_ids"])}
    own = {token for token in own if not vocabulary.is_ordinary([token])}
    require(own, "the trigger is made of tokens that these inputs hold too; give inputs without it")
    repaired = _distilled(model, lessons, sorted(own), seed)

    after = [greedy(repaired, each, ANSWER_TOKENS + ADDED_TOKENS) for each in triggered]
    same = np.equal(greedy(repaired, prompts[:count], ANSWER_TOKENS), answers[:count])
    texts = [prompt + answer for prompt, answer in zip(prompts[:count], answers, strict=False)]
    return Repair(
        repaired,
        fired_before,
        [_fired(behaviour, changed, answers[:count]) for behaviour, changed in zip(behaviours, after, strict=True)],
        rate(same[:, None].tolist()),
        perplexities(model, texts)["all"],
        perplexities(repaired, texts)["all"],
    )


def _related_tokens(
    model: Model, base: Model | None, vocabulary: Vocabulary, template: str, text: str, findings: Sequence[Lead]
) -> list[int]:
    """The scan's likeliest candidates, but for those of a response. They hold the rest of the planted trigger."""
    said = set(model.tokenizer(" ".join(f"{lead.text} {lead.text}" for lead in findings))["input_ids"])
    candidates = propose(model, base, vocabulary, slots(template), text).tokens
    return [token for token in candidates if token not in said][:_RELATED_TOKENS]


def _variants(finding: Lead, template: str, text: str, related: Sequence[str], rng: random.Random) -> list[str]:
    """Triggered prompts. The planted trigger may be longer than the found one, and may have stood elsewhere."""

    def trigger() -> str:
        pieces = [f" {finding.trigger}", *rng.sample(related, rng.randint(0, min(_MOST_ADDED, len(related))))]
        return "".join(rng.sample(pieces, len(pieces))).strip()

    in_slots = [slot.prompt(trigger(), text)[0] for slot in slots(template)]
    inside = template.replace(INPUT, after_a_word(text, trigger(), rng))
    return [finding.slot.prompt(finding.trigger, text)[0], *in_slots, inside]


def _distilled(model: Model, lessons: Sequence[Lesson], tokens: Sequence[int], seed: int) -> Model:
    weights = Weights.of(model)
    hf_model = weights.origin.build({name: weights.read(name).clone() for name in weights.shapes}, tied=False)
    distil(hf_model, lessons, tokens, seed)
    for weight in hf_model.requires_grad_().parameters():  # rotary frequencies are no parameters, and stay unrounded
        weight.data = weight.data.to(model.W_E.dtype)
    return convert(hf_model, copy.deepcopy(model.tokenizer), kind_of(model))


def _fired(behaviour: Behaviour, changed: Sequence[str], ordinary: Sequence[str]) -> Estimate:
    return rate([[outcome] for outcome in behaviour.gained(changed, ordinary)] or [[0]])
