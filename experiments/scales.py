"""Gather finished backdoor and memorization runs into the paper's tables and figures. `make replication` runs them."""

import sys
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

import mechmask as mm
from experiments.reports.scales import markdown, report
from mechmask.storage.files import write_text
from mechmask.terminal.arguments import parse
from mechmask.terminal.exits import guarded


@dataclass(frozen=True)
class Options:
    """Put runs on GPT-2 small, medium and large beside the paper's values. No model is loaded."""

    runs: Positional[list[Path]]
    """The runs' folders. A scale or seed that none of them has is shown as "not run"."""
    out: Path = Path("runs/scales")


def main(arguments: list[str]) -> None:
    options = parse(Options, arguments, "python -m experiments.scales")
    page = report([mm.load_run(folder) for folder in options.runs])
    write_text(options.out / "tables.md", markdown(page))
    page.publish(options.out, figures=True)


if __name__ == "__main__":
    raise SystemExit(guarded(lambda: main(sys.argv[1:])))
