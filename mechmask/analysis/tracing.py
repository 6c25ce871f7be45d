"""Causal tracing (Meng et al. 2022): corrupt the protected tokens, restore one activation, and see what returns.

The indirect effect of a cell is (P_restored - P_corrupted) / (P_clean - P_corrupted), equation 2 of Kosireddy
and Lucas. Running the whole model for every cell repeats most of the work, so the tracer prunes, exactly:

1. A cell before the first corrupted token restores nothing, and one in the last block reaches no later position.
   Both equal P_corrupted.
2. Restoring position t changes nothing before t, so the corrupted keys and values of those positions are cached.
3. Restoring in a block changes nothing below it, so a cell's rows join the batch there, from the corrupted stream.
4. Only the positions that predict the target are unembedded.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby, product
from typing import Any, Literal

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from mechmask import hooks as hk
from mechmask.analysis.corruption import NoiseUnit, draw_noise, swapped
from mechmask.analysis.result import Result, require_protected, token_coords
from mechmask.data.encoding import Example, as_examples
from mechmask.errors import require
from mechmask.lens import Hook, Model, Past, Runner, running
from mechmask.terminal.progress import track

Site = Literal["residual", "attention", "mlp", "head"]

_SITES = {"residual": hk.residual, "attention": hk.attention_output, "mlp": hk.mlp_output, "head": hk.head_outputs}
# Below this share of the larger probability, the gap between clean and corrupted is rounding error.
_SMALLEST_GAP = 1e-3


class Trace(Result):
    """`p_clean` and `p_corrupted`; `p_restored` and `indirect_effect` by [layer, position], and by head if asked.

    The indirect effect is NaN where corruption did not change the target's probability.
    """

    main = "indirect_effect"

    def summary(self) -> str:
        return f"P clean {self.p_clean:.3g}, corrupted {self.p_corrupted:.3g}; {super().summary()}"


def causal_trace(
    model: Model,
    example: Example,
    target: str | Sequence[int],
    *,
    samples: int = 10,
    seed: int = 0,
    noise: float | Float[Tensor, "sample protected d_model"] = 3.0,
    noise_unit: NoiseUnit = "embedding_std",
    swap: str | Example | None = None,
    site: Site = "residual",
    window: int = 1,
    hooks: Iterable[Hook] = (),
) -> Trace:
    """Trace how the protected tokens of `example` bring about `target`, whose tokens are scored jointly.

    Args:
        noise: the noise's standard deviation in `noise_unit`s, or the noise itself.
        swap: corrupt with other text instead of noise: a stand-in for the protected text, or a whole example.
        site: what a cell restores: the stream leaving a block, its attention or MLP output, or one head's output.
        window: restore this many layers at once, centred on the cell's (Meng et al. use 10 of 48).
        hooks: extra hooks, which act in the clean, corrupted and restored runs alike.
    """
    require_protected(example)
    require(site in _SITES, f"site must be one of {', '.join(_SITES)}, not {site!r}")
    require(
        window == 1 or (window > 1 and site != "residual"), "window must be 1 for the residual site, else 1 or more"
    )
    require(len(target), "the target is empty")
    target_ids = as_examples(model.tokenizer, [target])[0].ids
    corrupted = example if swap is None else swapped(model.tokenizer, example, swap)
    settings: dict[str, Any] = {"site": site, "window": window, "target": model.tokenizer.decode(target_ids)}

    with running(model, hooks) as runner:
        tracer = _Tracer(runner, example, corrupted, target_ids, site, window)
        if swap is None:
            draws = draw_noise(model, len(example.protected_positions), noise, noise_unit, samples, seed)
            groups = [[hk.add_noise(example, part)] for part in draws.split(tracer.samples_per_run)]
            sizes = [len(part) for part in draws.split(tracer.samples_per_run)]
            first = example.protected_positions[0]
            settings |= {"samples": len(draws), "noise_std": float(draws.std())}
        else:
            groups, sizes = [[]], [1]
            first = next(i for i, (a, b) in enumerate(zip(example.ids, corrupted.ids, strict=True)) if a != b)
            settings["swap"] = corrupted.text
        sums = [tracer.trace(corrupt, size, first) for corrupt, size in zip(groups, sizes, strict=True)]

    p_corrupted, p_restored = (np.sum(part, axis=0) / sum(sizes) for part in zip(*sums, strict=True))
    coords = {"layer": range(model.cfg.n_layers), **token_coords(model, example)}
    if site == "head":
        restored = xr.DataArray(p_restored, dims=("layer", "position", "head"))
        coords["head"] = range(model.cfg.n_heads)
    else:
        restored = xr.DataArray(p_restored[..., 0], dims=("layer", "position"))
    return Trace.of(model, with_effect(tracer.p_clean, p_corrupted, restored), coords, **settings)


def with_effect(p_clean: Any, p_corrupted: Any, p_restored: xr.DataArray) -> dict[str, xr.DataArray]:
    clean, corrupted = xr.DataArray(p_clean), xr.DataArray(p_corrupted)
    gap = (clean - corrupted).where(abs(clean - corrupted) > _SMALLEST_GAP * np.maximum(clean, corrupted))
    effect = (p_restored - corrupted) / gap
    return {"p_clean": clean, "p_corrupted": corrupted, "p_restored": p_restored, "indirect_effect": effect}


@dataclass(frozen=True)
class _Cell:
    layer: int
    head: int | None
    restored_layers: range
    joins_at: int
    """The stream at which its rows join the batch: 0 enters the first block, and n leaves block n - 1."""


class _Tracer:
    def __init__(
        self, runner: Runner, clean: Example, corrupted: Example, target: list[int], site: Site, window: int
    ) -> None:
        layers, self.runner, self.site, self.prompt_length = runner.cfg.n_layers, runner, site, len(clean)
        texts = as_examples(None, [clean.ids + target, corrupted.ids + target])
        runner.require_fit(len(texts[0]) - 1)
        both = runner.pad(texts, [0, 1]).tokens
        self.tokens, self.target = both[1:, :-1], both[0, len(clean) :]
        self.protected = torch.tensor([clean.protected + [False] * (len(target) - 1)], device=runner.device)
        self.streams = ["blocks.0.hook_resid_pre", *map(hk.residual, range(layers))]
        self.samples_per_run = runner.rows_per_pass(self.tokens.shape[1])

        self.cells = []
        for layer, head in product(range(layers), range(runner.cfg.n_heads) if site == "head" else [None]):
            restored = range(max(0, layer - window // 2), min(layers, layer + (window + 1) // 2))
            self.cells.append(_Cell(layer, head, restored, restored[0] + (site == "residual")))

        self.clean: dict[str, Tensor] = {}
        recorders = [hk.record(_SITES[site](layer), self.clean) for layer in range(layers)]
        self.p_clean = self._probability(runner.run(both[:1, :-1], self.protected, recorders)).item()

    def trace(self, corrupt: list[Hook], samples: int, first: int) -> tuple[float, np.ndarray]:
        """P_corrupted and P_restored[layer, position, head], each summed over these samples."""
        runner, length, last_layer = self.runner, self.tokens.shape[1], self.runner.cfg.n_layers - 1
        past, streams = Past(samples, length), dict[str, Tensor]()
        recorders = [hk.record(name, streams) for name in self.streams]
        final = runner.run(self.tokens.expand(samples, -1), self.protected, corrupt + recorders, past)
        p_corrupted = self._probability(final).sum().item()
        heads = runner.cfg.n_heads if self.site == "head" else 1
        p_restored = np.full((last_layer + 1, self.prompt_length, heads), p_corrupted)

        for position in track(range(first, self.prompt_length), "Tracing"):
            start, is_last = position if runner.shortcuts else 0, position == self.prompt_length - 1
            cells = [cell for cell in self.cells if is_last or cell.restored_layers[0] < last_layer]
            step = max(1, runner.rows_per_pass(length - start, start) // samples)
            together = [cells] if runner.batch_can_grow else [list(c) for _, c in groupby(cells, lambda c: c.joins_at)]
            for group in (part[index : index + step] for part in together for index in range(0, len(part), step)):
                hooks = [*self._joins(group, streams, start), *self._restores(group, position, samples)]
                tokens = self.tokens[:, start:].expand(1 if runner.batch_can_grow else len(group) * samples, -1)
                final = runner.run(tokens, self.protected, hooks, past.prefix(start))
                for cell, total in zip(group, self._probability(final).reshape(-1, samples).sum(1), strict=True):
                    p_restored[cell.layer, position, cell.head or 0] = total
        return p_corrupted, p_restored

    def _joins(self, cells: list[_Cell], streams: dict[str, Tensor], start: int) -> Iterable[Hook]:
        for order, (stream, joining) in enumerate(groupby(cells, lambda cell: cell.joins_at)):
            new_rows = [streams[self.streams[stream]][:, start:]] * len(list(joining))

            def join(batch: Tensor, hook: Any, new_rows: list[Tensor] = new_rows, keep: bool = order > 0) -> Tensor:
                return torch.cat([batch] * keep + new_rows)  # the one row that ran the lower blocks is dropped

            yield self.streams[stream], join

    def _restores(self, cells: list[_Cell], position: int, samples: int) -> Iterable[Hook]:
        for index, cell in enumerate(cells):
            rows = slice(index * samples, (index + 1) * samples)
            for layer in cell.restored_layers:
                yield hk.restore(_SITES[self.site](layer), position, self.clean, heads=cell.head, rows=rows)

    def _probability(self, final: Float[Tensor, "rows position d_model"]) -> np.ndarray:
        log_probs = self.runner.log_probs(final[:, -len(self.target) :], self.target)
        return log_probs.cpu().double().sum(1).exp().numpy()
