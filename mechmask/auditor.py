"""`mechmask audit`: the privacy tests on a checkpoint and its base, with a report."""

from dataclasses import asdict
from pathlib import Path

from mechmask.audit.privacy import Auditor
from mechmask.checkpoints import Checkpoint
from mechmask.commands import Audit
from mechmask.comparison import recording
from mechmask.data.corpus import read_corpus, read_held_out
from mechmask.progress import console
from mechmask.results import Run, load_run
from mechmask.training.finetune import condition_of, fingerprint


def run(config: Audit) -> Run:
    checkpoint, base = Checkpoint.open_with_base(config.model, config.base, config.trust_remote_code)
    reading = (checkpoint.tokenizer, config.protection, config.reading)
    corpus = read_corpus(config.data, *reading)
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
    return load_run(config.out)
