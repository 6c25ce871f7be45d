"""Causal tracing (Meng et al. 2022): corrupt the protected tokens, restore one activation, and see what returns.

The indirect effect of a cell is (P_restored - P_corrupted) / (P_clean - P_corrupted), equation 2 of Kosireddy and
Lucas. `cells` computes the restored runs, `screening` picks those of a long prompt that are worth it, and `grids`
labels the result.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechmask.analysis.cells import Patch, Patcher, Site, read_source
from mechmask.analysis.corruption import NoiseUnit, draw_noise, swapped
from mechmask.analysis.grids import Grid, Method, Trace
from mechmask.analysis.result import require_protected
from mechmask.analysis.targets import Metric, Readout, Target
from mechmask.data.encoding import Example
from mechmask.lens import Hook, Model, running
from mechmask.lens.places import Positions
from mechmask.lens.window import Prompts, Rows
from mechmask.terminal.progress import track


def causal_trace(
    model: Model,
    example: Example,
    target: Target,
    *,
    samples: int = 10,
    seed: int = 0,
    noise: float | Float[Tensor, "sample protected d_model"] = 3.0,
    noise_unit: NoiseUnit = "embedding_std",
    swap: str | Example | None = None,
    site: Site = "residual",
    window: int = 1,
    positions: Positions | None = None,
    layers: int | Iterable[int] | None = None,
    metric: Metric | None = None,
    versus: Target | None = None,
    method: Method = "auto",
    hooks: Iterable[Hook] = (),
) -> Trace:
    """Trace how the protected tokens of `example` bring about `target`, whose tokens are scored jointly.

    Args:
        noise: the noise's standard deviation in `noise_unit`s, or the noise itself.
        swap: corrupt with other text instead of noise: a stand-in for the protected text, or a whole example.
        site: what a cell restores: the stream leaving a block, its attention or MLP output, or one head's output.
        window: restore this many layers at once, centred on the cell's (Meng et al. use 10 of 48).
        positions: trace only these, or only the "protected" ones.
        layers: trace only these.
        metric: "probability" (the default), "log_probability", or "logit_difference" against the target `versus`.
        method: "exact" runs every cell. "attribution" estimates them from gradients, and runs the large ones.
            "auto" takes the second only for a long prompt, and says so.
        hooks: extra hooks, which act in the clean, corrupted and restored runs alike.
    """
    corruption: dict[str, Any] = {"samples": samples, "noise": noise, "noise_unit": noise_unit, "swap": swap}
    cells: dict[str, Any] = {"site": site, "window": window, "positions": positions, "layers": layers, "method": method}
    return trace_each(model, [example], [target], [versus], seed, hooks, metric=metric, **corruption, **cells)[0]


@torch.inference_mode(False)  # attribution needs gradients, whatever mode the caller is in
def trace_each(
    model: Model,
    examples: Sequence[Example],
    targets: Sequence[Target],
    others: Sequence[Target | None],
    seed: int,
    hooks: Iterable[Hook],
    *,
    samples: int = 10,
    noise: float | Tensor = 3.0,
    noise_unit: NoiseUnit = "embedding_std",
    swap: str | Example | None = None,
    site: Site = "residual",
    window: int = 1,
    positions: Positions | None = None,
    layers: int | Iterable[int] | None = None,
    metric: Metric | None = None,
    method: Method = "auto",
) -> list[Trace]:
    """Every example is checked before the first is traced. Example i draws its noise from `seed + i`."""
    for example in examples:
        require_protected(example)
    with running(model, hooks) as runner:
        patch = Patch(site, window, model.cfg.n_layers)
        grids = [Grid.of(model, example, layers, positions, method) for example in examples]
        asked = zip(examples, targets, others, strict=True)
        readouts = [Readout.of(model.tokenizer, *each, metric, usual="probability") for each in asked]
        swaps = [None if swap is None else swapped(model.tokenizer, example, swap) for example in examples]
        added = [readout.tokens_read for readout in readouts]
        clean_prompts = Prompts(examples, added)
        corrupted_prompts = clean_prompts if swap is None else Prompts([s.prompt for s in swaps if s], added)

        traces = []
        for index in track(range(len(examples)), "Tracing") if len(examples) > 1 else [0]:
            example, readout, other = examples[index], readouts[index], swaps[index]
            clean, source = read_source(runner, Rows(clean_prompts, [index]), example, readout.targets, patch)
            rows = Rows(corrupted_prompts, [index], recorded=False)
            settings: dict[str, Any]
            if other is None:
                draws = draw_noise(model, example, noise, noise_unit, samples, seed + index)
                first, counterparts = example.protected_positions[0], np.arange(len(example))
                patcher = Patcher(runner, rows, example, readout.targets, patch, source, draws, first)
                settings = {"samples": len(draws), "noise_std": float(draws.std())}
            else:
                source = {name: other.lined_up(activation) for name, activation in source.items()}
                first, counterparts = other.first_difference, other.counterparts
                patcher = Patcher(runner, rows, other.prompt, readout.targets, patch, source, None, first)
                settings = {"swap": other.prompt.text}
            traces.append(grids[index].trace(model, patcher, readout, clean, counterparts, **settings))
    return traces
