import numpy as np
import oracle
import pytest
import torch

import mechmask as mm
from mechmask import hooks


def run(model, example, *fwd_hooks, rows=1):
    with torch.no_grad():
        return model.run_with_hooks(torch.tensor([example.ids] * rows), fwd_hooks=list(fwd_hooks))


def test_noise_and_restore_compose_into_one_cell_of_a_trace(pair, example):
    noise, clean = torch.randn(2, sum(example.protected), 32), {}
    run(pair.model, example, hooks.record(hooks.residual(1), clean))
    logits = run(
        pair.model, example, hooks.add_noise(example, noise), hooks.restore(hooks.residual(1), 5, clean), rows=2
    )
    expected = oracle.trace(pair.hf, example, [17], noise)[2][1, 5]
    assert logits[:, -1].softmax(-1)[:, 17].mean() == pytest.approx(expected, rel=1e-3)


def test_seeded_noise_lands_only_on_its_positions(model, example):
    seen = [{}, {}, {}]
    for store, deviation in zip(seen, (0.0, 2.0, 2.0), strict=True):
        run(model, example, hooks.add_noise([1, -1], deviation), hooks.record(hooks.EMBEDDINGS, store), rows=50)
    clean, noisy, again = (store[hooks.EMBEDDINGS] for store in seen)
    assert torch.equal(noisy, again) and not (noisy - clean)[:, [0, *range(2, len(example) - 1)]].any()
    assert (noisy - clean)[:, [1, -1]].std(0).mean() == pytest.approx(2, rel=0.05)


def test_ablating_a_head_equals_zeroing_its_values(pair, example):
    def zero(_, inputs):
        inputs[0][..., 8:16] = 0

    logits = run(pair.model, example, hooks.ablate(hooks.head_outputs(1), heads=1))[0]
    with oracle.projection_of(oracle.blocks(pair.hf)[1]).register_forward_pre_hook(zero):
        torch.testing.assert_close(logits.log_softmax(-1), oracle.log_probs(pair.hf, example.ids), atol=1e-4, rtol=0)


def test_blocking_every_head_hides_the_keys(pair):
    one, other = (mm.encode(pair.model.tokenizer, f"{name} was in the", [name]) for name in ("Q", "Z"))
    blocks = [hooks.block_attention(layer, one) for layer in range(3)]
    assert not torch.allclose(run(pair.model, one)[0, -1], run(pair.model, other)[0, -1], atol=1e-3)
    torch.testing.assert_close(run(pair.model, one, *blocks)[0, 1:], run(pair.model, other, *blocks)[0, 1:])


def test_blocking_follows_each_prompts_own_protected_tokens(pair):
    examples = [mm.encode(pair.model.tokenizer, text, "Ann") for text in ("In Ann was the", "It was in Ann the")]
    usual = mm.attention_to_protected(pair.model, examples).values
    blocked = mm.attention_to_protected(pair.model, examples, hooks=[hooks.block_attention(0, heads=[2])]).values
    assert blocked[0, 2] == 0 < usual[0, 2]
    np.testing.assert_allclose(blocked[0, [0, 1, 3]], usual[0, [0, 1, 3]])


def test_when_ours_raises_ours_are_gone_and_theirs_remains(pair, example):
    calls, name = [], hooks.residual(0)
    pair.model.add_hook(name, lambda x, hook: calls.append(1))
    try:
        with pytest.raises(mm.InputError, match="heads"):
            mm.causal_trace(pair.model, example, " it", hooks=[hooks.ablate(hooks.head_outputs(1), heads=9)])
        points = {id(point): point for point in pair.model.hook_dict.values()}.values()
        assert sum(len(point._forward_hooks) for point in points) == 1
        calls.clear()
        pair.model(torch.tensor([example.ids]))
        assert calls == [1]
    finally:
        pair.model.reset_hooks()


def test_a_hook_inside_a_norm_still_fires(pair, example):
    store = {}
    mm.token_ranks(pair.model, example, hooks=[hooks.record("blocks.0.ln1.hook_normalized", store)])
    assert store["blocks.0.ln1.hook_normalized"].shape[1] == len(example)


def test_mistakes_are_errors_and_not_silent(model, example):
    with pytest.raises(mm.InputError, match="do not all lie"):
        run(model, example, hooks.ablate(hooks.residual(0), 99))
    with pytest.raises(mm.InputError, match="pass the example"):
        run(model, example, hooks.block_attention(0))
    with pytest.raises(mm.InputError, match="no hook named"):
        mm.sample(model, ["a"], hooks=[hooks.ablate(hooks.residual(7))])


def test_steering_and_removing_a_direction_match_hugging_face(pair, example):
    directions = np.random.default_rng(0).normal(size=(3, 32))
    vector = torch.tensor(directions[1]).float()

    def steered(stream):
        stream[:, 2] += 0.5 * vector

    def removed(stream):
        stream -= (stream @ vector)[..., None] * vector / vector.square().sum()

    name = hooks.residual(1)
    for hook, change in (
        (hooks.steer(name, directions, 2, scale=0.5), steered),
        (hooks.remove_direction(name, vector), removed),
    ):
        with oracle.watch(oracle.blocks(pair.hf)[1], "residual", change):
            expected = oracle.log_probs(pair.hf, example.ids)
        torch.testing.assert_close(run(pair.model, example, hook)[0].log_softmax(-1), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("factory", [hooks.steer, hooks.remove_direction])
@pytest.mark.parametrize(
    ("name", "direction", "reason"),
    [
        (hooks.residual(1), np.zeros(32), "is zero"),
        (hooks.residual(1), np.full(32, np.nan), "NaN"),
        (hooks.residual(1), np.ones(1), "width 1"),
        (hooks.residual(1), np.ones((1, 32)), "1 layers"),
        (hooks.residual(1), np.ones((1, 3, 32)), "shape"),
        (hooks.EMBEDDINGS, np.ones((3, 32)), "no block"),
    ],
)
def test_an_unusable_direction_is_refused(model, example, factory, name, direction, reason):
    with pytest.raises(mm.InputError, match=reason):
        run(model, example, factory(name, direction))
