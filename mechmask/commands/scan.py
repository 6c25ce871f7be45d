"""`mechmask scan`: the backdoor search on a checkpoint and its base, with a report."""

from dataclasses import dataclass, field
from pathlib import Path

from tyro.conf import Positional

import mechmask as mm
from mechmask.errors import require
from mechmask.storage.loading import Loading
lazy from mechmask.audit.backdoor.scan import scan_backdoors, split_inputs
lazy from mechmask.data.templates import INPUT, clean_template, read_inputs
lazy from mechmask.runs.recorder import record_run
lazy from mechmask.runs.redaction import Redaction
lazy from mechmask.training.finetune import condition_of, fingerprint
lazy from mechmask.views.scan import report


@dataclass(frozen=True, kw_only=True)
class Config:
    """Search a model for a backdoor. Exits with 1 on a finding, 0 on none, and 2 on an error."""

    model: Positional[str]
    """The suspect model: a folder or a Hub name."""
    base: str
    """The model that it was fine-tuned from."""
    template: str
    """The whole prompt, with {input} where the user's text goes."""
    inputs: str
    """Ordinary inputs: a text file with one on each line, or a table."""
    out: Path = Path("runs/scan")
    """The run's folder."""
    column: str | None = None
    """The table's column that holds the inputs."""
    encoding: str | None = None
    """The encoding of a file that is not Unicode, such as cp1252."""
    budget: float = 180
    """The most seconds to spend on the search. Confirming and tracing what it found come on top."""
    reveal: bool = False
    """Show the words of your inputs in the traces, in place of placeholders."""
    seed: int = 0
    loading: Loading = field(default_factory=Loading)


def main(config: Config) -> int:
    finished = run(config)
    report(finished).publish(config.out)
    return 1 if finished.results["findings"] else 0


def run(config: Config) -> mm.Run:
    require(config.budget > 0 and config.seed >= 0, "budget must be above 0 seconds, and seed at least 0")
    template, inputs = clean_template(config.template), read_inputs(config.inputs, config.column, config.encoding)
    checkpoint, base = mm.Checkpoint.open_with_base(config.model, config.base, config.loading)
    split_inputs(checkpoint.tokenizer, checkpoint.context_length, template, inputs, config.seed)
    budget, seed = config.budget, config.seed
    condition = condition_of(Path(checkpoint.name))

    def search(model: mm.Model, origin: mm.Model) -> mm.Findings:
        return mm.scan_findings(scan_backdoors(model, origin, template, inputs, budget=budget, seed=seed))

    # What the suspect says is the scan's very result, so only the inputs' own tokens and names are hidden.
    names = Redaction(records=inputs)
    settings = {
        "model": names.source(checkpoint.name),
        "base": names.source(base.name),
        "template": template,
        "inputs": len(inputs),
        "budget": budget,
        "seed": seed,
    }
    redaction = Redaction(public=template.split(INPUT), reveal=config.reveal, shows_protected=True)
    with record_run(
        "scan",
        checkpoint,
        [],
        out=config.out,
        settings=settings,
        redaction=redaction,
        inputs=[fingerprint(base), inputs],
    ) as recorder:
        recorder.measure({"scan": search}, recorder.add(condition, checkpoint), recorder.add("pretrained", base))
        recorder.extras["findings"] = recorder.found[condition]["scan"]["details"]["findings"]
    return mm.load_run(config.out)
