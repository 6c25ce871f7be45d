"""`mechmask train`: one condition, written as an ordinary checkpoint."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from tyro.conf import Positional

import mechmask as mm
from mechmask.commands.shared import WithModel
from mechmask.training.recipe import Condition, Recipe


@dataclass(frozen=True, kw_only=True)
class Config(WithModel):
    """Fine-tune with the protected tokens masked, and write an ordinary Hugging Face checkpoint."""

    data: Positional[str]
    """A file or a Hub data set."""
    out: Path
    """The checkpoint's folder. A stopped run goes on in it."""
    condition: Condition = "masked"
    """The protection to train with."""
    recipe: Recipe = field(default_factory=Recipe)


def main(config: Config) -> None:
    from mechmask.terminal.progress import console

    checkpoint = mm.Checkpoint.open(config.model, trust_remote_code=config.trust_remote_code)
    corpus = mm.read_corpus(config.data, checkpoint.tokenizer, config.protection, config.reading)
    console.print(corpus.describe())
    mm.train(checkpoint, corpus.examples, config.out, condition=config.condition, recipe=config.recipe)
    console.print(f"The checkpoint is in {config.out}")
