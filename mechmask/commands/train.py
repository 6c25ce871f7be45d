"""`mechmask train`: one condition, written as an ordinary checkpoint."""

from dataclasses import dataclass, field
from pathlib import Path

from tyro.conf import Positional

import mechmask as mm
from mechmask.commands.shared import WithModel
from mechmask.training.recipe import NEED_NO_TERMS, Condition, Recipe
lazy from mechmask.terminal.progress import console
lazy from mechmask.training.finetune import check_training, fine_tune


@dataclass(frozen=True, kw_only=True)
class Config(WithModel):
    """Fine-tune without learning the protected text, and write an ordinary Hugging Face checkpoint."""

    data: Positional[list[str]]
    """Files, folders or Hub data sets."""
    out: Path
    """The checkpoint's folder. A stopped run resumes in it."""
    condition: Condition = "sealed"
    """sealed trains on stand-ins. masked, the paper's condition, reads the terms, and its weights show them."""
    recipe: Recipe = field(default_factory=Recipe)


def main(config: Config) -> None:
    with config.hiding_terms():
        _train(config)


def _train(config: Config) -> None:
    checkpoint = config.loading.open(config.model)
    protects = config.condition not in NEED_NO_TERMS
    corpus = mm.read_corpus(config.data, checkpoint.tokenizer, config.protection, config.reading, must_match=protects)
    if protects:
        console.print(corpus.describe())
    else:
        opening = f"{len(corpus.examples):,} records. The condition {config.condition} protects no term."
        console.print("\n".join([opening, *corpus.notes]))
    check_training(checkpoint, corpus.examples, [config.condition], config.recipe)
    secrets = [*corpus.protected_texts, *corpus.unmatched]
    fine_tune(
        checkpoint, corpus.examples, config.out, condition=config.condition, recipe=config.recipe, secrets=secrets
    )
    console.print(f"The {config.condition} checkpoint is in {config.out}")
