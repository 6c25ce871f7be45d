"""Put finished runs of `experiments.mechanism` side by side. `make mechanism` runs them."""

from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

import mechmask as mm
from experiments.reports.mechanism import side_by_side
from experiments.reports.scales import markdown


@dataclass(frozen=True)
class Options:
    """Gather runs of the mechanism experiment into one report. No model is loaded."""

    runs: Positional[list[Path]]
    """The runs' folders."""
    out: Path = Path("runs/mechanisms")


def main(options: Options) -> None:
    page = side_by_side([mm.load_run(folder) for folder in options.runs])
    page.publish(options.out, figures=True)
    (options.out / "tables.md").write_text(markdown(page, "mechanism_runs", "mechanism"), encoding="utf-8")


if __name__ == "__main__":
    raise SystemExit(mm.run_command(Options, main))
