"""The two ways in which a trace corrupts its prompt."""

from itertools import repeat
from typing import Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor

from mechmask.data.encoding import Example, encode
from mechmask.data.terms import replace
from mechmask.errors import require
from mechmask.lens import Model

NoiseUnit = Literal["embedding_std", "absolute"]


def draw_noise(
    model: Model, positions: int, noise: float | Tensor, unit: NoiseUnit, samples: int, seed: int
) -> Float[Tensor, "sample position d_model"]:
    """Gaussian noise, drawn on the CPU so that a seed means the same on every device. A tensor is used as it is."""
    shape = (positions, model.cfg.d_model)
    if isinstance(noise, Tensor):
        fits = noise.shape[1:] == shape and len(noise)
        require(fits, f"noise must have shape [sample, {shape[0]}, {shape[1]}], not {list(noise.shape)}")
        return noise
    require(samples >= 1, f"samples must be at least 1, not {samples}")
    require(unit in ("embedding_std", "absolute"), f"noise_unit must be embedding_std or absolute, not {unit!r}")
    deviation = noise * (_deviation(model.W_E.detach()) if unit == "embedding_std" else 1)
    return deviation * torch.randn(samples, *shape, generator=torch.Generator().manual_seed(seed))


def _deviation(embeddings: Float[Tensor, "vocab d_model"]) -> float:
    """`embeddings.std()`, which itself takes as long as a short trace."""
    mean_square = torch.linalg.vector_norm(embeddings, dim=1, dtype=torch.float32).square().mean() / embeddings.shape[1]
    return float((mean_square - embeddings.mean().square()).sqrt())


def swapped(tokenizer: Any, example: Example, swap: str | Example) -> Example:
    """`example` with `swap` in place of each protected span; or `swap` itself, if it is an example."""
    other = (
        swap if isinstance(swap, Example) else encode(tokenizer, replace(example.text, example.spans, repeat(swap))[0])
    )
    require(
        len(other) == len(example),
        f"the swapped prompt has {len(other)} tokens and the original {len(example)}, so their positions do not line "
        f"up: choose a stand-in as long as the {sum(example.protected)} protected tokens",
    )
    require(other.ids != example.ids, "the swapped prompt equals the original, so nothing is corrupted")
    return other
