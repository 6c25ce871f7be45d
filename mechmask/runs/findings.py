"""What a stage returns, and how that is kept in a run's folder until the stage changes."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mechmask.analysis import Result, load_result
from mechmask.errors import InputError, Unsupported, require
from mechmask.runs.metrics import Metric
from mechmask.runs.redaction import Redaction
from mechmask.runs.results import DECLARED_ROW, array_path
from mechmask.stats import Estimate
from mechmask.storage.files import PARTIAL, read_json, write_json
from mechmask.storage.folders import STATE

Findings = Mapping[str, Any]
"""By name: a `Metric`, a list of them with one for each layer, a `Result`, or any JSON value as a detail.

A bare `Estimate` counts as a metric with no unit and no bounds.
"""

TRAINING = "training"
"""The stage that the recorder itself adds for each model that it trains."""

_STORED = {
    "signature": str,
    "redacted": bool,
    "altered": bool,
    "metrics": {str: DECLARED_ROW},
    "curves": {str: [DECLARED_ROW]},
    "arrays": [str],
    "details": dict,
}


def as_far_as_possible(analyses: Mapping[str, Callable[[], Result]]) -> Findings:
    """Each analysis that the model's architecture allows. `left_out` holds the reason for each of the others."""
    found: dict[str, Any] = {"left_out": {}}
    for name, analysis in analyses.items():
        try:
            found[name] = analysis()
        except Unsupported as error:
            found["left_out"][name] = str(error)
    return found


def require_file_name(name: Any, kind: str) -> None:
    usable = isinstance(name, str) and name and not name.startswith(".") and not set(name) & set("/\\\0")
    require(usable, f"the name of {kind} becomes a file's: it must be text, with no slash and no leading dot")


@dataclass(frozen=True)
class Store:
    """One file for each finished stage of each model, and the arrays that it names."""

    out: Path
    redaction: Redaction | None
    """None if findings are stored as they are."""

    def read(self, model: str, stage: str, signature: str) -> dict[str, Any] | None:
        """What the stage found, unless it must run: it is new or changed, or what it hid is now wanted."""
        if not (path := self._path(model, stage)).exists():
            return None
        stored = read_json(path, _STORED)
        whole = all(array_path(self.out, model, name).exists() for name in stored["arrays"])
        lacks_text = stored["altered"] and self.redaction is None
        return stored if stored["signature"] == signature and whole and not lacks_text else None

    def write(self, model: str, stage: str, signature: str, findings: Findings) -> dict[str, Any]:
        is_named = isinstance(findings, Mapping) and all(isinstance(name, str) for name in findings)
        require(is_named, f"the stage {stage!r} must return a dict of findings by name")
        self._path(model, stage).unlink(missing_ok=True)
        stored: dict[str, Any] = {"signature": signature, "metrics": {}, "curves": {}, "details": {}}
        arrays = {}
        for name, finding in findings.items():
            if isinstance(finding, Result):
                require_file_name(name, "an array")
                arrays[name] = finding
            elif isinstance(finding, Metric | Estimate):
                stored["metrics"][name] = _row(finding)
            elif isinstance(finding, list) and finding and all(isinstance(f, Metric | Estimate) for f in finding):
                stored["curves"][name] = list(map(_row, finding))
            else:
                stored["details"][name] = _as_json(finding, f"{name!r} of the stage {stage!r}")
        self._forget_owners(model, set(arrays))
        self._save(model, stage, stored, arrays)
        return read_json(self._path(model, stage))

    def tidy(self) -> None:
        """Delete the arrays that no finished stage names. If text is hidden, hide it in what earlier runs left."""
        named = set()
        for path in self.out.glob(f"{STATE}/stages/*/*.json"):
            model, stored = path.parent.name, read_json(path, _STORED)
            arrays = {name: array_path(self.out, model, name) for name in stored["arrays"]}
            if not all(array.exists() for array in arrays.values()):
                path.unlink()
                continue
            named |= set(arrays.values())
            if self.redaction and not stored["redacted"]:
                path.unlink()  # a stop part of the way must not leave hidden arrays that pass for revealed ones
                self._save(model, path.stem, stored, {name: load_result(array) for name, array in arrays.items()})
        drafts = [*self.out.glob(f"arrays/*/.*{PARTIAL}"), *self.out.glob(f"{STATE}/stages/*/.*{PARTIAL}")]
        for path in {*self.out.glob("arrays/*/*.nc"), *drafts} - named:
            path.unlink()

    def _save(self, model: str, stage: str, stored: dict[str, Any], arrays: dict[str, Result]) -> None:
        altered = False
        for name, result in arrays.items():
            shown = self.redaction.result(result) if self.redaction else result
            altered = altered or not shown.data.identical(result.data)
            shown.save(array_path(self.out, model, name))
        details = stored["details"]
        if self.redaction and stage != TRAINING:
            details = {name: self.redaction.detail(detail) for name, detail in details.items()}
            altered = altered or json.dumps(details) != json.dumps(stored["details"])
        state = {"arrays": list(arrays), "details": details, "redacted": bool(self.redaction), "altered": altered}
        write_json(self._path(model, stage), stored | state)

    def _forget_owners(self, model: str, arrays: set[str]) -> None:
        """A stage whose array is about to be overwritten, by a renamed stage for one, is no longer finished."""
        for path in self._path(model, TRAINING).parent.glob("*.json"):
            if arrays & set(read_json(path, _STORED)["arrays"]):
                path.unlink()

    def _path(self, model: str, stage: str) -> Path:
        return self.out / STATE / "stages" / model / f"{stage}.json"


def _row(finding: Metric | Estimate) -> dict[str, Any]:
    return (finding if isinstance(finding, Metric) else Metric(finding, unit="")).row()


def _as_json(value: Any, place: str) -> Any:
    """Numbers and arrays of numpy and torch become lists."""
    try:
        return json.loads(json.dumps(value, default=lambda array: array.tolist()))
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"{place} is not a Metric, a list of them, a Result or a JSON value") from error
