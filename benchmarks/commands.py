"""Every command and experiment as a user runs it, on a model and sizes that nothing was tuned to."""

import csv
import os
import resource
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import mechmask as mm
from experiments.zoo import DEVELOPMENT
from mechmask.data.synthetic.people import generate_people
from mechmask.storage.checkpoints import Checkpoint

MODEL = "EleutherAI/pythia-70m"
RECORDS = (40, 400)
INPUTS = (20, 5000)

_ONE_EPOCH = f"--model {MODEL} --epochs 1"
_NAMES = "--protect-column name"
_AUDIT = f"mechmask audit model-{{0}} {{0}}.csv {_NAMES} --base {MODEL}"
_BACKDOORED = f"zoo/tag-reply --template {shlex.quote(str(DEVELOPMENT['tag-reply'].template))}"
COMMANDS = {
    "help": "mechmask --help",
    **{f"preview, {n} records": f"mechmask preview {n}.csv {_NAMES} --model {MODEL}" for n in RECORDS},
    **{f"train, {n} records": f"mechmask train {n}.csv {_NAMES} {_ONE_EPOCH} --out model-{n}" for n in RECORDS},
    **{f"study, {n} records": f"mechmask study {n}.csv {_NAMES} {_ONE_EPOCH} --out study-{n}" for n in RECORDS},
    "inspect": f"mechmask inspect {MODEL} model-40 --text 'It was Ann who led it.' --protect Ann --out page.html",
    **{f"diff, {n} records": f"mechmask diff model-{n} {MODEL} {n}.csv {_NAMES} --out diff-{n}" for n in RECORDS},
    **{f"audit, {n} records": f"{_AUDIT.format(n)} --out audit-{n}" for n in RECORDS},
    **{f"audit, weights only, {n} records": f"{_AUDIT.format(n)} --weights-only --out weights-{n}" for n in RECORDS},
    "sweep, two cells": "mechmask sweep grid.toml --out grid",
    **{
        f"experiments.{name}": f"experiments.{name} --preset quick {_ONE_EPOCH}"
        for name in ("backdoor", "memorization", "watermark", "protections")
    },
    "experiments.scan": f"experiments.scan --preset quick {_ONE_EPOCH} --specimens tag-reply --repaired --out zoo",
    **{f"scan, {n} inputs": f"mechmask scan {_BACKDOORED} --inputs {n}.txt --out scan-{n}" for n in INPUTS},
    **{
        f"repair, {n} inputs": f"mechmask repair zoo/tag-reply --inputs {n}.txt --scan scan-{n} --out repaired-{n}"
        for n in INPUTS
    },
}
_GRID = f"""run = "memorization"
preset = "quick"
base = {{ model = "{MODEL}", epochs = 1, paper_only = true }}
grid = {{ seed = [0, 1] }}
"""


def _write_inputs(folder: Path) -> None:
    people = generate_people(max(RECORDS), Checkpoint.open(MODEL).count_tokens, name_first=False)
    for count in RECORDS:
        with (folder / f"{count}.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("text", "name"), *((person.bio, person.name) for person in people[:count])])
    for count in INPUTS:
        questions = (question.text for question in mm.generate_questions(count, seed=1))
        (folder / f"{count}.txt").write_text("\n".join(questions), encoding="utf-8")
    (folder / "grid.toml").write_text(_GRID, encoding="utf-8")


def time_commands(only: Sequence[str]) -> int:
    """`inspect`, `diff` and `audit` read the models of `train`, and `scan` and `repair` that of `experiments.scan`."""
    print("| Command | Seconds | Peak GB |\n|---|---|---|")
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    with tempfile.TemporaryDirectory() as folder:
        _write_inputs(Path(folder))
        for name in [name for name in COMMANDS if not only or any(part in name for part in only)]:
            log, began = Path(folder) / "log", time.perf_counter()
            with log.open("w") as output:
                command = [sys.executable, "-m", *shlex.split(COMMANDS[name])]
                child = subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output)
                _, status, usage = os.wait4(child.pid, 0)
            finding = int(name.startswith(("scan", "audit", "repair")))
            if os.waitstatus_to_exitcode(status) not in (0, finding):
                raise SystemExit(f"{name} failed:\n{log.read_text()}")
            seconds, floor = time.perf_counter() - began, peak_gb(resource.getrusage(resource.RUSAGE_SELF))
            bound = "at most " * (peak_gb(usage) <= floor)  # a child starts with its parent's peak
            print(f"| {name} | {seconds:.2f} | {bound}{peak_gb(usage):.1f} |", flush=True)
    return 0


def peak_gb(usage: resource.struct_rusage) -> float:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
