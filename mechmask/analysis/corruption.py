"""The two ways in which a trace corrupts its prompt: noise, or other text."""

import math
from dataclasses import dataclass, replace
from itertools import groupby, repeat
from typing import Any, Literal

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechmask.data import spans
from mechmask.data.encoding import Example, encode
from mechmask.errors import require
from mechmask.lens import Model

NoiseUnit = Literal["embedding_std", "absolute"]


def draw_noise(
    model: Model, example: Example, noise: float | Tensor, unit: NoiseUnit, samples: int, seed: int
) -> Float[Tensor, "sample protected d_model"]:
    """Gaussian noise, drawn on the CPU so that a seed means the same on every device. A tensor is used as it is."""
    shape = (len(example.protected_positions), model.W_E.shape[1])
    if isinstance(noise, Tensor):
        fits = noise.shape[1:] == shape and len(noise)
        require(fits, f"noise must have shape [sample, {shape[0]}, {shape[1]}], not {list(noise.shape)}")
        return noise
    require(math.isfinite(noise), f"noise must be a finite number, not {noise}")
    require(samples >= 1, f"samples must be at least 1, not {samples}")
    require(unit in ("embedding_std", "absolute"), f"noise_unit must be embedding_std or absolute, not {unit!r}")
    deviation = noise * _embedding_deviation(model, example) if unit == "embedding_std" else noise
    return deviation * torch.randn(samples, *shape, generator=torch.Generator().manual_seed(seed))


def _embedding_deviation(model: Model, example: Example) -> float:
    """The embeddings' standard deviation where the noise joins them. Gemma has multiplied them by then."""
    weights = model.W_E.detach()
    tokens = torch.tensor([example.ids], device=weights.device)
    multiplier = model.embed(tokens).norm() / weights[tokens].norm()
    # `weights.std()` itself takes as long as a short trace.
    mean_square = torch.linalg.vector_norm(weights, dim=1, dtype=torch.float32).square().mean() / weights.shape[1]
    return float(multiplier * (mean_square - weights.mean(1).float().mean().square()).sqrt())


@dataclass(frozen=True)
class Swap:
    """A prompt with other text in it, lined up with the original."""

    prompt: Example
    counterparts: Int[np.ndarray, "original_position"]
    """Where each of the original's positions lies in `prompt`; -1 for those that a shorter stand-in leaves without."""
    first_difference: int

    def lined_up(self, original: Float[Tensor, "1 original_position ..."]) -> Float[Tensor, "1 position ..."]:
        """The original's activations at their counterparts. The other positions are never patched, and hold zeros."""
        moved = original.new_zeros(1, len(self.prompt), *original.shape[2:])
        kept = np.flatnonzero(self.counterparts >= 0).tolist()
        moved[:, self.counterparts[kept].tolist()] = original[:, kept]
        return moved


def swapped(tokenizer: Any, example: Example, swap: str | Example) -> Swap:
    """`example` with `swap` in place of each protected span; or `swap` itself, if it is an example."""
    require(isinstance(swap, str | Example), f"swap must be text or an example, not {type(swap).__name__}")
    if isinstance(swap, Example):
        other = swap
    else:
        text, places = spans.replace(example.text, example.spans, repeat(swap))
        other = encode(tokenizer, text, spans=places if swap.strip() else (), bos=example.has_bos)
    require(len(other), "the swapped prompt is empty")
    require(other.ids != example.ids, "the swapped prompt equals the original, so nothing is corrupted")
    same_length = isinstance(swap, Example) and len(other) == len(example)
    counterparts = np.arange(len(example)) if same_length else _counterparts(example, other)
    if not any(other.protected):  # so that a hook on the "protected" tokens finds the stand-in
        marked = set(counterparts[example.protected_positions].tolist())
        other = replace(other, protected=[position in marked for position in range(len(other))])
    moved = np.flatnonzero(counterparts != np.arange(len(example)))
    return Swap(other, counterparts, min([_shared_start(example.ids, other.ids), *moved.tolist(), len(other) - 1]))


def _counterparts(example: Example, other: Example) -> Int[np.ndarray, "position"]:
    """Pair the prompts' runs of protected and of unprotected tokens, or else take each prompt as one run.

    Two runs line up at their ends, so that a name's last token matches the stand-in's. Only the unprotected tokens
    that open both line up at their start.
    """
    ours, theirs = _runs(example), _runs(other)
    if [protected for protected, _ in ours] != [protected for protected, _ in theirs]:
        ours, theirs = [(False, example.ids)], [(False, other.ids)]
    counterparts: list[int] = []
    start = 0
    for (protected, own), (_, swapped) in zip(ours, theirs, strict=True):
        shared = 0 if protected else _shared_start(own, swapped)
        if len(counterparts) + len(own) == len(example):  # the last tokens always match: they predict the target
            shared = min(shared, len(own) - 1, len(swapped) - 1)
        shift = len(swapped) - len(own)
        counterparts += range(start, start + shared)
        counterparts += [start + i + shift if i + shift >= shared else -1 for i in range(shared, len(own))]
        start += len(swapped)
    return np.array(counterparts)


def _runs(example: Example) -> list[tuple[bool, list[int]]]:
    pairs = zip(example.protected, example.ids, strict=True)
    return [(protected, [token for _, token in run]) for protected, run in groupby(pairs, lambda pair: pair[0])]


def _shared_start(ids: list[int], others: list[int]) -> int:
    """How many tokens open both."""
    differing = (index for index, (one, other) in enumerate(zip(ids, others, strict=False)) if one != other)
    return next(differing, min(len(ids), len(others)))
