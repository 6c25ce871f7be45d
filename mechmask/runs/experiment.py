"""What the experiment modules share: their common options, and their `main`."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from mechmask.errors import require
from mechmask.storage.files import short_name
from mechmask.terminal.arguments import parse
from mechmask.terminal.exits import guarded
from mechmask.training.recipe import DEFAULT_MODEL, Condition, Recipe

if TYPE_CHECKING:
    from mechmask.runs.results import Run


class Page(Protocol):
    def publish(self, folder: Path, figures: bool = False) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Experiment:
    model: str = DEFAULT_MODEL
    """A Hub name or a folder."""
    data: str | None = None
    """A file or a Hub data set. Without it, the data is generated."""
    out: Path = Path("runs/experiment")
    """The run's folder. A stopped run goes on in it."""
    conditions: tuple[Condition, ...] = ("plain", "masked")
    """The protections to train and compare."""
    redraw: bool = False
    """Only draw the report and figures again, from the results in --out. No model is loaded."""
    recipe: Recipe = field(default_factory=Recipe)

    def settings(self) -> dict[str, Any]:
        """What `results.json` publishes. A local file is named without its folder."""
        published = {
            key: value
            for key, value in asdict(self).items()
            if key not in ("out", "shared", "conditions", "redraw", "recipe")
        }
        return published | {
            key: short_name(published[key]) for key in ("model", "data", "test_data") if published.get(key)
        }


C = TypeVar("C", bound=Experiment)


def main(
    name: str,
    presets: Mapping[str, C],
    run: Callable[[C], "Run"],
    report: Callable[["Run"], Page],
    arguments: Sequence[str] | None = None,
) -> int:
    def command() -> None:
        kind, given = type(next(iter(presets.values()))), sys.argv[1:] if arguments is None else arguments
        config = parse(kind, given, f"python -m experiments.{name}", presets)
        from mechmask.runs.results import load_run

        finished = load_run(config.out) if config.redraw else run(config)
        require(finished.results["command"] == name, f"{config.out} holds the results of {finished.results['command']}")
        report(finished).publish(config.out, figures=True)

    return guarded(command)
