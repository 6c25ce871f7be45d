"""A trace's result, and the steps from a patcher to it: choose the cells and the method, compute, and label."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import xarray as xr
from jaxtyping import Bool, Float, Int

from mechmask.analysis.cells import Patcher
from mechmask.analysis.result import Result, token_coords
from mechmask.analysis.screening import Screened, screen
from mechmask.analysis.targets import Readout
from mechmask.data.encoding import Example
from mechmask.errors import require
from mechmask.lens import Model
from mechmask.lens.places import Places, Positions, require_within, whole_numbers
from mechmask.lens.user_hooks import WindowAware
from mechmask.terminal.progress import console

Method = Literal["auto", "exact", "attribution"]

# A gap below this share of a probability, or below this many nats, is rounding error.
_SMALLEST_GAP = 1e-3
# Up to this many traced positions, a trace is exact by default on any model: screening would save too little.
_MOST_EXACT_POSITIONS = 64
# A longer one is exact too if it takes fewer multiply-adds than this, which is about a minute on two cores.
_MOST_EXACT_PRODUCTS = 5e12
# A block holds about 12 d_model² weights, and a token is multiplied by each.
_WEIGHTS_PER_SQUARED_WIDTH = 12


class Effects(Result):
    """What a trace by position and one by role share.

    - `p_clean`, `p_corrupted` and each cell's `p_restored`: the target's probability. In a patch between two models,
      "clean" is the donor and "corrupted" is the model that is patched.
    - `score_clean`, `score_corrupted` and `score_restored`: the same in the `metric`, unless that is the probability.
    - `indirect_effect`: (restored - corrupted) / (clean - corrupted) in the metric; NaN where there is no gap.
    - `log_effect`: ln(p_restored / p_corrupted), in nats. It needs no gap, so it is readable where P clean is near 0.
    - `exact`: False where a cell is only estimated from gradients.
    """

    main = "indirect_effect"

    def __init__(self, data: xr.Dataset) -> None:
        if "exact" not in data:  # format 1 was first written without these
            data = data.assign(exact=data["p_restored"].notnull())
            if "difference" not in data.attrs:
                data = data.assign(log_effect=_log_effect(data))
        super().__init__(data.assign_attrs({"metric": "probability", "method": "exact"} | data.attrs))

    def __sub__(self, other: Self) -> Self:
        if type(other) is not type(self):
            return NotImplemented
        require(self.metric == other.metric, f"a trace of {self.metric} and one of {other.metric} cannot be subtracted")
        mine, theirs = (type(self)(each.data.assign(exact=each["exact"].astype(int))) for each in (self, other))
        method = self.method if self.method == other.method else "attribution"
        difference = Result.__sub__(mine, theirs).data.assign(exact=self["exact"] & other["exact"])
        return type(self)(difference.assign_attrs(method=method))


class Trace(Effects):
    """The effect of each cell, by [layer, position], and by head if asked. `Effects` lists the variables."""

    def summary(self) -> str:
        clean, corrupted = ("donor", "own") if "donor" in self.data.attrs else ("clean", "corrupted")
        ends = f"P {clean} {self.p_clean:.3g}, {corrupted} {self.p_corrupted:.3g}"
        exact = f"; by attribution, {int(self.exact.sum())} cells exact" if self.method == "attribution" else ""
        return f"{ends}; {super().summary()}{exact}"


@dataclass(frozen=True)
class Grid:
    """The cells that the user asked for, and how to compute them."""

    example: Example
    layers: list[int]
    positions: list[int]
    method: Method

    @classmethod
    def of(
        cls,
        model: Model,
        example: Example,
        layers: int | Iterable[int] | None,
        positions: Positions | None,
        method: Method,
    ) -> Self:
        methods = ("auto", "exact", "attribution")
        require(method in methods, f"method must be one of {', '.join(methods)}, not {method!r}")
        count, length = model.cfg.n_layers, len(example)
        chosen = list(range(count)) if layers is None else whole_numbers(layers, "layers")
        require(all(-count <= layer < count for layer in chosen), f"layers {chosen} are not all among the {count}")
        places = Places(example if isinstance(positions, str) and positions == "protected" else positions)
        listed = places.listed or list(range(length))
        require_within(listed, length, length, "the prompt")
        return cls(example, sorted({n % count for n in chosen}), sorted({p % length for p in listed}), method)

    def trace(
        self,
        model: Model,
        patcher: Patcher,
        readout: Readout,
        clean: Float[np.ndarray, "target"],
        counterparts: Int[np.ndarray, "position"],
        **settings: Any,
    ) -> Trace:
        """`counterparts` gives each of the example's positions in the patcher's prompt, or -1 where it has none."""
        places = counterparts[self.positions]
        require((places >= 0).any(), "none of these positions has a counterpart in the swapped prompt")
        wanted = np.zeros(patcher.shape, dtype=bool)
        wanted[np.ix_(np.array(self.layers), places[places >= 0])] = True
        method = _cheap_enough_method(patcher, wanted) if self.method == "auto" else self.method
        if method == "exact":
            found = _exactly(patcher, wanted)
        else:
            found = screen(patcher, wanted, readout, float(readout.score(clean[None])))
            settings["unchecked"] = found.unchecked

        def labelled(values: np.ndarray, missing: Any = np.nan) -> xr.DataArray:
            chosen = np.where(places[:, None] >= 0, values[np.ix_(np.array(self.layers), places)], missing)
            array = xr.DataArray(chosen, dims=("layer", "position", "head"))
            return array if patcher.patch.site == "head" else array.squeeze("head")

        measures = {"p": readout.probability} | ({} if readout.metric == "probability" else {"score": readout.score})
        variables = {}
        for name, measure in measures.items():
            variables[f"{name}_clean"] = xr.DataArray(measure(clean[None]))
            variables[f"{name}_corrupted"] = xr.DataArray(measure(patcher.unpatched))
            variables[f"{name}_restored"] = labelled(measure(found.log_probs))
        variables["indirect_effect"], variables["log_effect"] = indirect_effect(variables), _log_effect(variables)
        variables["exact"] = labelled(found.exact, missing=False)

        coords = {"layer": self.layers, **token_coords(model, self.example, self.positions)}
        if patcher.patch.site == "head":
            coords["head"] = range(patcher.shape[2])
        if len(self.positions) < len(self.example):  # a position's role depends on those that are left out
            settings["whole_mask"] = "".join(str(int(flag)) for flag in self.example.protected)
        settings |= {"site": patcher.patch.site, "window": patcher.patch.window, "method": method}
        return Trace.of(model, variables, coords, **settings, **readout.settings(model.tokenizer))


def indirect_effect(variables: Mapping[Any, xr.DataArray]) -> xr.DataArray:
    """Equation 2 of Kosireddy and Lucas, in the trace's metric."""
    kind = "score" if "score_clean" in variables else "p"
    clean, corrupted, restored = (variables[f"{kind}_{run}"] for run in ("clean", "corrupted", "restored"))
    rounding = _SMALLEST_GAP if kind == "score" else _SMALLEST_GAP * np.maximum(clean, corrupted)
    return (restored - corrupted) / (clean - corrupted).where(abs(clean - corrupted) > rounding)


def _log_effect(variables: Mapping[Any, xr.DataArray]) -> Any:
    restored, corrupted = variables["p_restored"], variables["p_corrupted"]
    return np.log(restored.where(restored > 0)) - np.log(corrupted.where(corrupted > 0))


def _exactly(patcher: Patcher, wanted: Bool[np.ndarray, "layer position head"]) -> Screened:
    log_probs, chosen = np.tile(patcher.unpatched, (*patcher.shape, 1, 1)), wanted & patcher.can_matter()
    log_probs[chosen] = patcher.exact(chosen)
    return Screened(log_probs, wanted, unchecked=0)


def _cheap_enough_method(patcher: Patcher, wanted: Bool[np.ndarray, "layer position head"]) -> Method:
    chosen = wanted & patcher.can_matter()
    positions = int(chosen.any(axis=(0, 2)).sum())
    products = float(patcher.costs()[chosen].sum()) * _WEIGHTS_PER_SQUARED_WIDTH * patcher.runner.cfg.d_model**2
    if positions <= _MOST_EXACT_POSITIONS or products <= _MOST_EXACT_PRODUCTS:
        return "exact"
    if not all(isinstance(function, WindowAware) for function in patcher.runner.user_hooks.functions):
        console.print(
            f"Tracing {positions} positions exactly, which is slow, as gradients may not pass through your hook "
            'function. If they do, pass method="attribution".'
        )
        return "exact"
    console.print(
        f"Tracing {positions} positions by attribution: every cell is estimated from gradients, and the large ones "
        'are computed exactly. method="exact" computes them all.'
    )
    return "attribution"
