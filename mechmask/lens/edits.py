"""What the factories of `mm.hooks` share: editing and recording the rows and positions that a pass shows."""

from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechmask.errors import require
from mechmask.lens.places import Heads, Places, head_mask, prompt_of_each_row, whole_numbers
from mechmask.lens.user_hooks import Hook, WindowAware
from mechmask.lens.window import WINDOW, Prompts

_WITHOUT_POSITIONS = ("hook_pattern", "hook_attn_scores")
# A HookedTransformer rotates its cached keys again in every pass, so this hook sees more than the new positions.
_SHOWN_THE_CACHE = "hook_rot_k"


@dataclass(frozen=True)
class Shown:
    """The rows of an activation that a hook acts on, and where they stand among the user's prompts."""

    name: str
    activation: Float[Tensor, "row position ..."]
    start: int
    places: Places
    chosen: Bool[Tensor, "row position"]
    owners: list[int]
    """The prompt of each row."""
    selected: range
    """The prompts that the hook acts on. A tensor may have a row for each of these, or for each of all."""
    prompt_count: int
    prompts: Prompts | None
    """None in plain `run_with_hooks`."""

    @property
    def stop(self) -> int:
        return self.start + self.activation.shape[1]

    def with_all_axes(self, tensor: Tensor, what: str) -> Tensor:
        """`tensor` with leading axes of size 1 added, as broadcasting adds them."""
        whole = tensor[(None,) * (self.activation.ndim - tensor.ndim)]
        fits = whole.ndim == self.activation.ndim and _broadcasts(whole.shape[2:], self.activation.shape[2:])
        shape = ["batch", "position", *self.activation.shape[2:]]
        require(fits, f"{what} has shape {list(tensor.shape)}, which does not fit {self.name}, of shape {shape}")
        return whole

    def own_rows(self, tensor: Tensor, what: str) -> Tensor:
        """From a tensor with one row, or with one for each prompt, the row that belongs to each row shown."""
        return (tensor if len(tensor) == 1 else tensor[self._row_numbers(len(tensor), what)]).to(self.activation)

    def part_of(self, whole: Float[Tensor, "#prompt position ..."], what: str) -> Tensor:
        """The rows and positions shown, from a tensor over whole texts. NaN marks the end of a shorter text."""
        rows = self._row_numbers(len(whole), what)
        first_feature = whole.reshape(*whole.shape[:2], -1)[:, :, 0]
        lengths = (~first_feature.isnan()).sum(1)[rows].to(self.activation.device)
        covered = torch.arange(self.start, self.stop, device=lengths.device) < lengths[:, None]
        for owner, length in set(zip(self.owners, lengths.tolist(), strict=True)):
            self._require_covered(owner, length, what)
        require((covered | ~self.chosen).all() or self.places.everywhere, self._too_short(what, int(lengths.min())))
        part, result = whole[:, self.start : self.stop][rows].to(self.activation), self.activation.clone()
        count = part.shape[1]
        result[:, :count] = torch.where(_along_features(covered[:, :count], part), part, result[:, :count])
        return result

    def changed_by(self, change: Callable[[Tensor], Tensor | float]) -> Tensor:
        """`change(activation)`, even if `change` holds a tensor with one row for each prompt."""
        if self.prompts is None:
            return self._changed(change, self.activation)
        first = self._changed(change, self.activation[:1])  # only such a tensor turns one row into several
        if len(first) > 1:
            rest = (self._changed(change, row[None]) for row in self.activation[1:])
            numbers = self._row_numbers(len(first), "the result of the change")
            return torch.stack([result[number] for result, number in zip([first, *rest], numbers, strict=True)])
        if len(self.activation) == 1:
            return first
        return torch.cat([first, self._changed(change, self.activation[1:])])

    def _changed(self, change: Callable[[Tensor], Tensor | float], rows: Tensor) -> Tensor:
        result = change(rows.clone())
        require(result is not None, f"the change for {self.name} must return the new activation, not None")
        whole = self.with_all_axes(torch.as_tensor(result).to(rows), "the result of the change")
        may_add_rows = self.prompts is not None and len(rows) == 1
        require(
            _broadcasts(whole.shape[1:], rows.shape[1:]) and (len(whole) in (1, len(rows)) or may_add_rows),
            f"the change for {self.name} turned shape {list(rows.shape)} into {list(whole.shape)}; "
            "it must treat each position by itself",
        )
        return whole.expand(max(len(whole), len(rows)), *rows.shape[1:])

    def _row_numbers(self, rows: int, what: str) -> list[int]:
        if rows == 1:
            return [0] * len(self.owners)
        if rows == len(self.selected):
            return [self.selected.index(owner) for owner in self.owners]
        require(
            rows == self.prompt_count,
            f"{what} for {self.name} has {rows} rows; it needs 1, or one for each of the {len(self.selected)} prompts",
        )
        return self.owners

    def _require_covered(self, owner: int, length: int, what: str) -> None:
        """In the first pass already, though a listed position may be reached only after long sampling."""
        text = len(self.prompts.examples[owner] or ()) if self.prompts else self.stop
        needed = text if self.places.everywhere else max(self.places.listed or [0]) + 1
        require(length >= needed, self._too_short(what, length))
        require(
            length == self.stop or not self.places.counts_from_the_end,
            f"{what} has {length} positions and the text {self.stop}, so a negative position differs between them",
        )

    def _too_short(self, what: str, length: int) -> str:
        return f"{what} for {self.name} has only {length} positions, and the hook acts past its end"


def editing(
    name: str,
    new_values: Callable[[Shown], Tensor],
    places: Places,
    heads: Heads = None,
    rows: slice = slice(None),
    *,
    is_uniform: bool = True,
) -> Hook:
    """A hook that puts `new_values` at the chosen positions and heads of the prompts in `rows`, and keeps the rest."""
    require(isinstance(name, str), f"a hook's name must be text, such as hooks.residual(0), not {name!r}")
    require(not name.endswith(_WITHOUT_POSITIONS), f"{name} has no position axis; use block_attention")
    require(isinstance(rows, slice), f"rows must be a slice of the prompts, not {rows!r}")
    chosen_heads = None if heads is None else whole_numbers(heads, "heads")

    def apply(activation: Tensor, hook: Any) -> Tensor:
        window = WINDOW.get()
        has_positions = activation.ndim >= 2 and (window is None or activation.shape[1] == window.tokens)
        require(has_positions, f"{name} is not shaped [batch, position, ...] in this model; use a function of your own")
        start, prompts = window.start if window else 0, window.rows.prompts if window and window.rows else None
        owners, prompt_count = prompt_of_each_row(len(activation))
        selected = range(prompt_count)[rows]
        require(selected, f"rows={rows} picks none of the {prompt_count} prompts")
        mask = places.mask(start, activation.shape[1], activation.device).expand(activation.shape[:2])
        here = [row for row, owner in enumerate(owners) if owner in selected]
        if not here:
            return activation
        is_whole_batch = len(here) == len(activation)
        old, mask = (activation, mask) if is_whole_batch else (activation[here], mask[here])
        shown = Shown(name, old, start, places, mask, [owners[row] for row in here], selected, prompt_count, prompts)
        chosen = _along_features(mask, old)
        if chosen_heads is not None:
            require(activation.ndim == 4, f"{name} has no head axis; use hooks.head_outputs(layer)")
            chosen = chosen & head_mask(chosen_heads, activation.shape[2], activation.device)[:, None]
        new = torch.where(chosen, new_values(shown), old)
        return new if is_whole_batch else activation.index_copy(0, torch.tensor(here, device=new.device), new)

    needs_whole_texts = places.counts_from_the_end or name.endswith(_SHOWN_THE_CACHE)
    return name, WindowAware(apply, needs_whole_texts, is_uniform and places.everywhere and rows == slice(None))


class Recorder:
    """The function of `hooks.record`. Over the batches of one call it fills a row for each prompt."""

    def __init__(self, name: str, store: MutableMapping[str, Tensor], reduce: Callable[[Tensor], Tensor]) -> None:
        self._name, self._store, self._reduce = name, store, reduce
        self._prompts: Prompts | None = None
        self._rows = torch.empty(0)

    def __call__(self, activation: Tensor, hook: Any) -> None:
        window = WINDOW.get()
        if window is None or window.rows is None:
            self._store[self._name] = self._reduce(activation.detach())
        elif window.rows.recorded:
            owners, count = prompt_of_each_row(len(activation))
            last_row_of = {owner: row for row, owner in enumerate(owners)}
            for owner, row in last_row_of.items():
                value = self._reduce(activation[row : row + 1].detach())
                self._store[self._name] = value if count == 1 else self._with_row(window.rows.prompts, owner, value)

    def _with_row(self, prompts: Prompts, index: int, value: Tensor) -> Tensor:
        value = torch.as_tensor(value)
        value = value[0] if value.shape[:1] == (1,) else value  # `reduce` may have removed the batch axis
        value = value if value.is_floating_point() else value.double()  # so that it can be padded with NaN
        if prompts is not self._prompts:
            self._prompts, self._rows = prompts, value.new_full((len(prompts), *value.shape), torch.nan)
        require(value.ndim == self._rows.ndim - 1, f"reduce must keep the same axes of {self._name} for every prompt")
        if any(new > old for new, old in zip(value.shape, self._rows.shape[1:], strict=True)):
            shape = map(max, value.shape, self._rows.shape[1:], strict=True)
            larger = value.new_full((len(prompts), *shape), torch.nan)
            larger[_corner(self._rows)] = self._rows
            self._rows = larger
        self._rows[index][_corner(value)] = value
        return self._rows


def _corner(tensor: Tensor) -> tuple[slice, ...]:
    """Where `tensor` lies in a larger one."""
    return tuple(slice(size) for size in tensor.shape)


def _along_features(mask: Bool[Tensor, "row position"], like: Tensor) -> Tensor:
    return mask.reshape(*mask.shape, *[1] * (like.ndim - 2))


def _broadcasts(shape: Sequence[int], onto: Sequence[int]) -> bool:
    return all(size in (1, wanted) for size, wanted in zip(shape, onto, strict=True))
