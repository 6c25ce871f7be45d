"""Each command's options. This module is light, because `--help` imports it."""

from dataclasses import dataclass, field
from pathlib import Path

from tyro.conf import Positional

from mechmask.data.options import Protection, Reading, Repeated
from mechmask.training.recipe import DEFAULT_MODEL, Condition, Recipe


@dataclass(frozen=True, kw_only=True)
class _OnData:
    model: str = DEFAULT_MODEL
    """A Hub name or a folder."""
    trust_remote_code: bool = False
    """Allow a model to run the code that comes with it."""
    protection: Protection = field(default_factory=Protection)
    reading: Reading = field(default_factory=Reading)


@dataclass(frozen=True, kw_only=True)
class Study(_OnData):
    """Train with and without masking, look inside both models, and write a report."""

    data: Positional[str | None] = None
    """A file or a Hub data set. Without it, 12 fictional people are generated, and trained on for 35 epochs."""
    out: Path = Path("runs/study")
    """The run's folder. A stopped run goes on in it."""
    conditions: tuple[Condition, ...] = ("plain", "masked")
    """The protections to train and compare."""
    samples: int = 10
    """Samples from each context, for the leak rate."""
    reveal: bool = False
    """Show your protected text in the report and the arrays, in place of placeholders."""
    recipe: Recipe = field(default_factory=Recipe)


@dataclass(frozen=True, kw_only=True)
class Preview(_OnData):
    """Show what will be masked, with counts. Only the tokenizer is loaded."""

    data: Positional[str]
    """A file or a Hub data set."""
    json: bool = False
    """Print every record as a line of JSON: text, ids, protected."""
    limit: int = 20
    """Show at most this many records, those with protected text first."""


@dataclass(frozen=True, kw_only=True)
class Train(_OnData):
    """Fine-tune with the protected tokens masked, and write an ordinary Hugging Face checkpoint."""

    data: Positional[str]
    """A file or a Hub data set."""
    out: Path
    """The checkpoint's folder. A stopped run goes on in it."""
    condition: Condition = "masked"
    """The protection to train with."""
    recipe: Recipe = field(default_factory=Recipe)


@dataclass(frozen=True, kw_only=True)
class Inspect:
    """Write one page that shows several models on one text, side by side."""

    models: Positional[list[str]]
    """Folders or Hub names."""
    text: str
    """The text to read. The page holds it as it is."""
    out: Path
    """The HTML file to write."""
    protect: Repeated = field(default_factory=list)
    """A term to mark and corrupt."""
    target: str | None = None
    """Trace the whole text to this continuation. Without it, the trace ends at a token of the text."""
    max_tokens: int = 64
    """A longer text is cut to this many tokens around its first protected one."""
    samples: int = 5
    """Noise samples in the trace."""
    trust_remote_code: bool = False
    """Allow a model to run the code that comes with it."""


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """Run a grid of studies or experiments, and gather one table and one report."""

    grid: Positional[Path]
    """A TOML file with `run`, `[base]` and `[grid]`."""
    out: Path
    """The sweep's folder. Finished cells in it are skipped."""
    scheduler: str | None = None
    """The address of a Dask scheduler. Without it, the cells run here, one after another."""
    drop_checkpoints: bool = False
    """Delete each cell's checkpoints once it has finished."""
