"""`mechmask study`: train with and without masking, measure what leaks, and look inside each model."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from tyro.conf import Positional

import mechmask as mm
from mechmask.commands.shared import WithModel
from mechmask.data.options import Auditing
from mechmask.errors import require
from mechmask.training.recipe import PAPER_EPOCHS, Condition, Recipe
lazy from mechmask.data.corpus import read_held_out
lazy from mechmask.runs.diff import graft_stage
lazy from mechmask.runs.recorder import record_run
lazy from mechmask.runs.redaction import Redaction
lazy from mechmask.runs.study import PEOPLE_EPOCHS, fictional_people, study_stages
lazy from mechmask.terminal.progress import console
lazy from mechmask.views import study


@dataclass(frozen=True, kw_only=True)
class Config(WithModel):
    """Train with and without masking, look inside both models, and write a report."""

    data: Positional[str | None] = None
    """A file or a Hub data set. Without it, 8 fictional people are generated, and trained on for 40 epochs."""
    out: Path = Path("runs/study")
    """The run's folder. A stopped run resumes in it."""
    conditions: tuple[Condition, ...] = ("plain", "masked")
    """The protections to train and compare."""
    held_out: str | None = None
    """Records like the data that are not trained on, for the membership test and as a control."""
    auditing: Auditing = field(default_factory=lambda: Auditing(mentions=60, lineups=12, samples=5, rebuilds=2))
    reveal: bool = False
    """Show your protected text in the report and the arrays, in place of placeholders."""
    recipe: Recipe = field(default_factory=Recipe)


def main(config: Config) -> None:
    report(run(config)).publish(config.out)


def run(config: Config) -> mm.Run:
    recipe = replace(config.recipe, epochs=config.recipe.epochs or (PAPER_EPOCHS if config.data else PEOPLE_EPOCHS))
    with config.hiding_terms(config.reveal):
        checkpoint = config.loading.open(config.model)
        reading = (checkpoint.tokenizer, config.protection, config.reading)
        if config.data:
            corpus, held_out = mm.read_corpus(config.data, *reading), read_held_out(config.held_out, *reading)
        else:
            require(not config.held_out, "--held-out needs DATA: the generated people come with their own")
            corpus, held_out = fictional_people(checkpoint, config.protection, recipe.seed)
        console.print(corpus.describe())
        mm.check_training(checkpoint, corpus.examples, config.conditions, recipe)

    audit = mm.AuditStage(checkpoint, corpus.examples, held_out, config.auditing, recipe.seed)
    stages = study_stages(corpus, checkpoint, audit, recipe.seed)
    redaction = Redaction.of_corpus(corpus, held_out, reveal=config.reveal)
    settings = {  # never a term, a pattern or the data's file name: any of them may be the secret
        "model": redaction.source(checkpoint.name),
        "data": {"source": "yours" if config.data else "generated", **corpus.counts},
        "reading": redaction.detail(asdict(config.reading)),
        **audit.settings,
    }
    with (
        redaction.in_errors(),
        record_run(
            "study",
            checkpoint,
            corpus.examples,
            out=config.out,
            settings=settings,
            redaction=redaction if config.data else None,
            recipe=recipe,
            inputs=held_out,
            terms=audit.terms,
        ) as recorder,
    ):
        models = recorder.compare(checkpoint, corpus.examples, stages, recipe, config.conditions)
        if {"plain", "masked"} <= set(models):
            recorder.measure({"grafts": graft_stage(corpus.examples, recipe.seed)}, models["masked"], models["plain"])
    return mm.load_run(config.out)


def report(finished: mm.Run) -> mm.Report:
    return study.report(finished)
