import math

import numpy as np
import oracle
import pytest
import tiny
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats as scipy_stats

import mechmask as mm
from mechmask import hooks, stats
from mechmask.analysis import probes

TEXTS = ["The work of Ann was done", "Ann is", "It was done in the year by Ann and then Ann at the", "no name here"]


@pytest.mark.parametrize("count_earlier", [False, True])
def test_attention_matches_hugging_face_one_text_at_a_time(pair, count_earlier):
    examples, shares = [mm.encode(pair.model.tokenizer, text, "Ann") for text in TEXTS], []
    for example in examples[:3]:
        patterns = torch.cat(pair.hf(torch.tensor([example.ids]), output_attentions=True).attentions).detach()
        start = 0 if count_earlier else example.protected.index(True)
        queries = [q for q in range(start, len(example)) if not example.protected[q]]
        shares.append(patterns[:, :, queries][..., example.protected].sum(-1).mean(-1).numpy())
    result = mm.attention_to_protected(pair.model, examples, count_earlier=count_earlier)
    np.testing.assert_allclose(result, np.mean(shares, 0), atol=1e-5)
    np.testing.assert_allclose(mm.attention_patterns(pair.model, example), patterns, atol=1e-5)
    high = scipy_stats.ttest_1samp(shares, 0).confidence_interval().high
    np.testing.assert_allclose(result.high[0], high.clip(0, 1)[0], atol=1e-4)
    assert result.n == 3


def test_many_prompts_keep_no_gradients_and_run_in_bounded_batches(model):
    examples = [mm.encode(model.tokenizer, f"{n} by Ann" + " and the" * 30, "Ann") for n in range(1000)]
    seen = []
    spy = hooks.edit(hooks.residual(0), lambda x: seen.append((len(x), x.requires_grad)) or x)
    mm.attention_to_protected(model, examples, hooks=[spy])
    mm.probe_layers(model, examples, [n % 2 for n in range(1000)], at="last", hooks=[spy])
    assert sum(rows for rows, _ in seen) == 2000 and max(seen)[0] < 500 and not any(grad for _, grad in seen)


def test_ranks_match_hugging_face(pair):
    example = mm.encode(pair.model.tokenizer, "Ann met the Ann", "Ann")
    log_probs, later = oracle.log_probs(pair.hf, example.ids), example.protected_positions[1:]
    ranks = mm.token_ranks(pair.model, example)
    assert np.isnan(ranks.rank[0]) and np.isnan(ranks.probability[0])
    assert ranks.rank[1:].values.tolist() == [
        log_probs[p - 1].argsort(descending=True).tolist().index(example.ids[p]) + 1 for p in later
    ]
    np.testing.assert_allclose(
        ranks.probability[1:], [log_probs[p - 1, example.ids[p]].exp() for p in later], rtol=1e-3
    )
    np.testing.assert_allclose(mm.logit_lens(pair.model, example).probability[-1], ranks.probability, rtol=1e-3)
    guesses = mm.predictions(pair.model, example).alternative.values[1:, 0]
    assert list(guesses) == [pair.model.tokenizer.decode([token]) for token in log_probs[:-1].argmax(-1)]


def test_the_logit_lens_reads_a_middle_layer(gpt2, example):
    hidden = gpt2.hf(torch.tensor([example.ids]), output_hidden_states=True).hidden_states[1][0]
    expected = gpt2.hf.lm_head(gpt2.hf.transformer.ln_f(hidden)).softmax(-1).detach()
    wanted = [expected[p - 1, example.ids[p]] for p in example.protected_positions]
    np.testing.assert_allclose(mm.logit_lens(gpt2.model, example).probability[0], wanted, rtol=1e-3)


def test_a_probe_holds_out_no_copy_of_a_training_state(model):
    texts, labels = [f"{'in' if n % 2 else 'at'} the {n}" for n in range(80)], [n % 2 for n in range(80)]
    before_they_vary = mm.probe_layers(model, texts, labels, at=[1] * 80)
    assert before_they_vary.n_held_out == 0 and before_they_vary.held_out_accuracy.isnull().all()
    assert before_they_vary.values.min() == 1 and "Nothing could be held out" in mm.view(before_they_vary).html()
    # Labels that mean nothing can be learned by heart, which copies would reward.
    invented = np.random.default_rng(0).integers(2, size=80).tolist()
    once, thrice = (mm.probe_layers(model, texts * times, invented * times) for times in (1, 3))
    assert thrice.n_held_out == once.n_held_out == 20 and thrice.held_out_accuracy.max() < 0.85


def test_a_probe_finds_real_labels_but_not_random_ones(model):
    texts = [f"{n} was {'in' if n % 2 else 'at'}" for n in range(200)]
    real = mm.probe_layers(model, texts, [n % 2 for n in range(200)])
    assert real.held_out_accuracy[0] > 0.95 and real.train_accuracy[0] > 0.95 and real.n_held_out == 50
    invented = mm.probe_layers(model, texts, np.random.default_rng(0).integers(4, size=200))
    assert invented.held_out_accuracy.max() < 0.45 and invented.shuffled_accuracy.max() < 0.45
    assert abs(real.shuffled_accuracy.mean() - 0.5) < 0.25


def test_the_probe_is_torchs_linear_layer_under_adam():
    features, labels = torch.randn(1, 70, 8), torch.arange(70) % 3
    unseen, layer = torch.randn(1, 500, 8), torch.nn.Linear(8, 3)
    for parameter in layer.parameters():
        torch.nn.init.zeros_(parameter)
    optimizer, generator = torch.optim.Adam(layer.parameters(), lr=1e-3), torch.Generator().manual_seed(0)
    for _ in range(20):
        for rows in torch.randperm(70, generator=generator).split(32):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(layer(features[0, rows]), labels[rows]).backward()
            optimizer.step()
    agreement = probes._accuracy(
        features, labels, unseen, layer(unseen[0]).argmax(-1), torch.Generator().manual_seed(0)
    )
    assert agreement > 0.99


def test_probe_features_are_the_streams_at_the_chosen_token(pair):
    examples = [mm.encode(pair.model.tokenizer, text, "Ann") for text in TEXTS[:3]]
    features = probes._features(pair.model, examples, probes._positions(examples, "auto"), ())
    for index, example in enumerate(examples):
        hidden = pair.hf(torch.tensor([example.ids]), output_hidden_states=True).hidden_states[2]
        torch.testing.assert_close(features[1, index], hidden[0, example.protected_positions[-1]], atol=1e-4, rtol=1e-4)


def every_result(model, text="the cat </script>é\n saw the cat"):
    example = mm.encode(model.tokenizer, text, "saw")
    weights = {"dtype": model.W_E.dtype, "device": model.W_E.device}
    architecture = model.origin.config.model_type.removeprefix("gpt_")
    other = mm.to_hooked(tiny.model(architecture, seed=1), tiny.tokenizer(), **weights)
    return [
        mm.causal_trace(model, example, " it", samples=2),
        mm.causal_trace(model, example, " it", samples=1, site="head"),
        mm.mean_trace(model, [example], " it", samples=2),
        mm.attention_to_protected(model, [example]),
        mm.attention_patterns(model, example),
        mm.probe_layers(model, list("abcd"), [0, 1, 0, 1]),
        mm.token_ranks(model, example),
        mm.logit_lens(model, example),
        mm.predictions(model, example),
        mm.patch_between(model, other, example, " it"),
        mm.logit_attribution(model, example, [5], versus=[6]),
        mm.direction(model, [example], ["the cat"]),
        mm.weight_diff(model, other),
        mm.tokens_read(model, other),
        mm.graft_table(model, other, [example, example.cut(1, 9)]),
    ]


def test_results_save_load_and_subtract(model, tmp_path):
    for result in every_result(model):
        result.save(tmp_path / "result.nc")
        loaded = mm.load_result(tmp_path / "result.nc")
        assert type(loaded) is type(result) and repr(loaded) == repr(result) and len(repr(result)) < 250
        xr.testing.assert_identical(loaded.data, result.data)
        assert np.nanmax(np.abs(loaded - result)) == 0


def test_results_of_different_texts_do_not_subtract(model):
    one, other = (mm.token_ranks(model, mm.encode(model.tokenizer, f"a {name}", name)) for name in "QZ")
    with pytest.raises(mm.InputError, match="different tokens"):
        one - other


def test_predictions_of_two_models_subtract(pair, model, example):
    ours, theirs = mm.predictions(model, example), mm.predictions(pair.model, example)
    np.testing.assert_allclose(ours - theirs, ours.values - theirs.values)


@given(st.integers(1, 200), st.floats(0, 1))
def test_one_prompts_rate_has_wilsons_interval(n, share):
    hits = round(n * share)
    estimate, expected = (
        stats.rate([[1] * hits + [0] * (n - hits)]),
        scipy_stats.binomtest(hits, n).proportion_ci(method="wilson"),
    )
    assert (estimate.low, estimate.high) == pytest.approx(tuple(expected), abs=1e-9)


def test_intervals_cover_the_truth_when_prompts_differ():
    rng = np.random.default_rng(0)
    estimates = [stats.rate(rng.random((30, 10)) < rng.beta(0.3, 0.7, (30, 1))) for _ in range(400)]
    assert 0.91 < np.mean([e.low <= 0.3 <= e.high for e in estimates]) < 0.99
    assert math.isnan(stats.exp_mean([3.0], [2]).low)
