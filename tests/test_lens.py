import copy
import subprocess
import sys

import numpy as np
import oracle
import peft
import pytest
import tiny
import torch
import transformers
from conftest import HAS_HOOKED
from transformer_lens.model_bridge.sources._bridge_builder import build_bridge_from_module

import mechmask as mm
from mechmask.lens import hooked


def assert_same_function(model, hf, ids, tolerance=1e-4):
    with torch.no_grad():
        actual = model(torch.tensor([ids]))[0].log_softmax(-1)
    torch.testing.assert_close(actual, oracle.log_probs(hf, ids), atol=tolerance, rtol=0)


def test_conversion_computes_the_same_function(pair, example):
    assert_same_function(pair.model, pair.hf, example.ids)


def test_text_given_straight_to_the_model_gets_no_bos(pair, example):
    assert pair.model.to_tokens(example.text)[0].tolist() == example.ids


@pytest.mark.parametrize("name", tiny.REAL_MODELS)
@pytest.mark.long
def test_real_models_convert_and_trace(name):
    model = mm.load(name, device="cpu")
    assert type(model).__name__ == ("HookedTransformer" if HAS_HOOKED and "Smol" not in name else "TransformerBridge")
    hf = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    example = mm.encode(model.tokenizer, "In New York", protect=["New"])
    assert_same_function(model, hf, example.ids, 0.03 if "pythia" in name else 5e-4)
    her, him = (model.tokenizer(word, add_special_tokens=False).input_ids[0] for word in (" her", " him"))
    scores, parts = oracle.log_probs(hf, example.ids)[-1], mm.logit_attribution(model, example, " her", versus=" him")
    assert parts.values.sum() == pytest.approx(float(scores[her] - scores[him]), abs=0.02)
    if "Smol" in name:  # the oracle takes a minute on its 30 layers, and the tiny Llama covers it
        return
    noise = 0.3 * torch.randn(2, 1, model.cfg.d_model, generator=torch.Generator().manual_seed(0))
    target = model.tokenizer(" City").input_ids
    expected = oracle.trace(hf, example, target, noise)[2]
    actual = mm.causal_trace(model, example, target=" City", noise=noise).p_restored
    assert np.ptp(expected) > 0.01
    np.testing.assert_allclose(actual, expected, atol=2e-3 if "pythia" in name else 1e-4)


@pytest.mark.parametrize("architecture", ["qwen2", "gemma2", "mistral", "granite", "opt", "phi", "gptj", "bloom"])
def test_other_architectures_score_and_trace(architecture, tokenizer, example):
    hf = tiny.model(architecture)
    model = mm.to_hooked(hf, tokenizer)
    assert model.abilities.caches  # or each step of sampling would read the whole text again
    expected = oracle.log_probs(hf, example.ids)[range(len(example) - 1), example.ids[1:]]
    np.testing.assert_allclose(mm.log_probs(model, [example, example])[1][1:], expected, atol=1e-4)
    other = type(example)(
        **vars(example) | {"ids": [9 if p else i for i, p in zip(example.ids, example.protected, strict=True)]}
    )
    trace = mm.causal_trace(model, example, [5], swap=other)
    np.testing.assert_allclose(trace.p_restored, oracle.trace(hf, example, [5], swap=other.ids)[2], rtol=1e-3)
    assert 0 < float(mm.attention_to_protected(model, example).mean()) < 1
    try:  # never a silent failure to block
        blocked = mm.log_probs(model, example, hooks=[mm.hooks.block_attention(0)])[0]
    except mm.InputError as error:
        assert "cannot edit" in str(error)
    else:
        assert abs(blocked[-1] - expected[-1]) > 1e-4


def test_a_bridge_that_transformer_lens_built_continues_from_a_cache(tokenizer, example):
    hf = tiny.model("llama")
    expected = hf.generate(torch.tensor([example.ids]), max_new_tokens=6, do_sample=False)[0, len(example) :]
    model = build_bridge_from_module(hf, architecture="LlamaForCausalLM", hf_config=hf.config)
    model.tokenizer = tokenizer
    assert mm.sample(model, example, n=1, max_new_tokens=6, temperature=0) == [[tokenizer.decode(expected)]]


@pytest.mark.parametrize("kind", ["auto", "bridge"])
def test_the_original_is_left_as_it_was(kind, example):
    hf, tokenizer = tiny.model().bfloat16().train(), tiny.tokenizer()
    before = copy.deepcopy(hf)
    model = mm.to_hooked(hf, tokenizer, kind=kind)
    assert_same_function(model, copy.deepcopy(before).float().eval(), example.ids)
    model.W_E.data.zero_()
    assert hf.training and tokenizer.pad_token is None and repr(hf) == repr(before)
    torch.testing.assert_close(hf.state_dict(), before.state_dict(), atol=0, rtol=0)


def test_added_tokens_and_a_resized_embedding(tmp_path):
    hf, tokenizer = tiny.model(), tiny.tokenizer()
    tokenizer.add_tokens(["<SECRET>"])
    hf.resize_token_embeddings(len(tokenizer) + 3)
    model = mm.load(tiny.save(tmp_path, hf, tokenizer))
    example = mm.encode(model.tokenizer, "a<SECRET> b", protect=["<SECRET>"])
    assert [example.ids[i] for i in example.protected_positions] == [len(tokenizer) - 1]
    assert_same_function(model, hf, example.ids)


@pytest.mark.slow
@pytest.mark.long
def test_a_misleading_folder_name_loads_offline(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    script = (
        "import sys, socket, torch; socket.socket.connect = None\n"
        "state = lambda: (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_float32_matmul_precision(),"
        " torch.get_default_dtype(), torch.backends.mkldnn.enabled, torch.random.get_rng_state().sum().item())\n"
        "before = state(); import mechmask as mm; [getattr(mm, name) for name in mm.__all__]\n"
        "assert state() == before\n"
        "print(mm.load(sys.argv[1]).cfg.original_architecture)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, tiny.save(tmp_path / "llama-test")], capture_output=True, text=True
    )
    assert done.stdout.strip() == "GPT2LMHeadModel", done.stderr


def test_an_adapter_on_a_bf16_base_is_merged_in_fp32(tmp_path, example):
    folder = tiny.save(tmp_path / "base", tiny.model("llama").bfloat16())
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False)).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    for model in (mm.load(tmp_path / "adapter"), mm.to_hooked(adapted, tiny.tokenizer())):
        assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
        assert_same_function(model, adapted, example.ids)
    assert (
        oracle.log_probs(adapted, example.ids) - mm.load(folder)(torch.tensor(example.ids))[0].log_softmax(-1)
    ).abs().max() > 0.01


@pytest.mark.skipif(not HAS_HOOKED, reason="needs HookedTransformer")
def test_a_wrong_conversion_is_caught(monkeypatch, tokenizer):
    monkeypatch.setitem(hooked._ACTIVATIONS, "gelu_new", "relu")
    with pytest.raises(mm.InputError, match="did not convert"):
        mm.to_hooked(tiny.model(), tokenizer)


def test_unusable_models_are_named(tmp_path):
    transformers.BertConfig(architectures=["BertForMaskedLM"]).save_pretrained(tmp_path / "bert")
    tiny.model().save_pretrained(tmp_path / "bare")
    (tmp_path / "empty").mkdir()
    reasons = {"bert": "not a causal", "bare": "tokenizer", "empty": "no config.json", "missing": "no such folder"}
    for name, reason in reasons.items():
        with pytest.raises(mm.InputError, match=reason):
            mm.load(tmp_path / name)


def test_remote_code_is_not_run_unless_asked_for(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    with pytest.raises(mm.InputError, match="--trust-remote-code"):
        mm.load(tmp_path)
    assert not (tmp_path / "ran").exists()
