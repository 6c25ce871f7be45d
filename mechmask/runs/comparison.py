"""Running an experiment from its config: `compare` for the usual shape, and `recording` for any other."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from mechmask.data.encoding import Example
from mechmask.runs.experiment import Experiment
from mechmask.runs.recorder import Recorder, Stage, record_run
from mechmask.runs.redaction import Redaction
from mechmask.runs.results import Run, load_run
from mechmask.storage.checkpoints import Checkpoint
from mechmask.storage.loading import Loading
from mechmask.training.finetune import check_training


def compare(
    config: Experiment,
    checkpoint: Checkpoint,
    examples: Sequence[Example],
    stages: Mapping[str, Stage],
    *,
    settings: Mapping[str, Any] | None = None,
    inputs: Any = None,
    public: Sequence[str] = (),
    terms: Sequence[str] = (),
) -> Run:
    """Train each of the config's conditions on `examples`, and run each stage on those and on the pretrained model.

    The keywords are those of `recording`.
    """
    check_training(checkpoint, examples, config.conditions, config.recipe)
    with recording(config, checkpoint, examples, settings=settings, inputs=inputs, public=public, terms=terms) as run:
        run.compare(checkpoint, examples, stages, config.recipe, config.conditions)
    return load_run(config.out)


@contextmanager
def recording(
    config: Experiment,
    checkpoint: Checkpoint,
    examples: Sequence[Example],
    *,
    settings: Mapping[str, Any] | None = None,
    inputs: Any = None,
    public: Sequence[str] = (),
    terms: Sequence[str] = (),
) -> Iterator[Recorder]:
    """Claim the config's folder, yield a recorder to train and measure with, and then write `results.json`.

    Args:
        settings: published beside the config's own.
        inputs: any further data that is read, such as held-out records. Other inputs make another run.
        public: texts that came from the settings, such as the trigger. With `--data` and without `--reveal`, every
            other token and word of the examples and the inputs is hidden.
        terms: the audited terms, which are published only if nothing is hidden.
    """
    if config.loading != Loading():  # these flags count even where `run` opened its checkpoint without them
        checkpoint = replace(checkpoint, loading=config.loading)
    published, redaction = config.settings() | dict(settings or {}), None
    if config.has_own_data:
        redaction = Redaction.of_data([list(examples), inputs], public=public, reveal=config.reveal)
        published = redaction.detail(published, records=False)
    with (
        redaction.in_errors() if redaction else nullcontext(),
        record_run(
            config.command,
            checkpoint,
            examples,
            out=config.out,
            settings=published,
            redaction=redaction,
            recipe=config.recipe,
            inputs=inputs,
            terms=terms,
        ) as recorder,
    ):
        yield recorder
