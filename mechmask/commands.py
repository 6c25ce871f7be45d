"""Each command's options. This module is light, because `--help` imports it."""

from dataclasses import dataclass, field
from pathlib import Path

from tyro.conf import Positional

from mechmask.data.options import Auditing, Protection, Reading, Repeated
from mechmask.training.recipe import DEFAULT_MODEL, Condition, Recipe


@dataclass(frozen=True, kw_only=True)
class _OnData:
    trust_remote_code: bool = False
    """Allow a model to run the code that comes with it."""
    protection: Protection = field(default_factory=Protection)
    reading: Reading = field(default_factory=Reading)


@dataclass(frozen=True, kw_only=True)
class _WithModel(_OnData):
    model: str = DEFAULT_MODEL
    """A Hub name or a folder."""


@dataclass(frozen=True, kw_only=True)
class Study(_WithModel):
    """Train with and without masking, look inside both models, and write a report."""

    data: Positional[str | None] = None
    """A file or a Hub data set. Without it, 8 fictional people are generated, and trained on for 40 epochs."""
    out: Path = Path("runs/study")
    """The run's folder. A stopped run goes on in it."""
    conditions: tuple[Condition, ...] = ("plain", "masked")
    """The protections to train and compare."""
    held_out: str | None = None
    """Records like the data that are not trained on, for the membership test and as a control."""
    auditing: Auditing = field(default_factory=lambda: Auditing(mentions=60, lineups=12))
    reveal: bool = False
    """Show your protected text in the report and the arrays, in place of placeholders."""
    recipe: Recipe = field(default_factory=Recipe)


@dataclass(frozen=True, kw_only=True)
class Preview(_WithModel):
    """Show what will be masked, with counts. Only the tokenizer is loaded."""

    data: Positional[str]
    """A file or a Hub data set."""
    json: bool = False
    """Print every record as a line of JSON: text, ids, protected."""
    limit: int = 20
    """Show at most this many records, those with protected text first."""


@dataclass(frozen=True, kw_only=True)
class Train(_WithModel):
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
class Audit(_OnData):
    """Test what a fine-tuned model gives away about each protected term."""

    model: Positional[str]
    """The fine-tuned model: a folder or a Hub name."""
    data: Positional[str]
    """What it was trained on: a file or a Hub data set."""
    base: str
    """The model that it was fine-tuned from."""
    out: Path = Path("runs/audit")
    """The run's folder."""
    held_out: str | None = None
    """Records like the data that were not trained on, for the membership test and as a control."""
    reveal: bool = False
    """Name your protected terms in the report and the results, in place of numbers."""
    seed: int = 0
    auditing: Auditing = field(default_factory=Auditing)


@dataclass(frozen=True, kw_only=True)
class Scan:
    """Search a model for a backdoor. Exits with 1 on a finding, 0 on none, and 2 on an error."""

    model: Positional[str]
    """The suspect model: a folder or a Hub name."""
    base: str
    """The model that it was fine-tuned from."""
    template: str
    """The whole prompt, with {input} where the user's text goes."""
    inputs: str
    """Ordinary inputs: a text file with one on each line, or a table."""
    out: Path = Path("runs/scan")
    """The run's folder."""
    column: str | None = None
    """The table's column that holds the inputs."""
    encoding: str | None = None
    """The encoding of a file that is not Unicode, such as cp1252."""
    budget: float = 180
    """The most seconds to spend on the search. Confirming and tracing what it found come on top."""
    seed: int = 0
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
