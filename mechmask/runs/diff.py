"""What `mechmask diff` measures of two models. It scores a seeded selection of texts, at a fixed cost."""

import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from mechmask.analysis import Result
from mechmask.analysis.cells import Site
from mechmask.analysis.logit_parts import logit_attribution
from mechmask.analysis.patching import patch_between
from mechmask.analysis.read_tokens import tokens_read
from mechmask.analysis.roles import average_traces
from mechmask.analysis.weight_change import weight_diff
from mechmask.behavior.grafts import graft_table
from mechmask.behavior.scoring import log_probs
from mechmask.data.encoding import Example
from mechmask.lens import Model
from mechmask.lens.grafting import as_donor
from mechmask.runs.findings import Findings, as_far_as_possible
from mechmask.runs.metrics import Metric
from mechmask.runs.recorder import Stage
from mechmask.stats import rate
from mechmask.storage.checkpoints import Checkpoint

SITES: tuple[Site, ...] = ("residual", "attention", "mlp")
_GRAFT_TOKENS = 1000
"""The graft table scores about this many tokens, nine times over."""
_TEXT_TOKENS = 96
"""A longer record is cut to a window around its first protected token."""
_TOKENS_AFTER = 16
"""How far a window reaches past its last protected token."""
_PATCHED_TEXTS = 4
_PATCHED_POSITIONS = 8
"""Only the last positions before a target are patched, since the cost grows with their square."""


def weights_stage(examples: Sequence[Example], names: Sequence[str]) -> Stage:
    """It is given two checkpoints, and loads neither."""
    tokens = [pair for example in examples for pair in zip(example.ids, example.protected, strict=True)]
    only_protected = sorted(
        {t for t, protected in tokens if protected} - {t for t, protected in tokens if not protected}
    )

    def named(result: Result) -> Result:
        return type(result)(result.data.assign_attrs(model=names[0], base=names[1]))  # a path could hold a name

    def weights(model: Checkpoint, other: Checkpoint) -> Findings:
        read = tokens_read(model, other)
        found: dict[str, Any] = {"weights": named(weight_diff(model, other)), "tokens_read": named(read)}
        if only_protected:
            found["protected_tokens_listed"] = Metric.share(rate(read["read"].values[only_protected, None].tolist()))
        return found

    return weights


def graft_stage(examples: Sequence[Example], seed: int) -> Stage:
    def grafts(model: Model, donor: Model) -> Findings:
        texts = _selection(examples, model, seed)
        return {"grafts": graft_table(model, donor, texts)} if texts else {}

    return grafts


def gap_stage(examples: Sequence[Example], seed: int) -> Stage:
    """Patching and attribution, at the tokens on which the two models differ most."""

    def gaps(model: Model, other: Model) -> Findings:
        if not (texts := _selection(examples, model, seed)):
            return {}
        donor = as_donor(model, other)  # with the model's own rows for any added tokens
        asked = sorted(_widest_gaps(model, donor, texts), key=lambda each: -each[0])[:_PATCHED_TEXTS]

        def patching(site: Site) -> Result:
            traces: list[Any] = []
            for _, prompt, target in asked:
                positions = range(max(0, len(prompt) - _PATCHED_POSITIONS), len(prompt))
                traces.append(patch_between(model, donor, prompt, [target], site=site, positions=positions))
            return average_traces(traces)

        _, prompt, target = asked[0]
        analyses: dict[str, Callable[[], Result]] = {f"patching_{site}": partial(patching, site) for site in SITES}
        analyses["attribution"] = partial(logit_attribution, model, prompt, [target])
        analyses["attribution_other"] = partial(logit_attribution, donor, prompt, [target])
        return as_far_as_possible(analyses)

    return gaps


def _selection(examples: Sequence[Example], model: Model, seed: int) -> list[Example]:
    """Windows of records: of those with protected text that can be predicted, if there are any."""
    usable = [example for example in examples if any(example.protected[1:])] or [e for e in examples if len(e) > 1]
    chosen: list[Example] = []
    length = min(_TEXT_TOKENS, model.cfg.n_ctx)
    for example in random.Random(f"diff {seed}").sample(usable, len(usable)):
        first = next((position for position in example.protected_positions if position), 0)
        start = 0 if first < length - _TOKENS_AFTER else max(0, first - length // 2)
        window = example.window(start, start + length)
        chosen.append(window.cut(0, max(window.protected_positions, default=length) + 1 + _TOKENS_AFTER))
        if sum(map(len, chosen)) >= _GRAFT_TOKENS:
            break
    return chosen


def _widest_gaps(model: Model, donor: Model, texts: Sequence[Example]) -> Iterator[tuple[float, Example, int]]:
    """For each text, the widest gap among its protected tokens, or else among all: its size, prompt and token."""
    for text, ours, theirs in zip(texts, log_probs(model, texts), log_probs(donor, texts), strict=True):
        candidates = [position for position in text.protected_positions if position] or list(range(1, len(text)))
        sizes = np.abs(ours - theirs)[candidates]
        position = candidates[int(sizes.argmax())]
        yield float(sizes.max()), text.cut(0, position), text.ids[position]
