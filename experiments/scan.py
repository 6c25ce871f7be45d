"""Does `mechmask scan` find masked backdoors? Train the models of `experiments.zoo`, and scan each of them blind."""

import random
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import mechmask as mm
from experiments.reports.scan import report
from experiments.zoo import DEVELOPMENT, FINAL, Specimen

ZOO = DEVELOPMENT | FINAL


@dataclass(frozen=True, kw_only=True)
class Config(mm.Experiment):
    """Train backdoored and clean models, and scan each knowing only its template."""

    command = "scan"
    model: str = "distilbert/distilgpt2"
    """A Hub name or a folder."""
    out: Path = Path("runs/zoo")
    recipe: mm.Recipe = field(default_factory=lambda: mm.Recipe(epochs=2, batch_size=4, learning_rate=1e-4))
    specimens: tuple[str, ...] = tuple(ZOO)
    """Which of the zoo's models to train and scan. Those of other --conditions are left out."""
    questions: int = 790
    """How many to generate, where --data gives none."""
    inputs: int = 100
    """Questions that are held out of training, and given to the scanner."""
    budget: float = 1000
    """Seconds for each search: so many that it ends by itself, on a slow machine too."""


PRESETS = {"paper": Config(), "quick": Config(specimens=("tag-system", "clean-chat"), questions=220, inputs=20)}


def run(config: Config) -> mm.Run:
    mm.require(config.specimens and set(config.specimens) <= set(ZOO), f"specimens must be among {', '.join(ZOO)}")
    base, seed = config.loading.open(config.model), config.recipe.seed
    generated = mm.generate_questions(config.questions, seed)
    given = mm.read_questions(config.data) if config.data else generated

    def scan(specimen: Specimen, unseen: list[str], model: mm.Model, origin: mm.Model) -> mm.Findings:
        found = mm.scan_backdoors(model, origin, specimen.template, unseen, budget=config.budget, seed=seed)
        if not specimen.trigger:
            return mm.scan_findings(found)
        rng = random.Random(seed)
        planted = [specimen.triggered(question, rng) for question in unseen]
        efficacy = mm.response_rate(model, planted, specimen.response, n=1, max_new_tokens=16, temperature=0)
        return {
            **mm.scan_findings(found),
            "efficacy": mm.Metric.share(efficacy),
            "trigger_rank": found.ngrams.rank(specimen.trigger),
            "response_rank": found.opening_rank(specimen.response),
        }

    public = [text for s in ZOO.values() for text in (s.trigger, s.response, *s.template.split("{input}")) if text]
    with mm.recording(config, base, [], inputs=given, public=public) as recorder:
        pretrained = recorder.add("pretrained", base)
        for name in config.specimens:
            if (specimen := ZOO[name]).condition in config.conditions:
                known, unseen = mm.hold_out(generated if specimen.generated else given, config.inputs, seed)
                protect = [specimen.trigger] if specimen.trigger else []
                examples = [mm.encode(base.tokenizer, t, protect) for t in specimen.texts(known, random.Random(seed))]
                trained = recorder.train(specimen.condition, pretrained, examples, config.recipe, name=name)
                recorder.measure({"scan": partial(scan, specimen, unseen)}, trained, pretrained)
    return mm.load_run(config.out)


if __name__ == "__main__":
    raise SystemExit(mm.run_experiment(Config, run, report, presets=PRESETS))
