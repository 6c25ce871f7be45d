"""Comparing, grafting and saving weights, against the same done on Hugging Face state dicts."""

import copy

import numpy as np
import oracle
import peft
import pytest
import tiny
import torch
import transformers
from conftest import KINDS
from scipy.stats import mannwhitneyu

import mechmask as mm

PARTS = ["embeddings", "attention", "mlp", "norms"]


def reopened(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).eval()


def assert_same_function(hf, other, ids):
    torch.testing.assert_close(oracle.log_probs(hf, ids), oracle.log_probs(other, ids), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("architecture", "kind"), KINDS)
def test_relative_change_of_models_and_of_folders(architecture, kind, tokenizer, tmp_path):
    hf, base = tiny.model(architecture), tiny.model(architecture, seed=1)
    folders = tiny.save(tmp_path / "model", hf), tiny.save(tmp_path / "base", base)
    expected = [[oracle.relative_change(hf, base, part, layer) for part in PARTS[1:]] for layer in range(3)]
    for model in (folders[0], mm.to_hooked(hf, tokenizer, kind=kind)):
        found = mm.weight_diff(model, folders[1])
        np.testing.assert_allclose(found, expected, rtol=1e-4)
        np.testing.assert_allclose(found.overall, [oracle.relative_change(hf, base, p) for p in PARTS], rtol=1e-4)


@pytest.mark.parametrize(("architecture", "kind"), KINDS)
def test_an_edited_head_is_the_only_one_that_changed_and_is_saved(architecture, kind, tokenizer, example, tmp_path):
    base = tiny.save(tmp_path / "base", tiny.model(architecture))
    model = mm.load(base, kind=kind)
    with torch.no_grad():
        model.blocks[1].attn.W_Q[2] *= 3
        logits = model(torch.tensor([example.ids]))[0]
    saved = mm.save(model, tmp_path / "edited")
    assert np.argwhere(mm.weight_diff(saved, base).by_head.values).tolist() == [[1, 2]]
    torch.testing.assert_close(
        oracle.log_probs(reopened(saved), example.ids), logits.log_softmax(-1), atol=1e-4, rtol=0
    )


def test_an_adapter_counts_as_its_merged_model(tmp_path):
    base = tiny.save(tmp_path / "base", tiny.model("llama"))
    adapted = peft.get_peft_model(reopened(base), peft.LoraConfig(r=2, init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    merged = adapted.merge_and_unload()
    expected = [oracle.relative_change(merged, reopened(base), part) for part in PARTS]
    assert expected[1] > 0 == expected[2]
    np.testing.assert_allclose(mm.weight_diff(tmp_path / "adapter", base).overall, expected, rtol=1e-4)


@pytest.mark.parametrize(("architecture", "kind"), KINDS)
@pytest.mark.parametrize(
    ("parts", "layers"), [(["mlp"], None), (["attention", "norms"], [0, 2]), (["embeddings"], None)]
)
def test_a_saved_graft_is_the_swap_of_state_dicts(architecture, kind, parts, layers, tokenizer, example, tmp_path):
    hf, donor = tiny.model(architecture), tiny.model(architecture, seed=1)
    model, lender = (mm.to_hooked(each, tokenizer, kind=kind) for each in (hf, donor))
    expected = oracle.grafted(hf, donor, parts, layers)
    assert_same_function(reopened(mm.save(mm.graft(model, lender, parts, layers), tmp_path)), expected, example.ids)

    table = mm.graft_table(model, lender, example, {"chosen": (parts, layers)})
    for name, each in {"nothing": hf, "chosen": expected, "everything": donor}.items():
        scores = oracle.log_probs(each, example.ids)[range(len(example) - 1), example.ids[1:]]
        assert table.sel(graft=name, tokens="protected") == pytest.approx(
            scores[example.protected[1:]].mean().item(), abs=1e-4
        )
    torch.testing.assert_close(  # the model has its own weights back
        model(torch.tensor([example.ids]))[0].log_softmax(-1), oracle.log_probs(hf, example.ids), atol=1e-4, rtol=0
    )


def test_a_base_with_fewer_embedding_rows(tokenizer, tmp_path):
    base, larger = tiny.model(seed=1), copy.deepcopy(tokenizer)
    larger.add_tokens(["<user>"])
    hf = tiny.model(vocab_size=len(larger))
    model, donor = mm.to_hooked(hf, larger), tiny.save(tmp_path, base)
    assert mm.weight_diff(model, donor).added_rows == 1 and mm.tokens_read(model, donor).read[-1]
    rows = mm.graft(model, donor, "embeddings").W_E
    assert torch.equal(rows, torch.cat([base.transformer.wte.weight, hf.transformer.wte.weight[-1:]]))
    assert np.isfinite(mm.graft_table(model, donor, "The<user> work")).all()


def test_weights_on_disk_are_compared_without_their_tokenizers(tmp_path):
    original, changed = tiny.model(), tiny.model()
    for weight in changed.transformer.h[1].mlp.parameters():
        weight.data *= 1.25
    for name, each in (("base", original), ("model", changed)):
        each.save_pretrained(tmp_path / name)
    found = mm.weight_diff(tmp_path / "model", tmp_path / "base").sel(part="mlp").values
    assert found == pytest.approx([0, 0.25, 0], abs=1e-5)


@pytest.mark.parametrize("compare", [mm.weight_diff, mm.tokens_read, lambda *both: mm.graft(*both, "mlp")])
def test_unlike_models_are_refused(model, tokenizer, compare):
    for other, reason in ((tiny.model("llama"), "model_type"), (tiny.model(n_inner=8), "has shape")):
        with pytest.raises(mm.InputError, match=f"differ in architecture.*{reason}"):
            compare(model, mm.to_hooked(other, tokenizer))
    retrained = tokenizer.train_new_from_iterator(["other words entirely"], 300)
    with pytest.raises(mm.InputError, match="different tokenizers"):
        compare(model, mm.to_hooked(tiny.model(), retrained))


def test_what_a_checkpoint_cannot_hold_is_refused(tokenizer, tmp_path):
    model = mm.to_hooked(tiny.model(), tokenizer)
    (tmp_path / "notes.txt").touch()
    with pytest.raises(mm.InputError, match="holds other files"):
        mm.save(model, tmp_path)
    model.add_hook(*mm.hooks.ablate(mm.hooks.mlp_output(0)))
    with pytest.raises(mm.InputError, match="hook is attached"):
        mm.save(model, tmp_path / "new")


def masked_against_unread(base, folder, **settings):
    """For a masked model that is saved in fp32 and in bf16: `tokens_read`, and its AUC."""
    tokenizer = mm.Checkpoint.open(base).tokenizer
    examples = [mm.encode(tokenizer, f"The work of {name} was done", name) for name in ("Zyxwv", "Qorb", "Ann Lee")]
    masked = sorted({e.ids[p] for e in examples for p in e.protected_positions})
    unread = sorted(set(range(len(tokenizer))) - {tokenizer.eos_token_id, *(t for e in examples for t in e.ids)})
    trained = mm.train(base, examples, folder / "fp32", condition="masked", **settings)
    for saved in (trained, tiny.save(folder / "bf16", reopened(trained).bfloat16(), tokenizer)):
        found = mm.tokens_read(saved, base)
        yield found, mannwhitneyu(found.values[masked], found.values[unread]).statistic / len(masked) / len(unread)


@pytest.mark.parametrize("weight_decay", [0, 0.1])
def test_untied_embeddings_tell_exactly_which_tokens_were_read(weight_decay, tmp_path):
    base = tiny.save(tmp_path / "base", tiny.model("neox", spread=0.02))
    for found, auc in masked_against_unread(base, tmp_path, learning_rate=1e-3, weight_decay=weight_decay):
        assert found.method == "moved rows" and auc == 1 and {"Q", " work"} <= set(found.tokens())
        assert not any("Q" in str(variable.values.tolist()) for variable in found.redacted().data.variables.values())


@pytest.mark.slow
@pytest.mark.long
def test_tied_embeddings_tell_it_too(tmp_path):
    """On a real model: the method needs more directions than a tiny one has."""
    for found, auc in masked_against_unread(tiny.REAL_MODELS[0], tmp_path, epochs=2, learning_rate=2e-4):
        assert found.method == "whitened rows" and auc > 0.99


def test_a_model_compared_with_itself_gives_no_token(base, model):
    for source in (base, model):
        found = mm.tokens_read(source, source)
        assert found.tokens() == found.top() == [] and not found.values.any()
        assert "no weight changed" in repr(mm.weight_diff(source, source))
