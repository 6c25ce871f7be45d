"""The options that every experiment has. This module is light, because `--help` imports it."""

from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar

from mechmask.storage.loading import Loading
from mechmask.training.recipe import DEFAULT_MODEL, Condition, Recipe

_NOT_RESULTS = ("out", "shared", "conditions", "redraw", "reveal", "loading")
"""A run may resume with these options changed. The recorder itself holds it to its dtype."""
DATA_OPTIONS = ("data", "test_data")
"""The options that name the user's data."""


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """Subclass this as a frozen dataclass. Each field becomes a flag, and its docstring that flag's help."""

    command: ClassVar[str] = "experiment"
    """The name under which the results are stored."""

    model: str = DEFAULT_MODEL
    """A Hub name or a folder."""
    data: str | None = None
    """A file or a Hub data set. Without it, the data is generated."""
    out: Path = Path("runs/experiment")
    """The run's folder. A stopped run resumes in it."""
    conditions: tuple[Condition, ...] = ("plain", "masked")
    """The protections to train and compare."""
    reveal: bool = False
    """Show the text of your --data in the report and the results, in place of placeholders."""
    redraw: bool = False
    """Only draw the report and figures again, from the results in --out. No model is loaded."""
    recipe: Recipe = field(default_factory=Recipe)
    loading: Loading = field(default_factory=Loading)

    @property
    def has_own_data(self) -> bool:
        return any(getattr(self, name, None) for name in DATA_OPTIONS)

    def settings(self) -> dict[str, Any]:
        """What `results.json` publishes beside the model and the recipe. A file's name may itself be a secret."""
        published = {name: value for name, value in asdict(self).items() if name not in _NOT_RESULTS}
        del published["model"], published["recipe"]
        for name, value in published.items():
            if isinstance(value, Path) or (name in DATA_OPTIONS and value and Path(value).exists()):
                published[name] = "yours"
        return published

    def fingerprint_parts(self) -> dict[str, Any]:
        """The model and the data are known by their contents, so they may move."""
        left_out = (*_NOT_RESULTS, *DATA_OPTIONS, "model")
        return {option.name: getattr(self, option.name) for option in fields(self) if option.name not in left_out}
