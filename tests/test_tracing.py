import numpy as np
import oracle
import pytest
import tiny
import torch

import mechmask as mm
from mechmask import hooks
from mechmask.cpu import memory

TARGET = [17, 40]


def noise_for(example, samples=3):
    return torch.randn(samples, sum(example.protected), 32, generator=torch.Generator().manual_seed(1))


def assert_matches(trace, expected):
    p_clean, p_corrupted, p_restored = expected
    assert np.ptp(p_restored) > 0.05 * p_restored.max()
    np.testing.assert_allclose([trace.p_clean, trace.p_corrupted], [p_clean, p_corrupted], rtol=3e-4)
    np.testing.assert_allclose(trace.p_restored, p_restored, rtol=3e-4)
    np.testing.assert_allclose(trace.indirect_effect, (p_restored - p_corrupted) / (p_clean - p_corrupted), atol=5e-3)


@pytest.mark.parametrize(("site", "window"), [("residual", 1), ("attention", 1), ("mlp", 2), ("head", 1)])
def test_each_site_matches_the_oracle(pair, example, site, window):
    noise = noise_for(example)
    trace = mm.causal_trace(pair.model, example, TARGET, noise=noise, site=site, window=window)
    assert_matches(trace, oracle.trace(pair.hf, example, TARGET, noise, site=site, window=window))


def test_a_small_memory_budget_gives_the_same_answer(gpt2, monkeypatch):
    example = mm.encode(gpt2.model.tokenizer, "Ann and the Ann", protect=["Ann"])
    monkeypatch.setattr(memory, "_CPU_FLOATS", 2500)
    rows = []
    spy = hooks.edit(hooks.residual(2), lambda x: rows.append(x.shape[0] * x.shape[1]) or x)
    trace = mm.causal_trace(gpt2.model, example, TARGET, noise=noise_for(example, 5), hooks=[spy])
    assert_matches(trace, oracle.trace(gpt2.hf, example, TARGET, noise_for(example, 5)))
    assert max(rows) * 4 * 32 <= 2500


def test_swapping_in_other_text(gpt2, example):
    other = mm.encode(gpt2.model.tokenizer, example.text.replace("Ann", "Amn"))
    trace = mm.causal_trace(gpt2.model, example, TARGET, swap="Amn Lee")
    assert_matches(trace, oracle.trace(gpt2.hf, example, TARGET, swap=other.ids))


@pytest.mark.parametrize("ours", [True, False])
def test_under_a_hook_that_names_a_position(pair, example, ours):
    def zero(x):
        x[:, -3 + len(example)] = 0

    hook = (
        hooks.ablate(hooks.mlp_output(0), len(example) - 3) if ours else (hooks.mlp_output(0), lambda x, hook: zero(x))
    )
    trace = mm.causal_trace(pair.model, example, TARGET, noise=noise_for(example), hooks=[hook])
    with oracle.blocks(pair.hf)[0].mlp.register_forward_hook(lambda _, __, out: zero(out)):
        assert_matches(trace, oracle.trace(pair.hf, example, TARGET, noise_for(example)))


def test_noise_units_and_seeds(model, example):
    deviation = model.W_E.std().item()
    default = mm.causal_trace(model, example, " it", samples=40)
    assert default.noise_std == pytest.approx(3 * deviation, rel=0.05)
    absolute = mm.causal_trace(model, example, " it", samples=40, noise=3 * deviation, noise_unit="absolute")
    np.testing.assert_allclose(default.p_restored, absolute.p_restored, rtol=1e-3)
    assert mm.causal_trace(model, example, " it", samples=40, seed=1).p_corrupted != default.p_corrupted


def test_without_a_gap_the_effect_is_undefined(model, example):
    trace = mm.causal_trace(model, example, TARGET, noise=0.0)
    assert np.isnan(trace).all() and "undefined" in repr(trace)
    np.testing.assert_allclose(trace.p_restored, trace.p_clean, rtol=1e-4)


def test_roles_line_up_prompts_of_different_shapes(model):
    texts = ["The Ann Lee was in the", "Ann is the"]
    examples = [mm.encode(model.tokenizer, text, ["Ann Lee", "Ann"]) for text in texts]
    one, two = (mm.causal_trace(model, e, " it", seed=seed) for seed, e in enumerate(examples))
    mean = mm.mean_trace(model, examples, " it")
    first, last = ([e.protected_positions[i] for e in examples] for i in (0, -1))
    by_role = {role: mean.p_restored.sel(role=role).values for role in mean.role.values}
    np.testing.assert_allclose(by_role["before"], one.p_restored.values[:, : first[0]].mean(1))
    np.testing.assert_allclose(
        by_role["last protected"], (one.p_restored.values[:, last[0]] + two.p_restored.values[:, last[1]]) / 2
    )
    np.testing.assert_allclose(mean.sel(role="last token", layer=2), 1, atol=1e-3)
    assert mean.prompts.values.tolist()[:2] == [1, 2]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"target": ""}, "empty"),
        ({"noise": torch.zeros(2, 1, 32)}, "shape"),
        ({"samples": 0}, "at least 1"),
        ({"site": "logits"}, "site must be"),
        ({"target": [5] * 300}, "context length"),
        ({"target": [5000]}, "outside"),
    ],
)
def test_bad_input(model, example, options, reason):
    with pytest.raises(mm.InputError, match=reason):
        mm.causal_trace(model, example, **{"target": " it"} | options)


def test_nothing_protected_is_an_error(model):
    with pytest.raises(mm.InputError, match="no protected token"):
        mm.causal_trace(model, mm.encode(model.tokenizer, "no name", ["Ann"]), " it")


@pytest.mark.parametrize("metric", ["log_probability", "logit_difference"])
def test_other_metrics_match_the_oracle(gpt2, example, metric):
    other = mm.encode(gpt2.model.tokenizer, example.text.replace("Ann", "Amn"))
    scores = [oracle.patched_log_probs(gpt2.hf, other.ids, gpt2.hf, example.ids, [token]) for token in TARGET]
    versus = {"versus": TARGET[1:]} if metric == "logit_difference" else {}
    clean, corrupted, restored = (ours - theirs if versus else ours for ours, theirs in zip(*scores, strict=True))
    trace = mm.causal_trace(gpt2.model, example, TARGET[:1], swap="Amn Lee", metric=metric, **versus)
    np.testing.assert_allclose(trace, (restored - corrupted) / (clean - corrupted), atol=2e-3)


def test_chosen_layers_and_positions_are_a_part_of_the_whole(model, example):
    whole = mm.causal_trace(model, example, TARGET, samples=2)
    part = mm.causal_trace(model, example, TARGET, samples=2, layers=[0, -1], positions="protected")
    expected = whole.p_restored.sel(layer=[0, 2], position=example.protected_positions)
    np.testing.assert_allclose(part.p_restored, expected, rtol=1e-4)
    assert part.token.values.tolist() == expected.token.values.tolist()


@pytest.mark.parametrize("stand_in", ["Q", "Zyxwv Qorb Junior"])
def test_a_stand_in_of_another_length_lines_up_at_the_ends(gpt2, example, stand_in):
    other = mm.encode(gpt2.model.tokenizer, example.text.replace("Ann Lee", stand_in), stand_in)
    first, shift = example.protected_positions[0], len(other) - len(example)
    start = other.protected_positions[0]
    pairs = {p: p if p < first else p + shift for p in range(len(example)) if p < first or p + shift >= start}
    expected = oracle.patched_log_probs(gpt2.hf, other.ids, gpt2.hf, example.ids, TARGET, pairs=pairs)[2]
    trace = mm.causal_trace(gpt2.model, example, TARGET, swap=stand_in, metric="log_probability")
    assert shift
    np.testing.assert_allclose(trace.score_restored, expected, atol=2e-4)


@pytest.mark.parametrize("site", ["residual", "attention", "mlp", "head"])
def test_attribution_is_exact_where_it_says_and_first_order_elsewhere(pair, site):
    example = mm.encode(pair.model.tokenizer, "The work of Ann" + " was done in the" * 3, "Ann")
    noise = 0.004 * noise_for(example, 1)  # so small that the first order is nearly all
    trace = mm.causal_trace(pair.model, example, [17], noise=noise, site=site, method="attribution")
    _, corrupted, restored = oracle.trace(pair.hf, example, [17], noise, site=site)
    change, exact = restored - corrupted, trace.exact.values
    assert not exact.all() and trace.method == "attribution"
    np.testing.assert_allclose(trace.p_restored.values[exact], restored[exact], rtol=1e-4)
    errors = (trace.p_restored.values - trace.p_corrupted - change)[~exact]
    assert np.linalg.norm(errors) < 0.3 * np.linalg.norm(change[~exact])


def test_the_default_method_depends_on_the_cost_and_says_so(model, example, monkeypatch, capsys):
    monkeypatch.setattr("mechmask.analysis.grids._MOST_EXACT_PRODUCTS", 0)
    long = mm.encode(model.tokenizer, "Ann" + " was in the" * 30, "Ann")
    assert mm.causal_trace(model, example, [17]).method == "exact"
    assert mm.causal_trace(model, long, [17], samples=1).method == "attribution"
    assert "by attribution" in capsys.readouterr().err


def test_a_missing_leading_space_is_pointed_out(model, example):
    with pytest.warns(UserWarning, match="no leading space"):
        mm.causal_trace(model, example, "it", samples=1)


def test_noise_is_scaled_as_gemma_scales_its_embeddings(tokenizer, example):
    hf = tiny.model("gemma2")
    seen = hf.get_input_embeddings()(torch.arange(len(tokenizer))).std().item()
    assert seen > 5 * hf.get_input_embeddings().weight.std()
    trace = mm.causal_trace(mm.to_hooked(hf, tokenizer), example, [17], samples=40)
    assert trace.noise_std == pytest.approx(3 * seen, rel=0.05)
