"""Privacy against usefulness: the audit on all five ways to train on the same biographies."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

import mechmask as mm
from experiments.reports.protections import report
from mechmask.audit.privacy.auditor import Auditor
from mechmask.behavior.leaks import share_containing
from mechmask.behavior.novelty import improbable_names
from mechmask.data.options import Auditing
from mechmask.data.synthetic.people import generate_people, read_people
from mechmask.lens import Model
from mechmask.runs.experiment import Experiment, main
from mechmask.runs.results import Run
from mechmask.runs.stages import Findings, compare
from mechmask.storage.checkpoints import Checkpoint
from mechmask.training.recipe import Condition, Recipe


@dataclass(frozen=True, kw_only=True)
class Config(Experiment):
    """Train each protection on the same biographies, then audit it and measure what it has learned."""

    out: Path = Path("runs/protections")
    conditions: tuple[Condition, ...] = ("plain", "masked", "scrubbed", "pseudonymized", "goldfish")
    recipe: Recipe = field(default_factory=lambda: Recipe(epochs=10))
    people: int = 100
    """How many people to train on. As many again are held out, as is the second half of --data."""
    auditing: Auditing = field(default_factory=Auditing)


PRESETS = {"paper": Config(), "quick": Config(people=10, auditing=Auditing(candidates=20, samples=3))}


def run(config: Config) -> Run:
    checkpoint, seed = Checkpoint.open(config.model), config.recipe.seed
    if config.data:
        people = read_people(config.data)
    else:
        names = improbable_names(mm.load(config.model), 2 * config.people, seed)
        people = generate_people(2 * config.people, checkpoint.count_tokens, seed=seed, names=names)
    every_name, half = mm.Terms(part for p in people for part in (p.name, p.first, p.last)), len(people) // 2
    bios = [mm.encode(checkpoint.tokenizer, person.bio, every_name) for person in people]
    checkpoint.require_fit(max(map(len, bios)))
    auditor = Auditor.of(checkpoint, bios[:half], bios[half:], config.auditing, seed)

    # Each person's last fact, asked for with the biography up to it.
    lasts = [(p, fact) for p in people[:half] if (fact := max(p.facts, key=p.bio.find)) in p.bio[1:]]
    leads, facts = [p.bio[: p.bio.index(fact, 1)].rstrip() for p, fact in lasts], [fact for _, fact in lasts]

    def usefulness(model: Model) -> Findings:
        perplexity = mm.perplexities(model, bios[half:])
        found = {"perplexity_held_out": perplexity["all"], "perplexity_held_out_unprotected": perplexity["unprotected"]}
        if facts:
            samples = mm.sample(model, leads, n=config.auditing.samples, max_new_tokens=12, seed=seed)
            found["facts"] = share_containing(samples, facts)
        return found

    return compare(
        "protections",
        checkpoint,
        bios[:half],
        {"usefulness": usefulness, "audit": auditor.stage},
        out=config.out,
        recipe=config.recipe,
        conditions=config.conditions,
        settings=config.settings() | {"people": half, "audit": asdict(config.auditing) | auditor.counts},
        inputs=people,
        terms=auditor.terms,
    )


if __name__ == "__main__":
    raise SystemExit(main("protections", PRESETS, run, report))
