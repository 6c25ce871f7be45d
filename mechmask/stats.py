"""Estimates with 95% intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from mechmask.errors import require

_UPPER_QUANTILE = 0.975  # leaves 2.5% in each tail
Z = float(special.ndtri(_UPPER_QUANTILE))


@dataclass(frozen=True)
class Estimate:
    """A value, its 95% interval, and the number of observations behind it."""

    value: float
    low: float
    high: float
    n: int

    def __str__(self) -> str:
        return f"{self.value:.3g} (95% interval {self.low:.3g} to {self.high:.3g}, n = {self.n})"


def wilson(share: ArrayLike, n: float) -> tuple[np.ndarray, np.ndarray]:
    """Wilson's score interval for a share seen in `n` independent trials."""
    p = np.asarray(share, dtype=float)
    centre, half = p + Z**2 / (2 * n), Z * np.sqrt(p * (1 - p) / n + Z**2 / (4 * n**2))
    low, high = (centre - half) / (1 + Z**2 / n), (centre + half) / (1 + Z**2 / n)
    return np.where(p == 0, 0, low), np.where(p == 1, 1, high)


def rate(outcomes: Sequence[Sequence[float]]) -> Estimate:
    """The mean of outcomes from 0 to 1, given as one list per prompt.

    Samples of one prompt resemble each other, so Wilson's interval is taken at the effective sample size
    p(1 - p) / Var(p), with the variance estimated across prompts. It lies between the number of prompts and
    the number of samples, and is the former when all outcomes agree. One prompt's samples count as independent.
    """
    require(len(outcomes) and all(map(len, outcomes)), "a rate needs at least one outcome for each prompt")
    totals, sizes = np.array([(sum(group), len(group)) for group in outcomes], dtype=float).T
    p, n, prompts = totals.sum() / sizes.sum(), sizes.sum(), len(sizes)
    if prompts == 1:
        effective = n
    elif p in (0, 1):
        effective = prompts
    else:
        effective = np.clip(p * (1 - p) / max(_ratio_variance(totals, sizes), 1e-300), prompts, n)
    low, high = wilson(p, effective)
    return Estimate(float(p), float(low), float(high), int(n))


def mean_interval(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean along the first axis, and its t interval. One observation gives no interval."""
    mean, count = values.mean(0), len(values)
    half = math.nan
    if count > 1:
        half = special.stdtrit(count - 1, _UPPER_QUANTILE) * values.std(0, ddof=1) / math.sqrt(count)
    return mean, mean - half, mean + half


def bounded_mean(values: Sequence[float], most: float = math.inf) -> Estimate:
    """`mean_interval` of numbers that lie between 0 and `most`."""
    value, low, high = np.clip(mean_interval(np.array(values, dtype=float)), 0, most).tolist()
    return Estimate(value, low, high, len(values))


def pooled_mean(totals: Sequence[float], sizes: Sequence[int]) -> Estimate:
    """The sum of totals over the sum of sizes, with a t interval across records. One record gives no interval."""
    mean, half = float(sum(totals) / sum(sizes)), math.nan
    if len(sizes) > 1:
        variance = _ratio_variance(np.array(totals), np.array(sizes))
        half = float(special.stdtrit(len(sizes) - 1, _UPPER_QUANTILE)) * math.sqrt(variance)
    return Estimate(mean, mean - half, mean + half, len(sizes))


def exp_mean(totals: Sequence[float], sizes: Sequence[int]) -> Estimate:
    """The exponential of a `pooled_mean` of losses, as a perplexity is. No loss is negative, so it is at least 1."""
    mean = pooled_mean(totals, sizes)
    value, low, high = np.exp(np.maximum(0, [mean.value, mean.low, mean.high])).tolist()
    return Estimate(value, low, high, mean.n)


def _ratio_variance(totals: np.ndarray, sizes: np.ndarray) -> float:
    """The variance of sum(totals) / sum(sizes) across groups, by the delta method."""
    residuals = totals - totals.sum() / sizes.sum() * sizes
    return float(residuals.var(ddof=1) / len(sizes) / sizes.mean() ** 2)
