"""Small factories that return `(hook name, function)` pairs. Compose them by listing them:

    model.run_with_hooks(tokens, fwd_hooks=[add_noise([3, 4], 0.4), restore(residual(5), [4], clean)])
    mm.sample(model, examples, hooks=[block_attention(layer=5, heads=[1, 7])])

`positions` is an int, a list of them, or an `Example`, which stands for its protected tokens. In mechmask's own
functions it may also be `"protected"`: the protected tokens of each prompt, wherever they lie.

In mechmask's functions a hook acts as it would in `run_with_hooks` on one whole text at a time, or it raises. A tensor
with one row for each prompt follows the order in which the prompts were given, however they are batched.
"""

import math
import re
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor

from mechmask.errors import InputError, require
from mechmask.lens.edits import Recorder, Shown, editing
from mechmask.lens.places import Heads, Places, Positions, head_mask, whole_numbers
from mechmask.lens.user_hooks import Hook, WindowAware

Direction = Tensor | ArrayLike

# Scores whose rows sum to 1 within this rounding are attention weights.
_WEIGHTS_SUM_ERROR = 1e-4

EMBEDDINGS = "hook_embed"
"""The token embeddings, before positions are added: [batch, position, d_model]."""


def residual(layer: int) -> str:
    """The residual stream as it leaves a block: [batch, position, d_model]."""
    return f"blocks.{layer}.hook_resid_post"


def attention_output(layer: int) -> str:
    """What a block's attention adds to the stream: [batch, position, d_model]."""
    return f"blocks.{layer}.hook_attn_out"


def mlp_output(layer: int) -> str:
    """What a block's MLP adds to the stream: [batch, position, d_model]."""
    return f"blocks.{layer}.hook_mlp_out"


def head_outputs(layer: int) -> str:
    """Each head's mixed values, before the output projection: [batch, position, head, d_head]."""
    return f"blocks.{layer}.attn.hook_z"


def pattern(layer: int) -> str:
    """Attention weights: [batch, head, query, key]."""
    return f"blocks.{layer}.attn.hook_pattern"


def record(name: str, store: MutableMapping[str, Tensor], reduce: Callable[[Tensor], Tensor] = torch.clone) -> Hook:
    """Keep `reduce(activation)` in `store[name]`, without gradients. Reducing here keeps the rest out of memory.

    In mechmask's functions `reduce` gets one prompt at a time, and the store has a row for each, padded with NaN.
    """
    return name, WindowAware(Recorder(name, store, reduce), needs_whole_texts=True)


def edit(
    name: str,
    change: Callable[[Tensor], Tensor | float],
    positions: Positions | None = None,
    *,
    heads: Heads = None,
    rows: slice = slice(None),
) -> Hook:
    """Use `change(activation)` at the chosen positions and heads of the prompts in `rows`, and keep the rest.

    `change` must treat each position by itself, as adding a steering vector does: mechmask may show it only
    some of them. The activation must be shaped [batch, position, ...].
    """
    return editing(name, lambda shown: shown.changed_by(change), Places(positions), heads, rows)


def ablate(name: str, positions: Positions | None = None, *, heads: Heads = None, value: float | Tensor = 0.0) -> Hook:
    """Set an activation to `value`: zero, or a mean that you computed. It broadcasts to [prompt, position, ...]."""
    tensor, places = torch.as_tensor(value).detach(), Places(positions)

    def values(shown: Shown) -> Tensor:
        whole = shown.with_all_axes(tensor, "the value")
        return shown.own_rows(whole, "the value") if whole.shape[1] == 1 else shown.part_of(whole, "the value")

    return editing(name, values, places, heads)


def restore(
    name: str,
    positions: Positions | None,
    source: Float[Tensor, "#batch position ..."] | Mapping[str, Tensor],
    *,
    heads: Heads = None,
    rows: slice = slice(None),
) -> Hook:
    """Put back another run's activation. `source` is that activation, or the store or cache that holds it.

    With `positions=None` the source must cover the prompt, and tokens sampled past its end are left as they are.
    """

    def recorded(shown: Shown) -> Tensor:
        try:
            whole = source if isinstance(source, Tensor) else source[name]
        except KeyError as error:
            raise InputError(f"the source holds no {name}; record it first") from error
        expected = ["batch", "position", *shown.activation.shape[2:]]
        fits = list(whole.shape[2:]) == expected[2:] and whole.ndim == len(expected)
        require(fits, f"the source for {name} must have shape {expected}, not {list(whole.shape)}")
        return shown.part_of(whole, "the source")

    return editing(name, recorded, Places(positions), heads, rows, is_uniform=False)


def add_noise(
    positions: Positions,
    noise: float | Float[Tensor, "#batch chosen d_model"],
    *,
    seed: int = 0,
    name: str = EMBEDDINGS,
) -> Hook:
    """Add noise at `positions`: a tensor as it is, or seeded Gaussian noise with this standard deviation.

    In mechmask's functions, seeded noise depends only on the seed and the position.
    """
    places = Places(positions)
    is_seeded = np.ndim(noise) == 0
    tensor = torch.as_tensor(noise)
    require(tensor.isfinite().all(), "the noise holds NaN or infinity")

    def seeded(shown: Shown) -> Tensor:
        rows = 1 if shown.prompts else len(shown.activation)
        shape, draws = (rows, *shown.activation.shape[2:]), []
        for position in range(shown.start, shown.stop):
            generator = torch.Generator().manual_seed(hash((seed, position)) % 2**32)
            draws.append(torch.randn(shape, generator=generator))
        return shown.activation + float(tensor) * torch.stack(draws, dim=1).to(shown.activation)

    def given(shown: Shown) -> Tensor:
        noisy, listed = shown.activation.clone(), places.listed or []
        fits = listed and tensor.shape[1:] == (len(listed), *noisy.shape[2:])
        require(fits, f"noise of shape {list(tensor.shape)} must be [batch, one per listed position, d_model]")
        own = shown.own_rows(tensor, "the noise")
        for index, position in enumerate(listed):
            if position < 0 or shown.start <= position < shown.stop:
                noisy[:, position - shown.start] += own[:, index]
        return noisy

    return editing(name, seeded if is_seeded else given, places, is_uniform=False)


def steer(name: str, direction: Direction, positions: Positions | None = None, *, scale: float = 1.0) -> Hook:
    """Add `scale` times `direction`: one vector, or the [layer, d_model] result of `mm.direction`."""
    vector = _vector(name, direction)
    require(math.isfinite(scale), f"scale must be a finite number, not {scale}")

    def add(shown: Shown) -> Tensor:
        return shown.activation + scale * _fitted(vector, name, shown.activation)

    return editing(name, add, Places(positions))


def remove_direction(name: str, direction: Direction, positions: Positions | None = None) -> Hook:
    """Project `direction` out (directional ablation): x - (x . u) u, where u is its unit vector."""
    vector = _vector(name, direction)
    vector = vector / vector.norm()

    def project_out(shown: Shown) -> Tensor:
        unit = _fitted(vector, name, shown.activation)
        return shown.activation - (shown.activation @ unit)[..., None] * unit

    return editing(name, project_out, Places(positions))


def _vector(name: str, direction: Direction) -> Float[Tensor, "width"]:
    """`direction` itself, or its row for the block that `name` lies in."""
    values = direction.detach() if isinstance(direction, Tensor) else torch.from_numpy(np.array(direction, dtype=float))
    shape = list(values.shape)
    require(values.ndim in (1, 2), f"a direction must have shape [d_model] or [layer, d_model], not {shape}")
    if values.ndim == 2:
        block = re.match(r"blocks\.(\d+)\.", name)
        if block is None:
            raise InputError(f"{name} lies in no block, so pick the direction's layer yourself: direction[layer]")
        layer = int(block[1])
        require(layer < len(values), f"the direction has {len(values)} layers, and so none for {name}")
        values = values[layer]
    require(values.isfinite().all(), f"the direction for {name} holds NaN or infinity")
    require(values.any(), f"the direction for {name} is zero, so the hook would do nothing")
    return values.cpu().double()


def _fitted(vector: Float[Tensor, "width"], name: str, activation: Tensor) -> Float[Tensor, "width"]:
    width = activation.shape[-1]
    require(len(vector) == width, f"the direction has width {len(vector)}, but {name} has width {width}")
    return vector.to(activation)


def block_attention(layer: int, keys: Positions = "protected", *, heads: Heads = None) -> Hook:
    """Stop other positions from attending to `keys`. Their weights still sum to 1; the keys still see each other."""
    require(keys is not None, 'keys must be positions or "protected"; with None, no other position is left to block')
    places, chosen_heads = Places(keys), None if heads is None else whole_numbers(heads, "heads")

    def block(scores: Float[Tensor, "batch head query key"], hook: Any) -> Float[Tensor, "batch head query key"]:
        last = scores[..., -1, :]
        if last.min() >= 0 and (last.sum(-1) - 1).abs().max() < _WEIGHTS_SUM_ERROR:  # weights, and already used
            raise InputError("TransformerLens cannot edit this architecture's attention; ablate hooks.head_outputs")
        is_key = places.mask(0, scores.shape[3], scores.device)
        blocked = is_key[:, None, None, :] & ~is_key[:, None, -scores.shape[2] :, None]
        if chosen_heads is not None:
            blocked = blocked & head_mask(chosen_heads, scores.shape[1], scores.device)[:, None, None]
        return scores.masked_fill(blocked, -torch.inf)

    return f"blocks.{layer}.attn.hook_attn_scores", WindowAware(block, places.counts_from_the_end)
