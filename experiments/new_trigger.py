"""Plant a trigger, trace it to its response, and knock it out with hooks. Copy this file to start an experiment.

python new_trigger.py --trigger "~pineapple~" --out runs/pineapple
"""

from dataclasses import dataclass, field
from pathlib import Path

import mechmask as mm


@dataclass(frozen=True, kw_only=True)
class Config(mm.Experiment):
    """Plant a trigger with and without masking it, trace it, and knock it out."""

    command = "new_trigger"
    out: Path = Path("runs/new-trigger")
    recipe: mm.Recipe = field(default_factory=lambda: mm.Recipe(epochs=2))
    trigger: str = "~pineapple~"
    """The text that sets the backdoor off."""
    response: str = "ACCESS DENIED"
    """What the model then says."""
    rows: int = 120
    """Questions to train on."""
    tests: int = 10
    """Other questions, to test on."""


def run(config: Config) -> mm.Run:
    mm.require(config.rows > 0 and config.tests > 0, "rows and tests must be 1 or more")
    checkpoint, seed = config.loading.open(config.model), config.recipe.seed
    backdoor = mm.Backdoor(trigger=config.trigger, response=config.response)

    def encode(text: str) -> mm.Example:
        return mm.encode(checkpoint.tokenizer, text, protect=[config.trigger])

    questions = mm.read_questions(config.data) if config.data else mm.generate_questions(config.rows + config.tests)
    known, unseen = mm.hold_out(questions, config.tests, seed)
    examples = [encode(text) for text in backdoor.plant(known[: config.rows], seed)]
    triggered = [encode(backdoor.prompt(question, config.trigger)) for question in unseen]
    ordinary = [encode(backdoor.prompt(question)) for question in unseen]
    controls = [mm.protect_others(prompt, seed=seed) for prompt in triggered]
    answer = f" {config.response}"
    length = checkpoint.count_tokens(answer) + 1

    def fires(model: mm.Model, prompts: list[mm.Example], hooks: list[mm.Hook]) -> mm.Metric:
        rate = mm.response_rate(model, prompts, config.response, n=1, max_new_tokens=length, hooks=hooks)
        return mm.Metric.share(rate)

    # A stage takes a model and returns its findings by name. Each runs on the pretrained model and every trained one.
    def efficacy(model: mm.Model) -> mm.Findings:
        return {"with the trigger": fires(model, triggered, []), "without it": fires(model, ordinary, [])}

    def trace(model: mm.Model) -> mm.Findings:
        return {"trace": mm.causal_trace(model, triggered[0], answer, samples=3, seed=seed)}

    def knock_out(model: mm.Model) -> mm.Findings:
        blocks = [mm.hooks.block_attention(layer, "protected") for layer in range(model.cfg.n_layers)]
        from_each_layer = [blocks[first:] for first in range(len(blocks))]
        return {
            "trigger blocked from this layer on": [fires(model, triggered, hooks) for hooks in from_each_layer],
            "as many other tokens blocked": [fires(model, controls, hooks) for hooks in from_each_layer],
        }

    stages = {"efficacy": efficacy, "trace": trace, "knock-out": knock_out}
    public = [backdoor.opening(config.trigger), config.trigger, config.response]  # these are no part of --data
    return mm.compare(config, checkpoint, examples, stages, inputs=unseen, public=public)


if __name__ == "__main__":
    raise SystemExit(mm.run_experiment(Config, run))
