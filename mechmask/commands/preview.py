"""`mechmask preview`: what will be protected, before any training."""

from __future__ import annotations

from dataclasses import dataclass

from tyro.conf import Positional

import mechmask as mm
from mechmask.commands.shared import WithModel


@dataclass(frozen=True, kw_only=True)
class Config(WithModel):
    """Show what will be masked, with counts. Only the tokenizer is loaded."""

    data: Positional[str]
    """A file or a Hub data set."""
    json: bool = False
    """Print every record as a line of JSON: text, ids, protected."""
    limit: int = 20
    """Show at most this many records, those with protected text first."""


def main(config: Config) -> None:
    from mechmask.views import preview

    checkpoint = mm.Checkpoint.open(config.model, trust_remote_code=config.trust_remote_code)
    corpus = mm.read_corpus(config.data, checkpoint.tokenizer, config.protection, config.reading)
    preview.print_json(corpus) if config.json else preview.show(corpus, config.limit)
