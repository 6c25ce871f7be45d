"""`mechmask preview`: what will be protected and what will be trained, before any training."""

from dataclasses import dataclass

from tyro.conf import Positional

import mechmask as mm
from mechmask.commands.shared import WithModel
from mechmask.training.recipe import NEED_NO_TERMS, Condition, Recipe
lazy from mechmask.data.corpus import require_terms
lazy from mechmask.training.rows import label
lazy from mechmask.views import preview


@dataclass(frozen=True, kw_only=True)
class Config(WithModel):
    """Show what is protected, what is trained, and what may have been missed. Only the tokenizer is loaded."""

    data: Positional[list[str]]
    """Files, folders or Hub data sets."""
    condition: Condition = "masked"
    """Show the text that a model reads in this condition. masked shows your own; sealed is what train does."""
    json: bool = False
    """Print every record as a line of JSON: text, ids, protected, trained."""
    limit: int = 20
    """Show at most this many records, those with protected text first, and this many lines of each list."""
    max_length: int = Recipe.max_length
    """As in train."""
    seed: int = Recipe.seed
    """As in train: it picks the stand-ins."""


def main(config: Config) -> None:
    protects = config.condition not in NEED_NO_TERMS
    if protects:
        require_terms(config.protection)
    checkpoint = config.loading.open(config.model)
    corpus = mm.read_corpus(config.data, checkpoint.tokenizer, config.protection, config.reading, must_match=False)
    if protects and not corpus.counts["spans"]:
        preview.refuse_for_no_match(corpus, config.limit)
    length = min(config.max_length, checkpoint.context_length)
    records = list(label(corpus.examples, checkpoint.tokenizer, config.condition, length, config.seed))
    (preview.print_json if config.json else preview.show)(corpus, records, config.condition, max(0, config.limit))
