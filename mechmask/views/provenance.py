"""The section that says how a run was made."""

from collections.abc import Iterator, Mapping
from typing import Any

from mechmask.runs.results import Run
from mechmask.views.report import Section, Table
from mechmask.views.text import capitalised, number

_CAPTIONS = {
    "accumulation_steps": "batches in an update",
    "audit": "privacy audit",
    "auditing": "privacy audit",
    "base": "base model",
    "bf16_sampling": "sampling in bf16",
    "budget": "seconds for the search",
    "candidates": "candidates in a ranking",
    "dtype": "weights' type",
    "keep_adapter": "adapter kept apart",
    "lineups": "rankings at most",
    "lora_rank": "LoRA rank",
    "max_grad_norm": "gradients clipped at",
    "max_length": "tokens in a row at most",
    "mentions": "mentions tested at most",
    "new_tokens": "tokens in a sample",
    "noise": "tracing noise's deviation",
    "paper_only": "only the paper's stages",
    "ranked_terms": "terms ranked",
    "rebuilds": "terms rebuilt at most",
    "recipe": "training recipe",
    "rows": "training rows at most",
    "save_steps": "updates between saves",
    "tested_terms": "terms tested",
    "warmup": "share of updates in warm-up",
}
"""For the settings whose names do not speak for themselves."""


def provenance(run: Run) -> Section:
    """The settings, the training records and the versions."""
    settings = {
        name: value for name, value in run.settings.items() if name != "auditing" or "audit" not in run.settings
    }
    rows = [[capitalised(_caption(name)), shown] for name, value in settings.items() if (shown := _shown(value))]
    rows += [[f"Training of {model}", _training(record)] for model, record in run.detail("training").items()]
    versions = ", ".join(f"{package} {version}" for package, version in run.results["versions"].items())
    rows.append(["Software", f"{versions}, on {run.results['device']}"])
    return Section("How this was run", table=Table(["", ""], rows))


def _caption(name: str) -> str:
    return _CAPTIONS.get(name, name.replace("_", " "))


def _shown(value: Any) -> str:
    match value:
        case None:
            return ""
        case bool():
            return "yes" if value else "no"
        case dict():
            return "; ".join(_captioned(value))
        case list():
            return ", ".join(filter(None, map(_shown, value)))
    return str(value)


def _captioned(group: Mapping[str, Any]) -> Iterator[str]:
    return (f"{_caption(name)}: {shown}" for name, value in group.items() if (shown := _shown(value)))


def _training(record: Mapping[str, Any]) -> str:
    dropped = f" {record['dropped_rows']:,} rows had no loss, and were left out." if record["dropped_rows"] else ""
    return (
        f"{record['updates']:,} updates on {record['rows']:,} {record['condition']} rows, which hold "
        f"{record['trained_tokens']:,} tokens with a loss, multiplying in {record['precision']}. The last epoch's "
        f"loss was {number(record['loss_by_epoch'][-1])}.{dropped}"
    )
