"""A measured number, with the unit and the range that say how to show it and how to average it."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np

from mechmask.errors import require
from mechmask.stats import Estimate
from mechmask.storage.shapes import NUMBER

SHARE = "share"
"""The one unit that is shown as a percentage."""

ROW = {"value": NUMBER, "low": NUMBER, "high": NUMBER, "n": int}
"""What every stored metric has."""

_ROUNDING = 1e-6
"""How far a sum in single precision may pass the end of a range."""


@dataclass(frozen=True)
class Metric:
    """An estimate in a `unit`, such as "nats". Its value, its interval and any mean of it lie in `range`."""

    estimate: Estimate
    unit: str
    range: tuple[float, float] = (-math.inf, math.inf)

    def __post_init__(self) -> None:
        require(isinstance(self.estimate, Estimate), f"a metric holds an Estimate, not {type(self.estimate).__name__}")
        (least, most), value = self.range, self.estimate.value
        outside = value < least - _ROUNDING or value > most + _ROUNDING
        require(not outside, f"a metric of {value:g} lies outside its declared range, {least:g} to {most:g}")
        # A t interval knows no bounds. NaN, which stands for no interval, is kept.
        low, high = np.clip([self.estimate.low, self.estimate.high], least, most).tolist()
        object.__setattr__(self, "estimate", replace(self.estimate, low=low, high=high))

    @classmethod
    def share(cls, estimate: Estimate) -> Self:
        """A rate or a probability."""
        return cls(estimate, SHARE, (0, 1))

    @classmethod
    def perplexity(cls, estimate: Estimate) -> Self:
        return cls(estimate, "perplexity", (1, math.inf))

    @property
    def is_share(self) -> bool:
        return self.unit == SHARE

    def row(self) -> dict[str, Any]:
        """As `results.json` holds it, where null is an undefined number or an open end."""
        return asdict(self.estimate) | {"unit": self.unit, "range": list(self.range)}

    @classmethod
    def from_row(cls, row: dict[str, Any]) -> Self:
        least, most = row["range"]
        ends = (-math.inf if least is None else least, math.inf if most is None else most)
        return cls(estimate_of(row), row["unit"], ends)


def estimate_of(row: dict[str, Any]) -> Estimate:
    value, low, high = (math.nan if row[key] is None else row[key] for key in ("value", "low", "high"))
    return Estimate(value, low, high, row["n"])
