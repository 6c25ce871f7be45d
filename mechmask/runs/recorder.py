"""Training models and measuring them, in stages that a resumed run does not repeat."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from mechmask import cpu, lens
from mechmask.audit.privacy.verdict import JUDGEMENT, verdicts
from mechmask.data.encoding import Example
from mechmask.errors import InputError, require
from mechmask.runs import results
from mechmask.runs.findings import TRAINING, Findings, Store, require_file_name
from mechmask.runs.fingerprints import fingerprint, versions
from mechmask.runs.redaction import Redaction
from mechmask.runs.results import PUBLISHED
from mechmask.storage.checkpoints import CONFIGS, Checkpoint, is_checkpoint
from mechmask.storage.files import read_json, write_json
from mechmask.storage.folders import STATE, claim, holds_any, numbered
from mechmask.storage.loading import Loading
from mechmask.storage.shapes import NUMBER
from mechmask.storage.signing import NO_KEY, Signer, digest, signing_with
from mechmask.terminal.progress import console
from mechmask.training import finetune
from mechmask.training.recipe import Condition, Recipe
from mechmask.training.trainer import processes

Stage = Callable[..., Findings]
"""It is called with each model that `Recorder.measure` was given: in `compare`, with one."""

_KINDS = ("metrics", "curves", "arrays", "details")
"""The kinds of finding."""
_FINISHED = (results.FILE, *(f"*/{name}" for name in CONFIGS), f"{STATE}/stages/*/{TRAINING}.json")
"""A measured baseline alone does not bind a folder to its settings: a trained model or a result does."""


@dataclass(frozen=True)
class Subject:
    """A model in a run. Its weights are loaded, or trained again after a deletion, only if a stage has to run."""

    name: str
    identity: Any
    checkpoint: Callable[[], Checkpoint]

    def fingerprint_parts(self) -> Any:
        return self.identity

    def load(self) -> lens.Model:
        model = lens.load(self.checkpoint())
        model.cfg.model_name = self.name  # arrays record this, and a path could hold a protected name
        return model


class Recorder:
    """Runs stages, or reads back those that had finished. `mm.recording` makes one."""

    def __init__(self, store: Store, signer: Signer, loading: Loading) -> None:
        self.out, self._store, self._signer = store.out, store, signer
        self._loading = loading
        self.found: dict[str, dict[str, dict[str, Any]]] = {}
        """What is stored of each stage, by the model's name and then the stage's."""
        self.extras: dict[str, Any] = {}
        """Further keys for the top of `results.json`. They are written as they are."""

    def add(self, name: str, checkpoint: Checkpoint) -> Subject:
        """A model that exists already, such as the pretrained one."""
        require_file_name(name, "a model")
        return Subject(name, finetune.fingerprint(checkpoint), lambda: replace(checkpoint, loading=self._loading))

    def train(
        self,
        condition: Condition,
        start: Checkpoint | Subject,
        examples: Sequence[Example],
        recipe: Recipe,
        *,
        name: str | None = None,
        shared: Path | None = None,
    ) -> Subject:
        """Fine-tune `start`. The model and its folder are called after the condition, unless given a `name`.

        With `shared`, it is kept under that folder instead, where every run that wants the same model finds it.
        """
        name, origin = name or condition, start if isinstance(start, Subject) else self.add("start", start)
        require_file_name(name, "a model")
        settings = finetune.result_settings(recipe) | {"dtype": self._loading.dtype}
        identity = [origin.identity, condition, _examples_digest(examples), settings]

        def trained() -> Checkpoint:
            folder, base = numbered(shared, [identity])[0] if shared else self.out / name, origin.checkpoint()
            # Where runs share a model, the first to arrive trains it while the others wait.
            with FileLock(folder.with_suffix(".lock")) if shared else nullcontext():
                if not is_checkpoint(folder):
                    console.print(f"{name}: training")
                with self._advising_on_the_folder():
                    finetune.check_training(base, examples, [condition], recipe)
                    finetune.fine_tune(base, examples, folder, condition=condition, recipe=recipe)
            return self._loading.open(folder)

        def record() -> Findings:
            stored = read_json(Path(trained().name) / finetune.RECORD, {"loss_by_epoch": [NUMBER]})
            return {TRAINING: {key: value for key, value in stored.items() if key not in ("recipe", "base")}}

        if shared is None:
            self._run(name, TRAINING, identity, record)
        return Subject(name, identity, trained)

    def measure(
        self, stages: Mapping[str, Stage], *subjects: Subject, name: str | None = None, load: bool = True
    ) -> None:
        """Call each stage with these models. Findings are filed under the first one's name, or under `name`.

        Without `load`, a stage gets their checkpoints, which is enough for reading weights.
        """
        self._measure(_fingerprinted(stages), subjects, name, load)

    def compare(
        self,
        start: Checkpoint,
        examples: Sequence[Example],
        stages: Mapping[str, Stage],
        recipe: Recipe,
        conditions: Sequence[Condition],
    ) -> dict[str, Subject]:
        """Measure the pretrained model, then train and measure each condition. Returns the models by name."""
        known, pretrained = _fingerprinted(stages), self.add("pretrained", start)
        self._measure(known, [pretrained])
        subjects = {pretrained.name: pretrained}
        for condition in conditions:
            subjects[condition] = self.train(condition, pretrained, examples, recipe)
            self._measure(known, [subjects[condition]])
        return subjects

    def _measure(
        self,
        stages: Mapping[str, tuple[Stage, str]],
        subjects: Sequence[Subject],
        name: str | None = None,
        load: bool = True,
    ) -> None:
        given = subjects and all(isinstance(subject, Subject) for subject in subjects)
        require(given, "measure needs the models that recorder.add or recorder.train returned")
        name, models = name or subjects[0].name, list[lens.Model]()
        require_file_name(name, "a model")

        def run(title: str, stage: Stage) -> Findings:
            models[:] = models or [subject.load() if load else subject.checkpoint() for subject in subjects]
            console.print(f"{name}: {title}")
            return stage(*models)

        for title, (stage, code) in stages.items():
            identity = [code, [(subject.name, subject.identity) for subject in subjects]]
            self._run(name, title, identity, partial(run, title, stage))
        models.clear()
        cpu.release_memory()

    def _run(self, model: str, stage: str, identity: Any, compute: Callable[[], Findings]) -> None:
        earlier, signature = self.found.setdefault(model, {}), self._signer.sign(identity)
        require(stage not in earlier, f"{model} has the stage {stage!r} twice; give each model its own name")
        stored = self._store.read(model, stage, signature) or self._store.write(model, stage, signature, compute())
        for other, theirs in earlier.items():
            twice = [name for kind in _KINDS for name in stored[kind] if name in theirs[kind]]
            require(not twice, f"the stages {other!r} and {stage!r} both find {', '.join(twice)}; rename one")
        earlier[stage] = stored

    @contextmanager
    def _advising_on_the_folder(self) -> Iterator[None]:
        """Advice to change a setting must not lead to a refusal."""
        try:
            yield
        except InputError as error:
            if "choose a new folder" in str(error) or not holds_any(self.out, _FINISHED):
                raise
            raise InputError(
                f"{error}. This folder holds a finished model, so new settings need a new --out"
            ) from error

    def _sections(self, model_name: str) -> dict[str, Any]:
        """The parts of `results.json` that the stages fill."""

        def merged(kind: str) -> dict[str, dict[str, Any]]:
            return {
                model: {name: value for stage in stages.values() for name, value in stage[kind].items()}
                for model, stages in self.found.items()
            }

        details = merged("details").items()
        judged = {model: found[JUDGEMENT] for model, found in details if JUDGEMENT in found}
        return verdicts(judged) | {
            "metrics": [
                {"model": model_name, "condition": model, "metric": name, **row}
                for model, rows in merged("metrics").items()
                for name, row in rows.items()
            ],
            "curves": merged("curves"),
            "arrays": {
                model: [name for stage in stages.values() for name in stage["arrays"]]
                for model, stages in self.found.items()
            },
            "details": merged("details"),
        }


@contextmanager
def record_run(
    command: str,
    checkpoint: Checkpoint,
    examples: Sequence[Example],
    *,
    out: Path,
    settings: dict[str, Any],
    redaction: Redaction | None,
    recipe: Recipe | None = None,
    inputs: Any = None,
    terms: Sequence[str] = (),
) -> Iterator[Recorder]:
    """Claim `out`, and write `results.json` once the block has measured everything.

    Args:
        settings: published, beside the model's name. With the recipe, the model's weights, the examples and any
            further `inputs`, they tell this run from others.
        redaction: what to hide. None means that the data is generated, and so not secret.
        terms: the audited terms, which are published only if nothing is hidden.
    """
    require(processes() == 1, f"{command} runs in one process; for several GPUs, launch mechmask train")
    identity = settings | (finetune.result_settings(recipe) if recipe else {})
    identity |= {"command": command, "model": finetune.fingerprint(checkpoint), "dtype": checkpoint.loading.dtype}
    identity["data or mask"] = [_examples_digest(examples), inputs]
    hiding = redaction if redaction and not redaction.reveal else None
    model_name = redaction.source(checkpoint.name) if redaction else checkpoint.short_name
    settings = (
        {"model": model_name, "dtype": checkpoint.loading.dtype}
        | settings
        | ({"recipe": asdict(recipe)} if recipe else {})
    )

    with nullcontext() if redaction else signing_with(NO_KEY), claim(out, identity, _FINISHED) as signer:
        store = Store(out, hiding)
        store.tidy()
        recorder = Recorder(store, signer, checkpoint.loading)
        yield recorder
        store.tidy()
        if hiding:
            _withdraw_revealed_pages(out)
        document = {
            "format": results.FORMAT,
            "command": command,
            "settings": settings,
            "redacted": hiding is not None,
            "versions": versions(),
            "device": checkpoint.device.type,
            **recorder._sections(settings["model"]),
            **recorder.extras,
        }
        write_json(out / results.FILE, document | ({"terms": terms} if terms and not hiding else {}))


def _withdraw_revealed_pages(out: Path) -> None:
    """The new report may not overwrite every figure of the one that showed the text."""
    if (
        (out / PUBLISHED).exists()
        and (out / results.FILE).exists()
        and not read_json(out / results.FILE).get("redacted")
    ):
        for name in read_json(out / PUBLISHED, [str]):
            (out / Path(name).name).unlink(missing_ok=True)


def _fingerprinted(stages: Mapping[str, Stage]) -> dict[str, tuple[Stage, str]]:
    """Taken before any of them runs, since a stage may fill a cache that it closes over."""
    require(isinstance(stages, Mapping), "stages must be a dict of functions by name")
    for name, stage in stages.items():
        require_file_name(name, "a stage")
        require(name != TRAINING, f"{TRAINING!r} names the recorder's own stage; choose another name")
        require(callable(stage), f"the stage {name!r} must be a function of a model")
    return {name: (stage, fingerprint(stage)) for name, stage in stages.items()}


def _examples_digest(examples: Sequence[Example]) -> str:
    return digest(
        [
            (example.ids, example.protected_positions, example.spans, example.prompt_spans, example.occurrences)
            for example in examples
        ]
    )
