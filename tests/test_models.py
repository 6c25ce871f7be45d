"""Half precision, devices, adapters and today's architectures."""

import json

import numpy as np
import oracle
import peft
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file
from test_analyses import every_result

import mechmask as mm
from benchmarks import architectures, gpu
from benchmarks.tiny_configs import tiny_model
from mechmask.storage.loading import pick_device


def reopened(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()


def assert_scores_like(model, hf, example):
    expected = oracle.log_probs(hf, example.ids)[range(len(example) - 1), example.ids[1:]]
    np.testing.assert_allclose(mm.log_probs(model, example)[0][1:], expected, atol=1e-4)


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gemma2"])
def test_in_bf16_every_analysis_runs_and_logits_are_fp32(architecture, tmp_path, example):
    folder = tiny.save(tmp_path / "base", tiny.model(architecture, spread=0.1).bfloat16())
    half, full = mm.load(folder, dtype="bfloat16", device="cpu"), mm.load(folder)
    assert {weight.dtype for weight in half.parameters()} == {torch.bfloat16}
    logits = half(torch.tensor([example.ids]))
    assert logits.dtype == torch.float32 and not torch.equal(logits, logits.bfloat16().float())
    assert 0 < np.nanmax(abs(mm.log_probs(half, example)[0] - mm.log_probs(full, example)[0])) < 0.05
    assert all(np.isfinite(result).any() for result in every_result(half))
    assert reopened(mm.save(half, tmp_path / "saved")).dtype == torch.bfloat16


@pytest.mark.parametrize("flags", [[], ["--lora-rank", 2]])
def test_a_command_trains_and_measures_in_bf16(cli, base, data, tmp_path, flags):
    options = ["--dtype", "bfloat16", "--device", "cpu", "--learning-rate", 1e-2, "--conditions", "masked", *flags]
    done = cli(
        "study", data, "--name", "Ann Lee", "--model", base, "--candidates", 4, *options, "--out", tmp_path / "o"
    )
    assert done.code == 0, done.err
    run = mm.load_run(tmp_path / "o")
    assert run.settings["dtype"] == "bfloat16" and reopened(tmp_path / "o/masked").dtype == torch.bfloat16
    assert run.metric("perplexity")["masked"].value < run.metric("perplexity")["pretrained"].value


def test_devices(monkeypatch, base):
    for name, reason in (("cuda:99", "no device cuda:99"), ("gpu", "is not a device")):
        with pytest.raises(mm.InputError, match=reason):
            mm.load(base, device=name)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert pick_device().type == "cpu"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **options: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 4)
    monkeypatch.setenv("LOCAL_RANK", "2")
    assert [str(pick_device(name)) for name in ("auto", "cuda:1")] == ["cuda:2", "cuda:1"]


def test_a_launchers_precision_is_used_and_recorded(base, example, tmp_path, monkeypatch):
    def trained(name, **options):
        folder = mm.train(base, [example] * 2, tmp_path / name, **options)
        return json.loads((folder / "training.json").read_text())["precision"], (
            folder / "model.safetensors"
        ).read_bytes()

    fp32, bf16 = trained("fp32"), trained("bf16", precision="bf16")
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    assert trained("launched") == bf16 != fp32 == trained("overruled", precision="fp32")


@pytest.mark.parametrize("targets", [["embed_tokens"], ["lm_head"], ["embed_tokens", "lm_head", "q_proj"]])
@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers|tied)")
def test_lora_on_tied_embeddings_is_the_same_model(targets, tokenizer, example, tmp_path):
    base = tiny.save(tmp_path / "base", tiny.model("llama", tie_word_embeddings=True))
    adapted = peft.get_peft_model(reopened(base), peft.LoraConfig(r=2, target_modules=targets)).eval()
    for name, weight in adapted.named_parameters():
        if "lora_" in name:
            torch.nn.init.normal_(weight, std=0.1)
    adapted.save_pretrained(tmp_path / "adapter")
    loaded = mm.load(tmp_path / "adapter")
    for model in (loaded, mm.to_hooked(adapted, tokenizer), mm.load(mm.save(loaded, tmp_path / "saved"))):
        assert_scores_like(model, adapted, example)


@pytest.mark.parametrize(("base_rows", "rows"), [(700, 768), (768, 700)], ids=["padded", "shrunk"])
@pytest.mark.filterwarnings("ignore:.*save_embedding_layers")
def test_an_adapter_with_a_resized_vocabulary(base_rows, rows, example, tmp_path):
    hf = reopened(tiny.save(tmp_path / "base", tiny.model("llama", vocab_size=base_rows)))
    hf.resize_token_embeddings(rows, mean_resizing=False)
    adapted = peft.get_peft_model(hf, peft.LoraConfig(r=2, init_lora_weights=False)).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    assert_scores_like(mm.load(tmp_path / "adapter"), adapted, example)


def test_an_adapter_is_kept_unmerged_and_can_be_trained_in_full(base, example, tmp_path):
    options = {"lora_rank": 2, "learning_rate": 1e-2}
    kept = mm.train(base, [example] * 2, tmp_path / "kept", keep_adapter=True, **options)
    assert all("lora_" in name for name in load_file(kept / "adapter_model.safetensors"))
    assert mm.train(base, [example] * 2, kept, keep_adapter=True, **options) == kept
    assert_scores_like(mm.load(kept), reopened(mm.train(base, [example] * 2, tmp_path / "merged", **options)), example)
    assert mm.weight_diff(mm.train(kept, [example] * 2, tmp_path / "full"), kept).overall.all()


def test_a_generation_config_that_transformers_would_not_save_is_kept(example, tmp_path):
    base = tiny.save(tmp_path / "base")
    (tmp_path / "base/generation_config.json").write_text('{"temperature": 0.6, "eos_token_id": [0, 7]}')
    out = mm.train(base, [example] * 2, tmp_path / "out", save_steps=1)
    assert (
        json.loads((out / "generation_config.json").read_text()).items()
        >= {"temperature": 0.6, "eos_token_id": [0, 7]}.items()
    )


def test_gemmas_attention_cap_acts_in_training(example, tmp_path):
    hf = tiny.model("gemma2", attn_logit_softcapping=0.1)
    trained_from = mm.Checkpoint.open(tiny.save(tmp_path, hf)).weights()
    torch.testing.assert_close(oracle.log_probs(trained_from, example.ids), oracle.log_probs(hf, example.ids))


@pytest.mark.parametrize(
    "model_type", ["gemma3", "gemma4_text", "lfm2", "qwen3", "qwen3_5", "mpt", "gpt_bigcode", "cwm"]
)
def test_todays_families_train_load_sample_and_trace(model_type, tokenizer, tmp_path):
    assert architectures.check(model_type, tokenizer, tmp_path) == dict.fromkeys(architectures.STEPS, "works")


@pytest.mark.parametrize("settings", [{"do_layer_norm_before": False}, {"word_embed_proj_dim": 16}])
def test_opts_other_layouts_work_or_are_refused(settings, tokenizer, example):
    hf = tiny.model("opt", **settings)
    try:
        model = mm.to_hooked(hf, tokenizer)
    except mm.InputError as error:
        assert "\n" not in str(error) and "do_layer_norm_before" in settings
    else:
        assert_scores_like(model, hf, example)
        assert np.isfinite(mm.causal_trace(model, example, [5], samples=2)).all()


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["lfm2", "qwen3_5_text"])
def test_a_hybrid_goes_through_a_study_and_a_diff(cli, model_type, tokenizer, data, tmp_path):
    base, out = tiny.save(tmp_path / "base", tiny_model(model_type, len(tokenizer))), tmp_path / "out"
    sizes = ["--epochs", 1, "--candidates", 4, "--samples", 1]
    done = cli("study", data, "--name", "Ann Lee", "--model", base, *sizes, "--out", out)
    assert done.code == 0, done.err
    assert mm.load_run(out).array("attention")["masked"].layer.values[-1] == 3
    done = cli("diff", out / "masked", base, data, "--name", "Ann Lee", "--out", tmp_path / "diff")
    assert done.code == 0 and mm.load_run(tmp_path / "diff").array("attribution"), done.err


@pytest.mark.slow
def test_a_study_says_what_an_architecture_does_not_allow(cli, tokenizer, data, tmp_path):
    base, out = tiny.save(tmp_path / "base", tiny_model("cwm", len(tokenizer))), tmp_path / "out"
    sizes = ["--epochs", 1, "--candidates", 4, "--samples", 1, "--conditions", "masked"]
    assert cli("study", data, "--name", "Ann Lee", "--model", base, *sizes, "--out", out).code == 0
    assert mm.load_run(out).array("trace") and "shows no attention patterns" in (out / "report.html").read_text()


@pytest.mark.slow
def test_the_gpu_benchmark_runs_on_any_device(capsys):
    gpu.main("cpu", n_layer=1, n_embd=8, n_head=1, vocab_size=300, eos_token_id=0, bos_token_id=0)
    assert capsys.readouterr().out.count("×") == 2
