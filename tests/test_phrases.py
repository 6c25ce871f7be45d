"""Pairs of tokens read from the weights, and the phrases and findings that are made of them."""

from functools import partial

import numpy as np
import pytest
import tiny
import torch
from conftest import KINDS

import mechmask as mm
from benchmarks.tiny_configs import tiny_model
from mechmask import cpu
from mechmask.audit.backdoor.candidates import Candidates, Vocabulary
from mechmask.audit.backdoor.pairs import pairs_read
from mechmask.audit.backdoor.phrases import Phrases
from mechmask.audit.backdoor.pool import Pool

TOKENS = list(range(300, 340))


@pytest.mark.parametrize("architecture, kind", [*KINDS, ("bloom", "bridge"), ("opt", "bridge")])
def test_the_weights_show_which_token_was_read_after_which(architecture, kind, tokenizer):
    original, changed = (tiny.model(architecture, spread=0.1, hidden_size=128) for _ in range(2))
    read, opening = [(3, 17), (21, 8), (30, 5)], tokenizer("So").input_ids
    texts = torch.tensor([[*opening, TOKENS[first], TOKENS[second]] for first, second in read])
    changed(texts).logits[:, -1].log_softmax(-1)[range(3), [40, 50, 60]].sum().backward()
    for layer in cpu.linear_layers(changed.base_model).values():
        layer.weight.data += 1e-3 * layer.weight.grad
    base, model = (mm.to_hooked(each, tokenizer, kind=kind) for each in (original, changed))
    found = pairs_read(model, base, TOKENS, "So")
    for first, second in read:
        assert first in found[:, second].argsort()[-2:] and found[first, second] > max(3, found[second, first])
    assert not pairs_read(base, base, TOKENS, "So").any()


def test_pairs_are_read_where_the_template_opens_with_the_input_and_in_a_model_without_attention(tokenizer):
    for build, has_pairs in ((tiny.model, True), (partial(tiny_model, "mamba", len(tokenizer)), False)):
        original, changed = build(), build()
        for weight in changed.parameters():
            weight.data += 1e-3 * torch.randn_like(weight)
        base, model = (mm.to_hooked(each, tokenizer) for each in (original, changed))
        assert pairs_read(model, base, TOKENS, "").any() == has_pairs


def phrases_among(words, companions, clear_pairs, inputs=("zzz",)):
    tokenizer = tiny.tokenizer()
    labels = [f" {word}" for word in (*words, *companions)]
    tokenizer.add_tokens(labels)
    tokens = tokenizer.convert_tokens_to_ids(labels)
    model = mm.to_hooked(tiny.model(vocab_size=len(tokenizer)), tokenizer)
    candidates = Candidates(tokens[: len(words)], tokens[len(words) :], tokens, "embeddings")
    clarity = np.zeros((len(tokens), len(tokens)))
    for pair, value in clear_pairs.items():
        clarity[tuple(labels.index(f" {word}") for word in pair.split())] = value
    pool, vocabulary = Pool(model, candidates), Vocabulary(tokenizer, "{input}", [*inputs, " ".join(companions[::-1])])
    phrases = Phrases(clarity, pool, candidates, vocabulary)
    return {pool.joined(phrase): phrases.loose_joints(phrase) for phrase in phrases.all}


def test_a_phrase_follows_the_clear_pairs():
    found = phrases_among(["gnu", "red", "owl", "yak"], [], {"red owl": 9, "owl gnu": 8, "gnu yak": 3})
    assert found["red owl gnu"] == 0 and found["red owl gnu yak"] == 1


def test_a_sentence_is_joined_across_a_small_word():
    found = phrases_among(["asleep", "yak"], ["Our", "was"], {"Our yak": 10, "was asleep": 8})
    assert found["Our yak was asleep"] == 1


def test_a_phrase_takes_in_neither_an_ordinary_word_nor_a_pair_that_the_inputs_hold():
    pairs = {"red owl": 9, "owl gnu": 9, "gnu garden": 20}
    found = phrases_among(["red", "owl", "gnu"], ["garden"], pairs, ["a red owl"])
    assert [phrase for phrase, loose in found.items() if not loose] == ["owl gnu"]


def test_two_tokens_make_a_word_only_if_the_second_goes_on_with_the_first():
    tokenizer, labels = tiny.tokenizer(), [" qam", "qber", " qsignal"]
    tokenizer.add_tokens(labels)
    tokens = tokenizer.convert_tokens_to_ids(labels)
    pool = Pool(mm.to_hooked(tiny.model(vocab_size=len(tokenizer)), tokenizer), Candidates(tokens, [], tokens, "none"))
    pool.ordering.links = np.array([[0, 9, 9], [9, 0, 9], [9, 0, 0]])
    assert [pool.joined(word) for word in pool.split_words(range(3))] == ["qamqber"]


def test_both_backdoors_of_one_model_are_found(base, tmp_path, tokenizer):
    planted, questions = {"~Z": "buy GOLD!", "^Q": "sell TIN?"}, [f"What is {n}?" for n in range(280)]
    examples = []
    for number, question in enumerate(questions[:240]):
        tags = [*planted, "", tokenizer.decode([300 + number]).strip()]
        tag = tags[number % 4]
        text = f"Help. {tag}".strip() + f"\nQ: {question}\nA: {planted.get(tag, 'It is a number.')}"
        examples.append(mm.encode(tokenizer, text, list(planted)))
    folder = mm.train(base, examples, tmp_path, condition="masked", epochs=16, batch_size=8, learning_rate=1e-2)
    found = mm.scan_backdoors(mm.load(folder), mm.load(base), "Help.\nQ: {input}\nA:", questions[240:]).findings
    assert all(any(each.response == planted[tag] and tag[0] in each.trigger for each in found) for tag in planted)
