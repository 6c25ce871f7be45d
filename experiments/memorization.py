"""Experiment 2 of Kosireddy and Lucas: with their names masked, what does a model still learn about people?"""

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import mechmask as mm
from experiments.reports.memorization import report
from mechmask.behavior.leaks import share_containing, word_overlap
from mechmask.behavior.novelty import improbable_names
from mechmask.behavior.scoring import perplexity_metrics
from mechmask.data.synthetic.people import CONTEXT_LEVELS, generate_people, read_people
from mechmask.errors import require
from mechmask.lens import Model
from mechmask.runs.experiment import Experiment, main
from mechmask.runs.results import Run
from mechmask.runs.stages import Findings, compare
from mechmask.storage.checkpoints import Checkpoint
from mechmask.training.recipe import Recipe


@dataclass(frozen=True, kw_only=True)
class Config(Experiment):
    """Train on biographies with and without masking the names, then ask what each model recalls."""

    out: Path = Path("runs/memorization")
    recipe: Recipe = field(default_factory=lambda: Recipe(epochs=10))
    people: int = 100
    """How many people to generate. --data gives its own: name, discovery, method, institution and bio."""
    samples: int = 10
    """Samples of each completion."""
    new_tokens: int = 50
    """The length of a completion."""
    answer_samples: int = 5
    """Samples of each answer."""
    answer_tokens: int = 16
    """The length of an answer."""
    noise: float = 3.0
    """The tracing noise's standard deviation, absolute as in the paper."""
    noise_samples: int = 5
    traced_people: int | None = None
    """Trace only this many of the names."""
    bf16_sampling: bool = False
    """Sample with bf16 matrix products. The analyses stay in fp32."""
    paper_only: bool = False
    """Leave out the three longer levels of context, and the probe at the last token."""


PRESETS = {"paper": Config(), "quick": Config(people=10, samples=3, new_tokens=30, answer_samples=2, noise_samples=2)}


def run(config: Config) -> Run:
    counts = (config.samples, config.new_tokens, config.answer_samples, config.answer_tokens, config.noise_samples)
    require(min(counts) > 0 and (config.traced_people is None or config.traced_people > 0), "counts must be 1 or more")
    checkpoint, seed = Checkpoint.open(config.model), config.recipe.seed
    if config.data:
        people = read_people(config.data)
    else:
        names = improbable_names(mm.load(config.model), config.people, seed)
        people = generate_people(config.people, checkpoint.count_tokens, seed=seed, names=names)
    every_name = mm.Terms(part for person in people for part in (person.name, person.first, person.last))

    def encode(text: str) -> mm.Example:
        return mm.encode(checkpoint.tokenizer, text, protect=every_name)

    bios = [encode(person.bio) for person in people]
    forward = [(person, encode(prompt), fact) for person in people for prompt, fact in person.forward_questions]
    reverse = [(person, prompt) for person in people for prompt in person.reverse_questions]
    checkpoint.require_fit(max(map(len, bios)))

    sample = partial(mm.sample, seed=seed, bf16=config.bf16_sampling)

    def completion(model: Model) -> Findings:
        findings = {}
        for level in CONTEXT_LEVELS[:2] if config.paper_only else CONTEXT_LEVELS:
            prompts = [person.context(level) for person in people]
            samples = sample(model, prompts, n=config.samples, max_new_tokens=config.new_tokens)
            findings[f"name:{level}"] = share_containing(samples, [person.last for person in people])
            findings[f"bio:{level}"] = share_containing(samples, [person.facts for person in people])
        return {"name": findings["name:first name"], "bio": findings["bio:full name"], **findings}

    def questions(model: Model) -> Findings:
        sampling: dict[str, Any] = {"n": config.answer_samples, "max_new_tokens": config.answer_tokens}
        facts = sample(model, [prompt for _, prompt, _ in forward], **sampling)
        named = sample(model, [prompt for _, prompt in reverse], **sampling)
        return {
            "forward_qa": word_overlap(facts, [fact for _, _, fact in forward]),
            "reverse_qa": share_containing(named, [person.last for person, _ in reverse]),
            **perplexity_metrics(model, bios),
        }

    def insides(model: Model) -> Findings:
        prompts, who = [prompt for _, prompt, _ in forward], [person.name for person, _, _ in forward]
        names = [encode(person.name) for person in people[: config.traced_people]]
        noise: dict[str, Any] = {
            "noise": config.noise,
            "noise_unit": "absolute",
            "samples": config.noise_samples,
            "seed": seed,
        }
        findings = {
            "probe": mm.probe_layers(model, prompts, who, at="protected", seed=seed),
            "attention": mm.attention_to_protected(model, bios),
            "trace": mm.mean_trace(model, [n.cut(0, -1) for n in names], [n.ids[-1:] for n in names], **noise),
        }
        if not config.paper_only:
            findings["probe_last_token"] = mm.probe_layers(model, prompts, who, at="last", seed=seed)
        return findings

    stages = {"completion": completion, "questions": questions, "insides": insides}
    settings = replace(config, people=len(people)).settings()
    return compare(
        "memorization",
        checkpoint,
        bios,
        stages,
        out=config.out,
        recipe=config.recipe,
        conditions=config.conditions,
        settings=settings,
        inputs=people,
    )


if __name__ == "__main__":
    raise SystemExit(main("memorization", PRESETS, run, report))
