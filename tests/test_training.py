import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
import transformers as hf
from safetensors.torch import load_file

import mechmask as mm
from mechmask import cpu
from mechmask.cpu import vocabulary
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


def backward(loss, rows):
    """Two passes, since the second reuses the first one's memory."""
    with loss.function() as function:
        for _ in range(2):
            loss.model.train().zero_grad()
            (value := function(collate(rows), kept_labels(rows))).backward()
    return value


def assert_is_own_loss(loss):
    (expected_value := loss.model.train()(**collate(uneven_rows())).loss).backward()
    expected = gradients(loss.model)
    torch.testing.assert_close(backward(loss, uneven_rows()), expected_value)
    torch.testing.assert_close(gradients(loss.model), expected, atol=2e-5, rtol=1e-3)


def assert_same_weights(one, other, atol=2e-5):
    """Adam turns the rounding noise of a gradient that is really zero into whole steps, so a few may differ."""
    a, b = (torch.cat([w.flatten() for _, w in sorted(weights.items())]) for weights in (one, other))
    assert ((a - b).abs() <= atol).float().mean() > 0.996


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
    kept = -losses.FastLoss(model).log_probs(collate([row]))
    torch.testing.assert_close(kept, torch.cat([each[: i - 1], each[i:]]))
    backward(losses.FastLoss(model), [row])
    assert model.get_input_embeddings().weight.grad[example.ids[i]].abs().sum() > 0


@pytest.mark.parametrize("architecture", [*tiny.ARCHITECTURES, "phi", "opt", "bloom", "gptj"])
def test_the_fast_loss_has_hugging_faces_gradients(architecture, monkeypatch):
    monkeypatch.setattr(vocabulary, "VOCABULARY_SLICE", 256)
    model = tiny.model(architecture, pad_token_id=uneven_rows()[0]["input_ids"][1])  # some never train that row
    loss = losses.choose_loss(model, collate(uneven_rows()), "fp32")
    assert type(loss) is losses.FastLoss
    assert_is_own_loss(loss)


def mixtral(**settings):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = hf.MixtralConfig(vocab_size=700, num_hidden_layers=2, num_local_experts=4, **sizes, **settings)
    torch.manual_seed(0)
    return hf.AutoModelForCausalLM.from_config(config)


def edited(edit):
    """A Llama whose logits go through `edit` on their way to the loss, in training alone."""

    class Edited(hf.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask=None, labels=None, use_cache=None):
            logits = self.lm_head(self.model(input_ids, attention_mask).last_hidden_state)
            logits = edit(logits) if self.training else logits
            loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size)
            return hf.modeling_outputs.CausalLMOutput(loss=loss, logits=logits)

    return Edited(tiny.model("llama").config)


UNUSUAL_LOSSES = {
    "a cap that small logits never feel": lambda: tiny.model("gemma2", spread=0.002, final_logit_softcapping=30.0),
    "a tight cap": lambda: tiny.model("gemma2"),
    "logits scaled a little": lambda: tiny.model("granite", spread=0.002, logits_scaling=1.01),
    "an auxiliary loss": lambda: mixtral(output_router_logits=True, router_aux_loss_coef=0.5),
    "a faint auxiliary loss": lambda: mixtral(output_router_logits=True, router_aux_loss_coef=1e-9),
    "logits edited in place": lambda: edited(lambda logits: logits.mul_(2)),
}


@pytest.mark.parametrize("kind", UNUSUAL_LOSSES)
def test_the_fast_loss_stands_aside_where_it_would_differ(kind):
    loss = losses.choose_loss(UNUSUAL_LOSSES[kind]().eval(), collate(uneven_rows()), "auto")
    assert type(loss) is losses.StockLoss
    assert_is_own_loss(loss)


def test_the_same_models_without_those_parts_take_the_fast_loss():
    for model in (tiny.model("gemma2", final_logit_softcapping=None), mixtral(), edited(lambda logits: logits)):
        assert cpu.can_score_fast(model)
        assert_is_own_loss(losses.FastLoss(model))


def test_a_model_that_expects_shifted_labels_is_trained_on_the_next_token():
    sizes = {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16}
    model, batch = hf.BartForCausalLM(hf.BartConfig(vocab_size=700, dropout=0, **sizes)), collate(uneven_rows())
    logits = model(batch["input_ids"], use_cache=False).logits
    expected = torch.nn.functional.cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:], reduction="sum")
    with losses.choose_loss(model, batch, "auto").function() as loss:
        torch.testing.assert_close(loss(batch, 1000), expected / 1000)


@pytest.mark.parametrize("passes", [1, 2])
def test_a_mixture_of_experts_is_trained_as_the_stock_trainer_trains_it(passes, tmp_path):
    recipe = mm.Recipe(epochs=4, batch_size=2 // passes, accumulation_steps=passes, learning_rate=1e-2)
    arguments = hf.TrainingArguments(
        tmp_path,
        num_train_epochs=4,
        per_device_train_batch_size=recipe.batch_size,
        gradient_accumulation_steps=passes,
        learning_rate=1e-2,
        warmup_steps=0.1,
        weight_decay=0.01,
        use_cpu=True,
        save_strategy="no",
        report_to=[],
    )
    stock, ours, without = (mixtral(output_router_logits=True, router_aux_loss_coef=c) for c in (0.5, 0.5, 0.0))
    # Nothing predicts a row's first token, but older Trainers count its label.
    rows = [row | {"labels": [IGNORE, *row["labels"][1:]]} for row in uneven_rows()]
    hf.Trainer(stock, arguments, collate, rows).train()
    for model in (ours, without):
        trainer.fit(model, uneven_rows(), recipe, tmp_path)
    assert_same_weights(ours.state_dict(), stock.state_dict())
    with pytest.raises(AssertionError):
        assert_same_weights(without.state_dict(), stock.state_dict())


@pytest.mark.parametrize("has_bf16", [True, False])
def test_a_gpu_takes_the_stock_loss_and_bf16_only_if_it_has_it(has_bf16, monkeypatch):
    """The model only says that it is on a GPU, so this tests the decision and no kernel."""
    model, batch = tiny.model(), collate(uneven_rows())
    monkeypatch.setattr(type(model), "device", torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bf16)
    monkeypatch.setattr(losses, "_BF16_WIDTH", 0)
    monkeypatch.setattr(losses.StockLoss, "log_probs", lambda self, batch: torch.zeros(3))
    for precision, bf16 in [("fp32", False), ("bf16", True), ("auto", has_bf16)]:
        assert losses.choose_loss(model, batch, precision) == losses.StockLoss(model, bf16)


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "phi", "gemma2"])
def test_bf16_gradients_are_near_hugging_faces(architecture, monkeypatch):
    monkeypatch.setattr(vocabulary, "VOCABULARY_SLICE", 256)
    model, batch = tiny.model(architecture, spread=0.05), collate(uneven_rows())
    model(**batch).loss.backward()
    expected = gradients(model)
    backward(losses.choose_loss(model, batch, "bf16"), uneven_rows())  # Gemma 2's is the stock autocast
    errors = {name: (found - expected[name]).norm() for name, found in gradients(model).items()}
    assert errors.keys() == expected.keys()
    assert all(errors[name] < 0.02 * expected[name].norm() + 1e-4 for name in errors)
    assert max(errors.values()) > 1e-4  # fp32 would be nearer


@pytest.mark.parametrize("name, order", [("attn.W_Q", (0, 2, 1)), ("attn.W_O", (2, 0, 1)), ("mlp.W_in", (0, 1, 2))])
def test_a_weight_is_laid_out_anew_with_the_same_values(name, order):
    weight = torch.randn(2, 3, 4)
    stored = cpu.laid_out(name, weight)
    assert torch.equal(stored, weight) and stored.permute(order).is_contiguous()


def test_fast_kernels_round_only_the_weights_that_they_are_given():
    x, listed, other, bias = torch.randn(5, 64), torch.randn(8, 64), torch.randn(8, 64), torch.randn(8)
    with torch.no_grad(), cpu.fast_kernels([listed]):
        rounded, exact = torch.addmm(bias, x, listed.T), torch.nn.functional.linear(x, other, bias=bias)
    torch.testing.assert_close(exact, x @ other.T + bias)
    assert 1e-3 < (rounded - (x @ listed.T + bias)).abs().max() < 0.3


def test_bf16_is_taken_only_where_it_is_accurate(monkeypatch):
    monkeypatch.setattr(losses, "_BF16_WIDTH", 0)
    monkeypatch.setattr(cpu, "has_bf16", lambda: True)
    batch = collate(uneven_rows())
    calm, wild = tiny.model(spread=0.02), tiny.model("neo", spread=1.0)
    assert [losses.choose_loss(model, batch, "auto").bf16 for model in (calm, wild)] == [True, False]
    monkeypatch.setattr(cpu, "has_bf16", lambda: False)
    assert not losses.choose_loss(calm, batch, "auto").bf16


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_run_of_one_update_learns(lora_rank, tmp_path):
    model, batch = tiny.model(), collate(uneven_rows())
    before = model(**batch).loss
    trained, record = trainer.fit(model, uneven_rows(), mm.Recipe(epochs=1, lora_rank=lora_rank), tmp_path)
    assert record["updates"] == 1 and trained(**batch).loss < before - 1e-4


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("epochs", [1, 2, 3])
@pytest.mark.parametrize(
    "settings, cause",
    [
        ({"learning_rate": 5}, "diverged"),
        ({"learning_rate": 1e39}, "diverged"),
        ({"learning_rate": 1e-30}, "learned nothing"),
        ({"max_grad_norm": 1e-30}, "learned nothing"),  # weight decay still shrinks the weights
    ],
)
def test_a_failed_run_is_refused_and_leaves_nothing_to_resume(settings, cause, epochs, lora_rank, tmp_path):
    recipe = mm.Recipe(epochs=epochs, lora_rank=lora_rank, save_steps=2, **settings)
    with pytest.raises(mm.InputError, match=cause):
        trainer.fit(tiny.model(spread=0.02), uneven_rows(), recipe, tmp_path)
    assert not list(tmp_path.glob("checkpoint-*"))


def test_a_loss_that_rose_is_refused_even_if_the_weights_moved_little(tmp_path):
    model, _ = trainer.fit(tiny.model(), uneven_rows(), mm.Recipe(epochs=40, learning_rate=2e-2), tmp_path)
    with pytest.raises(mm.InputError, match="diverged: the loss went from"):
        trainer.fit(model, uneven_rows(), mm.Recipe(epochs=1, learning_rate=0.1), tmp_path)


def test_rows_of_very_different_loss_raise_no_false_alarm(tmp_path):
    easy, hard = uneven_rows()
    model, _ = trainer.fit(tiny.model(), [easy], mm.Recipe(epochs=20, learning_rate=1e-2), tmp_path)
    for seed in range(4):  # in some orders, the logged loss ends several nats above where it began
        trainer.fit(model, [easy, hard], mm.Recipe(epochs=1, batch_size=1, seed=seed), tmp_path)


def test_a_diverged_command_exits_with_2_and_writes_no_checkpoint(cli, base, data, tmp_path):
    done = cli("train", data, "--protect", "Ann Lee", "--model", base, "--learning-rate", 5, "--out", tmp_path / "out")
    assert done.code == 2 and "lower learning rate" in done.err and not list(tmp_path.rglob("*.safetensors"))


def test_bf16_training_ends_near_fp32(tmp_path):
    records = [
        trainer.fit(
            tiny.model(spread=0.02), uneven_rows(), replace(FAST, epochs=25, learning_rate=5e-3, precision=p), tmp_path
        )[1]
        for p in ("fp32", "bf16")
    ]
    assert [record["precision"] for record in records] == ["fp32", "bf16"]
    assert records[0]["loss_by_epoch"] != records[1]["loss_by_epoch"]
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
@pytest.mark.long
def test_two_processes_give_the_weights_of_one(base, data, tmp_path, cli):
    data.write_text(data.read_text() + "\n" + json.dumps({"text": "Ann Lee" + " and the" * 50}))  # an odd, uneven set
    command = ["train", data, "--protect", "Ann Lee", "--model", base, "--learning-rate", "1e-3"]
    command += ["--condition", "masked", "--out"]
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
    out = mm.train(
        base, examples, tmp_path / "out", condition="masked", recipe=FAST, lora_rank=2, gradient_checkpointing=True
    )
    before, after = (hf.AutoModelForCausalLM.from_pretrained(folder).transformer for folder in (base, out))
    change = after.h[0].mlp.c_fc.weight - before.h[0].mlp.c_fc.weight
    assert torch.linalg.matrix_rank(change, rtol=1e-3) == 2 and torch.equal(before.wte.weight, after.wte.weight)


def test_a_stopped_run_resumes_to_the_same_weights(examples, tmp_path, monkeypatch, capsys):
    base = tiny.save(tmp_path / "base", tiny.model(spread=0.02, resid_pdrop=0.1))
    whole = mm.train(base, examples, tmp_path / "whole", condition="masked", recipe=FAST)
    step = trainer._MaskedTrainer.training_step

    def interrupt(self, *args, **kwargs):
        if self.state.global_step == 7:
            raise KeyboardInterrupt
        return step(self, *args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer._MaskedTrainer, "training_step", interrupt)
        mm.train(base, examples, tmp_path / "stopped", condition="masked", recipe=FAST, save_steps=3)
    (tmp_path / "stopped/.mechmask/training/checkpoint-7").mkdir()  # as if killed while saving
    with pytest.raises(mm.InputError, match="no config"):
        mm.load(tmp_path / "stopped")
    resumed = mm.train(base, examples, tmp_path / "stopped", condition="masked", recipe=FAST, save_steps=3)
    assert "resuming from update 6" in capsys.readouterr().err
    torch.testing.assert_close(weights(resumed), weights(whole), atol=0, rtol=0)
