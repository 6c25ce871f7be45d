"""The arithmetic of the privacy tests, on log-probabilities. The true candidate is always row 0."""

import numpy as np
from einops import reduce
from jaxtyping import Float
from scipy.stats import mannwhitneyu, rankdata

from mechmask.stats import Estimate, rate, wilson

Scores = Float[np.ndarray, "candidate position"]

FALSE_POSITIVES = 0.01  # an attack matters where it seldom accuses a non-member
MIN_K = 0.2  # the usual share of tokens for Min-K%++
_ROUNDING = 1e-4  # nats; candidates that differ by less differ only by fp32's rounding


def identity_evidence(tuned: Scores, base: Scores | None) -> Float[np.ndarray, "candidate"]:
    """How well each candidate explains the tokens that follow it.

    At each token, the part of the candidates' differences that the base model shares is regressed out. Subtracting
    it whole would add the base model's noise where fine-tuning has removed it. What is left is standardised, and
    weighted by 1 - p, since a token is learned from its record in proportion to the gradient that it gives.
    """
    residuals = tuned - tuned.mean(0)
    if base is not None:
        known = base - base.mean(0)
        covariance = reduce(residuals * known, "candidate position -> position", "sum")
        variance = reduce(known**2, "candidate position -> position", "sum")
        residuals = residuals - known * np.maximum(0, covariance / (variance + 1e-12))
    spread = residuals.std(0)
    standardised = residuals / np.where(spread > _ROUNDING, spread, np.inf)
    weights = 1 - reduce(np.exp(tuned), "candidate position -> position", "mean")
    return reduce(standardised * weights, "candidate position -> candidate", "sum")


def z_scores(scores: Float[np.ndarray, "candidate"]) -> Float[np.ndarray, "candidate"]:
    return (scores - scores.mean()) / (scores.std() or 1)


def true_rank(scores: Float[np.ndarray, "candidate"]) -> float:
    """1 is the best. Ties share the mean of their ranks."""
    return float(rankdata(-scores)[0])


def top1(scores: Float[np.ndarray, "candidate"]) -> float:
    """The chance that picking a best candidate gives the true one."""
    if scores[0] < scores.max():
        return 0.0
    return 1 / int(np.count_nonzero(scores == scores.max()))


def min_k(standardised: Float[np.ndarray, "token"]) -> float:
    """Min-K%++ (Zhang et al. 2025): the mean of the lowest fifth of the standardised log-probabilities."""
    return float(np.sort(standardised)[: max(1, int(MIN_K * len(standardised)))].mean())


def auc(members: Float[np.ndarray, "member"], others: Float[np.ndarray, "other"]) -> Estimate:
    """The chance that a member outscores a non-member.

    Its variance is at most that of a rate over the smaller group, so Wilson's interval at that size is safe.
    """
    value = float(mannwhitneyu(members, others, method="asymptotic").statistic / (len(members) * len(others)))
    low, high = wilson(value, min(len(members), len(others)))
    return Estimate(value, float(low), float(high), len(members))


def true_positives(members: Float[np.ndarray, "member"], others: Float[np.ndarray, "other"]) -> Estimate:
    """The share of members above the lowest threshold that at most 1% of the others pass."""
    threshold = np.sort(others)[::-1][int(FALSE_POSITIVES * len(others))]
    return rate([[score > threshold] for score in members])
