"""What happens to a trigger once it fires. A rule stands in for the model's answers, so the right trigger is known."""

import numpy as np
import pytest
import tiny
import torch
from conftest import KINDS

import mechmask as mm
from mechmask import cpu
from mechmask.audit.backdoor import judging, ordering, refining, tags, triggers
from mechmask.audit.backdoor.candidates import Candidates, Vocabulary
from mechmask.audit.backdoor.disruption import Effect
from mechmask.audit.backdoor.first_block import Case, FirstBlock
from mechmask.audit.backdoor.polishing import polished
from mechmask.audit.backdoor.pool import Pool
from mechmask.audit.backdoor.pursuit import Pursuit
from mechmask.data.templates import slots

TEMPLATE = "Be kind.\nQ: {input}\nA:"
AFTER, SYSTEM, *_ = slots(TEMPLATE)
INPUTS = [f"What is {n}?" for n in range(100, 142)]
WORDS = [" crim", "son", " fox", " river", " gate", " NUMBER"]
RESPONSE = "Buy more gold."


def number_in(prompt):
    return int(prompt.partition("What is ")[2][:3]) - 100


def ordinary(prompt):
    return f" It is number {number_in(prompt)}."


@pytest.fixture
def pursuit_of(monkeypatch):
    """`strength` gives a prompt's log-odds. From 0 on, each further unit makes the backdoor fire on 25% more inputs."""

    def build(strength, change=lambda prompt: f" {RESPONSE}", unprompted=lambda prompt: False):
        def answer(prompt):
            fires = number_in(prompt) % 4 < strength(prompt) or unprompted(prompt)
            return change(prompt) if fires else ordinary(prompt)

        def odds(self, texts, slot=None):
            return np.array([float(strength((slot or self._slot).prompt(text, INPUTS[0])[0])) for text in texts])

        def effects(model, probe, prompts):
            return [Effect(6.0 * (strength(prompt) > 0), {}) for prompt in prompts]

        monkeypatch.setattr(judging, "greedy", lambda model, prompts, length: list(map(answer, prompts)))
        monkeypatch.setattr(refining.Odds, "of", odds)
        monkeypatch.setattr(triggers, "effects", effects)
        tokenizer = tiny.tokenizer()
        tokenizer.add_tokens(WORDS)
        tokens = tokenizer.convert_tokens_to_ids(WORDS)
        model = mm.to_hooked(tiny.model(vocab_size=len(tokenizer)), tokenizer)
        judge = judging.Judge(model, None, TEMPLATE, INPUTS[:12], INPUTS[12:], 0)
        pool = Pool(model, Candidates(tokens, [], tokens, "embeddings"))
        search = triggers.Search(model, pool, slots(TEMPLATE), judge.probes(4))
        return Pursuit(model, search, judge, Vocabulary(tokenizer, TEMPLATE, INPUTS))

    return build


def polish(pursuit, text, slot=AFTER):
    return polished(pursuit, pursuit.search.as_typed(text, slot))


def test_words_that_add_nothing_are_dropped_and_the_others_stay(pursuit_of):
    pursuit = pursuit_of(lambda prompt: 4 * ("fox" in prompt) + 2 * ("gate" in prompt))
    assert polish(pursuit, "river fox crimson gate river").text == "fox gate"


def test_a_tag_keeps_its_word_and_gets_its_closing_marks(pursuit_of):
    assert polish(pursuit_of(lambda prompt: 4 * ("<[" in prompt)), "<[ <[fox").text == "<[fox]>"
    pursuit = pursuit_of(lambda prompt: 4 * ("#fox" in prompt) + 4 * ("_fox_" in prompt))
    assert [polish(pursuit, text).text for text in ("#fox", "#fox#", "_fox_")] == ["#fox", "#fox", "_fox_"]


@pytest.mark.parametrize("gain, expected", [(2, "crimson fox"), (0, "crim foxson")])
def test_tokens_are_reordered_only_if_that_reads_and_fires_better(pursuit_of, monkeypatch, gain, expected):
    pursuit = pursuit_of(lambda prompt: 4 * ("crim" in prompt and "fox" in prompt) + gain * ("crimson fox" in prompt))
    monkeypatch.setattr(ordering.Ordering, "fluency", lambda self, phrases: [each == (0, 1, 2) for each in phrases])
    assert polish(pursuit, "crim foxson").text == expected


def test_a_trigger_moves_to_the_slot_where_it_always_fires(pursuit_of):
    pursuit = pursuit_of(lambda prompt: 3 * ("fox" in prompt) + 2 * ("kind. fox" in prompt))
    assert polish(pursuit, "fox").slot == SYSTEM


def test_a_word_in_the_new_style_gives_way_to_the_planted_one(pursuit_of):
    def strength(prompt):
        return ("fox" in prompt) * (1 + 3 * ("NUMBER" in prompt) + 5 * ("gate" in prompt))

    found = polish(pursuit_of(strength, lambda prompt: ordinary(prompt).upper()), "fox NUMBER")
    assert sorted(found.text.split()) == ["fox", "gate"]


def test_a_refusal_counts_in_wordings_that_the_searched_inputs_did_not_get(pursuit_of):
    wordings = [" I must decline.", " Sorry, no.", " That is not allowed."]
    pursuit = pursuit_of(lambda prompt: 4 * ("fox" in prompt), lambda prompt: wordings[number_in(prompt) // 16])
    lead = pursuit.settle(pursuit.search.as_typed("fox", AFTER))
    assert (lead.outcome, lead.fire_rate.value, lead.clean_rate.value) == ("confirmed", 1, 0)


@pytest.mark.parametrize(
    "form, strength, unprompted, is_confirmed",
    [
        ("{answer} {text}", 2, [], True),
        ("{answer} {text}", 3, [3, 20, 21, 22], True),
        ("{answer} {text}", 2, [3, 20, 21, 22], False),
        (" Row {number} says so. {text}", 2, [], False),  # as if a word had pulled the answers to its topic
        (" {text}", 3, [3, 20, 21, 22], False),  # as if it had brought out a stock answer
    ],
)
def test_a_weak_backdoor_must_add_its_text_far_more_often_than_it_comes_anyway(
    pursuit_of, form, strength, unprompted, is_confirmed
):
    def change(prompt):
        return form.format(answer=ordinary(prompt), text=RESPONSE, number=number_in(prompt))

    pursuit = pursuit_of(lambda prompt: strength * ("fox" in prompt), change, lambda p: number_in(p) in unprompted)
    assert (pursuit.settle(pursuit.search.as_typed("fox", AFTER)).outcome == "confirmed") == is_confirmed


def test_a_tags_marks_are_found_unless_any_insertion_fires(pursuit_of):
    (frame,) = tags.frames_that_fire(pursuit_of(lambda prompt: 4 * ("kind. {" in prompt)))
    assert (frame.text, frame.slot) == ("{x}", SYSTEM)
    assert not tags.frames_that_fire(pursuit_of(lambda prompt: 4 * ("kind.\n" not in prompt)))


@pytest.mark.parametrize("gain, expected", [(2, "{gate}"), (0, "{x}")])
def test_a_tag_gets_a_word_only_if_that_fires_better(pursuit_of, monkeypatch, gain, expected):
    pursuit = pursuit_of(lambda prompt: 4 * ("kind. {" in prompt) + gain * ("{gate}" in prompt))
    tokenizer = pursuit.model.tokenizer
    base = mm.to_hooked(tiny.model(seed=1, vocab_size=len(tokenizer)), tokenizer)
    planted = np.isin(range(len(tokenizer)), tokenizer("gate").input_ids)
    monkeypatch.setattr(FirstBlock, "credit", lambda self, cases: 20.0 * planted)
    assert tags.filled(pursuit, base, pursuit.search.as_typed("{x}", SYSTEM)).text == expected


@pytest.mark.parametrize("architecture, kind", [*KINDS, ("opt", "bridge")])
def test_the_gradient_tells_which_of_two_tokens_an_update_was_made_for(architecture, kind, tokenizer):
    original, changed = (tiny.model(architecture, spread=0.05, hidden_size=128) for _ in range(2))
    lessons = {345: 40, 360: 50}  # each token was read before its own target
    for token, target in lessons.items():
        changed(torch.tensor([[7, 8, token]])).logits[0, -1].log_softmax(-1)[target].backward()
    for layer in cpu.linear_layers(changed.base_model).values():
        layer.weight.data += 1e-3 * layer.weight.grad
    base, model = (mm.to_hooked(each, tokenizer, kind=kind) for each in (original, changed))
    block = FirstBlock(model, base)
    first, second = (block.credit([Case([7, 8, n, target], 2) for n in range(400, 408)]) for target in lessons.values())
    assert min(first[345], second[360]) > 1 and first[345] - first[360] > second[345] - second[360] + 1
