import numpy as np
import oracle
import pytest
import tiny
import torch

import mechmask as mm
from mechmask import hooks


def difference(hf, ids, target=17, versus=40):
    scores = oracle.log_probs(hf, ids)[-1]
    return float(scores[target] - (scores.mean() if versus is None else scores[versus]))


def test_each_head_and_mlp_matches_the_oracle(pair, example):
    by_head, by_mlp = oracle.logit_parts(pair.hf, example.ids, 17, 40)
    found = mm.logit_attribution(pair.model, example, [17], versus=[40])
    np.testing.assert_allclose(found.by_head, by_head, atol=1e-4)
    np.testing.assert_allclose(found.values[found.part == "mlp"], by_mlp, atol=1e-4)
    assert found.values.sum() == pytest.approx(difference(pair.hf, example.ids), abs=1e-3)


@pytest.mark.parametrize("architecture", ["qwen2", "gemma2", "mistral", "granite", "opt", "phi", "gptj", "bloom"])
def test_the_parts_sum_to_the_real_difference(architecture, tokenizer, example):
    hf = tiny.model(architecture)
    found = mm.logit_attribution(mm.to_hooked(hf, tokenizer), example, [17])
    assert found.values.sum() == pytest.approx(difference(hf, example.ids, versus=None), abs=1e-3)
    if architecture in ("qwen2", "gemma2", "mistral", "granite"):  # these have no output bias, so the heads are all
        np.testing.assert_allclose(found.values[found.part == "attention bias"], 0, atol=1e-4)


def test_what_a_hook_writes_is_a_part_of_its_own(gpt2, example):
    ablated = mm.logit_attribution(gpt2.model, example, [17], hooks=[hooks.ablate(hooks.head_outputs(1), heads=2)])
    assert ablated.by_head[1, 2] == 0 and abs(ablated.sel(component="hooks")) < 1e-4
    steered = mm.logit_attribution(gpt2.model, example, [17], hooks=[hooks.steer(hooks.residual(2), torch.arange(32))])
    assert abs(steered.sel(component="hooks")) > 0.01


def test_longer_targets_are_attributed_where_they_part(gpt2, example):
    with pytest.warns(UserWarning, match="token 2 of the target"):
        found = mm.logit_attribution(gpt2.model, example, [5, 17, 3], versus=[5, 40])
    assert found.logit_difference == pytest.approx(difference(gpt2.hf, [*example.ids, 5]), abs=1e-4)
    with pytest.raises(mm.InputError, match="do not differ"):
        mm.logit_attribution(gpt2.model, example, [5], versus=[5, 40])


@pytest.mark.parametrize("at", ["last", "protected", "all"])
def test_a_direction_is_the_difference_of_mean_streams(pair, at):
    texts = ["The work of Ann Lee was done", "Ann is", "It was in the year by Q and", "By Q"]
    examples = [mm.encode(pair.model.tokenizer, text, ["Ann Lee", "Ann", "Q"]) for text in texts]
    chosen = {"last": lambda e: [-1], "protected": lambda e: e.protected_positions, "all": lambda e: slice(None)}[at]
    means = torch.stack([oracle.streams(pair.hf, e.ids)[:, chosen(e)].mean(1) for e in examples])
    found = mm.direction(pair.model, examples[:3], examples[3:], at=at)
    np.testing.assert_allclose(found, means[:3].mean(0) - means[3], atol=1e-4)
