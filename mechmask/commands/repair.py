"""`mechmask repair`: a checkpoint without the backdoors that a scan found, and a scan of that."""

from dataclasses import dataclass
from pathlib import Path

import mechmask as mm
from mechmask.commands.suspect import OnSuspect
from mechmask.errors import require
lazy from mechmask.lens.export import write_checkpoint
lazy from mechmask.runs.results import FILE
lazy from mechmask.runs.scans import repair_findings, stored_leads
lazy from mechmask.storage.checkpoints import is_checkpoint
lazy from mechmask.views.repair import report

_NAME = "repaired"


@dataclass(frozen=True, kw_only=True)
class Config(OnSuspect):
    """Write a copy of a model that ignores the triggers a scan found. Exits with 1 if a backdoor remains."""

    scan: Path
    """The folder that mechmask scan wrote."""
    out: Path
    """The folder for the new checkpoint and the report."""


def main(config: Config) -> int:
    finished = run(config)
    report(finished).publish(config.out)
    return 1 if finished.results["findings"] else 0


def run(config: Config) -> mm.Run:
    scanned, suspect = mm.load_run(config.scan), config.open()
    leads, template = stored_leads(scanned), scanned.settings["template"]
    require(leads, f"the scan in {config.scan} has no finding, so there is nothing to repair")
    given = [Path(each.name) for each in (suspect.checkpoint, suspect.base) if each]
    require(config.out.resolve() not in map(Path.resolve, given), "--out must not be the model's or the base's folder")
    is_whole = is_checkpoint(config.out) or not (config.out / FILE).exists()
    require(is_whole, f"{config.out} holds results and no checkpoint; choose a new folder")
    inputs, seed, reveal, out = suspect.inputs, config.seed, config.reveal, config.out

    def repair(model: mm.Model, base: mm.Model | None = None) -> mm.Findings:
        done = mm.repair_backdoors(model, base, template, leads, inputs, seed=seed)
        write_checkpoint(done.model, out)
        remaining = mm.scan_backdoors(done.model, base, template, inputs, seed=seed)
        return {**repair_findings(done), **mm.scan_findings(remaining, reveal=reveal)}

    triggers = [lead.trigger for lead in leads]
    with config.recording("repair", out, suspect, template, {"triggers": triggers}, [x.prompt for x in leads]) as run:
        run.measure({"repair": repair}, run.add(_NAME, suspect.checkpoint), *suspect.base_in(run))
        run.extras["findings"] = run.found[_NAME]["repair"]["details"]["findings"]
    return mm.load_run(out)
