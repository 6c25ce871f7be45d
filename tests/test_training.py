import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import psutil
import pytest
import tiny
import torch
import transformers as hf
from safetensors.torch import load_file

import mechmask as mm
from mechmask.cpu import kernels, products
from mechmask.cpu import optimizer as optimizers
from mechmask.training import loss as losses
from mechmask.training import trainer
from mechmask.training.rows import IGNORE, Row, collate, kept_labels, make_rows

FAST = mm.Recipe(epochs=2, learning_rate=1e-3)


@pytest.fixture
def examples(tokenizer):
    texts = [f"Study {n} was led by Ann Lee" + " in the old laboratory" * (1 + n % 3) for n in range(7)]
    return [mm.encode(tokenizer, text, "Ann Lee") for text in texts]


def uneven_rows():
    """Rows of 11 and 101 tokens, with a few masked."""
    ids = [torch.randint(1, 700, (n,), generator=torch.Generator().manual_seed(n)).tolist() for n in (11, 101)]
    return [Row(input_ids=row, labels=[IGNORE if i in (3, 4) else t for i, t in enumerate(row)]) for row in ids]


def gradients(model):
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def assert_same_weights(one, other, atol=2e-5):
    """Adam turns the rounding noise of a gradient that is really zero into whole steps, so a few may differ."""
    a, b = (torch.cat([w.flatten() for _, w in sorted(weights.items())]) for weights in (one, other))
    assert ((a - b).abs() > atol).float().mean() < 0.004


def weights(folder):
    return load_file(folder / "model.safetensors")


def test_one_protected_token_drops_one_loss_and_keeps_its_gradient(tokenizer):
    example = mm.encode(tokenizer, "It was Q in the work", spans=[(7, 8)])
    (i,), (row,) = example.protected_positions, make_rows([example], tokenizer, "masked", 64)[0]
    assert row["labels"] == [IGNORE if n == i else token for n, token in enumerate([*example.ids, 0])]
    model = tiny.model("llama")  # untied, so the embedding's gradient can only come from being read
    each = torch.nn.functional.cross_entropy(
        model(torch.tensor([example.ids])).logits[0], torch.tensor(row["input_ids"][1:]), reduction="none"
    )
    with (loss := losses.FastLoss(model, torch.float32)).installed():
        kept = -loss.log_probs(collate([row]))
        kept.sum().backward()
    torch.testing.assert_close(kept, torch.cat([each[: i - 1], each[i:]]))
    assert model.get_input_embeddings().weight.grad[example.ids[i]].abs().sum() > 0


@pytest.mark.parametrize("architecture", [*tiny.ARCHITECTURES, "phi", "opt"])
def test_the_fast_loss_has_hugging_faces_gradients(architecture, monkeypatch):
    monkeypatch.setattr(products, "VOCABULARY_SLICE", 256)
    model, batch = tiny.model(architecture), collate(uneven_rows())
    (expected_loss := model(**batch).loss).backward()
    expected, loss = gradients(model), losses.FastLoss(model, torch.float32)
    for _ in range(2):  # the second pass reuses the buffers
        model.zero_grad()
        with loss.installed():
            (value := -loss.log_probs(batch).sum() / kept_labels(uneven_rows())).backward()
    torch.testing.assert_close(value, expected_loss)
    torch.testing.assert_close(gradients(model), expected, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "phi", "gemma2"])
def test_bf16_gradients_are_near_hugging_faces(architecture, monkeypatch):
    monkeypatch.setattr(products, "VOCABULARY_SLICE", 256)
    model, batch = tiny.model(architecture, spread=0.05), collate(uneven_rows())
    model.config.final_logit_softcapping = None  # Gemma's tied embedding is its own module, which autograd serves
    model(**batch).loss.backward()
    expected, loss = gradients(model), losses.FastLoss(model, torch.bfloat16)
    loss.weights.gradient_dtype = torch.bfloat16
    for _ in range(2):
        model.zero_grad()
        with loss.installed():
            (-loss.log_probs(batch).sum() / kept_labels(uneven_rows())).backward()
    assert model.get_output_embeddings().weight.grad.dtype == torch.bfloat16
    for name, found in gradients(model).items():
        assert (found - expected[name]).norm() < 0.02 * expected[name].norm() + 1e-4, name


@pytest.mark.parametrize("max_norm", [0, 1.0])
def test_the_one_pass_optimizer_is_adamw_after_clipping(max_norm, monkeypatch):
    monkeypatch.setattr(optimizers, "_CHUNK", 1000)
    torch.manual_seed(0)
    expected = [torch.nn.Parameter(w) for w in (torch.randn(3000, 7).T, torch.randn(5))]
    ours = [torch.nn.Parameter(w.detach().clone()) for w in expected]
    copies = {ours[0]: torch.empty(7, 3000, dtype=torch.bfloat16)}
    stock, fast = torch.optim.AdamW(expected, lr=0.01), optimizers.OnePassAdamW(ours, copies, max_norm, lr=0.01)
    for scale in (10, 1e-3, 1):
        for one, other in zip(expected, ours, strict=True):
            other.grad_dtype = None
            other.grad = (scale * torch.randn(one.shape)).bfloat16()
            one.grad = other.grad.float()
        torch.nn.utils.clip_grad_norm_(expected, max_norm or float("inf"))
        stock.step(), fast.step()
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(fast.state_dict()["state"], stock.state_dict()["state"], atol=1e-4, rtol=0.01)
    assert torch.equal(copies[ours[0]], ours[0].bfloat16())


@pytest.mark.skipif(not kernels._HAS_GLIBC, reason="other allocators are left alone")
def test_memory_is_reused_inside_the_block_and_given_back_after_it():
    def resident():
        return psutil.Process().memory_info().rss

    kernels.release_memory()
    before = resident()
    with kernels.reused_memory(600_000_000, torch.device("cpu")):
        assert resident() - before < 100e6
        tensors = [torch.ones(1_000_000) for _ in range(100)]
        del tensors
        assert resident() - before > 300e6
        kernels.release_memory()
        assert resident() - before < 100e6


def test_the_quick_dropout_drops_the_right_share_and_keeps_the_mean():
    torch.manual_seed(0)
    dropped = losses._dropout(torch.nn.Dropout(0.1), torch.ones(100_001, 4))
    torch.testing.assert_close((dropped == 0).float().mean(0), torch.full([4], 0.1), atol=0.004, rtol=0)
    assert dropped.mean() == pytest.approx(1, abs=0.003)


def test_bf16_is_taken_only_where_it_is_accurate(monkeypatch):
    monkeypatch.setattr(losses, "_BF16_WIDTH", 0)
    monkeypatch.setattr(losses, "has_fast_bf16", lambda device: True)
    batch = collate(uneven_rows())
    calm, wild = tiny.model(spread=0.02), tiny.model("neo", spread=1.0)
    assert [losses.choose_loss(model, batch, "auto").precision for model in (calm, wild)] == ["bf16", "fp32"]
    assert type(losses.choose_loss(tiny.model("gemma2"), batch, "auto")) is losses.StockLoss
    monkeypatch.setattr(losses, "has_fast_bf16", lambda device: False)
    assert losses.choose_loss(calm, batch, "auto").precision == "fp32"


def test_bf16_training_ends_near_fp32(tmp_path):
    records = [
        trainer.fit(
            tiny.model(spread=0.02), uneven_rows(), replace(FAST, epochs=25, learning_rate=5e-3, precision=p), tmp_path
        )[1]
        for p in ("fp32", "bf16")
    ]
    assert records[0]["loss_by_epoch"][-1] < 0.85 * records[0]["loss_by_epoch"][0]
    assert records[1]["loss_by_epoch"][-1] == pytest.approx(records[0]["loss_by_epoch"][-1], rel=0.01)


@pytest.mark.parametrize("settings", [{}, {"batch_size": 1, "accumulation_steps": 2}, {"gradient_checkpointing": True}])
def test_the_recipe_equals_a_plain_torch_loop(settings, tmp_path):
    expected, batch = tiny.model().train(), collate(uneven_rows())
    decayed, others = ([p for p in expected.parameters() if (p.ndim > 1) == matrix] for matrix in (True, False))
    optimizer = torch.optim.AdamW(
        [{"params": decayed, "weight_decay": 0.01}, {"params": others, "weight_decay": 0}], lr=5e-3
    )
    schedule, history = hf.get_linear_schedule_with_warmup(optimizer, 1, 10), []
    for _ in range(10):
        (value := expected(**batch).loss).backward()
        history.append(value.item())
        assert torch.nn.utils.clip_grad_norm_(expected.parameters(), 1.0) > 1
        optimizer.step(), schedule.step(), optimizer.zero_grad()
    actual, record = trainer.fit(
        tiny.model(), uneven_rows(), mm.Recipe(epochs=10, learning_rate=5e-3, **settings), tmp_path
    )
    np.testing.assert_allclose(record["loss_by_epoch"], history, rtol=1e-4)
    assert_same_weights(actual.state_dict(), expected.state_dict())


@pytest.mark.slow
def test_two_processes_give_the_weights_of_one(base, data, tmp_path, cli):
    data.write_text(data.read_text() + "\n" + json.dumps({"text": "Ann Lee" + " and the" * 50}))  # an odd, uneven set
    command = ["train", data, "--protect", "Ann Lee", "--model", base, "--learning-rate", "1e-3", "--out"]
    assert cli(*command, tmp_path / "one").code == 0
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        done = subprocess.run(
            [*launcher, "-m", "mechmask", *map(str, command), tmp_path / "two"],
            capture_output=True,
            text=True,
            timeout=200,
        )
    assert done.returncode == 0, done.stderr
    assert_same_weights(weights(tmp_path / "one"), weights(tmp_path / "two"))


def test_lora_changes_only_the_adapted_layers_and_saves_a_whole_model(base, examples, tmp_path):
    out = mm.train(base, examples, tmp_path / "out", recipe=FAST, lora_rank=2, gradient_checkpointing=True)
    before, after = (hf.AutoModelForCausalLM.from_pretrained(folder).transformer for folder in (base, out))
    change = after.h[0].mlp.c_fc.weight - before.h[0].mlp.c_fc.weight
    assert torch.linalg.matrix_rank(change, rtol=1e-3) == 2 and torch.equal(before.wte.weight, after.wte.weight)


def test_a_stopped_run_goes_on_to_the_same_weights(examples, tmp_path, monkeypatch, capsys):
    base = tiny.save(tmp_path / "base", tiny.model(spread=0.02, resid_pdrop=0.1))
    whole = mm.train(base, examples, tmp_path / "whole", recipe=FAST)
    step = trainer._MaskedTrainer.training_step

    def interrupt(self, *args, **kwargs):
        if self.state.global_step == 7:
            raise KeyboardInterrupt
        return step(self, *args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer._MaskedTrainer, "training_step", interrupt)
        mm.train(base, examples, tmp_path / "stopped", recipe=FAST, save_steps=3)
    (tmp_path / "stopped/.mechmask/training/checkpoint-7").mkdir()  # as if killed while saving
    with pytest.raises(mm.InputError, match="no config"):
        mm.load(tmp_path / "stopped")
    resumed = mm.train(base, examples, tmp_path / "stopped", recipe=FAST, save_steps=3)
    assert "going on from update 6" in capsys.readouterr().err
    torch.testing.assert_close(weights(resumed), weights(whole), atol=0, rtol=0)
