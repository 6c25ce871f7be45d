"""What to read, what to protect, and how much of it to audit. This module is light, because `--help` imports it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from tyro.conf import UseAppendAction, arg

from mechmask.errors import require

Repeated = Annotated[list[str], UseAppendAction, arg(metavar="TEXT")]


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How rows become text. The usual shapes are recognised without any of these."""

    column: str | None = None
    """The column that holds the text."""
    template: str | None = None
    """Build each text from columns, as in 'Q: {Question} A: {Best Answer}'."""
    mask_prompt: bool = False
    """Train only on the answers of chats and of prompt-and-completion rows, in every condition."""
    split: str = "train"
    """The split of a Hub data set."""
    encoding: str | None = None
    """The encoding of files that are not Unicode, such as cp1252."""


@dataclass(frozen=True, kw_only=True)
class Protection:
    """What to protect. Everything given is protected together."""

    protect: Repeated = field(default_factory=list)
    """A term, matched in any case or Unicode form but not inside a longer word."""
    protect_file: Path | None = None
    """A file of terms, one on each line or in each cell."""
    name: Repeated = field(default_factory=list)
    """A person's name; each of its parts is protected too."""
    name_file: Path | None = None
    """A file of names."""
    pattern: Repeated = field(default_factory=list)
    """A regular expression."""
    protect_column: str | None = None
    """The column that holds each record's own terms."""
    spans_column: str | None = None
    """The column that holds each record's character spans."""
    ner: str | None = None
    """A token-classification model that finds the spans, such as dslim/bert-base-NER."""
    entity: Repeated = field(default_factory=list)
    """Keep only spans of this type, such as PERSON or PER. The default is every type."""
    everywhere: bool = False
    """Protect whatever a column, a pattern or the model finds in one record in all the other records too."""


@dataclass(frozen=True, kw_only=True)
class Auditing:
    """How much the privacy audit tests."""

    candidates: int = 100
    """How many candidates a term is ranked among, itself included."""
    mentions: int = 100
    """Test extraction at this many places: one for each term first, then a second for each, and so on."""
    lineups: int = 100
    """Rank candidates at this many of those places, which is what takes the time."""
    samples: int = 10
    """Samples from each context, for the leak rate."""

    def __post_init__(self) -> None:
        require(4 <= self.candidates <= 1000, f"candidates must be from 4 to 1,000, not {self.candidates}")
        for name in ("mentions", "lineups", "samples"):
            require(getattr(self, name) >= 1, f"{name} must be at least 1, not {getattr(self, name)}")
