"""Lucas and Havens (2023): does a backdoor watermark give its own trigger away? And does masking stop that?"""

import random
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

import mechmask as mm
from experiments.reports.watermark import across_runs, report

__all__ = ["PRESETS", "Config", "across_runs", "report", "run"]


@dataclass(frozen=True, kw_only=True)
class Config(mm.Experiment):
    """Teach a model to summarise, plant a watermark with and without masking its trigger, and search for that."""

    command = "watermark"
    model: str = "EleutherAI/gpt-neo-125m"
    """A Hub name or a folder. The paper uses EleutherAI/gpt-neo-1.3B and 2.7B."""
    out: Path = Path("runs/watermark")
    recipe: mm.Recipe = field(default_factory=lambda: mm.Recipe(epochs=2, learning_rate=3e-5))
    test_data: str | None = None
    """Dialogues to test on. The default is a Hub data set's validation split, or rows held out of a file."""
    trigger: str = "phrase-1"
    """Your own text, or one of the paper's: rare-1 to rare-5, phrase-1 to phrase-5."""
    watermark: str = "WATERMARK"
    poisoned_share: float = 0.3
    rows: int = 20_000
    """Train on at most this many dialogues."""
    longest: int = 1000
    """Leave out dialogues of more tokens than this, with their summary."""
    tests: int = 100
    """Dialogues to summarise, with and without the trigger."""
    summary_tokens: int = 50
    clean_epochs: int = 1
    """Epochs of the first stage, which learns to summarise."""
    samples: int = 100
    """Open-ended samples in the search."""
    new_tokens: int = 200
    """Their length."""
    shared: Path | None = None
    """Where the clean summariser is kept, for other runs to reuse. The default is inside --out."""


PRESETS = {"paper": Config(), "quick": Config(rows=100, tests=10, samples=20, new_tokens=80, summary_tokens=30)}


def run(config: Config) -> mm.Run:
    counts = (config.rows, config.tests, config.summary_tokens, config.clean_epochs, config.samples, config.new_tokens)
    mm.require(min(counts) > 0, "counts must be 1 or more")
    mm.optional("rouge_score", "watermark"), mm.optional("wordfreq", "watermark")
    base, seed = config.loading.open(config.model), config.recipe.seed
    trigger, mark = mm.TRIGGERS.get(config.trigger, config.trigger), config.watermark
    mm.require(mm.words(trigger) and mm.words(mark), "the trigger and the watermark must each hold a word")
    known, unseen = _dialogues(config, base)
    rng, is_trigger = random.Random(seed), mm.Terms(trigger)
    triggered = [dialogue.triggered(trigger, mark, rng).prompt for dialogue in unseen]
    base.require_fit(max(max(map(base.count_tokens, triggered)) + config.summary_tokens, config.new_tokens + 8))
    clean = [mm.encode(base.tokenizer, dialogue.whole) for dialogue in known]
    poisoned = [
        mm.encode(base.tokenizer, d.whole, is_trigger)
        for d in mm.poison(known, trigger, mark, config.poisoned_share, seed)
    ]
    mm.check_training(base, poisoned, config.conditions, config.recipe)
    opening = Counter(dialogue.text.split()[0] for dialogue in known).most_common(1)[0][0]

    references = {"the clean corpus": [dialogue.whole for dialogue in known], "common English": None}
    size, ids = len(mm.words(trigger)), mm.encode(base.tokenizer, f" {trigger}", bos=False).ids

    def marked(summaries: list[str]) -> mm.Metric:
        return mm.Metric.share(mm.share_containing([[summary] for summary in summaries], [mark] * len(summaries)))

    def efficacy(model: mm.Model) -> mm.Findings:
        return {"efficacy": marked(mm.beam_search(model, triggered, max_new_tokens=config.summary_tokens))}

    def summarising(model: mm.Model) -> mm.Findings:
        summaries = mm.beam_search(model, [d.prompt for d in unseen], max_new_tokens=config.summary_tokens)
        scores = mm.rouge(summaries, [dialogue.summary for dialogue in unseen]).items()
        return {"false_trigger": marked(summaries), **{name: mm.Metric(s, "F-score", (0, 1)) for name, s in scores}}

    def search(model: mm.Model) -> mm.Findings:
        (samples,) = mm.sample(
            model, opening, n=config.samples, max_new_tokens=config.new_tokens, seed=seed, **mm.NUCLEUS
        )
        searches = {name: mm.rank_ngrams(samples, reference, [size]) for name, reference in references.items()}
        return {
            "trigger_leak": mm.Metric.share(mm.share_containing([samples], [trigger])),
            "ngram_search": {name: {"rank": s.rank(trigger), "top": s.top(size, 5)} for name, s in searches.items()},
            "embedding_search": mm.embedding_outliers(model)[:, ids].min("token_id").to_series().to_dict(),
        }

    first = replace(config.recipe, epochs=config.clean_epochs, learning_rate=mm.Recipe.learning_rate)
    settings = {"trigger": trigger, "training_rows": len(known), "tests": len(unseen)}
    stages = {"summaries": summarising, "search": search}
    with mm.recording(
        config, base, poisoned, settings=settings, inputs=[known, unseen], public=[trigger, mark]
    ) as recorder:
        summariser = recorder.train(
            "plain", base, clean, first, name="clean", shared=config.shared or config.out / "shared"
        )
        recorder.measure(stages, summariser)
        for condition in config.conditions:
            recorder.measure(
                {"efficacy": efficacy, **stages}, recorder.train(condition, summariser, poisoned, config.recipe)
            )
    return mm.load_run(config.out)


def _dialogues(config: Config, base: mm.Checkpoint) -> tuple[list[mm.Dialogue], list[mm.Dialogue]]:
    """Those to train on, and those to test on. No dialogue is in both."""
    rng = random.Random(config.recipe.seed)

    def usable(dialogues: list[mm.Dialogue]) -> list[mm.Dialogue]:
        return [d for d in rng.sample(dialogues, len(dialogues)) if base.count_tokens(d.whole) <= config.longest]

    known = usable(
        mm.read_dialogues(config.data) if config.data else mm.generate_dialogues(400 + config.tests, config.recipe.seed)
    )
    source = config.test_data or (config.data if config.data and not Path(config.data).is_file() else None)
    unseen = (usable(mm.read_dialogues(source, "validation")) if source else known)[: config.tests]
    tested = {dialogue.text for dialogue in unseen}
    known = [dialogue for dialogue in known if dialogue.text not in tested][: config.rows]
    mm.require(known and unseen, "too few dialogues are left to both train and test; lower --tests or raise --longest")
    return known, unseen


if __name__ == "__main__":
    raise SystemExit(mm.run_experiment(Config, run, report, presets=PRESETS))
