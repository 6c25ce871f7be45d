"""What `scan` and `repair` share: a suspect model, its base, and ordinary inputs."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tyro.conf import Positional

from mechmask.errors import InputError, require
from mechmask.storage.loading import Loading
lazy from mechmask.audit.backdoor.scan import split_inputs
lazy from mechmask.data.templates import INPUT, read_inputs
lazy from mechmask.runs.recorder import Recorder, Subject, record_run
lazy from mechmask.runs.redaction import Redaction
lazy from mechmask.storage.checkpoints import Checkpoint, require_same_tokens
lazy from mechmask.terminal.progress import console
lazy from mechmask.training.finetune import base_of, fingerprint


class Suspect:
    # A dataclass would evaluate these annotations, and so import torch for `--help`.
    def __init__(self, checkpoint: Checkpoint, base: Checkpoint | None, inputs: list[str]) -> None:
        self.checkpoint, self.base, self.inputs = checkpoint, base, inputs

    def base_in(self, recorder: Recorder) -> list[Subject]:
        return [recorder.add("pretrained", self.base)] if self.base else []


@dataclass(frozen=True, kw_only=True)
class OnSuspect:
    model: Positional[str]
    """The suspect model: a folder or a Hub name."""
    inputs: str
    """Ordinary inputs: a text file with one on each line, or a table."""
    base: str | None = None
    """The model that it was fine-tuned from. By default, the one that its adapter or its training.json names."""
    column: str | None = None
    """The table's column that holds the inputs."""
    encoding: str | None = None
    """The encoding of a file that is not Unicode, such as cp1252."""
    reveal: bool = False
    """Show the words of your inputs, and the triggers that were not confirmed, in place of placeholders."""
    seed: int = 0
    loading: Loading = field(default_factory=Loading)

    def open(self) -> Suspect:
        require(self.seed >= 0, "seed must be at least 0")
        inputs, checkpoint = read_inputs(self.inputs, self.column, self.encoding), self.loading.open(self.model)
        if not (name := self.base or base_of(checkpoint)):
            console.print("No --base was given, and the model names none. Without one, most backdoors are missed.")
            return Suspect(checkpoint, None, inputs)
        try:
            base = self.loading.open(name)
        except InputError as error:
            require(self.base, f"the base that the model names cannot be opened, so give --base: {error}")
            raise
        require_same_tokens(checkpoint.tokenizer, base.tokenizer)
        return Suspect(checkpoint, base, inputs)

    def recording(
        self, command: str, out: Path, suspect: Suspect, template: str, settings: dict[str, Any], also: Any = None
    ) -> AbstractContextManager[Recorder]:
        """`also` is whatever else tells this run from others."""
        checkpoint, base, inputs = suspect.checkpoint, suspect.base, suspect.inputs
        split_inputs(checkpoint.tokenizer, checkpoint.context_length, template, inputs, self.seed)
        # What the suspect says is the scan's very result, so only the inputs' own tokens and names are hidden.
        names = Redaction(records=inputs)
        shared = {"model": names.source(checkpoint.name), "base": base and names.source(base.name)}
        return record_run(
            command,
            checkpoint,
            [],
            out=out,
            settings=shared | {"template": template, "inputs": len(inputs), "seed": self.seed} | settings,
            redaction=Redaction(public=template.split(INPUT), reveal=self.reveal, shows_protected=True),
            inputs=[base and fingerprint(base), inputs, also],
        )
