"""Small factories that return `(hook name, function)` pairs. Compose them by listing them:

    model.run_with_hooks(tokens, fwd_hooks=[add_noise([3, 4], 0.4), restore(residual(5), [4], clean)])
    mm.sample(model, examples, hooks=[block_attention(layer=5, heads=[1, 7])])

`positions` is an int, a list of them, or an `Example`, which stands for its protected tokens. In mechmask's own
functions it may also be `"protected"`: the protected tokens of each prompt, wherever they lie.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any, Literal

import numpy as np
import torch
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike
from torch import Tensor

from mechmask.data.encoding import Example
from mechmask.errors import InputError, require
from mechmask.lens.forward import WINDOW, Hook

Positions = int | Iterable[int] | Example | Literal["protected"]
Heads = int | Iterable[int] | None
Direction = Tensor | ArrayLike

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
    """Keep `reduce(activation)` in `store[name]`, without gradients. Reducing here keeps the rest out of memory."""

    def keep(activation: Tensor, hook: Any) -> None:
        store[name] = reduce(activation.detach())

    return name, keep


def edit(
    name: str,
    change: Callable[[Tensor], Tensor | float],
    positions: Positions | None = None,
    *,
    heads: Heads = None,
    rows: slice = slice(None),
) -> Hook:
    """Use `change(activation)` at the chosen positions, heads and batch rows, and keep the rest.

    `change` must treat each position by itself, as adding a steering vector does: mechmask may show it only
    some of them. The activation must be shaped [batch, position, ...].
    """
    require(
        not name.endswith(("hook_pattern", "hook_attn_scores")), f"{name} has no position axis; use block_attention"
    )
    places, chosen_heads = _Places(positions), _listed(heads)

    def apply(activation: Tensor, hook: Any) -> Tensor:
        chosen = places.mask(_start(), activation.shape[1], activation.device).expand(activation.shape[:2])[rows]
        chosen = chosen.view(*chosen.shape, *[1] * (activation.ndim - 2))
        if chosen_heads is not None:
            require(activation.ndim == 4, f"{name} has no head axis; use hooks.head_outputs(layer)")
            chosen = chosen & _head_mask(chosen_heads, activation.shape[2], activation.device)[:, None]
        edited = activation.clone()
        edited[rows] = torch.where(chosen, change(edited[rows].clone()), edited[rows])
        return edited

    return name, places.marking(apply)


def ablate(name: str, positions: Positions | None = None, *, heads: Heads = None, value: float | Tensor = 0.0) -> Hook:
    """Set an activation to `value`: zero, or a mean that you computed."""
    return edit(name, lambda _: value, positions, heads=heads)


def restore(
    name: str,
    positions: Positions | None,
    source: Float[Tensor, "#batch position ..."] | Mapping[str, Tensor],
    *,
    heads: Heads = None,
    rows: slice = slice(None),
) -> Hook:
    """Put back another run's activation. `source` is that activation, or the store or cache that holds it."""

    def recorded(activation: Tensor) -> Tensor:
        whole = source if isinstance(source, Tensor) else source[name]
        part = whole[:, _start() : _start() + activation.shape[1]].to(activation)
        if part.shape[1] < activation.shape[1]:  # sampling goes on past the recorded text
            part = torch.cat([part.expand(len(activation), *part.shape[1:]), activation[:, part.shape[1] :]], dim=1)
        return part

    return edit(name, recorded, positions, heads=heads, rows=rows)


def add_noise(
    positions: Positions,
    noise: float | Float[Tensor, "#batch chosen d_model"],
    *,
    seed: int = 0,
    name: str = EMBEDDINGS,
) -> Hook:
    """Add noise at `positions`: a tensor as it is, or seeded Gaussian noise with this standard deviation."""
    places = _Places(positions)

    def noisy(activation: Tensor) -> Tensor:
        start, count = _start(), activation.shape[1]
        if not isinstance(noise, Tensor):
            generators = [torch.Generator().manual_seed(hash((seed, start + i)) % 2**32) for i in range(count)]
            draws = torch.stack([torch.randn(activation[:, 0].shape, generator=g) for g in generators], dim=1)
            return activation + noise * draws.to(activation)
        if places.listed is None or noise.ndim != activation.ndim or noise.shape[1] != len(places.listed):
            raise InputError(f"noise of shape {tuple(noise.shape)} must be [batch, one per listed position, d_model]")
        for index, position in enumerate(places.listed):
            if position < 0 or start <= position < start + count:
                activation[:, position - start] += noise[:, index].to(activation)
        return activation

    return edit(name, noisy, places.listed or positions)


def steer(name: str, direction: Direction, positions: Positions | None = None, *, scale: float = 1.0) -> Hook:
    """Add `scale` times `direction`: one vector, or the [layer, d_model] result of `mm.direction`."""
    vector = _vector(name, direction)
    require(math.isfinite(scale), f"scale must be a finite number, not {scale}")
    return edit(name, lambda activation: activation + scale * _fitted(vector, name, activation), positions)


def remove_direction(name: str, direction: Direction, positions: Positions | None = None) -> Hook:
    """Project `direction` out (directional ablation): x - (x . u) u, where u is its unit vector."""
    vector = _vector(name, direction)
    vector = vector / vector.norm()

    def project_out(activation: Tensor) -> Tensor:
        unit = _fitted(vector, name, activation)
        return activation - (activation @ unit)[..., None] * unit

    return edit(name, project_out, positions)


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
    places, chosen_heads = _Places(keys), _listed(heads)

    def block(scores: Float[Tensor, "batch head query key"], hook: Any) -> Float[Tensor, "batch head query key"]:
        last = scores[..., -1, :]
        if last.min() >= 0 and (last.sum(-1) - 1).abs().max() < 1e-4:  # these are weights, and already used
            raise InputError("TransformerLens cannot edit this architecture's attention; ablate hooks.head_outputs")
        is_key = places.mask(0, scores.shape[3], scores.device)
        blocked = is_key[:, None, None, :] & ~is_key[:, None, -scores.shape[2] :, None]
        if chosen_heads is not None:
            blocked = blocked & _head_mask(chosen_heads, scores.shape[1], scores.device)[:, None, None]
        return scores.masked_fill(blocked, -torch.inf)

    return f"blocks.{layer}.attn.hook_attn_scores", places.marking(block)


class _Places:
    """Positions in the whole text, found in whatever part of it a hook is shown."""

    def __init__(self, positions: Positions | None) -> None:
        self.everywhere = positions is None
        self.listed: list[int] | None = None
        if isinstance(positions, str):
            require(
                positions == "protected", f'positions must be numbers, an example or "protected", not {positions!r}'
            )
        elif positions is not None:
            self.listed = positions.protected_positions if isinstance(positions, Example) else _listed(positions)
            require(self.listed, "the hook would act on no position: none is listed or protected")

    def mask(self, start: int, count: int, device: torch.device) -> Bool[Tensor, "#batch count"]:
        window = WINDOW.get()
        if self.everywhere:
            return torch.ones(1, count, dtype=torch.bool, device=device)
        if self.listed is None:
            if window is None:
                raise InputError('plain run_with_hooks does not know what is "protected": pass the example instead')
            return window.protected[:, start : start + count]
        if window is None and not -count <= min(self.listed) <= max(self.listed) < count:
            raise InputError(f"positions {self.listed} do not all lie in a text of {count} tokens")
        wanted = torch.tensor([position + count * (position < 0) for position in self.listed], device=device)
        return torch.isin(torch.arange(start, start + count, device=device), wanted)[None]

    def marking(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Tell `lens.running` whether the hook works on part of a text. Counting from the end needs all of it."""
        vars(function)["follows_window"] = min(self.listed or [0]) >= 0
        return function


def _start() -> int:
    window = WINDOW.get()
    return window.start if window else 0


def _listed(values: Heads) -> list[int] | None:
    if values is None:
        return None
    tensor = (
        values if isinstance(values, Tensor) else torch.as_tensor([*values] if isinstance(values, Iterable) else values)
    )
    return (tensor.nonzero() if tensor.dtype == torch.bool else tensor).flatten().long().tolist()


def _head_mask(heads: list[int], count: int, device: torch.device) -> Bool[Tensor, "head"]:
    require(all(0 <= head < count for head in heads), f"heads {heads} are not all among this layer's {count}")
    return torch.tensor([head in heads for head in range(count)], device=device)
