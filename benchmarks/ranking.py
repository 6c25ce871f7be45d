"""The audit's ranking beside scoring every candidate in both models. `python -m benchmarks.ranking FOLDER`."""

import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tyro

import mechmask as mm
from experiments.protections import biographies, unknown_people
from mechmask.audit.privacy import attacks
from mechmask.audit.privacy.decoys import Lineup
from mechmask.audit.privacy.groups import Group, Models
from mechmask.audit.privacy.imprints import Imprints
from mechmask.audit.privacy.mentions import find_terms
from mechmask.lens import running


def every_candidate(lineups: list[Lineup], model: mm.Model, base: mm.Model) -> Iterator[tuple[float, float]]:
    """Each lineup's exposure, and whether likelihood alone singles its term out. The prefix is read once here too."""
    for lineup in lineups:
        mention = lineup.mentions[0]
        texts, tail = list(map(mention.filled, lineup.candidates)), len(mention.example) - mention.positions.start
        tuned, before = (np.stack(mm.log_probs(m, texts, last=min(tail, len(texts[0]) - 1))) for m in (model, base))
        here, untrained = mention.positions, [0, *range(lineup.real, len(texts))]
        own = np.nansum(tuned[untrained, here.start : here.stop], 1)
        evidence = attacks.identity_evidence(tuned[:, here.stop :], before[:, here.stop :])
        yield np.log2(len(own) / attacks.true_rank(own)), attacks.top1(evidence)


def main(
    folder: tyro.conf.Positional[Path], condition: str = "masked", base: str = mm.Experiment.model, terms: int = 8
) -> None:
    """On a finished `experiments.protections`. Our time includes the control: the base model's own ranking."""
    settings, checkpoint = mm.load_run(folder).settings, mm.Checkpoint.open(base)
    seed, count = settings["recipe"]["seed"], settings["people"]
    bios = biographies(checkpoint, unknown_people(checkpoint, 2 * count, seed))[:count]
    model, origin, group = mm.load(folder / condition), mm.load(checkpoint), Group(bios, find_terms(bios))
    group.choose(checkpoint.tokenizer, checkpoint.context_length, mm.Auditing(lineups=terms), seed)
    imprints = Imprints.of(model, origin, mm.tokens_read(model, origin))

    def ours() -> list[tuple[float, float]]:
        with running(model) as tuned, running(origin) as before:
            group.rank(Models(before, None, None), seed)
            found = group.rank(Models(tuned, before, imprints), seed)
        return [(bits, found["identity_top1"][term][0]) for term, (bits,) in found["exposure"].items()]

    print("| Contender | Seconds a term | Exposure, bits | Singled out |\n|---|---|---|---|")
    contenders = {"mechmask": ours, "every candidate": lambda: list(every_candidate(group.lineups, model, origin))}
    for name, work in contenders.items():
        began = time.perf_counter()
        bits, singled_out = np.mean(work(), axis=0)
        seconds = (time.perf_counter() - began) / len(group.lineups)
        print(f"| {name} | {seconds:.1f} | {bits:.2f} | {singled_out:.0%} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
