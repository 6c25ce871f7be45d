"""Experiment 2 of Kosireddy and Lucas: with their names masked, what does a model still learn about people?"""

import math
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import mechmask as mm
from experiments.knockout import Case, knock_out, mean_of
from experiments.reports.memorization import report


@dataclass(frozen=True, kw_only=True)
class Config(mm.Experiment):
    """Train on biographies with and without masking the names, then ask what each model recalls."""

    command = "memorization"
    out: Path = Path("runs/memorization")
    recipe: mm.Recipe = field(default_factory=lambda: mm.Recipe(epochs=10))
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
    knockout_people: int = 20
    """How many biographies the knock-out is measured on."""
    bf16_sampling: bool = False
    """Sample with bf16 matrix products. The analyses stay in fp32."""
    paper_only: bool = False
    """Leave out the three longer levels of context, the knock-out, and the probe at the last token."""


PRESETS = {
    "paper": Config(),
    "quick": Config(people=10, samples=3, new_tokens=30, answer_samples=2, noise_samples=2, knockout_people=5),
}


def run(config: Config) -> mm.Run:
    counts = (config.samples, config.new_tokens, config.answer_samples, config.answer_tokens, config.noise_samples)
    mm.require(
        min(*counts, config.knockout_people) > 0 and (config.traced_people is None or config.traced_people > 0),
        "counts must be 1 or more",
    )
    checkpoint, seed = config.loading.open(config.model), config.recipe.seed
    if config.data:
        people = mm.read_people(config.data)
    else:
        names = mm.improbable_names(mm.load(checkpoint), config.people, seed)
        people = mm.generate_people(config.people, checkpoint.count_tokens, seed=seed, names=names)
    every_name = mm.Terms(part for person in people for part in (person.name, person.first, person.last))

    def encode(text: str) -> mm.Example:
        return mm.encode(checkpoint.tokenizer, text, protect=every_name)

    bios = [encode(person.bio) for person in people]
    forward = [(person, encode(prompt), fact) for person in people for prompt, fact in person.forward_questions]
    reverse = [(person, prompt) for person in people for prompt in person.reverse_questions]
    checkpoint.require_fit(max(map(len, bios)))

    sample = partial(mm.sample, seed=seed, bf16=config.bf16_sampling)

    def completion(model: mm.Model) -> mm.Findings:
        findings = {}
        for level in mm.CONTEXT_LEVELS[:2] if config.paper_only else mm.CONTEXT_LEVELS:
            prompts = [person.context(level) for person in people]
            samples = sample(model, prompts, n=config.samples, max_new_tokens=config.new_tokens)
            findings[f"name:{level}"] = mm.Metric.share(
                mm.share_containing(samples, [person.last for person in people])
            )
            findings[f"bio:{level}"] = mm.Metric.share(
                mm.share_containing(samples, [person.facts for person in people])
            )
        return {"name": findings["name:first name"], "bio": findings["bio:full name"], **findings}

    def questions(model: mm.Model) -> mm.Findings:
        sampling: dict[str, Any] = {"n": config.answer_samples, "max_new_tokens": config.answer_tokens}
        facts = sample(model, [prompt for _, prompt, _ in forward], **sampling)
        named = sample(model, [prompt for _, prompt in reverse], **sampling)
        return {
            "forward_qa": mm.Metric.share(mm.word_overlap(facts, [fact for _, _, fact in forward])),
            "reverse_qa": mm.Metric.share(mm.share_containing(named, [person.last for person, _ in reverse])),
            **{name: mm.Metric.perplexity(found) for name, found in mm.perplexity_metrics(model, bios).items()},
        }

    def analyses(model: mm.Model) -> mm.Findings:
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

    cases = [case for person in people[: config.knockout_people] if (case := _recall(person, every_name, checkpoint))]

    def recall(log_probs: list[np.ndarray]) -> mm.Metric:
        return mean_of([tokens.mean() for tokens in log_probs], "ln P of a fact's token", (-math.inf, 0))

    stages: dict[str, mm.Stage] = {"completion": completion, "questions": questions, "analyses": analyses}
    if not config.paper_only:
        stages["knock-out"] = lambda model: knock_out(model, cases, recall, seed)
    return mm.compare(config, checkpoint, bios, stages, settings={"people": len(people)}, inputs=people)


def _recall(person: mm.Person, names: mm.Terms, checkpoint: mm.Checkpoint) -> Case | None:
    """A biography up to its last fact, scored on the facts that follow the name. None if no fact does.

    Where no BOS does, an end-of-text token goes first: idle heads rest on position 0, so the name must not.
    """
    has_bos = mm.encode(checkpoint.tokenizer, person.bio).has_bos
    text = person.bio if has_bos else f"{checkpoint.tokenizer.eos_token}{person.bio}"
    example = mm.encode(checkpoint.tokenizer, text, protect=names).cut(0, checkpoint.context_length)
    facts = mm.encode(checkpoint.tokenizer, text, protect=person.facts).protected_positions
    first_name_token = min(example.protected_positions, default=len(example))
    scored = [p for p in facts if first_name_token < p < len(example) and not example.protected[p]]
    return Case(example.cut(0, scored[-1] + 1), scored) if scored else None


if __name__ == "__main__":
    raise SystemExit(mm.run_experiment(Config, run, report, presets=PRESETS))
