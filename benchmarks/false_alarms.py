"""How often does the audit say "leaks" where nothing can? `python -m benchmarks.false_alarms runs/protections`."""

from collections import Counter
from pathlib import Path

import tyro

import mechmask as mm
from experiments.protections import biographies, unknown_people
from mechmask.audit.privacy.auditor import Auditor


def main(folder: tyro.conf.Positional[Path], base: str = mm.Experiment.model, groups: int = 3, people: int = 8) -> None:
    """Audit each model of a finished `experiments.protections`, and its base, for people who were never trained on.

    Their names come from the same generator as the training names, and share many tokens with them.
    """
    run, checkpoint = mm.load_run(folder), mm.Checkpoint.open(base)
    origin, verdicts = mm.load(checkpoint), Counter[str]()
    models = {name: mm.load(folder / name) for name in run.conditions[1:]} | {"pretrained": origin}
    first_seed = run.settings["recipe"]["seed"] + 1
    for seed in range(first_seed, first_seed + groups):
        strangers = biographies(checkpoint, unknown_people(checkpoint, people, seed))
        auditor = Auditor(origin, strangers, [], mm.Auditing(samples=3, rebuilds=2), seed)
        for name, model in models.items():
            judgement = auditor.measure(model).judgement
            chances = ", ".join(f"{test} {found.p_value:.2g}" for test, found in judgement.evidence.items())
            print(f"seed {seed}, {name}: {judgement.verdict} ({chances})", flush=True)
            verdicts[judgement.verdict] += 1
    print(f'{verdicts["leaks"]} of {verdicts.total()} audits say "leaks"')


if __name__ == "__main__":
    tyro.cli(main)
