import copy
from functools import cache

import numpy as np
import oracle
import pytest
import tiny
import torch

import mechmask as mm
from mechmask.views.traces import tracing

TARGET = [17, 40]


@cache
def other_seed(architecture="gpt2", **settings):
    hf = tiny.model(architecture, seed=1, **settings)
    return hf, mm.to_hooked(hf, tiny.tokenizer())


def assert_matches(patch, expected):
    in_donor, own, patched = expected
    assert np.ptp(patched) > 0.1
    np.testing.assert_allclose([patch.score_clean, patch.score_corrupted], [in_donor, own], atol=2e-4)
    np.testing.assert_allclose(patch.score_restored, patched, atol=2e-4)
    np.testing.assert_allclose(patch.log_effect, patched - own, atol=4e-4)
    np.testing.assert_allclose(patch, (patched - own) / (in_donor - own), atol=2e-3)


@pytest.mark.parametrize("site", ["residual", "attention", "mlp", "head"])
@pytest.mark.parametrize(("architecture", "kind"), [("gpt2", "auto"), ("llama", "bridge")])
def test_each_site_matches_the_oracle(architecture, kind, site, tokenizer):
    hf, (donor_hf, donor) = tiny.model(architecture), other_seed(architecture)
    example = mm.encode(tokenizer, "The work of Q was")
    patch = mm.patch_between(mm.to_hooked(hf, tokenizer, kind=kind), donor, example, TARGET, site=site)
    assert_matches(patch, oracle.patched_log_probs(hf, example.ids, donor_hf, example.ids, TARGET, site))


def test_a_list_is_averaged_by_role(model):
    donor = other_seed()[1]
    examples = [mm.encode(model.tokenizer, text, "Q") for text in ("The work of Q was in", "No name")]
    one, two = (mm.patch_between(model, donor, e, [t]) for e, t in zip(examples, TARGET, strict=True))
    mean = mm.patch_between(model, donor, examples, [[17], [40]])
    ends = (one.score_restored[:, -1] + two.score_restored[:, -1]) / 2
    np.testing.assert_allclose(mean.score_restored.sel(role="last token"), ends)
    np.testing.assert_allclose(mean.sel(role="last protected"), one[:, examples[0].protected_positions[-1]])
    section = tracing({"patched": mean})
    assert "replaced with the donor's" in section.text and "ln P donor" in section.table.header


def test_a_model_patched_with_itself_does_not_move(model, example):
    patch = mm.patch_between(model, model, example, TARGET)
    assert np.isnan(patch).all() and abs(patch.log_effect).max() < 1e-4


def test_a_donor_with_fewer_embedding_rows_reads_the_models(tokenizer):
    larger = copy.deepcopy(tokenizer)
    larger.add_tokens(["<user>"])
    hf, (donor_hf, donor) = tiny.model(vocab_size=len(larger)), other_seed(tie_word_embeddings=False)
    model, example = mm.to_hooked(hf, larger), mm.encode(larger, "The<user> work was")
    lent = copy.deepcopy(donor_hf)
    rows = torch.cat([lent.transformer.wte.weight, hf.transformer.wte.weight[-1:]])
    lent.transformer.wte = torch.nn.Embedding.from_pretrained(rows)
    expected = oracle.patched_log_probs(hf, example.ids, lent, example.ids, TARGET)
    assert_matches(mm.patch_between(model, donor, example, TARGET), expected)
    with pytest.raises(mm.InputError, match="cannot predict"):
        mm.patch_between(model, donor, example, "<user>")


def test_unlike_models_are_refused(model, example):
    for donor, reason in ((other_seed("llama"), "architecture"), (other_seed(n_layer=2), "layers 3 against 2")):
        with pytest.raises(mm.InputError, match=reason):
            mm.patch_between(model, donor[1], example, TARGET)
    retrained = model.tokenizer.train_new_from_iterator(["other words entirely"], 300)
    with pytest.raises(mm.InputError, match="different tokenizers"):
        mm.patch_between(model, mm.to_hooked(tiny.model(), retrained), example, TARGET)
