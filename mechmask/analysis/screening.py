"""Attribution patching (Nanda 2023) as a screen: estimate each cell from gradients, then run the large ones.

A first-order estimate finds the cells that matter, but is rough about how much. So:

1. Every cell whose estimated effect passes `_SUSPECT` is computed exactly, and so is the last position, which is cheap.
2. Effects change gradually from layer to layer. Where an exact one passes `_LARGE`, those above and below follow.
3. Step 2 repeats until no such cell is left, or until the budget is spent. The largest go first.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float

from mechmask.analysis.cells import Patcher
from mechmask.analysis.targets import Readout

Cells = Bool[np.ndarray, "layer position head"]

# An estimated indirect effect of this size may hide a true one of 0.1.
_SUSPECT = 0.02
# The neighbour of an exact effect of this size may reach 0.1.
_LARGE = 0.05
# The exact cells may cost as much as this many unpatched runs, for each layer of the model.
_RUNS_PER_LAYER = 4


@dataclass(frozen=True)
class Screened:
    log_probs: Float[np.ndarray, "layer position head sample target"]
    exact: Cells
    unchecked: int
    """How many cells should have been computed exactly, but lay past the budget."""


def screen(patcher: Patcher, wanted: Cells, readout: Readout, clean_score: float) -> Screened:
    log_probs, exact, costs = patcher.estimate(), ~patcher.can_matter(), patcher.costs()
    log_probs[exact] = patcher.unpatched
    baseline = readout.score(patcher.unpatched)
    gap = abs(clean_score - baseline)
    budget = _RUNS_PER_LAYER * patcher.patch.layers * costs[~exact].max(initial=0)
    while True:
        change = np.abs(readout.score(log_probs) - baseline)
        beside = _largest_neighbour(np.where(exact, change, 0))
        due = wanted & ~exact & ((change > _SUSPECT * gap) | (beside > _LARGE * gap))
        due[:, -1] |= (wanted & ~exact)[:, -1]
        chosen = _affordable(due, np.maximum(change, beside), costs, budget)
        if not chosen.any():
            return Screened(log_probs, exact, int(due.sum()))
        log_probs[chosen], exact = patcher.exact(chosen), exact | chosen
        budget -= costs[chosen].sum()


def _largest_neighbour(values: Float[np.ndarray, "layer position head"]) -> Float[np.ndarray, "layer position head"]:
    padded = np.pad(values, ((1, 1), (0, 0), (0, 0)))
    return np.maximum(padded[:-2], padded[2:])


def _affordable(due: Cells, sizes: np.ndarray, costs: np.ndarray, budget: float) -> Cells:
    """The largest of the cells that are due, as far as the budget goes."""
    chosen = np.zeros_like(due)
    for cell in sorted(map(tuple, np.argwhere(due)), key=lambda cell: -sizes[cell]):
        if costs[cell] <= budget:
            chosen[cell], budget = True, budget - costs[cell]
    return chosen
