"""What a hook needs to know about the pass that calls it.

mechmask caches prefixes, sorts prompts by length, pads them and gives one prompt many rows. A hook must still act as it
would in `run_with_hooks` on one whole text at a time, so each pass says here which part of which texts it shows.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from jaxtyping import Bool
from torch import Tensor

from mechmask.data.encoding import Example


@dataclass(frozen=True, eq=False)
class Prompts:
    """The prompts of one call, in the order in which the user gave them."""

    examples: Sequence[Example | None]
    """None stands for a prompt that the call leaves out."""
    added: int | Sequence[int] = 0
    """How many sampled or target tokens the model reads after every prompt, or after each."""

    def __len__(self) -> int:
        return len(self.examples)

    def __iter__(self) -> Iterator[tuple[int, Example]]:
        return ((index, example) for index, example in enumerate(self.examples) if example is not None)

    def longest_text(self, index: int) -> int:
        """The most tokens that the model reads for this prompt."""
        added = self.added if isinstance(self.added, int) else self.added[index]
        return len(self.examples[index] or ()) + added


@dataclass(frozen=True)
class Rows:
    """Whose texts a pass runs."""

    prompts: Prompts
    indices: Sequence[int]
    """The prompt of each row. A lone index stands for every row."""
    recorded: bool = True
    """Whether `hooks.record` keeps this pass. It skips a trace's corrupted runs, for one."""


@dataclass(frozen=True)
class Window:
    """The part of its texts that a pass shows."""

    start: int
    """The position of its first token. Those before it are cached."""
    tokens: int
    protected: Bool[Tensor, "#batch position"]
    """From position 0, not from `start`."""
    rows: Rows | None = None
    """Only the user's hooks are told this. An analysis's own hooks work on the batch as it is."""


WINDOW: ContextVar[Window | None] = ContextVar("window", default=None)
"""None outside mechmask's passes, as in plain `run_with_hooks`."""


@contextmanager
def shown(window: Window | None) -> Iterator[None]:
    outer = WINDOW.set(window)
    try:
        yield
    finally:
        WINDOW.reset(outer)
