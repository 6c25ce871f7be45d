"""`mechmask diff`: where two checkpoints differ, in their weights and in what they compute."""

from dataclasses import dataclass, replace
from pathlib import Path

from tyro.conf import Positional

import mechmask as mm
from mechmask.commands.shared import OnData
from mechmask.data.options import Protection, Reading
from mechmask.errors import require
lazy from mechmask.data.corpus import Corpus, protect_records
lazy from mechmask.data.record import Record
lazy from mechmask.data.tables import Row
lazy from mechmask.data.term_lists import listed_terms
lazy from mechmask.lens.weights import comparable
lazy from mechmask.runs.diff import gap_stage, graft_stage, weights_stage
lazy from mechmask.runs.recorder import record_run
lazy from mechmask.runs.redaction import Redaction
lazy from mechmask.terminal.progress import console
lazy from mechmask.training.finetune import condition_of, fingerprint
lazy from mechmask.views.diff import report

_CARRIER = "I read about {} in the paper."
"""Without data, each term is scored in this sentence."""


@dataclass(frozen=True, kw_only=True)
class Config(OnData):
    """Compare two checkpoints: what changed in the weights, and which part holds a difference in behaviour."""

    model: Positional[str]
    """A folder, a Hub name or a LoRA adapter, such as the masked model."""
    other: Positional[str]
    """What to compare it with: its base, or another fine-tune of that base."""
    data: Positional[str | None] = None
    """Texts to compare them on. Without them, listed terms are scored in a neutral sentence."""
    out: Path = Path("runs/diff")
    """The run's folder."""
    reveal: bool = False
    """Show your protected text, and the list of tokens read, in the report and the arrays."""
    seed: int = 0
    """Picks the records that are scored."""


def main(config: Config) -> None:
    report(run(config)).publish(config.out)


def run(config: Config) -> mm.Run:
    with config.hiding_terms(config.reveal):
        model, other = config.loading.open(config.model), config.loading.open(config.other)
        comparable(model, other)
        corpus = _texts(config, model)
    if corpus and not config.protection.is_empty:
        console.print(corpus.describe())
    examples = corpus.examples if corpus else []
    redaction = Redaction.of_corpus(corpus, reveal=config.reveal) if corpus else Redaction(reveal=config.reveal)
    names = _names(model, other)
    settings = {"other": redaction.source(other.name), "names": names, "seed": config.seed}
    settings |= {"data": {"source": "yours" if config.data else "terms", **corpus.counts}} if corpus else {}
    with (
        redaction.in_errors(),
        record_run(
            "diff", model, examples, out=config.out, settings=settings, redaction=redaction, inputs=fingerprint(other)
        ) as recorder,
    ):
        pair = recorder.add(names[0], model), recorder.add(names[1], other)
        recorder.measure({"weights": weights_stage(examples, names)}, *pair, load=False)
        if examples:
            stages = {"grafts": graft_stage(examples, config.seed), "patching": gap_stage(examples, config.seed)}
            recorder.measure(stages, *pair)
    return mm.load_run(config.out)


def _texts(config: Config, model: mm.Checkpoint) -> Corpus | None:
    protection, reading = config.protection, config.reading
    if config.data:
        return mm.read_corpus(config.data, model.tokenizer, protection, reading, must_match=not protection.is_empty)
    needs_data = replace(protection, protect=[], name=[], protect_file=[], name_file=[]) != Protection()
    needs_data |= replace(reading, encoding=None) != Reading()
    require(not needs_data, "columns, patterns, detectors and reading options need DATA to act on")
    if protection.is_empty:
        return None
    records = [
        Record(_CARRIER.format(term), Row("the terms", {})) for term in listed_terms(protection, reading.encoding)
    ]
    return protect_records(records, model.tokenizer, protection, reading.encoding)


def _names(model: mm.Checkpoint, other: mm.Checkpoint) -> list[str]:
    """Their conditions, where mechmask trained them differently."""
    names = [condition_of(Path(model.name), unknown="first"), condition_of(Path(other.name), unknown="second")]
    return names if names[0] != names[1] else ["first", "second"]
