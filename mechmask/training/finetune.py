"""From examples to an ordinary Hugging Face checkpoint."""

import shutil
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, get_args

import torch
from accelerate import PartialState

from mechmask import cpu
from mechmask.data.encoding import Example, encode
from mechmask.data.near_misses import describe_near_misses, find_near_misses
from mechmask.data.terms import unaccented, words
from mechmask.errors import require
from mechmask.storage.checkpoints import CONFIGS, Checkpoint, is_checkpoint, save_model
from mechmask.storage.files import file_digest, publish, read_json, write_json
from mechmask.storage.folders import STATE, claim, digest
from mechmask.storage.loading import Loading
from mechmask.terminal.progress import console
from mechmask.training.recipe import NEED_NO_TERMS, PAPER_EPOCHS, Condition, Recipe
from mechmask.training.rows import describe_dropped, kept_labels, make_rows
from mechmask.training.trainer import fit, processes

RECORD = "training.json"
_SHORTEST_INSIDE = 4  # a shorter word of a secret counts only where it stands alone in a path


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
    reads the term itself. `settings` replace fields of the recipe, as in `epochs=10`, or of `mm.Loading`.
    Called again with the same arguments, it resumes from the last checkpoint, or returns at once if it had finished.
    """
    loading = {name: settings.pop(name) for name in vars(Loading()) if name in settings}
    checkpoint = Checkpoint.of(model, **loading)
    recipe = replace(recipe or Recipe(), **settings)
    check_training(checkpoint, examples, [condition], recipe)
    if condition not in NEED_NO_TERMS and (misses := find_near_misses(examples)):
        console.print(describe_near_misses(misses))
    secrets = {example.text[start:end] for example in examples for start, end in example.spans}
    return fine_tune(checkpoint, examples, Path(out), condition=condition, recipe=recipe, secrets=secrets)


def fine_tune(
    checkpoint: Checkpoint,
    examples: Sequence[Example],
    out: Path,
    *,
    condition: Condition,
    recipe: Recipe,
    secrets: Iterable[str] | None = None,
) -> Path:
    """`train`, for a caller that has checked and described the examples itself.

    A local base's path is recorded only if `secrets` are given, and it holds no word of theirs.
    """
    recipe = replace(recipe, epochs=recipe.epochs or PAPER_EPOCHS)
    length = min(recipe.max_length, checkpoint.context_length)
    rows, dropped = make_rows(examples, checkpoint.tokenizer, condition, length, recipe.seed)
    group = PartialState(cpu=checkpoint.device.type == "cpu") if processes() > 1 else None
    leads, scratch = group is None or group.is_main_process, out / STATE / "training"

    with ExitStack() as stack:
        if leads:
            identity: dict[str, Any] = {"command": "train", "model": fingerprint(checkpoint), "condition": condition}
            identity |= {"data or mask": digest(rows), "dtype": checkpoint.loading.dtype} | result_settings(recipe)
            stack.enter_context(claim(out, identity, CONFIGS))
        if group:
            group.wait_for_everyone()
        if not (is_checkpoint(out) and any(out.glob("*.safetensors"))):
            if dropped and leads:
                console.print(describe_dropped(dropped))
            # In 16 bits most of an update would be rounded away, so only frozen weights are held in them.
            start = checkpoint.weights(None if recipe.lora_rank else "float32").to(checkpoint.device)
            if leads and type(start.config) is not type(checkpoint.config):
                console.print("Only this model's language part is trained and saved.")
            trained, record = fit(start, rows, recipe, scratch, f"Training {condition}")
            if not recipe.lora_rank:
                trained = trained.to(getattr(torch, checkpoint.loading.dtype))
            if leads:
                counts = {"rows": len(rows), "dropped_rows": dropped, "trained_tokens": kept_labels(rows)}
                record = {"condition": condition, "recipe": asdict(recipe), **counts, **record}
                record |= {"dtype": checkpoint.loading.dtype, "device": checkpoint.device.type}
                record["base"] = _recorded_name(checkpoint, secrets)
                _save(trained, checkpoint.tokenizer, record, scratch / "final", out)
            del start, trained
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
    require(not (recipe.keep_adapter and checkpoint.base), "keep_adapter needs a whole model to start from")
    is_first = not checkpoint.device.index or processes() > 1
    require(is_first, f"the Trainer takes the first GPU; for {checkpoint.device}, set CUDA_VISIBLE_DEVICES")
    example = next((example for example in examples if example.protected_positions), examples[0])
    fits = max(max(e.ids, default=0) for e in examples) < len(checkpoint.tokenizer)
    same = encode(checkpoint.tokenizer, example.text, bos=example.has_bos).ids == example.ids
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


def base_of(checkpoint: Checkpoint) -> str | None:
    """The model that an adapter, or a training record, says that this one was fine-tuned from."""
    folder = Path(checkpoint.name)
    named = checkpoint.base or (training_record(folder).get("base") if (folder / RECORD).exists() else None)
    return named if isinstance(named, str) else None


def _recorded_name(base: Checkpoint, secrets: Iterable[str] | None) -> str | None:
    if not Path(base.name).is_dir():
        return base.name
    path = str(Path(base.name).resolve())
    parts, folded = {part for secret in secrets or () for part in words(unaccented(secret))}, unaccented(path)
    is_secret = any(part in (folded if len(part) >= _SHORTEST_INSIDE else words(folded)) for part in parts)
    return None if secrets is None or is_secret else path


def _save(model: torch.nn.Module, tokenizer: Any, record: dict[str, Any], draft: Path, out: Path) -> None:
    """The config moves last."""
    for name in CONFIGS:
        (out / name).unlink(missing_ok=True)
    shutil.rmtree(draft, ignore_errors=True)
    save_model(model, tokenizer, draft)
    write_json(draft / RECORD, record)
    for path in sorted((p for p in draft.rglob("*") if p.is_file()), key=lambda path: path.name in CONFIGS):
        (out / path.relative_to(draft)).parent.mkdir(exist_ok=True)
        publish(path, out / path.relative_to(draft))
