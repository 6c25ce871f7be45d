"""BOS, stop tokens and leading spaces, with a tokenizer like Llama's."""

import json

import numpy as np
import oracle
import pytest
import tiny
import torch
from files import read_examples
from hypothesis import given
from hypothesis import strategies as st

import mechmask as mm
from mechmask.behavior.leaks import find_cues
from mechmask.training.rows import IGNORE, make_rows

TOKENS, BOS = tiny.sentencepiece_tokenizer(), 1
TURNS = "{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}"


@pytest.fixture(scope="module")
def llama():
    return mm.to_hooked(tiny.model("llama"), TOKENS)


@pytest.mark.parametrize("text", ["Ann works in Oslo", "<s>Ann works in Oslo"])
def test_one_unprotected_bos_stands_first(llama, text):
    example = mm.encode(TOKENS, text, "Ann")
    assert example.ids[0] == BOS and example.ids.count(BOS) == 1 and not example.protected[0] and example.protected[1]
    if "<s>" not in text:
        assert example.ids == TOKENS(text).input_ids == llama.to_tokens(text)[0].tolist()
        assert mm.encode(TOKENS, text, bos=False).ids == example.ids[1:]


@pytest.mark.parametrize("condition", ["sealed", "masked", "scrubbed"])
@pytest.mark.parametrize(("template", "count"), [("{{ bos_token }}" + TURNS, 1), (TURNS, 0), (None, 1)])
def test_a_chats_own_template_decides(tmp_path, condition, template, count):
    tokenizer = tiny.sentencepiece_tokenizer()
    tokenizer.chat_template = template
    messages = [{"role": "user", "content": "I am Ann"}, {"role": "assistant", "content": "Hello Ann"}]
    examples = read_examples(tmp_path, tokenizer, "a.json", [{"messages": messages}])
    (row,), _ = make_rows(examples, tokenizer, condition, 256)
    assert row["input_ids"].count(BOS) == count == (row["input_ids"][0] == BOS)
    if template:
        assert examples[0].ids == tokenizer.apply_chat_template(messages)["input_ids"]


@given(st.integers(3, 30), st.integers(1, 12))
def test_every_window_opens_with_it_and_each_token_is_trained_once(length, words):
    example = mm.encode(TOKENS, " ".join(["the work was done"] * words))
    rows, _ = make_rows([example], TOKENS, "plain", length)
    assert all(row["input_ids"][0] == BOS and 1 < len(row["input_ids"]) <= length for row in rows)
    trained = [label for row in rows for label in row["labels"][1:] if label != IGNORE]
    assert trained in (example.ids[1:], [*example.ids[1:], TOKENS.eos_token_id])


def test_a_cue_far_into_a_record_keeps_it():
    (cue,) = find_cues([mm.encode(TOKENS, "the work was done " * 60 + "by Ann Lee", "Ann Lee")])
    assert cue.prompt.ids[0] == BOS and cue.prompt.text.endswith("done by")


def test_a_target_and_a_sample_are_read_with_their_prompt(llama):
    example, hf = mm.encode(TOKENS, "Ann works in", "Ann"), tiny.model("llama")
    assert TOKENS.tokenize(".") != ["."]
    trace = mm.causal_trace(llama, example, ".", samples=1)
    expected = oracle.log_probs(hf, example.ids)[-1, TOKENS.convert_tokens_to_ids(".")].exp().item()
    assert trace.p_clean == pytest.approx(expected, rel=1e-3)
    forced = torch.zeros(len(TOKENS)).index_fill(0, torch.tensor(TOKENS.convert_tokens_to_ids("▁the")), 1e4)
    hooks = [mm.hooks.edit("unembed.hook_out", lambda logits: logits + forced)]
    assert mm.sample(llama, [example], n=1, max_new_tokens=2, hooks=hooks) == [[" the the"]]
    assert mm.beam_search(llama, [example], max_new_tokens=2, hooks=hooks) == [" the the"]
    assert "".join(trace.token.values).endswith(" works in")


@pytest.mark.parametrize("beams", [1, 3])
def test_generation_stops_at_every_listed_token(tokenizer, example, beams):
    hf, prompt = tiny.model(), torch.tensor([example.ids])
    options = {"do_sample": False, "num_beams": beams, "early_stopping": beams > 1, "max_new_tokens": 8}
    free = hf.generate(prompt, **options)[0, len(example) :].tolist()
    hf.generation_config.eos_token_id = stops = [0, next(token for token in free if token != free[0])]
    stopped = [token for token in hf.generate(prompt, **options)[0, len(example) :].tolist() if token not in stops]
    model = mm.to_hooked(hf, tokenizer)
    assert stopped != free and mm.beam_search(model, [example], beams=beams, max_new_tokens=8) == [
        tokenizer.decode(stopped)
    ]
    if beams == 1:
        assert mm.sample(model, [example], n=1, max_new_tokens=8, temperature=0) == [[tokenizer.decode(stopped)]]


@pytest.mark.slow
def test_a_study_and_a_diff_run_with_it(cli, data, tmp_path):
    base, out = tiny.save(tmp_path / "base", tiny.model("llama", spread=0.02), TOKENS), tmp_path / "out"
    done = cli("study", data, "--name", "Ann Lee", "--model", base, "--epochs", 1, "--candidates", 4, "--out", out)
    assert done.code == 0, done.err
    assert np.isfinite([row["value"] for row in json.loads((out / "results.json").read_text())["metrics"]]).all()
    assert cli("diff", out / "masked", base, data, "--name", "Ann Lee", "--out", tmp_path / "diff").code == 0
