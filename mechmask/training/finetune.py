"""From examples to an ordinary Hugging Face checkpoint."""

import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, get_args

import torch
from accelerate import PartialState

from mechmask import cpu
from mechmask.data.encoding import Example
from mechmask.data.near_misses import describe_near_misses, find_near_misses
from mechmask.errors import require
from mechmask.storage.checkpoints import Checkpoint, pick_device, quietly
from mechmask.storage.files import file_digest, publish, read_json, write_json
from mechmask.storage.folders import STATE, claim, digest
from mechmask.terminal.progress import console
from mechmask.training.recipe import NEED_NO_TERMS, PAPER_EPOCHS, Condition, Recipe
from mechmask.training.rows import describe_dropped, kept_labels, make_rows
from mechmask.training.trainer import fit, processes

RECORD = "training.json"


def train(
    model: str | Path | Checkpoint,
    examples: Sequence[Example],
    out: str | Path,
    *,
    condition: Condition = "sealed",
    recipe: Recipe | None = None,
    **settings: Any,
) -> Path:
    """Fine-tune `model` on `examples`, and write the checkpoint into `out`, which is returned.

    Under "sealed" the model reads a stand-in for each protected term; under "masked", the paper's condition, it
    reads the term itself. `settings` replace fields of the recipe, as in `epochs=10`. Called again with the same
    arguments, it resumes from the last checkpoint, or returns at once if it had finished.
    """
    checkpoint = model if isinstance(model, Checkpoint) else Checkpoint.open(model)
    recipe = replace(recipe or Recipe(), **settings)
    check_training(checkpoint, examples, [condition], recipe)
    if condition not in NEED_NO_TERMS and (misses := find_near_misses(examples)):
        console.print(describe_near_misses(misses))
    return fine_tune(checkpoint, examples, Path(out), condition=condition, recipe=recipe)


def fine_tune(
    checkpoint: Checkpoint, examples: Sequence[Example], out: Path, *, condition: Condition, recipe: Recipe
) -> Path:
    """`train`, for a caller that has checked and described the examples itself."""
    recipe = replace(recipe, epochs=recipe.epochs or PAPER_EPOCHS)
    length = min(recipe.max_length, checkpoint.context_length)
    rows, dropped = make_rows(examples, checkpoint.tokenizer, condition, length, recipe.seed)
    group = PartialState(cpu=pick_device().type == "cpu") if processes() > 1 else None
    leads, scratch = group is None or group.is_main_process, out / STATE / "training"

    with ExitStack() as stack:
        if leads:
            identity = {"command": "train", "model": fingerprint(checkpoint), "condition": condition}
            stack.enter_context(claim(out, identity | {"data or mask": digest(rows)} | result_settings(recipe)))
        if group:
            group.wait_for_everyone()
        if not ((out / "config.json").exists() and any(out.glob("*.safetensors"))):
            if dropped and leads:
                console.print(describe_dropped(dropped))
            trained, record = fit(checkpoint.weights(), rows, recipe, scratch, f"Training {condition}")
            if leads:
                counts = {"rows": len(rows), "dropped_rows": dropped, "trained_tokens": kept_labels(rows)}
                record = {"condition": condition, "recipe": asdict(recipe), **counts, **record}
                _save(trained, checkpoint.tokenizer, record, scratch / "final", out)
            del trained
            cpu.release_memory()
        if leads:
            shutil.rmtree(scratch, ignore_errors=True)
    if group:
        group.wait_for_everyone()
    return out


def check_training(
    checkpoint: Checkpoint, examples: Sequence[Example], conditions: Sequence[str], recipe: Recipe
) -> None:
    """Everything that can be refused before a folder is claimed."""
    require(examples and all(isinstance(e, Example) for e in examples), "give a list of examples from mm.encode")
    require(conditions and len(set(conditions)) == len(conditions), "list each condition once")
    protects = any(any(example.protected) for example in examples) or set(conditions) <= set(NEED_NO_TERMS)
    require(protects, "no token is protected, so the model would be a plain one")
    require(recipe.batch_size % processes() == 0, f"batch_size must be a multiple of the {processes()} processes")
    example = next((example for example in examples if example.protected_positions), examples[0])
    fits = max(max(e.ids, default=0) for e in examples) < len(checkpoint.tokenizer)
    same = checkpoint.tokenizer(example.text, add_special_tokens=False, verbose=False)["input_ids"] == example.ids
    require(fits and same, f"the examples were not encoded with the tokenizer of {checkpoint.name}")


def result_settings(recipe: Recipe) -> dict[str, Any]:
    """The settings that change what is learned. A stopped run may resume with others changed."""
    return {k: v for k, v in asdict(recipe).items() if k not in ("save_steps", "gradient_checkpointing")}


def fingerprint(checkpoint: Checkpoint) -> str | list[str]:
    """A Hub model is known by its name, and a local one by its weights."""
    return file_digest(Path(checkpoint.name)) if Path(checkpoint.name).is_dir() else checkpoint.name


def training_record(folder: Path) -> dict[str, Any]:
    return read_json(folder / RECORD)


def condition_of(folder: Path, unknown: str = "audited") -> str:
    """The condition that mechmask trained this checkpoint in, or `unknown` for anyone else's."""
    known = training_record(folder).get("condition") if (folder / RECORD).exists() else None
    return str(known) if known in get_args(Condition) else unknown


def _save(model: torch.nn.Module, tokenizer: Any, record: dict[str, Any], draft: Path, out: Path) -> None:
    """`config.json` moves last: without it the folder is no checkpoint, to transformers or to us."""
    (out / "config.json").unlink(missing_ok=True)
    shutil.rmtree(draft, ignore_errors=True)
    with quietly():
        model.save_pretrained(draft)  # type: ignore[operator]
        tokenizer.save_pretrained(draft)
    write_json(draft / RECORD, record)
    for path in sorted((p for p in draft.rglob("*") if p.is_file()), key=lambda path: path.name == "config.json"):
        (out / path.relative_to(draft)).parent.mkdir(exist_ok=True)
        publish(path, out / path.relative_to(draft))
