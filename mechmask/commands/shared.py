"""The options that several commands share."""

from __future__ import annotations

from dataclasses import dataclass, field

from mechmask.data.options import Protection, Reading
from mechmask.training.recipe import DEFAULT_MODEL


@dataclass(frozen=True, kw_only=True)
class OnData:
    trust_remote_code: bool = False
    """Allow a model to run the code that comes with it."""
    protection: Protection = field(default_factory=Protection)
    reading: Reading = field(default_factory=Reading)


@dataclass(frozen=True, kw_only=True)
class WithModel(OnData):
    model: str = DEFAULT_MODEL
    """A Hub name or a folder."""
