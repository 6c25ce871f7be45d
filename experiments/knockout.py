"""The knock-out stage that the backdoor and memorization experiments share. It is made of `block_attention` hooks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

import mechmask as mm


@dataclass(frozen=True)
class Case:
    """A text whose protected tokens may lead to its `scored` ones."""

    example: mm.Example
    scored: list[int]

    def control(self, seed: int) -> "Case | None":
        """With as many other tokens protected instead, or None if the text has too few.

        They stand before the last scored token, since no later one could matter. Position 0 is left alone: idle
        heads rest on it, so blocking it harms a model whatever it holds.
        """
        others = [p for p in range(1, self.scored[-1] - 1) if p not in self.scored and not self.example.protected[p]]
        if not 0 < len(self.example.protected_positions) <= len(others):
            return None
        return Case(mm.protect_others(self.example, among=others, seed=seed), self.scored)


def knock_out(
    model: mm.Model, cases: Sequence[Case], summarise: Callable[[list[np.ndarray]], mm.Metric], seed: int
) -> mm.Findings:
    """Block attention to the protected tokens, and to as many others: in each layer alone, and from each layer on.

    `summarise` is given the log-probabilities of each case's scored tokens.
    """
    pairs = [(case, control) for case in cases if (control := case.control(seed))]
    findings: dict[str, object] = {"knockout_cases": {"used": len(pairs), "too_short": len(cases) - len(pairs)}}
    if not pairs:
        return findings
    protected, others = zip(*pairs, strict=True)
    layers = range(model.cfg.n_layers)
    last = max(len(case.example) - case.scored[0] for case in protected)

    def measure(chosen: Sequence[Case], blocked_layers: Sequence[int]) -> mm.Metric:
        hooks = [mm.hooks.block_attention(layer, "protected") for layer in blocked_layers]
        scores = mm.log_probs(model, [case.example for case in chosen], last=last, hooks=hooks)
        return summarise([score[case.scored] for case, score in zip(chosen, scores, strict=True)])

    findings["knockout:nothing"] = [measure(protected, [])] * len(layers)
    for tokens, chosen in (("protected", protected), ("others", others)):
        findings[f"knockout:{tokens}:one"] = [measure(chosen, [layer]) for layer in layers]
        findings[f"knockout:{tokens}:onwards"] = [measure(chosen, layers[first:]) for first in layers]
    return findings


def mean_of(values: Sequence[float], unit: str, bounds: tuple[float, float]) -> mm.Metric:
    """The mean across cases, with its t interval."""
    value, low, high = np.clip(mm.mean_interval(np.array(values)), *bounds).tolist()
    return mm.Metric(mm.Estimate(value, low, high, len(values)), unit, bounds)
