"""Finding the positions, heads and prompts that a hook was given, in whatever part of a batch it is shown."""

from collections.abc import Iterable
from typing import Literal

import torch
from jaxtyping import Bool
from torch import Tensor

from mechmask.data.encoding import Example
from mechmask.errors import InputError, require
from mechmask.lens.window import WINDOW, Prompts

Positions = int | Iterable[int] | Example | Literal["protected"]
Heads = int | Iterable[int] | None


class Places:
    """Positions in the whole text. None stands for all of them."""

    def __init__(self, positions: Positions | None) -> None:
        self.everywhere = positions is None
        self.listed: list[int] | None = None
        self._checked: Prompts | None = None
        if isinstance(positions, str):
            require(
                positions == "protected", f'positions must be numbers, an example or "protected", not {positions!r}'
            )
        elif isinstance(positions, Example):
            self.listed = positions.protected_positions
            require(self.listed, "the example has no protected token, so it stands for no position")
        elif positions is not None:
            self.listed = whole_numbers(positions, "positions")

    @property
    def counts_from_the_end(self) -> bool:
        return self.listed is not None and min(self.listed) < 0

    def mask(self, start: int, count: int, device: torch.device) -> Bool[Tensor, "#batch count"]:
        """Which of the `count` positions from `start` are chosen. Raises if a text lacks one that was asked for."""
        if self.everywhere:
            return torch.ones(1, count, dtype=torch.bool, device=device)
        window = WINDOW.get()
        if window and window.rows and window.rows.prompts is not self._checked:
            self._require_in_all(window.rows.prompts)
        if self.listed is None:
            if window is None:
                raise InputError('plain run_with_hooks does not know what is "protected": pass the example instead')
            return window.protected[:, start : start + count]
        if window is None:
            require_within(self.listed, count, count, "a text")
        wanted = torch.tensor([position if position >= 0 else count + position for position in self.listed])
        return torch.isin(torch.arange(start, start + count), wanted)[None].to(device)

    def _require_in_all(self, prompts: Prompts) -> None:
        for index, example in prompts:
            if self.listed is not None:
                require_within(self.listed, len(example), prompts.longest_text(index), f"text {index}")
            elif not any(example.protected):
                raise InputError(
                    f'a hook acts on the "protected" tokens, but prompt {index} has none: give examples from '
                    "mm.encode(model.tokenizer, text, protect=[...]), or give the hook positions"
                )
        self._checked = prompts


def require_within(positions: list[int], shortest: int, longest: int, text: str) -> None:
    """A text that grows must hold a negative position from its start, and any other by its end."""
    length = shortest if min(positions) < -shortest else longest
    within = -shortest <= min(positions) and max(positions) < longest
    require(within, f"positions {positions} do not all lie in {text}, which has {length} tokens")


def whole_numbers(values: int | Iterable[int], what: str) -> list[int]:
    """One number, several, or a mask of bools, as a list that is not empty."""
    try:
        is_plain_iterable = isinstance(values, Iterable) and not hasattr(values, "ndim")
        tensor = torch.as_tensor(list(values) if is_plain_iterable else values)  # type: ignore[arg-type]
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{what} must be whole numbers, not {values!r}") from error
    require(tensor.numel(), f"no {what} are listed, so nothing would be done")
    is_mask = tensor.dtype == torch.bool
    require(
        not tensor.is_floating_point() and (tensor.ndim or not is_mask), f"{what} must be whole numbers: {values!r}"
    )
    require(tensor.ndim < 2 or len(tensor) == 1, f"{what} must be one list for all prompts, not one for each")
    numbers = tensor.flatten().nonzero()[:, 0] if is_mask else tensor.flatten()
    require(len(numbers), f"the mask of {what} is all False, so nothing would be done")
    return numbers.tolist()


def head_mask(heads: list[int], count: int, device: torch.device) -> Bool[Tensor, "head"]:
    require(all(0 <= head < count for head in heads), f"heads {heads} are not all among this layer's {count}")
    return torch.tensor([head in heads for head in range(count)], device=device)


def prompt_of_each_row(batch: int) -> tuple[list[int], int]:
    """Which prompt each row belongs to, and how many prompts there are. In plain `run_with_hooks`, rows are prompts."""
    window = WINDOW.get()
    if window is None or window.rows is None:
        return list(range(batch)), batch
    indices = list(window.rows.indices)
    require(len(indices) in (1, batch), "this activation has no row for each text; hook one shaped [batch, ...]")
    return indices * batch if len(indices) == 1 else indices, len(window.rows.prompts)
