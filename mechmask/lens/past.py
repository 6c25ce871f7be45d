"""One key-value cache, and the two faces it shows to the two kinds of model."""

import inspect
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformers.cache_utils import DynamicCache

Heads = Float[Tensor, "batch head position d_head"]


class Past:
    """Keys and values of the positions run so far, in buffers that are allocated once."""

    def __init__(self, rows: int, positions: int) -> None:
        self.length = 0
        self.frozen = False
        self._rows, self._positions = rows, positions
        self._buffers: dict[int, list[Heads]] = {}

    @property
    def layers(self) -> int:
        """How many have stored anything."""
        return len(self._buffers)

    def prefix(self, length: int) -> "Past":
        """A read-only view of the first positions. Row i of a later batch, of any size, continues row i mod rows."""
        view = Past(self._rows, length)
        view.length, view.frozen, view._buffers = length, True, self._buffers
        return view

    def extend(self, layer: int, keys: Heads, values: Heads) -> tuple[Heads, Heads]:
        """All keys and values of a layer, given those of the new positions."""
        if self.frozen and self.length == 0:
            return keys, values
        if layer not in self._buffers:
            self._buffers[layer] = [
                new.new_empty(self._rows, new.shape[1], self._positions, new.shape[3]) for new in (keys, values)
            ]
        old_keys, old_values = self._buffers[layer]
        return self._joined(old_keys, keys), self._joined(old_values, values)

    def reorder(self, sources: Int[Tensor, "batch"]) -> None:
        """Make row i continue row `sources[i]`. Only the rows that move are copied."""
        moved = (sources != torch.arange(len(sources), device=sources.device)).nonzero()[:, 0]
        if len(moved):
            for buffers in self._buffers.values():
                for buffer in buffers:
                    buffer[moved, :, : self.length] = buffer[sources[moved], :, : self.length]

    def _joined(self, buffer: Heads, new: Heads) -> Heads:
        batch, heads, count, width = new.shape
        if self.frozen:
            joined = new.new_empty(batch, heads, self.length + count, width)
            rows = min(batch, self._rows)
            joined.unflatten(0, (-1, rows))[..., : self.length, :] = buffer[:rows, :, : self.length]
        else:
            joined = buffer[:batch, :, : self.length + count]
        joined[:, :, self.length :] = new
        return joined


class BridgeCache(DynamicCache):
    """`Past` as a transformers cache."""

    def __init__(self, past: Past) -> None:
        super().__init__()
        self.past = past

    def update(self, keys: Heads, values: Heads, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Heads, Heads]:
        return self.past.extend(layer_idx, keys, values)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.past.length

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.past.length + query_length, 0


def prepare_for_cache(bridge: Any) -> str:
    """Let a Bridge's attention find a `BridgeCache`, and return the keyword under which its model takes one.

    transformers calls it `cache`. TransformerLens looks for `past_key_values`, and without that attends to the new
    tokens alone. Models that bring their own code may use either name.
    """
    if "cache_keyword" not in vars(bridge):
        for module in bridge.modules():
            if hasattr(type(module), "_update_kv_cache"):
                module._update_kv_cache = partial(_update_cache, module)
        parameters = inspect.signature(bridge.original_model.forward).parameters
        bridge.cache_keyword = "cache" if "cache" in parameters else "past_key_values"
    return str(bridge.cache_keyword)


def _update_cache(attention: Any, keys: Heads, values: Heads, **kwargs: Any) -> tuple[Heads, Heads]:
    kwargs.setdefault("past_key_values", kwargs.get("cache"))
    return type(attention)._update_kv_cache(attention, keys, values, **kwargs)


class HookedCache:
    """`Past` as a HookedTransformer's cache; indexing it gives the entry of one layer."""

    def __init__(self, past: Past, cfg: Any, batch: int, layer: int = 0) -> None:
        self.past, self.cfg, self.batch, self.layer = past, cfg, batch, layer

    def __getitem__(self, layer: int) -> "HookedCache":
        return HookedCache(self.past, self.cfg, self.batch, layer)

    @property
    def past_keys(self) -> Float[Tensor, "batch position head d_head"]:
        """Read for its shape alone."""
        heads = self.cfg.n_key_value_heads or self.cfg.n_heads
        return torch.empty(self.batch, self.past.length, heads, self.cfg.d_head, device="meta")

    def append(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self.past.extend(self.layer, keys.transpose(1, 2), values.transpose(1, 2))
        return keys.transpose(1, 2), values.transpose(1, 2)

    def append_attention_mask(self, mask: Tensor) -> None:
        """Rows are padded on the right or not at all, so the causal mask is enough."""
