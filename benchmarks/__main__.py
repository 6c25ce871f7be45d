"""Time each contender in a process of its own, check that the answers agree, and print a table."""

import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import tyro

from benchmarks.cases import BRIDGE, MAIN, OURS, WIDE
from benchmarks.commands import time_commands
from benchmarks.measuring import CASES, COMPARISONS, Timing, timed
from mechmask import cpu


@dataclass(frozen=True)
class Options:
    """Time mechmask and its peers on the CPU. Loading a model is not timed, and nothing is warmed up."""

    only: tyro.conf.Positional[tuple[str, ...]] = ()
    """Run only the table's cases whose names hold one of these."""
    wide: bool = False
    """Run the other models and the larger inputs, in place of the main table."""
    comparisons: bool = False
    """Run the jobs on two models, and the long traces, in place of the main table."""
    commands: bool = False
    """Time whole commands and experiments, start-up included, in place of the main table."""
    runs: int = 3
    """Each contender runs this often, in turns, and the median time counts."""
    contenders: tuple[str, ...] = ()
    """Set only these beside ours."""


def compare(name: str, options: Options) -> bool:
    """Print a row for each contender, and say whether all their answers agree with ours."""
    case = CASES[name]
    wanted = [each for each in case.contenders if each in (OURS, *(options.contenders or case.contenders))]
    # Without instructions for it, bf16 is no contender.
    runs: dict[str, list[Timing]] = {each: [] for each in wanted if cpu.has_bf16() or "bf16" not in name + each}
    for contender in list(runs) * options.runs:
        runs[contender].append(timed(name, contender))
    all_agree = True
    for contender, found in runs.items():
        ours, seconds = runs[OURS][0].answer, [run.seconds for run in found]
        gap = np.max(np.abs([run.answer for run in found] - ours) / (np.abs(ours) if case.relative else 1))
        all_agree &= bool(gap <= case.tolerance)
        ratio = np.median(seconds) / np.median([run.seconds for run in runs[OURS]])
        difference = (f"{gap:.1%}" if case.relative else f"{gap:.0e}") + ("" if gap <= case.tolerance else " DISAGREES")
        cells = [
            name,
            contender,
            f"{np.median(seconds):.2f}",
            f"{min(seconds):.2f} to {max(seconds):.2f}",
            "" if contender in (OURS, BRIDGE) else f"{ratio:.1f}×",
            f"{max(run.peak_gb for run in found):.1f}",
            f"{max(run.added_gb for run in found):.1f}",
            "" if contender == OURS else difference,
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    return all_agree


def main(options: Options) -> int:
    info = Path("/proc/cpuinfo")
    processor = (
        info.read_text().partition("model name")[2].splitlines()[0].strip("\t: ") if info.exists() else sys.platform
    )
    print(f"{processor}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    if options.commands:
        return time_commands(options.only)
    header = ["Work", "Contender", "Seconds", "Fastest to slowest", "Ratio to ours", "Peak GB", "Above loading"]
    print(f"| {' | '.join(header)} | Difference |\n" + "|---" * 8 + "|")
    table = WIDE if options.wide else COMPARISONS if options.comparisons else MAIN
    chosen = [name for name in table if not options.only or any(part in name for part in options.only)]
    agreements = [compare(name, options) for name in chosen]
    return 0 if all(agreements) else 1


if __name__ == "__main__":
    raise SystemExit(main(tyro.cli(Options, prog="python -m benchmarks")))
