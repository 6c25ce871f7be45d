"""Training several conditions and measuring each, in stages that a stopped run does not repeat."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from mechmask import cpu, lens
from mechmask.analysis import Result
from mechmask.data.encoding import Example
from mechmask.errors import require
from mechmask.runs import results
from mechmask.stats import Estimate
from mechmask.storage.checkpoints import Checkpoint, pick_device
from mechmask.storage.files import read_json, write_json
from mechmask.storage.folders import STATE, claim, digest
from mechmask.terminal.progress import console
from mechmask.training.finetune import check_training, fingerprint, result_settings, train, training_record
from mechmask.training.recipe import Condition, Recipe
from mechmask.training.trainer import processes

Findings = Mapping[str, Any]
"""By name: an `Estimate` becomes a metric, a `Result` an array, and any other JSON value a detail."""

Stage = Callable[[lens.Model], Findings]

LIBRARIES = ("mechmask", "torch", "transformers", "transformer-lens")


def compare(
    command: str,
    checkpoint: Checkpoint,
    examples: Sequence[Example],
    stages: Mapping[str, Stage],
    *,
    out: Path,
    recipe: Recipe,
    settings: dict[str, Any],
    inputs: Any = None,
    conditions: Sequence[Condition] = ("plain", "masked"),
    redact: bool = False,
    terms: Sequence[str] = (),
) -> results.Run:
    """Train each condition on `examples`, and run each stage on those models and on the pretrained one.

    `settings` are published in `results.json`. They, and any further `inputs` to the stages, tell this run from
    others. With `redact`, arrays hold placeholders for protected text, and the audited `terms` are not published.
    """
    check_training(checkpoint, examples, conditions, recipe)
    with recording(
        command, checkpoint, examples, out, recipe, settings, inputs=inputs, redact=redact, terms=terms
    ) as recorder:
        recorder.measure("pretrained", checkpoint, stages)
        for condition in conditions:
            recorder.train_and_measure(condition, checkpoint, examples, recipe, stages)
    return results.load_run(out)


def identify(
    command: str,
    settings: dict[str, Any],
    checkpoint: Checkpoint,
    examples: Sequence[Example],
    recipe: Recipe | None,
    inputs: Any = None,
) -> dict[str, Any]:
    """Everything that a run's results depend on."""
    data = digest([[(e.ids, e.protected_positions, e.prompt_spans) for e in examples], inputs])
    return (
        settings
        | (result_settings(recipe) if recipe else {})
        | {"command": command, "model": fingerprint(checkpoint), "data or mask": data}
    )


def _training(folder: Path, model: lens.Model) -> Findings:
    return {"training": {key: value for key, value in training_record(folder).items() if key != "recipe"}}


class Recorder:
    """Runs stages, or reads back those that had finished."""

    def __init__(self, out: Path, redact: bool) -> None:
        self.out, self.redact = out, redact
        self.found: dict[str, list[dict[str, Any]]] = {}
        self.extras: dict[str, Any] = {}
        """Further keys for the top of `results.json`."""

    def train_and_measure(
        self,
        condition: Condition,
        start: Checkpoint,
        examples: Sequence[Example],
        recipe: Recipe,
        stages: Mapping[str, Stage],
        name: str | None = None,
    ) -> None:
        """The model is known by its condition, unless it is given a `name`."""
        name = name or condition
        folder = self.out / name
        stages = {"training": partial(_training, folder), **stages}
        if not all(self._stored(name, stage) for stage in stages):  # a finished checkpoint may have been deleted
            console.print(f"{name}: training")
            train(start, examples, folder, condition=condition, recipe=recipe)
        self.measure(name, folder, stages, start)

    def measure(
        self, condition: str, model: Checkpoint | Path, stages: Mapping[str, Stage], origin: Checkpoint | None = None
    ) -> None:
        """The model is loaded only if a stage still needs it. A folder trusts remote code if its `origin` did."""
        name = model.name if isinstance(model, Checkpoint) else model
        trusted = getattr(origin or model, "trust_remote_code", False)
        loaded = cache(partial(lens.load, name, trust_remote_code=trusted))
        for stage, measure in stages.items():
            if not self._stored(condition, stage):
                console.print(f"{condition}: {'loading' if stage == 'training' else stage}")
                loaded().cfg.model_name = condition  # arrays record this, and a path could hold a protected name
                self._store(condition, stage, measure(loaded()))
            self.found.setdefault(condition, []).append(read_json(self._path(condition, stage)))
        loaded.cache_clear()
        cpu.release_memory()

    def _path(self, condition: str, stage: str) -> Path:
        return self.out / STATE / "stages" / condition / f"{stage}.json"

    def _stored(self, condition: str, stage: str) -> bool:
        if not self._path(condition, stage).exists():
            return False
        stored = read_json(self._path(condition, stage))
        arrays = [results.array_path(self.out, condition, name) for name in stored["arrays"]]
        return all(path.exists() for path in arrays) and (stored["redacted"] == self.redact or not arrays)

    def _store(self, condition: str, stage: str, findings: Findings) -> None:
        self._path(condition, stage).unlink(missing_ok=True)
        stored: dict[str, Any] = {"redacted": self.redact, "metrics": {}, "arrays": [], "details": {}}
        for name, finding in findings.items():
            if isinstance(finding, Result):
                (finding.redacted() if self.redact else finding).save(results.array_path(self.out, condition, name))
                stored["arrays"].append(name)
            elif isinstance(finding, Estimate):
                stored["metrics"][name] = asdict(finding)
            else:
                stored["details"][name] = finding
        write_json(self._path(condition, stage), stored)


@contextmanager
def recording(
    command: str,
    checkpoint: Checkpoint,
    examples: Sequence[Example],
    out: Path,
    recipe: Recipe | None,
    settings: dict[str, Any],
    *,
    inputs: Any = None,
    redact: bool = False,
    terms: Sequence[str] = (),
) -> Iterator[Recorder]:
    """Claim `out`, and write `results.json` once the block has measured everything."""
    require(processes() == 1, f"{command} runs in one process; for several GPUs, launch mechmask train")
    lens.require_supported(checkpoint)
    with claim(out, identify(command, settings, checkpoint, examples, recipe, inputs)):
        recorder = Recorder(out, redact)
        yield recorder
        found = recorder.found.items()
        document = {
            "format": results.FORMAT,
            "command": command,
            "settings": settings | ({"recipe": asdict(recipe)} if recipe else {}),
            "redacted": redact,
            "versions": {library: version(library) for library in LIBRARIES},
            "device": pick_device().type,
            "metrics": [
                {"model": settings["model"], "condition": condition, "metric": name, **estimate}
                for condition, stages in found
                for stage in stages
                for name, estimate in stage["metrics"].items()
            ],
            "arrays": {condition: [name for s in stages for name in s["arrays"]] for condition, stages in found},
            "details": {
                condition: {k: v for s in stages for k, v in s["details"].items()} for condition, stages in found
            },
        }
        write_json(out / results.FILE, document | recorder.extras | ({"terms": terms} if terms and not redact else {}))
