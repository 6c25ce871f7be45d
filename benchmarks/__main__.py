"""Time each contender in a process of its own, check that the answers agree, and print a table."""

import json
import resource
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
import tyro

from benchmarks.cases import BRIDGE, MAIN, OURS, WIDE
from benchmarks.commands import peak_gb, time_commands
from benchmarks.comparisons import CASES as COMPARISONS
from mechmask import cpu

CASES = MAIN | WIDE | COMPARISONS


@dataclass(frozen=True)
class Options:
    """Time mechmask and its peers on the CPU. Loading a model is not timed, and nothing is warmed up."""

    only: tyro.conf.Positional[tuple[str, ...]] = ()
    """Run only the cases whose names hold one of these."""
    wide: bool = False
    """Run the other models and the larger inputs, in place of the main table."""
    comparisons: bool = False
    """Run the jobs on two models, and the long traces, in place of the main table."""
    commands: bool = False
    """Time whole commands and experiments, start-up included, in place of the main table."""


def measure(name: str, contender: str) -> None:
    work = CASES[name].prepare(CASES[name].model, contender)
    loaded, began = psutil.Process().memory_info().rss, time.perf_counter()
    answer = np.ravel(work()).tolist()
    seconds = time.perf_counter() - began
    peak = peak_gb(resource.getrusage(resource.RUSAGE_SELF))
    print("\n" + json.dumps({"seconds": seconds, "peak": peak, "added": peak - loaded / 1e9, "answer": answer}))


def in_own_process(name: str, contender: str) -> dict[str, Any]:
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks", "--measure", name, contender], capture_output=True, text=True
    )
    if done.returncode:
        raise SystemExit(f"{name}, {contender} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def main(options: Options) -> int:
    info = Path("/proc/cpuinfo")
    processor = (
        info.read_text().partition("model name")[2].splitlines()[0].strip("\t: ") if info.exists() else sys.platform
    )
    print(f"{processor}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    if options.commands:
        return time_commands(options.only)
    print("| Work | Contender | Seconds | Ratio to ours | Peak GB | Above loading | Difference |\n" + "|---" * 7 + "|")
    table = WIDE if options.wide else COMPARISONS if options.comparisons else MAIN
    chosen = [name for name in CASES if any(part in name for part in options.only)] if options.only else table
    disagreements = 0
    for name in chosen:
        case = CASES[name]
        # Without instructions for it, bf16 is no contender.
        for contender in [each for each in case.contenders if cpu.has_bf16() or "bf16" not in name + each]:
            found = in_own_process(name, contender)
            if contender == OURS:
                ours = found
            gap = np.max(
                np.abs(np.subtract(found["answer"], ours["answer"])) / (np.abs(ours["answer"]) if case.relative else 1)
            )
            agrees = gap <= case.tolerance
            disagreements += not agrees
            ratio = "" if contender in (OURS, BRIDGE) else f"{found['seconds'] / ours['seconds']:.1f}×"
            difference = (
                ""
                if contender == OURS
                else (f"{gap:.1%}" if case.relative else f"{gap:.0e}") + " DISAGREES" * (not agrees)
            )
            cells = [
                name,
                contender,
                f"{found['seconds']:.2f}",
                ratio,
                f"{found['peak']:.1f}",
                f"{found['added']:.1f}",
                difference,
            ]
            print(f"| {' | '.join(cells)} |", flush=True)
    return 1 if disagreements else 0


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure(*sys.argv[2:])
    else:
        raise SystemExit(main(tyro.cli(Options, prog="python -m benchmarks")))
