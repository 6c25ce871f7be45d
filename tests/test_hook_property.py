"""Every factory, in every function that takes hooks, acts as in `run_with_hooks` on one text at a time, or raises."""

import inspect
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mechmask as mm
from mechmask import hooks
from mechmask.analysis import probes

TEXTS = ["It was in the Q and the", "The Q was done in the year by the", "In the old Q was the", "By the Q and it was"]
"""Their lengths are out of order, so that batches must sort them."""
LAYERS, WIDTH, NEW, TARGET = range(3), 32, 3, 17


@cache
def converted(architecture, seed=0):
    return mm.to_hooked(tiny.model(architecture, seed), tiny.tokenizer())


@dataclass(frozen=True)
class Intervention:
    factory: str
    layer: int
    positions: object
    count: int

    def hook(self, rows=slice(None), example=None):
        """For all prompts; or for the one in `rows`, as plain `run_with_hooks` needs it."""
        positions = example if example and self.positions == "protected" else self.positions
        values = torch.randn(self.count, 40, WIDTH, generator=torch.Generator().manual_seed(0))[rows]
        name, vector = hooks.attention_output(self.layer), torch.linspace(-1, 2, WIDTH)
        return {
            "ablate": lambda: hooks.ablate(name, positions, value=values[:, :1]),
            "ablate heads": lambda: hooks.ablate(hooks.head_outputs(self.layer), positions, heads=[0, 2]),
            "add_noise": lambda: hooks.add_noise(positions, 0.5, seed=3),
            "add_noise tensor": lambda: hooks.add_noise([2], values[:, :1]),
            "block_attention": lambda: hooks.block_attention(self.layer, positions),
            "edit": lambda: hooks.edit(name, lambda x: 2 * x + values[:, :1], positions),
            "remove_direction": lambda: hooks.remove_direction(name, vector, positions),
            "restore": lambda: hooks.restore(name, positions, values),
            "steer": lambda: hooks.steer(name, vector, positions, scale=0.5),
        }[self.factory]()


FACTORIES = ["ablate", "ablate heads", "add_noise", "add_noise tensor", "block_attention", "edit"]
FACTORIES += ["remove_direction", "restore", "steer"]


@dataclass
class Plain:
    """One prompt, run whole by `run_with_hooks`."""

    model: object
    example: mm.Example
    hooks: list

    @torch.no_grad()
    def logits(self, more=(), own=(), ids=None):
        tokens = torch.tensor([ids or [*self.example.ids, *more]])
        return self.model.run_with_hooks(tokens, fwd_hooks=[*self.hooks, *own])[0]

    def read(self, name, **options):
        seen = []
        self.logits(own=[(name, lambda x, hook: seen.append(x[0].clone()))], **options)
        return seen[0]

    def scores(self):
        return self.logits().log_softmax(-1)[range(len(self.example) - 1), self.example.ids[1:]].numpy()

    def greedy(self):
        new = []
        while len(new) < NEW and (token := int(self.logits(new)[-1].argmax())) != 0:
            new.append(token)
        return self.model.tokenizer.decode(new)

    def patched(self, source, ids=None):
        """The target's log-probability by layer, with the last position but one taken from `source`."""

        def put(layer):
            values = source.read(hooks.mlp_output(layer))
            return hooks.mlp_output(layer), lambda x, hook: torch.cat([x[:, :-2], values[None, -2:-1], x[:, -1:]], 1)

        return [float(self.logits(own=[put(n)], ids=ids)[-1].log_softmax(-1)[TARGET]) for n in LAYERS]


def swapped(example):
    return [9 if protected else token for token, protected in zip(example.ids, example.protected, strict=True)]


def as_swap(example):
    return mm.Example("", swapped(example), example.protected, example.offsets, [])


def share_on_protected(plain):
    first, protected = plain.example.protected.index(True), plain.example.protected
    queries = [q for q in range(first, len(protected)) if not protected[q]]
    return [plain.read(hooks.pattern(n))[:, queries][..., protected].sum(-1).mean(-1).numpy() for n in LAYERS]


def last_streams(plains):
    return np.array([[plain.read(hooks.residual(n))[-1].numpy() for n in LAYERS] for plain in plains])


def reseeded(model):
    return converted(model.origin.config.model_type, seed=1)


def donor_of(plain):
    return Plain(reseeded(plain.model), plain.example, plain.hooks)


CELL = {"site": "mlp", "positions": [-2], "metric": "log_probability"}
FOR_SEVERAL = {
    "log_probs": (
        lambda model, texts, hooks: np.concatenate([row[1:] for row in mm.log_probs(model, texts, hooks=hooks)]),
        lambda plains: np.concatenate([plain.scores() for plain in plains]),
    ),
    "perplexities": (
        lambda model, texts, hooks: np.log(mm.perplexities(model, texts, hooks=hooks)["all"].value),
        lambda plains: -np.concatenate([plain.scores() for plain in plains]).mean(),
    ),
    "sample": (
        lambda model, texts, hooks: mm.sample(model, texts, n=2, max_new_tokens=NEW, temperature=0, hooks=hooks),
        lambda plains: [[plain.greedy()] * 2 for plain in plains],
    ),
    "beam_search": (
        lambda model, texts, hooks: mm.beam_search(model, texts, beams=1, max_new_tokens=NEW, hooks=hooks),
        lambda plains: [plain.greedy() for plain in plains],
    ),
    "attention_to_protected": (
        lambda model, texts, hooks: mm.attention_to_protected(model, texts, hooks=hooks).values,
        lambda plains: np.mean([share_on_protected(plain) for plain in plains], 0),
    ),
    "probe_layers": (  # its states; an accuracy is too coarse to compare
        lambda model, texts, hooks: probes._features(model, texts, [len(t) - 1 for t in texts], hooks).numpy(),
        lambda plains: last_streams(plains).swapaxes(0, 1),
    ),
    "direction": (
        lambda model, texts, hooks: mm.direction(model, texts, texts, other=reseeded(model), hooks=hooks).values,
        lambda plains: (last_streams(plains) - last_streams(map(donor_of, plains))).mean(0),
    ),
    "graft_table": (
        lambda model, texts, hooks: mm.graft_table(model, reseeded(model), texts, {}, hooks=hooks).values[:, 0],
        lambda plains: [
            np.concatenate([plain.scores()[plain.example.protected[1:]] for plain in group]).mean()
            for group in (plains, map(donor_of, plains))
        ],
    ),
    "patch_between": (
        lambda model, texts, hooks: (
            mm.patch_between(model, reseeded(model), texts, [TARGET], hooks=hooks, **CELL)
            .score_restored.sel(role="after")
            .values
        ),
        lambda plains: np.mean([plain.patched(donor_of(plain)) for plain in plains], 0),
    ),
    "mean_trace": (
        lambda model, texts, hooks: (
            mm.mean_trace(model, texts, [TARGET], swap="X", hooks=hooks, **CELL).score_restored.sel(role="after").values
        ),
        lambda plains: np.mean(
            [p.patched(p, mm.encode(p.model.tokenizer, p.example.text.replace("Q", "X")).ids) for p in plains], 0
        ),
    ),
}
FOR_ONE = {
    "causal_trace": (
        lambda model, text, hooks: mm.causal_trace(
            model, text, [TARGET], swap=as_swap(text), hooks=hooks, **CELL
        ).score_restored.values[:, 0],
        lambda plain: plain.patched(plain, swapped(plain.example)),
    ),
    "predictions": (lambda model, text, hooks: mm.predictions(model, text, hooks=hooks).values[1:], Plain.scores),
    "token_ranks": (
        lambda model, text, hooks: np.log(mm.token_ranks(model, text, hooks=hooks).probability.values),
        lambda plain: plain.scores()[plain.example.protected[1:]],
    ),
    "logit_lens": (
        lambda model, text, hooks: np.log(mm.logit_lens(model, text, hooks=hooks).probability.values[-1]),
        lambda plain: plain.scores()[plain.example.protected[1:]],
    ),
    "attention_patterns": (
        lambda model, text, hooks: mm.attention_patterns(model, text, hooks=hooks).values,
        lambda plain: [plain.read(hooks.pattern(n)).numpy() for n in LAYERS],
    ),
    "logit_attribution": (
        lambda model, text, hooks: mm.logit_attribution(model, text, [5], versus=[6], hooks=hooks).logit_difference,
        lambda plain: float(plain.logits()[-1, 5] - plain.logits()[-1, 6]),
    ),
    "score_candidates": (
        lambda model, text, hooks: mm.score_candidates(model, text, ["Q"], hooks=hooks).item(),
        lambda plain: plain.scores().sum(),
    ),
}
MADE_OF_THOSE = {
    "inspect": lambda model, text, hooks: mm.inspect(model, text.text, "Q", samples=1, hooks=hooks),
    "leak_rate": lambda model, text, hooks: mm.leak_rate(model, [text], n=1, hooks=hooks),
    "response_rate": lambda model, text, hooks: mm.response_rate(model, [text], "it", n=1, hooks=hooks),
    "ngram_search": lambda model, text, hooks: mm.ngram_search(model, text.text, n=2, max_new_tokens=4, hooks=hooks),
}


def call(function, model, examples, chosen):
    if function in FOR_SEVERAL:
        return FOR_SEVERAL[function][0](model, examples, chosen)
    return (FOR_ONE[function][0] if function in FOR_ONE else MADE_OF_THOSE[function])(model, examples[0], chosen)


def test_every_factory_and_function_is_covered():
    exports = {name: getattr(mm, name) for name in mm.__all__}
    takers = {n for n, f in exports.items() if inspect.isfunction(f) and "hooks" in inspect.signature(f).parameters}
    assert takers <= {*FOR_SEVERAL, *FOR_ONE, *MADE_OF_THOSE}
    factories = {
        name
        for name, function in inspect.getmembers(hooks, inspect.isfunction)
        if function.__module__ == hooks.__name__ and inspect.signature(function).return_annotation == mm.Hook
    }
    assert factories == {"record", *(name.split()[0] for name in FACTORIES)}


@pytest.mark.parametrize("factory", FACTORIES)
@pytest.mark.parametrize("function", [*FOR_SEVERAL, *FOR_ONE])
@settings(max_examples=3)
@given(
    architecture=st.sampled_from(["gpt2", "gemma2"]),
    texts=st.permutations(TEXTS),
    layer=st.sampled_from([0, 1]),
    positions=st.sampled_from(["protected", 1, [0, 3], [2, -1], -2, None]),
)
def test_a_hook_acts_as_on_one_text_at_a_time(function, factory, architecture, texts, layer, positions):
    model, count = converted(architecture), 3 if function in FOR_SEVERAL else 1
    examples = [mm.encode(model.tokenizer, text, "Q") for text in texts[:count]]
    if positions is None and factory == "block_attention":  # all keys are no keys
        positions = "protected"
    intervention = Intervention(factory, layer, positions, count)
    if factory == "restore" and positions in ([2, -1], -2):  # counted from the end of the text, or of the source?
        with pytest.raises(mm.InputError, match="negative position"):
            call(function, model, examples, [intervention.hook()])
        return
    plains = [Plain(model, e, [intervention.hook(slice(i, i + 1), e)]) for i, e in enumerate(examples)]
    assert all(not torch.allclose(p.logits(), Plain(model, p.example, []).logits()) for p in plains)
    found = call(function, model, examples, [intervention.hook()])
    expected = FOR_SEVERAL[function][1](plains) if function in FOR_SEVERAL else FOR_ONE[function][1](plains[0])
    if function in ("sample", "beam_search"):
        assert found == expected
    else:
        np.testing.assert_allclose(found, expected, atol=5e-4, rtol=1e-4)


@pytest.mark.parametrize("function", [*FOR_SEVERAL, *FOR_ONE, *MADE_OF_THOSE])
@pytest.mark.parametrize("factory", [name for name in FACTORIES if name != "add_noise tensor"])
def test_a_position_that_no_text_has_is_refused(function, factory):
    model = converted("gpt2")
    examples = [mm.encode(model.tokenizer, text, "Q") for text in TEXTS[:2]]
    for positions in (99, -99, [1, 99], 2.9, []):
        with pytest.raises(mm.InputError, match=r"position|keys"):
            call(function, model, examples, [Intervention(factory, 0, positions, 1).hook()])


@pytest.mark.parametrize(
    ("hook", "reason"),
    [
        (lambda: hooks.block_attention(0), "prompt 0 has none"),
        (lambda: hooks.block_attention(0, 1, heads=[]), "no heads"),
        (lambda: hooks.restore(hooks.residual(0), 4, torch.zeros(1, 3, WIDTH)), "past its end"),
        (lambda: hooks.ablate(hooks.residual(0), value=torch.zeros(3, 1, WIDTH)), "3 rows"),
        (lambda: hooks.ablate("unembed.hook_out", value=torch.zeros(2, 1, 700)), "positions and prompts alike"),
        (lambda: hooks.ablate("blocks.0.attn.hook_result"), "never calls|no hook named"),
    ],
)
def test_other_hooks_that_could_not_act_are_refused(hook, reason):
    with pytest.raises(mm.InputError, match=reason):
        mm.sample(converted("gpt2"), TEXTS[:2], n=1, max_new_tokens=2, hooks=[hook()])


def test_seeded_noise_leaves_a_prompts_samples_alone_when_another_is_added():
    def first(texts):
        return mm.sample(converted("gpt2"), texts, n=4, max_new_tokens=5, hooks=[hooks.add_noise([1, 2], 1.0)])[0]

    assert first(TEXTS[:1]) == first(TEXTS) != mm.sample(converted("gpt2"), TEXTS[:1], n=4, max_new_tokens=5)[0]


@pytest.mark.parametrize("architecture", ["gpt2", "gemma2", "granite"])
@pytest.mark.parametrize(
    "function", [name for name in [*FOR_SEVERAL, *FOR_ONE] if name not in ("direction", "graft_table")]
)
def test_record_keeps_a_row_for_each_prompt(architecture, function):
    model, store, name = converted(architecture), {}, hooks.residual(1)
    examples = [mm.encode(model.tokenizer, text, "Q") for text in TEXTS[: 4 if function in FOR_SEVERAL else 1]]
    call(function, model, examples, [hooks.record(name, store)])
    assert len(store[name]) == len(examples)
    for row, example in zip(store[name], examples, strict=True):
        torch.testing.assert_close(row[: len(example)], Plain(model, example, []).read(name), atol=1e-4, rtol=1e-4)
