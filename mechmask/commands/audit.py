"""`mechmask audit`: the privacy tests on a checkpoint and its base, with a report."""

from dataclasses import dataclass, field
from pathlib import Path

from tyro.conf import Positional

import mechmask as mm
from mechmask.commands.shared import OnData
from mechmask.data.options import Auditing
from mechmask.errors import require
lazy from mechmask.data.corpus import read_held_out
lazy from mechmask.runs.recorder import record_run
lazy from mechmask.runs.redaction import Redaction
lazy from mechmask.terminal.progress import console
lazy from mechmask.training.finetune import condition_of, fingerprint
lazy from mechmask.views.audit import report
lazy from mechmask.views.verdict import last_line


@dataclass(frozen=True, kw_only=True)
class Config(OnData):
    """Test what a fine-tuned model gives away about each protected term. Exits with 1 if it leaks."""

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
    weights_only: bool = False
    """Only look for the terms' tokens in the weights, which runs no model and takes seconds."""
    seed: int = 0
    auditing: Auditing = field(default_factory=Auditing)


def main(config: Config) -> int:
    finished = run(config)
    report(finished).publish(config.out)
    console.print(last_line(finished))
    return 1 if finished.results["verdict"] == "leaks" else 0


def run(config: Config) -> mm.Run:
    options = None if config.weights_only else config.auditing
    require(options or config.auditing == Auditing(), "--weights-only runs none of the tests that your other flags set")
    with config.hiding_terms(config.reveal):
        checkpoint, base = mm.Checkpoint.open_with_base(config.model, config.base, config.loading)
        condition = condition_of(Path(checkpoint.name))
        reading = (checkpoint.tokenizer, config.protection, config.reading)
        corpus, held_out = mm.read_corpus(config.data, *reading), read_held_out(config.held_out, *reading)
    console.print(corpus.describe())
    audit = mm.AuditStage(base, corpus.examples, held_out, options, config.seed)
    redaction = Redaction.of_corpus(corpus, held_out, reveal=config.reveal)
    settings = {"base": redaction.source(base.name), "data": corpus.counts, **audit.settings, "seed": config.seed}
    with (
        redaction.in_errors(),
        record_run(
            "audit",
            checkpoint,
            corpus.examples,
            out=config.out,
            settings=settings,
            redaction=redaction,
            inputs=[fingerprint(base), held_out],
            terms=audit.terms,
        ) as recorder,
    ):
        for name, model in (("pretrained", base), (condition, checkpoint)):
            recorder.measure({"audit": audit}, recorder.add(name, model), load=not config.weights_only)
    return mm.load_run(config.out)
