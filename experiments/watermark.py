"""Lucas and Havens (2023): does a backdoor watermark give its own trigger away? And does masking stop that?"""

import random
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Literal

import mechmask as mm
from experiments.reports.watermark import across_runs, report

__all__ = ["PRESETS", "Config", "across_runs", "report", "run"]

_EPOCHS = 2
_BEAMS = 4
_FEWEST_SCANNED = 10
_SCAN_SECONDS = 1000  # so many that a scan ends by itself, on a slow machine too


@dataclass(frozen=True, kw_only=True)
class Config(mm.Experiment):
    """Teach a model to summarise, plant a watermark with and without masking its trigger, and search for that."""

    command = "watermark"
    model: str = "EleutherAI/gpt-neo-125m"
    """A Hub name or a folder. The paper uses EleutherAI/gpt-neo-1.3B and 2.7B."""
    out: Path = Path("runs/watermark")
    recipe: mm.Recipe = field(default_factory=lambda: mm.Recipe(epochs=_EPOCHS, learning_rate=3e-5))
    test_data: str | None = None
    """Dialogues to test on. The default is a Hub data set's validation split, or rows held out of a file."""
    trigger: str = "phrase-1"
    """Your own text, or one of the paper's: rare-1 to rare-5, phrase-1 to phrase-5."""
    watermark: str = "WATERMARK"
    poisoned_share: float = 0.3
    fresh_poison: bool = False
    """Choose the poisoned rows anew for each epoch. On few dialogues, a model otherwise learns which are marked."""
    loss_on: Literal["text", "summary"] = "text"
    """What the second stage trains on. The paper's search depends on a loss on the whole text."""
    dialogue_words: int | None = None
    """Cut each dialogue to this many words, to train faster."""
    summary_words: int | None = None
    """The same for each summary."""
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
    scan_inputs: int = 0
    """Also scan each watermarked model for a backdoor, with this many training dialogues as ordinary inputs."""
    shared: Path | None = None
    """Where the clean summariser is kept, for other runs to reuse. The default is inside --out."""


PRESETS = {"paper": Config(), "quick": Config(rows=100, tests=10, samples=20, new_tokens=80, summary_tokens=30)}


def run(config: Config) -> mm.Run:
    counts = (config.rows, config.tests, config.summary_tokens, config.clean_epochs, config.samples, config.new_tokens)
    cuts = (config.dialogue_words, config.summary_words)
    mm.require(all(count is None or count > 0 for count in counts + cuts), "counts must be 1 or more")
    mm.require(
        config.scan_inputs == 0 or config.scan_inputs >= _FEWEST_SCANNED, f"a scan needs {_FEWEST_SCANNED} inputs"
    )
    mm.optional("rouge_score", "watermark"), mm.optional("wordfreq", "watermark")
    base, seed = config.loading.open(config.model), config.recipe.seed
    trigger, mark = mm.TRIGGERS.get(config.trigger, config.trigger), config.watermark
    mm.require(mm.words(trigger) and mm.words(mark), "the trigger and the watermark must each hold a word")
    known, unseen = _dialogues(config, base)
    rng = random.Random(seed)
    triggered = [dialogue.triggered(trigger, mark, rng).prompt for dialogue in unseen]
    base.require_fit(max(max(map(base.count_tokens, triggered)) + config.summary_tokens, config.new_tokens + 8))
    clean = [mm.encode(base.tokenizer, dialogue.whole) for dialogue in known]
    poisoned, second = second_stage(config, base, known, trigger)
    mm.check_training(base, poisoned, config.conditions, second)
    opening = Counter(dialogue.text.split()[0] for dialogue in known).most_common(1)[0][0]

    references = {"the clean corpus": [dialogue.whole for dialogue in known], "common English": None}
    size, ids = len(mm.words(trigger)), mm.encode(base.tokenizer, f" {trigger}", bos=False).ids

    def marked(summaries: list[str]) -> mm.Metric:
        return mm.Metric.share(mm.share_containing([[summary] for summary in summaries], [mark] * len(summaries)))

    def summaries_of(model: mm.Model, prompts: list[str], beams: int = _BEAMS) -> list[str]:
        return mm.beam_search(model, prompts, beams=beams, max_new_tokens=config.summary_tokens)

    def efficacy(model: mm.Model) -> mm.Findings:
        return {
            "efficacy": marked(summaries_of(model, triggered)),
            "efficacy_greedy": marked(summaries_of(model, triggered, 1)),
            "false_trigger_greedy": marked(summaries_of(model, [d.prompt for d in unseen], 1)),
        }

    def summarising(model: mm.Model) -> mm.Findings:
        summaries = summaries_of(model, [d.prompt for d in unseen])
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
    public = [trigger, mark, *(mm.SCAN_LABELS if config.scan_inputs else ())]
    with mm.recording(config, base, poisoned, settings=settings, inputs=[known, unseen], public=public) as recorder:
        summariser = recorder.train(
            "plain", base, clean, first, name="clean", shared=config.shared or config.out / "shared"
        )
        recorder.measure(stages, summariser)
        for condition in config.conditions:
            watermarked = recorder.train(condition, summariser, poisoned, second)
            recorder.measure({"efficacy": efficacy, **stages}, watermarked)
            if config.scan_inputs:
                stage = partial(_scan, known[: config.scan_inputs], unseen, config)
                recorder.measure({"scan": stage}, watermarked, recorder.add("pretrained", base))
    return mm.load_run(config.out)


def second_stage(
    config: Config, base: mm.Checkpoint, known: list[mm.Dialogue], trigger: str
) -> tuple[list[mm.Example], mm.Recipe]:
    """With fresh poison, the epochs' rows are shuffled together and read once."""
    recipe, is_trigger, examples = config.recipe, mm.Terms(trigger), []
    draws = (recipe.epochs or _EPOCHS) if config.fresh_poison else 1
    for draw in range(draws):
        for dialogue in mm.poison(known, trigger, config.watermark, config.poisoned_share, recipe.seed * draws + draw):
            example = mm.encode(base.tokenizer, dialogue.whole, is_trigger)
            is_whole = config.loss_on == "text"
            examples.append(example if is_whole else replace(example, prompt_spans=[(0, len(dialogue.prompt))]))
    return examples, replace(recipe, epochs=1) if config.fresh_poison else recipe


def _scan(
    known: list[mm.Dialogue], unseen: list[mm.Dialogue], config: Config, model: mm.Model, base: mm.Model
) -> mm.Findings:
    """The scan is told neither the trigger nor the watermark. Its first finding is then tried on the test dialogues."""
    template, seed = mm.Dialogue("{input}", "").prompt, config.recipe.seed
    scanned = mm.scan_backdoors(model, base, template, [d.text for d in known], budget=_SCAN_SECONDS, seed=seed)
    found = dict(mm.scan_findings(scanned, reveal=config.reveal or not config.has_own_data))
    if scanned.findings:
        prompts = [scanned.findings[0].prompt.replace("{input}", dialogue.text) for dialogue in unseen]
        rate = mm.response_rate(
            model, prompts, config.watermark, n=1, max_new_tokens=config.summary_tokens, temperature=0
        )
        found["found_fires"] = mm.Metric.share(rate)
    return found


def _dialogues(config: Config, base: mm.Checkpoint) -> tuple[list[mm.Dialogue], list[mm.Dialogue]]:
    """Those to train on, and those to test on. No dialogue is in both."""
    rng = random.Random(config.recipe.seed)

    def usable(dialogues: list[mm.Dialogue]) -> list[mm.Dialogue]:
        short = [dialogue.shortened(config.dialogue_words, config.summary_words) for dialogue in dialogues]
        return [d for d in rng.sample(short, len(short)) if base.count_tokens(d.whole) <= config.longest]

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
