"""`mechmask audit`: the privacy tests on a checkpoint and its base, with a report."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from pathlib import Path

from tyro.conf import Positional

import mechmask as mm
from mechmask.commands.shared import OnData
from mechmask.data.options import Auditing


@dataclass(frozen=True, kw_only=True)
class Config(OnData):
    """Test what a fine-tuned model gives away about each protected term."""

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
    seed: int = 0
    auditing: Auditing = field(default_factory=Auditing)


def main(config: Config) -> None:
    from mechmask.views.audit import report

    report(run(config)).publish(config.out)


def run(config: Config) -> mm.Run:
    from mechmask.audit.privacy.auditor import Auditor
    from mechmask.data.corpus import read_held_out
    from mechmask.runs.stages import recording
    from mechmask.terminal.progress import console
    from mechmask.training.finetune import condition_of, fingerprint

    checkpoint, base = mm.Checkpoint.open_with_base(config.model, config.base, config.trust_remote_code)
    reading = (checkpoint.tokenizer, config.protection, config.reading)
    corpus = mm.read_corpus(config.data, *reading)
    held_out = read_held_out(config.held_out, *reading)
    console.print(corpus.describe())
    auditor = Auditor.of(base, corpus.examples, held_out, config.auditing, config.seed)
    settings = {
        "model": corpus.without_secrets(checkpoint.short_name),
        "base": corpus.without_secrets(base.short_name),
        "data": corpus.counts,
        "audit": asdict(config.auditing) | auditor.counts,
        "seed": config.seed,
    }
    inputs, redact = [fingerprint(base), held_out], not config.reveal
    with recording(
        "audit",
        checkpoint,
        corpus.examples,
        config.out,
        None,
        settings,
        inputs=inputs,
        redact=redact,
        terms=auditor.terms,
    ) as recorder:
        recorder.measure("pretrained", base, {"audit": auditor.stage})
        recorder.measure(condition_of(Path(checkpoint.name)), checkpoint, {"audit": auditor.stage})
    return mm.load_run(config.out)
