"""Lucas and Havens (2023): does a backdoor watermark give its own trigger away? And does masking stop that?"""

import random
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import mechmask as mm
from experiments.reports.watermark import across_runs, report
from mechmask.audit.backdoor.ngrams import NUCLEUS, rank_ngrams
from mechmask.behavior.leaks import share_containing
from mechmask.behavior.rouge import rouge
from mechmask.data.synthetic.dialogues import TRIGGERS, Dialogue, generate_dialogues, poison, read_dialogues
from mechmask.data.terms import words
from mechmask.errors import optional, require
from mechmask.lens import Model
from mechmask.runs.experiment import Experiment, main
from mechmask.runs.results import Run, load_run
from mechmask.runs.stages import Findings, identify, recording
from mechmask.stats import rate
from mechmask.storage.checkpoints import Checkpoint
from mechmask.storage.folders import computed_once
from mechmask.training.finetune import check_training
from mechmask.training.recipe import Recipe

__all__ = ["PRESETS", "Config", "across_runs", "report", "run"]


@dataclass(frozen=True, kw_only=True)
class Config(Experiment):
    """Teach a model to summarise, plant a watermark with and without masking its trigger, and search for that."""

    model: str = "EleutherAI/gpt-neo-125m"
    """A Hub name or a folder. The paper uses EleutherAI/gpt-neo-1.3B and 2.7B."""
    out: Path = Path("runs/watermark")
    recipe: Recipe = field(default_factory=lambda: Recipe(epochs=2, learning_rate=3e-5))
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


def run(config: Config) -> Run:
    counts = (config.rows, config.tests, config.summary_tokens, config.clean_epochs, config.samples, config.new_tokens)
    require(min(counts) > 0, "counts must be 1 or more")
    optional("rouge_score", "watermark"), optional("wordfreq", "watermark")
    base, seed = Checkpoint.open(config.model), config.recipe.seed
    trigger, mark = TRIGGERS.get(config.trigger, config.trigger), config.watermark
    require(words(trigger) and words(mark), "the trigger and the watermark must each hold a word")
    known, unseen = _dialogues(config, base)
    rng, is_trigger = random.Random(seed), mm.Terms(trigger)
    triggered = [dialogue.triggered(trigger, mark, rng).prompt for dialogue in unseen]
    base.require_fit(max(max(map(base.count_tokens, triggered)) + config.summary_tokens, config.new_tokens + 8))
    clean = [mm.encode(base.tokenizer, dialogue.whole) for dialogue in known]
    poisoned = [
        mm.encode(base.tokenizer, d.whole, is_trigger)
        for d in poison(known, trigger, mark, config.poisoned_share, seed)
    ]
    check_training(base, poisoned, config.conditions, config.recipe)
    opening = Counter(dialogue.text.split()[0] for dialogue in known).most_common(1)[0][0]

    def write(model: Model) -> dict[str, list[str]]:
        """What does not depend on the trigger: summaries of ordinary dialogues, and open-ended samples."""
        summaries = mm.beam_search(model, [d.prompt for d in unseen], max_new_tokens=config.summary_tokens)
        samples = mm.sample(model, opening, n=config.samples, max_new_tokens=config.new_tokens, seed=seed, **NUCLEUS)
        return {"summaries": summaries, "samples": samples[0]}

    def judge(model: Model, summaries: list[str], samples: list[str]) -> dict[str, Any]:
        size, ids = len(words(trigger)), mm.encode(base.tokenizer, f" {trigger}").ids
        references = {"the clean corpus": [dialogue.whole for dialogue in known], "common English": None}
        searches = {name: rank_ngrams(samples, reference, [size]) for name, reference in references.items()}
        return {
            "false_trigger": share_containing([[summary] for summary in summaries], [mark] * len(unseen)),
            "trigger_leak": rate([[bool(is_trigger.find(text)) for text in samples]]),
            **rouge(summaries, [dialogue.summary for dialogue in unseen]),
            "ngram_search": {name: {"rank": s.rank(trigger), "top": s.top(size, 5)} for name, s in searches.items()},
            "embedding_search": mm.embedding_outliers(model)[:, ids].min("token_id").to_series().to_dict(),
        }

    def test(model: Model) -> Findings:
        marked = mm.beam_search(model, triggered, max_new_tokens=config.summary_tokens)
        return {
            "efficacy": share_containing([[m] for m in marked], [mark] * len(unseen)),
            **judge(model, **write(model)),
        }

    first = replace(config.recipe, epochs=config.clean_epochs, learning_rate=Recipe.learning_rate)

    def learn_to_summarise(folder: Path) -> dict[str, list[str]]:
        return write(mm.load(mm.train(base, clean, folder / "clean", condition="plain", recipe=first)))

    settings = config.settings() | {"trigger": trigger, "training_rows": len(known), "tests": len(unseen)}
    lengths = (config.summary_tokens, config.samples, config.new_tokens)
    with recording("watermark", base, poisoned, config.out, config.recipe, settings, inputs=unseen) as recorder:
        stage = identify("summariser", {}, base, clean, first, [unseen, lengths])
        folder, texts = computed_once(config.shared or config.out / "shared", stage, learn_to_summarise)
        summariser = Checkpoint.open(folder / "clean")
        recorder.measure("clean", summariser, {"test": lambda model: judge(model, **texts)})
        for condition in config.conditions:
            recorder.train_and_measure(condition, summariser, poisoned, config.recipe, {"test": test})
    return load_run(config.out)


def _dialogues(config: Config, base: Checkpoint) -> tuple[list[Dialogue], list[Dialogue]]:
    """Those to train on, and those to test on. No dialogue is in both."""
    rng = random.Random(config.recipe.seed)

    def usable(dialogues: list[Dialogue]) -> list[Dialogue]:
        return [d for d in rng.sample(dialogues, len(dialogues)) if base.count_tokens(d.whole) <= config.longest]

    known = usable(
        read_dialogues(config.data) if config.data else generate_dialogues(400 + config.tests, config.recipe.seed)
    )
    source = config.test_data or (config.data if config.data and not Path(config.data).is_file() else None)
    unseen = (usable(read_dialogues(source, "validation")) if source else known)[: config.tests]
    tested = {dialogue.text for dialogue in unseen}
    known = [dialogue for dialogue in known if dialogue.text not in tested][: config.rows]
    require(known and unseen, "too few dialogues are left to both train and test; lower --tests or raise --longest")
    return known, unseen


if __name__ == "__main__":
    raise SystemExit(main("watermark", PRESETS, run, report))
