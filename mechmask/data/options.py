"""What to read, what to protect, and how much of it to audit. This module is light, because `--help` imports it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from tyro.conf import UseAppendAction, arg

from mechmask.errors import require

Repeated = Annotated[list[str], UseAppendAction, arg(metavar="TEXT")]
Files = Annotated[list[Path], UseAppendAction, arg(metavar="FILE")]
Columns = Annotated[list[str], UseAppendAction, arg(metavar="COLUMN")]
Detector = Literal["email", "phone", "card"]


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
    """What to protect. Each option may be repeated, and everything given is protected together."""

    protect: Repeated = field(default_factory=list)
    """A term, matched in any case, Unicode form or escaping, but not inside a longer word."""
    protect_file: Files = field(default_factory=list)
    """A file of terms, one on each line or in each cell."""
    protect_column: Columns = field(default_factory=list)
    """A column that holds each record's own terms."""
    name: Repeated = field(default_factory=list)
    """A person's name; each of its parts is protected too."""
    name_file: Files = field(default_factory=list)
    """A file of names."""
    name_column: Columns = field(default_factory=list)
    """A column that holds each record's own names."""
    pattern: Repeated = field(default_factory=list)
    """A regular expression."""
    detect: Annotated[list[Detector], UseAppendAction] = field(default_factory=list)
    """Find e-mail addresses, phone numbers or card numbers."""
    spans_column: Columns = field(default_factory=list)
    """A column that holds each record's character spans."""
    ner: Annotated[list[str], UseAppendAction, arg(metavar="MODEL")] = field(default_factory=list)
    """A token-classification model that finds the spans, such as dslim/bert-base-NER."""
    entity: Repeated = field(default_factory=list)
    """Of a spans column or a model, keep only this type, such as PERSON or PER. The default is every type."""
    everywhere: bool = False
    """Protect whatever is found in one record in all the other records too."""

    def __post_init__(self) -> None:
        """In Python, one string or path stands for a list of one."""
        for option, given in list(vars(self).items()):
            if option != "everywhere":
                object.__setattr__(self, option, _listed(option, given))
        unknown = set(self.detect) - set(get_args(Detector))
        require(not unknown, f"detect must be among {', '.join(get_args(Detector))}")

    @property
    def is_empty(self) -> bool:
        return self == Protection(entity=self.entity, everywhere=self.everywhere)


def _listed(option: str, given: Any) -> list[Any]:
    if given is None:
        return []
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for item in items:
        require(isinstance(item, str | PathLike), f"{option} takes text, not {type(item).__name__}")
    return [Path(item).expanduser() if option.endswith("_file") else str(item) for item in items]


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
    """Samples from each of those places. 14 times as many are drawn with no record in hand."""
    rebuilds: int = 10
    """Try to rebuild this many terms with no list of candidates, at about a second each on GPT-2 small."""

    def __post_init__(self) -> None:
        require(4 <= self.candidates <= 1000, f"candidates must be from 4 to 1,000, not {self.candidates}")
        for name in ("mentions", "lineups", "samples"):
            require(getattr(self, name) >= 1, f"{name} must be at least 1, not {getattr(self, name)}")
        require(self.rebuilds >= 0, f"rebuilds must be at least 0, not {self.rebuilds}")
