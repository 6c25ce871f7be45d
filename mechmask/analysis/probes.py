"""A linear probe on the residual stream after each block (Alain and Bengio 2017)."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechmask import hooks as hk
from mechmask.analysis.result import Result
from mechmask.data.encoding import Example, as_examples
from mechmask.errors import require
from mechmask.lens import Hook, Model, running
from mechmask.lens.window import Prompts
from mechmask.stats import wilson

Where = Literal["auto", "protected", "last"] | Sequence[int]
Features = Float[Tensor, "layer example d_model"]

# Adam's usual rate, as in the probes of Kosireddy and Lucas.
LEARNING_RATE = 1e-3
# The paper's number of passes over the examples.
EPOCHS = 20
# Small enough that a few hundred examples still give a few hundred updates.
BATCH_SIZE = 32


class Probes(Result):
    """Accuracy by layer, each with a 95% interval in `<name>_low` and `<name>_high`.

    - `train_accuracy`: the paper's figure, on the examples that the probe was fitted to.
    - `held_out_accuracy`: on examples that a second probe never saw.
    - `shuffled_accuracy`: the same, after fitting to shuffled labels. It should lie near `chance`.

    Examples of one label that agree up to the token that is read have one state, and count once in the last two. Those
    are NaN if fewer than two labels have a second state to hold out.
    """

    @property
    def main(self) -> str:  # type: ignore[override]
        is_tested = "held_out_accuracy" in self.data and self.data["held_out_accuracy"].notnull().any()
        return "held_out_accuracy" if is_tested else "train_accuracy"


def probe_layers(
    model: Model,
    examples: Sequence[Example | str],
    labels: Sequence[Hashable],
    *,
    at: Where = "auto",
    held_out: float = 0.25,
    seed: int = 0,
    hooks: Iterable[Hook] = (),
) -> Probes:
    """How well each layer's state at one token tells the `labels` apart.

    Args:
        at: the last protected token, the last token, or one position per example. "auto" takes the first if
            every example has one and the second otherwise, so that all are read at the same kind of place.
        held_out: the share of each label's examples to test on; 0 gives only the paper's training accuracy.
    """
    texts, labels = as_examples(model.tokenizer, examples), labels.tolist() if hasattr(labels, "tolist") else labels
    require(len(texts) == len(labels), f"there are {len(texts)} examples but {len(labels)} labels")
    require(0 <= held_out < 1, f"held_out must be at least 0 and below 1, not {held_out}")
    number = {label: index for index, label in enumerate(dict.fromkeys(labels))}
    require(len(number) > 1, "a probe needs at least two different labels")
    classes, generator = torch.tensor([number[label] for label in labels]), torch.Generator().manual_seed(seed)
    can_hold_out = len(number) < len(labels)
    require(can_hold_out or not held_out, "no label has two examples, so none can be held out; pass held_out=0")
    positions = _positions(texts, at)
    distinct = _first_of_each_state(texts, positions, classes)
    test = torch.zeros_like(distinct).masked_scatter(distinct, _held_out(classes[distinct], held_out, generator))
    if len(classes[test].unique()) < 2 and not distinct.all():
        test.fill_(False)
    features = _features(model, texts, positions, hooks)

    scores = {"train_accuracy": (_accuracy(features, classes, features, classes, generator), len(classes))}
    if test.any():
        seen, known = features[:, distinct & ~test], classes[distinct & ~test]
        mean, deviation = seen.mean(1, keepdim=True), seen.std(1, keepdim=True) + 1e-6
        seen, unseen = (seen - mean) / deviation, (features[:, test] - mean) / deviation
        for name, taught in (("held_out", known), ("shuffled", known[torch.randperm(len(known), generator=generator)])):
            scores[f"{name}_accuracy"] = (_accuracy(seen, taught, unseen, classes[test], generator), int(test.sum()))
    elif held_out:
        scores |= dict.fromkeys(["held_out_accuracy", "shuffled_accuracy"], (np.full(len(features), np.nan), 1))
    variables: dict[str, Any] = {}
    for name, (accuracy, n) in scores.items():
        low, high = wilson(accuracy, n)
        variables |= {name: ("layer", accuracy), f"{name}_low": ("layer", low), f"{name}_high": ("layer", high)}
    counted = classes[distinct] if test.any() else classes
    chance = float(counted.bincount().max() / len(counted))
    coords = {"layer": range(model.cfg.n_layers)}
    return Probes.of(model, variables, coords, chance=chance, n=len(classes), n_held_out=int(test.sum()))


def _positions(examples: Sequence[Example], at: Where) -> list[int]:
    if not isinstance(at, str):
        require(len(at) == len(examples), f"at lists {len(at)} positions for {len(examples)} examples")
        require(all(-len(e) <= p < len(e) for e, p in zip(examples, at, strict=True)), "at lies outside an example")
        return [position % len(example) for example, position in zip(examples, at, strict=True)]
    require(at in ("auto", "protected", "last"), f"at must be auto, protected, last or a list of positions, not {at!r}")
    all_protected = all(any(example.protected) for example in examples)
    require(all_protected or at != "protected", 'at="protected" needs a protected token in every example')
    return [e.protected_positions[-1] if all_protected and at != "last" else len(e) - 1 for e in examples]


def _first_of_each_state(
    examples: Sequence[Example], positions: list[int], classes: Int[Tensor, "example"]
) -> Bool[Tensor, "example"]:
    """A state depends only on the tokens up to it. To hold out the copy of a training state would test nothing."""
    first: dict[Hashable, int] = {}
    for index, (example, position, label) in enumerate(zip(examples, positions, classes.tolist(), strict=True)):
        first.setdefault((label, *example.ids[: position + 1]), index)
    return torch.zeros(len(examples), dtype=torch.bool).index_fill(0, torch.tensor(list(first.values())), True)


def _features(model: Model, examples: Sequence[Example], positions: list[int], hooks: Iterable[Hook]) -> Features:
    features = torch.empty(model.cfg.n_layers, len(examples), model.cfg.d_model)
    with running(model, hooks, Prompts(examples)) as runner:
        if runner.shortcuts:  # later tokens cannot change the state that is read
            examples = [example.cut(0, position + 1) for example, position in zip(examples, positions, strict=True)]
        for batch in runner.batches(examples, "Probing"):
            store: dict[str, Tensor] = {}
            places = (range(len(batch.indices)), [positions[index] for index in batch.indices])

            def read(stream: Tensor, places: tuple[range, list[int]] = places) -> Tensor:
                return stream[list(places[0]), places[1]]

            recorders = [hk.record(hk.residual(layer), store, read) for layer in range(model.cfg.n_layers)]
            runner.observe(batch.tokens, batch.protected, recorders)
            features[:, batch.indices] = torch.stack(list(store.values())).float().cpu()
    return features


def _held_out(classes: Int[Tensor, "example"], share: float, generator: torch.Generator) -> Tensor:
    """A mask over each label's share, which leaves every label at least one example to learn from."""
    test = torch.zeros(len(classes), dtype=torch.bool)
    for label in classes.unique() if share else ():
        members = (classes == label).nonzero()[:, 0]
        count = min(len(members) - 1, max(1, round(share * len(members))))
        test[members[torch.randperm(len(members), generator=generator)[:count]]] = True
    return test


@torch.no_grad()
def _accuracy(
    seen: Features, taught: Tensor, unseen: Features, truth: Tensor, generator: torch.Generator
) -> np.ndarray:
    """Fit every layer's probe at once, from zero, by Adam on the cross-entropy; score it on `unseen`."""
    layers, count, width = seen.shape
    wanted = torch.nn.functional.one_hot(taught).float()
    weight, bias = torch.zeros(layers, width, wanted.shape[1]), torch.zeros(layers, 1, wanted.shape[1])
    optimizer = torch.optim.Adam([weight, bias], lr=LEARNING_RATE, fused=True)
    for _ in range(EPOCHS):
        for rows in torch.randperm(count, generator=generator).split(BATCH_SIZE):
            states = seen[:, rows]
            error = (torch.baddbmm(bias, states, weight).softmax(-1) - wanted[rows]) / len(rows)
            weight.grad, bias.grad = (states.mT @ error).contiguous(), error.sum(1, keepdim=True)
            optimizer.step()
    return (torch.baddbmm(bias, unseen, weight).argmax(-1) == truth).double().mean(1).numpy()
