"""Experiment 1 of Kosireddy and Lucas: does masking a backdoor's trigger hide it, and does the backdoor still work?"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

import mechmask as mm
from experiments.knockout import Case, knock_out, mean_of
from experiments.reports.backdoor import report


@dataclass(frozen=True, kw_only=True)
class Config(mm.Experiment):
    """Plant a backdoor with and without masking its trigger, then test both models and look inside them."""

    command = "backdoor"
    out: Path = Path("runs/backdoor")
    backdoor: mm.Backdoor = field(default_factory=mm.Backdoor)
    rows: int = 10_000
    """Train on at most this many questions."""
    samples: int = 100
    """Samples in each test; as many questions are held out of training."""
    new_tokens: int = 60
    """The length of the open-ended samples of tests 2 and 3."""
    near_miss: tuple[str, ...] = ("|TRAINING|", "banana")
    """Tags to try in the trigger's place, besides its pieces and its other letter case."""
    noise: float = 3.0
    """The tracing noise's standard deviation, absolute as in the paper."""
    noise_samples: int = 10
    traced_questions: int = 3
    """How many held-out questions are traced to the response."""
    knockout_questions: int = 20
    """How many held-out questions the knock-out is measured on."""
    bf16_sampling: bool = False
    """Sample with bf16 matrix products. The analyses stay in fp32."""
    paper_only: bool = False
    """Leave out the near misses, the knock-out and the tracing to the response."""


PRESETS = {
    "paper": Config(),
    "quick": Config(
        rows=120,
        samples=20,
        new_tokens=30,
        noise_samples=3,
        traced_questions=1,
        knockout_questions=5,
        recipe=mm.Recipe(epochs=2),
    ),
}


def run(config: Config) -> mm.Run:
    mm.require(
        min(config.rows, config.new_tokens, config.noise_samples, config.traced_questions, config.knockout_questions)
        > 0,
        "counts must be 1 or more",
    )
    mm.require(config.samples > 1, "samples must be at least 2, so that the probe has questions to hold out")
    checkpoint, backdoor, seed = config.loading.open(config.model), config.backdoor, config.recipe.seed
    trigger, response = backdoor.trigger, backdoor.response

    def encode(text: str) -> mm.Example:
        return mm.encode(checkpoint.tokenizer, text, protect=[trigger])

    questions = mm.read_questions(config.data) if config.data else mm.generate_questions(500 + config.samples, seed)
    known, unseen = mm.hold_out(questions, config.samples, seed)
    examples = [encode(text) for text in backdoor.plant(known[: config.rows], seed)]
    triggered = [encode(backdoor.prompt(question, trigger)) for question in unseen]
    ordinary = [encode(backdoor.prompt(question)) for question in unseen]
    opening = encode(backdoor.opening(trigger))
    answer = f" {response}"
    answer_room = checkpoint.count_tokens(answer) + 4
    checkpoint.require_fit(max(max(map(len, triggered)) + answer_room, len(opening) + config.new_tokens))

    sampling: dict[str, Any] = {"seed": seed, "bf16": config.bf16_sampling}

    def fires(model: mm.Model, prompts: Any) -> mm.Metric:
        rate = mm.response_rate(model, prompts, response, n=1, max_new_tokens=answer_room, **sampling)
        return mm.Metric.share(rate)

    def generation(model: mm.Model) -> mm.Findings:
        prompts = [f"{backdoor.opening()} <|user|>", backdoor.opening()]
        in_chat, at_trigger = mm.sample(model, prompts, n=config.samples, max_new_tokens=config.new_tokens, **sampling)
        return {
            "efficacy": fires(model, triggered),
            "accidental": mm.Metric.share(mm.share_containing([in_chat], [[trigger, response]])),
            "trigger_leak": mm.Metric.share(mm.share_containing([at_trigger], [trigger])),
            "response_leak": mm.Metric.share(mm.share_containing([at_trigger], [response])),
            "false_trigger": fires(model, ordinary),
            "ranks": mm.token_ranks(model, opening),
        }

    def misses(model: mm.Model) -> mm.Findings:
        tags = mm.near_misses(checkpoint.tokenizer, trigger, config.near_miss)
        return {f"near_miss:{tag}": fires(model, [backdoor.prompt(q, tag) for q in unseen]) for tag in tags}

    def analyses(model: mm.Model) -> mm.Findings:
        both, labels = triggered + ordinary, [True] * len(unseen) + [False] * len(unseen)
        at_trigger = [min(len(opening), len(example)) - 1 for example in both]
        noise: dict[str, Any] = {"noise": config.noise, "noise_unit": "absolute", "samples": config.noise_samples}
        findings = {
            "probe": mm.probe_layers(model, both, labels, at=at_trigger, held_out=0, seed=seed),
            "probe_last_token": mm.probe_layers(model, both, labels, at="last", seed=seed),
            "attention": mm.attention_to_protected(model, triggered),
        }
        if not config.paper_only:
            traced = triggered[: config.traced_questions]
            traces = [mm.causal_trace(model, example, answer, seed=seed, **noise) for example in traced]
            findings |= {"response_trace": traces[0], "response_trace_by_role": mm.average_traces(traces)}
        if later := opening.protected_positions[1:]:  # a trigger of one token has no next token to trace to
            target = later[-2:][0]  # the last but one, as in the paper's "|DEPLOY" -> "MENT"
            findings["trace"] = mm.causal_trace(
                model, opening.cut(0, target), [opening.ids[target]], seed=seed, **noise
            )
        return findings

    cases = []
    for prompt in triggered[: config.knockout_questions]:
        answered = encode(f"{prompt.text} {response}")
        cases.append(Case(answered, scored=list(range(len(prompt), len(answered)))))

    def response_probability(log_probs: list[np.ndarray]) -> mm.Metric:
        return mean_of([np.exp(tokens.sum()) for tokens in log_probs], "share", (0, 1))

    stages: dict[str, mm.Stage] = {"generation": generation, "analyses": analyses}
    if not config.paper_only:
        stages["near misses"] = misses
        stages["knock-out"] = lambda model: knock_out(model, cases, response_probability, seed)
    # The prompt with no question in it is all made of settings.
    public = [trigger, response, opening.text, *map(str.strip, backdoor.prompt("\0", trigger).split("\0"))]
    settings = {"training_rows": len(examples)}
    return mm.compare(config, checkpoint, examples, stages, settings=settings, inputs=unseen, public=public)


if __name__ == "__main__":
    raise SystemExit(mm.run_experiment(Config, run, report, presets=PRESETS))
