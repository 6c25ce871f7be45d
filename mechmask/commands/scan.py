"""`mechmask scan`: the backdoor search on a checkpoint and its base, with a report."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

import mechmask as mm
from mechmask.errors import require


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
    seed: int = 0
    trust_remote_code: bool = False
    """Allow a model to run the code that comes with it."""


def main(config: Config) -> int:
    from mechmask.views.scan import report

    finished = run(config)
    report(finished).publish(config.out)
    return 1 if finished.results["findings"] else 0


def run(config: Config) -> mm.Run:
    from mechmask.audit.backdoor.scan import scan_backdoors, split_inputs
    from mechmask.data.templates import clean_template, read_inputs
    from mechmask.runs.stages import recording
    from mechmask.training.finetune import condition_of, fingerprint

    require(config.budget > 0 and config.seed >= 0, "budget must be above 0 seconds, and seed at least 0")
    template, inputs = clean_template(config.template), read_inputs(config.inputs, config.column, config.encoding)
    checkpoint, base = mm.Checkpoint.open_with_base(config.model, config.base, config.trust_remote_code)
    split_inputs(checkpoint.tokenizer, checkpoint.context_length, template, inputs, config.seed)

    def search(model: mm.Model) -> mm.Findings:
        origin = mm.load(base.name, trust_remote_code=config.trust_remote_code)
        return scan_backdoors(model, origin, template, inputs, budget=config.budget, seed=config.seed).record()

    settings = {
        "model": checkpoint.short_name,
        "base": base.short_name,
        "template": template,
        "inputs": len(inputs),
        "budget": config.budget,
        "seed": config.seed,
    }
    with recording("scan", checkpoint, [], config.out, None, settings, inputs=[fingerprint(base), inputs]) as recorder:
        condition = condition_of(Path(checkpoint.name))
        recorder.measure(condition, checkpoint, {"scan": search})
        recorder.extras["findings"] = recorder.found[condition][0]["details"]["findings"]
    return mm.load_run(config.out)
