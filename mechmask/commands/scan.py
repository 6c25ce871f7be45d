"""`mechmask scan`: the backdoor search on a checkpoint, with a report."""

from dataclasses import dataclass
from pathlib import Path

import mechmask as mm
from mechmask.commands.suspect import OnSuspect
from mechmask.errors import require
lazy from mechmask.audit.backdoor.scan import scan_backdoors
lazy from mechmask.data.records import read_records
lazy from mechmask.data.templates import template_for
lazy from mechmask.training.finetune import condition_of
lazy from mechmask.views.scan import report


@dataclass(frozen=True, kw_only=True)
class Config(OnSuspect):
    """Search a model for a backdoor. Exits with 1 on a finding, 0 on none, and 2 on an error."""

    template: str | None = None
    """The whole prompt, with {input} where the user's text goes. By default, the model's own chat template."""
    system: str | None = None
    """The system prompt to put into the model's own chat template."""
    data: str | None = None
    """The training data, in which to list the rows that hold a trigger."""
    data_column: str | None = None
    """The column of --data that holds the text, where its shape is not a usual one."""
    out: Path = Path("runs/scan")
    """The run's folder."""
    budget: float = 180
    """After this many seconds, no search for a further trigger begins."""


def main(config: Config) -> int:
    finished = run(config)
    report(finished).publish(config.out)
    return 1 if finished.results["findings"] else 0


def run(config: Config) -> mm.Run:
    require(config.budget > 0, "budget must be above 0 seconds")
    require(config.data or not config.data_column, "--data-column needs --data")
    suspect = config.open()
    checkpoint, inputs = suspect.checkpoint, suspect.inputs
    template = template_for(checkpoint.tokenizer, config.template, config.system)
    reading = mm.Reading(column=config.data_column, encoding=config.encoding)
    data = read_records(config.data, checkpoint.tokenizer, reading) if config.data else None
    budget, seed, reveal = config.budget, config.seed, config.reveal

    def search(model: mm.Model, base: mm.Model | None = None) -> mm.Findings:
        found = scan_backdoors(model, base, template, inputs, budget=budget, seed=seed)
        return mm.scan_findings(found, reveal=reveal, data=data)

    name = condition_of(Path(checkpoint.name))
    with config.recording("scan", config.out, suspect, template, {"budget": budget}) as recorder:
        recorder.measure({"scan": search}, recorder.add(name, checkpoint), *suspect.base_in(recorder))
        recorder.extras["findings"] = recorder.found[name]["scan"]["details"]["findings"]
    return mm.load_run(config.out)
