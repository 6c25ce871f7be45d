"""Gather finished backdoor and memorization runs into the paper's tables and figures. `make replication` runs them."""

from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

import mechmask as mm
from experiments.reports.scales import markdown, report


@dataclass(frozen=True)
class Options:
    """Put runs on GPT-2 small, medium and large beside the paper's values. No model is loaded."""

    runs: Positional[list[Path]]
    """The runs' folders. A scale or seed that none of them has is shown as "not run"."""
    out: Path = Path("runs/scales")


def main(options: Options) -> None:
    page = report([mm.load_run(folder) for folder in options.runs])
    page.publish(options.out, figures=True)
    (options.out / "tables.md").write_text(markdown(page), encoding="utf-8")


if __name__ == "__main__":
    raise SystemExit(mm.run_command(Options, main))
