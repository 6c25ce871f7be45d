"""`mechmask study`: train with and without masking, measure what leaks, and look inside each model."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from tyro.conf import Positional

import mechmask as mm
from mechmask.commands.shared import WithModel
from mechmask.data.options import Auditing
from mechmask.training.recipe import Condition, Recipe


@dataclass(frozen=True, kw_only=True)
class Config(WithModel):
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


def main(config: Config) -> None:
    report(run(config)).publish(config.out)


def run(config: Config) -> mm.Run:
    from mechmask.runs import study

    return study.run(config)


def report(finished: mm.Run) -> mm.Report:
    from mechmask.views import study

    return study.report(finished)
