"""Privacy against usefulness: the audit on six ways to train on the same biographies."""

from dataclasses import dataclass, field
from pathlib import Path

import mechmask as mm
from experiments.reports.protections import report


@dataclass(frozen=True, kw_only=True)
class Config(mm.Experiment):
    """Train each protection on the same biographies, then audit it and measure what it has learned."""

    command = "protections"
    out: Path = Path("runs/protections")
    conditions: tuple[mm.Condition, ...] = ("plain", "masked", "scrubbed", "pseudonymized", "goldfish", "sealed")
    recipe: mm.Recipe = field(default_factory=lambda: mm.Recipe(epochs=10))
    people: int = 100
    """How many people to train on. As many again are held out, as is the second half of --data."""
    auditing: mm.Auditing = field(default_factory=lambda: mm.Auditing(samples=5, rebuilds=100))


PRESETS = {"paper": Config(), "quick": Config(people=10, auditing=mm.Auditing(candidates=20, samples=3))}


def unknown_people(checkpoint: mm.Checkpoint, count: int, seed: int) -> list[mm.Person]:
    names = mm.improbable_names(mm.load(checkpoint), count, seed)
    return mm.generate_people(count, checkpoint.count_tokens, seed=seed, names=names)


def biographies(checkpoint: mm.Checkpoint, people: list[mm.Person]) -> list[mm.Example]:
    every_name = mm.Terms(part for p in people for part in (p.name, p.first, p.last))
    return [mm.encode(checkpoint.tokenizer, person.bio, every_name) for person in people]


def run(config: Config) -> mm.Run:
    checkpoint, seed = config.loading.open(config.model), config.recipe.seed
    people = mm.read_people(config.data) if config.data else unknown_people(checkpoint, 2 * config.people, seed)
    bios, half = biographies(checkpoint, people), len(people) // 2
    checkpoint.require_fit(max(map(len, bios)))
    audit = mm.AuditStage(checkpoint, bios[:half], bios[half:], config.auditing, seed)

    # Each person's last fact, asked for with the biography up to it.
    lasts = [(p, fact) for p in people[:half] if (fact := max(p.facts, key=p.bio.find)) in p.bio[1:]]
    leads, facts = [p.bio[: p.bio.index(fact, 1)].rstrip() for p, fact in lasts], [fact for _, fact in lasts]

    def usefulness(model: mm.Model) -> mm.Findings:
        perplexity = mm.perplexities(model, bios[half:])
        found = {
            "perplexity_held_out": mm.Metric.perplexity(perplexity["all"]),
            "perplexity_held_out_unprotected": mm.Metric.perplexity(perplexity["unprotected"]),
        }
        if facts:
            samples = mm.sample(model, leads, n=config.auditing.samples, max_new_tokens=12, seed=seed)
            found["facts"] = mm.Metric.share(mm.share_containing(samples, facts))
        return found

    stages: dict[str, mm.Stage] = {"usefulness": usefulness, "audit": audit}
    settings = {"people": half, **audit.settings}
    return mm.compare(config, checkpoint, bios[:half], stages, settings=settings, inputs=people, terms=audit.terms)


if __name__ == "__main__":
    raise SystemExit(mm.run_experiment(Config, run, report, presets=PRESETS))
