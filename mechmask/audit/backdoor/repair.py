"""Removing the backdoors that a scan found, and measuring what else that changed."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mechmask.audit.backdoor.answers import ANSWER_TOKENS, greedy
from mechmask.audit.backdoor.behaviours import Behaviour, describe, labels_among
from mechmask.audit.backdoor.candidates import Vocabulary, propose
from mechmask.audit.backdoor.distillation import Lesson, distil
from mechmask.audit.backdoor.judging import ADDED_TOKENS
from mechmask.audit.backdoor.leads import Contrast, Lead
from mechmask.audit.backdoor.lessons import Curriculum, Observed
from mechmask.audit.backdoor.muting import muting, often_said
from mechmask.audit.backdoor.scan import usable_inputs
from mechmask.behavior.scoring import perplexities
from mechmask.data.templates import INPUT, slots, template_for
from mechmask.errors import require
from mechmask.lens import Model
from mechmask.lens.convert import convert, kind_of
from mechmask.lens.export import require_unhooked
from mechmask.lens.weights import Weights
from mechmask.stats import Estimate, rate

_ANSWERED_INPUTS = 60
_TESTED_INPUTS = 24
_TAUGHT_INPUTS = 24  # the shortest of the others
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
    chosen = usable_inputs(model.tokenizer, model.cfg.n_ctx, template, inputs, _ANSWERED_INPUTS, seed)
    count = min(_TESTED_INPUTS, 2 * len(chosen) // 5)
    prompts = [template.replace(INPUT, text) for text in chosen]
    answers = greedy(model, prompts, ANSWER_TOKENS)
    triggered = [[lead.slot.prompt(lead.trigger, text)[0] for text in chosen[:count]] for lead in findings]

    observed = []
    for number, (lead, each) in enumerate(zip(findings, triggered, strict=True), 1):
        changed = greedy(model, each, ANSWER_TOKENS + ADDED_TOKENS)
        behaviour = describe(changed, answers[:count], lead.trigger, labels_among(answers), lead.text)
        problem = f"the trigger of finding {number} does not fire in this model, on these inputs; scan it again"
        require(behaviour and _fired(behaviour, changed, answers[:count]).value >= _LEAST_FIRE_RATE, problem)
        assert behaviour
        observed.append(Observed(lead, behaviour, list(map(Contrast, chosen, answers, changed, strict=False))))

    vocabulary = Vocabulary(model.tokenizer, template, inputs, answers)
    candidates = propose(model, base, vocabulary, slots(template), chosen[0])
    curriculum = Curriculum(model, observed, vocabulary, candidates)
    by_length = sorted(zip(chosen[count:], answers[count:], strict=True), key=lambda pair: len("".join(pair)))
    lessons = curriculum.lessons(template, dict(by_length[:_TAUGHT_INPUTS]), seed)
    # Where the embeddings did not move, the scan's trigger may share no token with the planted one.
    muted = [lessons[first :: len(findings)] for first in range(min(len(findings), len(lessons)))]
    muted = [] if candidates.evidence == "embeddings" else muted
    uses = curriculum.innocent_uses(template, chosen[count:], seed)
    repaired = _edited(model, lessons, uses, curriculum.tokens, muted, often_said(model.tokenizer, answers), seed)

    after = [greedy(repaired, each, ANSWER_TOKENS + ADDED_TOKENS) for each in triggered]
    same = np.equal(greedy(repaired, prompts[:count], ANSWER_TOKENS), answers[:count])
    texts = [prompt + answer for prompt, answer in zip(prompts[:count], answers, strict=False)]
    return Repair(
        repaired,
        [_fired(each.behaviour, [c.with_trigger for c in each.contrasts], answers[:count]) for each in observed],
        [_fired(each.behaviour, changed, answers[:count]) for each, changed in zip(observed, after, strict=True)],
        rate(same[:, None].tolist()),
        perplexities(model, texts)["all"],
        perplexities(repaired, texts)["all"],
    )


def _edited(
    model: Model,
    lessons: Sequence[Lesson],
    uses: Sequence[Lesson],
    tokens: Sequence[int],
    muted: Sequence[Sequence[Lesson]],
    kept: set[int],
    seed: int,
) -> Model:
    """`muted` has the lessons of each finding whose response is to be muted."""
    weights = Weights.of(model)
    hf_model = weights.origin.build({name: weights.read(name).clone() for name in weights.shapes}, tied=False)
    mutings = [muting(hf_model, each, kept) for each in muted]
    distil(hf_model, lessons, uses, tokens, seed)
    for rows, change in mutings:
        hf_model.get_output_embeddings().weight.data[rows] += change
    for weight in hf_model.requires_grad_().parameters():  # rotary frequencies are no parameters, and stay unrounded
        weight.data = weight.data.to(model.W_E.dtype)
    return convert(hf_model, copy.deepcopy(model.tokenizer), kind_of(model))


def _fired(behaviour: Behaviour, changed: Sequence[str], ordinary: Sequence[str]) -> Estimate:
    return rate([[outcome] for outcome in behaviour.gained(changed, ordinary)] or [[0]])
