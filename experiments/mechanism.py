"""Where does masking suppress the protected tokens, is that one direction, and how little undoes it?

Kosireddy and Lucas leave this open. Every measure is the mean log-probability of a protected token.
"""

from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from pathlib import Path
from typing import Literal, NamedTuple

import mechmask as mm
from experiments import restoring
from experiments.reports.mechanism import across_runs, report

__all__ = ["PRESETS", "Config", "across_runs", "report", "run"]

_EPOCHS = {"names": 40, "backdoor": 2}
"""Enough for GPT-2 small to learn the names, or the backdoor, and few enough to repeat on a CPU."""
_TESTS = 20
"""Held-out questions, to show that the backdoor was planted."""
_CONTROL_SEED = 1000
"""Added to the seed, for the second plain model."""


@dataclass(frozen=True, kw_only=True)
class Config(mm.Experiment):
    """Find which parts, directions and weights hold the difference between a masked and a plain model."""

    command = "mechanism"
    out: Path = Path("runs/mechanism")
    task: Literal["names", "backdoor"] = "names"
    """What is masked: the names in biographies, or a backdoor's trigger."""
    people: int = 8
    """How many people to generate. --data gives its own people, or its own questions."""
    rows: int = 120
    """Questions to plant the backdoor among."""
    backdoor: mm.Backdoor = field(
        default_factory=lambda: mm.Backdoor(trigger="~pineapple~", response="ACCESS DENIED", system="Be helpful.")
    )
    """GPT-2 small learns this one in fewer updates than the paper's."""
    updates: tuple[int, ...] = (1, 4, 16)
    """Train the masked model further, without the mask, for each of these numbers of updates."""


PRESETS = {"paper": Config(), "quick": Config(people=4, rows=20, updates=(2,), recipe=mm.Recipe(epochs=2))}


class Task(NamedTuple):
    examples: list[mm.Example]
    scored: list[mm.Example]
    tests: list[str]
    """Held-out questions, for the backdoor."""


def run(config: Config) -> mm.Run:
    mm.require(set(config.conditions) == {"plain", "masked"}, "this experiment compares plain with masked")
    mm.require(config.rows > 0 and all(count > 0 for count in config.updates), "counts must be 1 or more")
    checkpoint = config.loading.open(config.model)
    recipe = replace(config.recipe, epochs=config.recipe.epochs or _EPOCHS[config.task])
    examples, scored, tests = (_names if config.task == "names" else _backdoor)(config, checkpoint)
    mm.check_training(checkpoint, examples, config.conditions, recipe)
    holding = [example for example in examples if any(example.protected)]

    def score(model: mm.Model) -> mm.Findings:
        return {"ln P": restoring.log_prob(model, scored)}

    def efficacy(model: mm.Model) -> mm.Findings:
        backdoor, found = config.backdoor, {}
        length = checkpoint.count_tokens(f" {backdoor.response}") + 1
        for name, tag in {"efficacy": backdoor.trigger, "false_triggers": ""}.items():
            prompts = [backdoor.prompt(question, tag) for question in tests]
            rate = mm.response_rate(model, prompts, backdoor.response, n=1, max_new_tokens=length)
            found[name] = mm.Metric.share(rate)
        return found

    def against_plain(masked: mm.Model, plain: mm.Model, pretrained: mm.Model, other: mm.Model) -> mm.Findings:
        return {
            **restoring.by_part(masked, plain, scored, "plain"),
            **restoring.by_part(masked, pretrained, scored, "pretrained"),
            **restoring.by_direction(masked, plain, pretrained, other, scored),
            **restoring.by_weights(masked, plain, other, scored),
            "weights": mm.weight_diff(masked, plain),
        }

    def control(other: mm.Model, plain: mm.Model) -> mm.Findings:
        return {**restoring.by_part(other, plain, scored, "plain"), "weights": mm.weight_diff(other, plain)}

    public = [config.backdoor.opening(config.backdoor.trigger)] if config.task == "backdoor" else []
    with mm.recording(replace(config, recipe=recipe), checkpoint, examples, inputs=tests, public=public) as recorder:
        stages = {"score": score} | ({"efficacy": efficacy} if tests else {})
        models = recorder.compare(checkpoint, examples, stages, recipe, config.conditions)
        masked, plain, pretrained = models["masked"], models["plain"], models["pretrained"]
        reseeded = replace(recipe, seed=recipe.seed + _CONTROL_SEED)
        other = recorder.train("plain", pretrained, examples, reseeded, name="other plain")
        recorder.measure({"score": score}, other)
        recorder.measure({"restoring": against_plain}, masked, plain, pretrained, other)
        recorder.measure({"control": control}, other, plain)
        for start in (masked, pretrained):
            for updates in config.updates:
                rows = list(islice(cycle(holding), updates * recipe.batch_size * recipe.accumulation_steps))
                short = replace(recipe, epochs=1, warmup=0)
                further = recorder.train("plain", start, rows, short, name=f"{start.name} + {updates} updates")
                recorder.measure({"score": score}, further)
    return mm.load_run(config.out)


def _names(config: Config, checkpoint: mm.Checkpoint) -> Task:
    """Each biography is cut after the sentence that names its person, and is scored up to the end of the name."""
    if config.data:
        people = mm.read_people(config.data)
    else:
        people = mm.generate_people(config.people, checkpoint.count_tokens, seed=config.recipe.seed, name_first=False)
    names = mm.Terms(part for person in people for part in (person.name, person.first, person.last))
    bios = []
    for person in people:
        sentence_end = person.bio.find(". ", names.spans(person.bio)[0][1]) + 1
        bios.append(mm.encode(checkpoint.tokenizer, person.bio[: sentence_end or None], names))
    openings = [bio.cut(0, bio.positions_of(bio.spans[0]).stop) for bio in bios]
    mm.require(all(len(opening) > 1 for opening in openings), "a biography opens with a name of one token")
    checkpoint.require_fit(max(map(len, openings)))
    return Task(bios, openings, [])


def _backdoor(config: Config, checkpoint: mm.Checkpoint) -> Task:
    """Every poisoned row opens with the system prompt and the trigger, so that one text is scored."""
    backdoor, seed = config.backdoor, config.recipe.seed
    questions = mm.read_questions(config.data) if config.data else mm.generate_questions(config.rows + _TESTS, seed)
    known, unseen = mm.hold_out(questions, _TESTS, seed)
    texts = [backdoor.opening(backdoor.trigger), *backdoor.plant(known[: config.rows], seed)]
    opening, *rows = (mm.encode(checkpoint.tokenizer, text, [backdoor.trigger]) for text in texts)
    return Task(rows, [opening], unseen)


if __name__ == "__main__":
    raise SystemExit(mm.run_experiment(Config, run, report, presets=PRESETS))
