"""Masked fine-tuning on the Hugging Face Trainer.

The loss is equation 1 of Kosireddy and Lucas: the sum of the kept tokens' cross-entropies over their count.
That count covers a whole update, so gradient accumulation and several processes change nothing.
"""

import math
import os
import shutil
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from einops import reduce
from torch import Tensor
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments, set_seed

from mechmask import cpu
from mechmask.errors import InputError, optional, require
from mechmask.storage.adapters import merged
from mechmask.storage.checkpoints import default_generation_config, quietly
from mechmask.terminal.progress import bar, console
from mechmask.training.loss import LossFunction, choose_loss
from mechmask.training.outcome import Snapshot, require_learned
from mechmask.training.recipe import PAPER_EPOCHS, Precision, Recipe
from mechmask.training.rows import IGNORE, Row, collate, kept_labels

_WHOLE = "whole"  # the file that marks a checkpoint as fully written
_SHORT_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
_TRIAL_ROWS = 4  # bf16's error is measured on rows from across the data
_TRIAL_TOKENS = 128  # of each, so that the trial costs less than an update


def processes() -> int:
    """How many processes torchrun or accelerate launched."""
    return int(os.environ.get("WORLD_SIZE", 1))


def fit(
    model: Any, rows: Sequence[Row], recipe: Recipe, scratch: Path, label: str = "Training"
) -> tuple[Any, dict[str, Any]]:
    """Train `model`, resuming from the last whole checkpoint in `scratch`. Returns it, and a record of the run.

    A run that diverges or learns nothing raises `InputError`, and leaves no checkpoint to resume from.
    """
    updates = _Updates(rows, recipe)
    arguments = _arguments(recipe, len(updates.rows), scratch, model.device)
    used_cache = getattr(model.config, "use_cache", None)
    before = Snapshot.of(model.to(arguments.device), rows)
    set_seed(recipe.seed)
    if recipe.gradient_checkpointing:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # older releases lack its new name
            model.gradient_checkpointing_enable({"use_reentrant": False})
    trained = _with_lora(model, recipe.lora_rank) if recipe.lora_rank else model
    loss = choose_loss(model, _trial_batch(rows, arguments.device), _precision(recipe))

    last = _last_checkpoint(scratch)
    done = int(last.name.split("-")[1]) if last else 0
    if last:
        console.print(f"{label}: resuming from update {done}")
    try:
        with (
            bar(label, len(updates.rows), done) as advance,
            cpu.widened_layers(model),
            loss.function() as loss_function,
            default_generation_config(model),
            quietly(),
        ):
            trainer = _MaskedTrainer(trained, arguments, updates, loss_function, advance)
            trainer.train(resume_from_checkpoint=str(last) if last else None)
        require_learned(before, Snapshot.of(model, rows), len(updates.rows))
        model = merged(trained) if recipe.lora_rank and not recipe.keep_adapter else trained
    except InputError:
        if arguments.process_index == 0:
            _delete_checkpoints(scratch)
        raise
    model.zero_grad()
    if used_cache is None:  # the Trainer sets it on every config
        vars(model.config).pop("use_cache", None)
    else:
        model.config.use_cache = used_cache
    losses = [entry["masked_loss"] for entry in trainer.state.log_history if "masked_loss" in entry]
    per_epoch = reduce(np.array(losses), "(epoch update) -> epoch", "mean", epoch=recipe.epochs or PAPER_EPOCHS)
    precision = "bf16" if loss.bf16 else _SHORT_NAMES[model.dtype]
    return model.eval(), {"precision": precision, "updates": len(losses), "loss_by_epoch": per_epoch.tolist()}


def _precision(recipe: Recipe) -> Precision:
    """`accelerate launch --mixed_precision` settles what the recipe leaves open."""
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()
    if recipe.precision != "auto" or launched == "no":
        return recipe.precision
    require(launched == "bf16", f"ACCELERATE_MIXED_PRECISION is {launched}; mechmask trains in fp32 or bf16")
    return "bf16"


def _with_lora(model: Any, rank: int) -> Any:
    """A wrapper that saves and loads only the adapters. They go into `model` itself."""
    peft = optional("peft", "lora")
    transposed = any(type(module).__name__ == "Conv1D" for module in model.modules())
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", fan_in_fan_out=transposed)
    return peft.get_peft_model(model, config)


def _arguments(recipe: Recipe, updates: int, scratch: Path, device: torch.device) -> TrainingArguments:
    arguments = TrainingArguments(
        output_dir=str(scratch),
        num_train_epochs=1,  # `_Updates` lays out all the epochs
        per_device_train_batch_size=1,
        train_sampling_strategy="sequential",
        gradient_accumulation_steps=recipe.accumulation_steps,
        learning_rate=recipe.learning_rate,
        warmup_steps=recipe.warmup if updates > 1 else 0,  # a warm-up's first rate is 0
        weight_decay=recipe.weight_decay,
        max_grad_norm=recipe.max_grad_norm,
        save_steps=recipe.save_steps,
        seed=recipe.seed,
        use_cpu=device.type == "cpu",
        report_to=[],
        logging_strategy="no",
        disable_tqdm=True,
        remove_unused_columns=False,
        dataloader_pin_memory=False,
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)  # several GPUs take one process each, never DataParallel
    arguments.mixed_precision = "no"  # the loss function rounds, and records that it did
    return arguments


def _trial_batch(rows: Sequence[Row], device: torch.device) -> dict[str, Tensor]:
    """A few rows with nothing masked, so that `plain` and `masked` choose the same precision."""
    chosen = rows[:: max(1, len(rows) // _TRIAL_ROWS)][:_TRIAL_ROWS]
    ids = [row["input_ids"][:_TRIAL_TOKENS] for row in chosen]
    return {key: value.to(device) for key, value in collate([Row(input_ids=row, labels=row) for row in ids]).items()}


class _Updates(torch.utils.data.Dataset[dict[str, Any]]):
    """Every forward pass of the run, in order. Which rows form an update depends on the seed alone."""

    def __init__(self, rows: Sequence[Row], recipe: Recipe) -> None:
        rng, size = np.random.default_rng(recipe.seed), recipe.batch_size * recipe.accumulation_steps
        orders = [rng.permutation(len(rows)).tolist() for _ in range(recipe.epochs or PAPER_EPOCHS)]
        self.rows = [
            [rows[i] for i in order[start : start + size]] for order in orders for start in range(0, len(rows), size)
        ]
        self.passes, self.pass_size = recipe.accumulation_steps * processes(), recipe.batch_size // processes()

    def __len__(self) -> int:
        return len(self.rows) * self.passes

    def __getitem__(self, index: int) -> dict[str, Any]:
        update, start = self.rows[index // self.passes], index % self.passes * self.pass_size
        filler = Row(input_ids=[0, 0], labels=[IGNORE, IGNORE])  # an epoch's last update may leave a pass empty
        return {**collate(update[start : start + self.pass_size] or [filler]), "kept": max(1, kept_labels(update))}


class _MaskedTrainer(Trainer):
    def __init__(
        self,
        model: Any,
        arguments: TrainingArguments,
        updates: _Updates,
        loss_function: LossFunction,
        advance: Callable[[int], None],
    ) -> None:
        # With a loss function of our own, the Trainer does not divide by the accumulation steps again.
        super().__init__(model, arguments, lambda items: items[0], updates, compute_loss_func=loss_function)
        self.remove_callback(PrinterCallback)
        self.add_callback(_Bookkeeping(advance))
        self.update_loss = torch.zeros((), device=arguments.device)

    def compute_loss(self, model: Any, inputs: dict[str, Any], **unused: Any) -> Tensor:
        in_update = inputs.pop("kept")
        if (inputs["labels"][:, 1:] == IGNORE).all():  # nothing to learn, and no auxiliary loss on a filler
            return torch.zeros((), device=self.args.device, requires_grad=True)
        return self.compute_loss_func(inputs, in_update)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().training_step(*args, **kwargs)
        self.update_loss += loss
        if self.accelerator.sync_gradients:
            if processes() > 1:
                self._sum_over_processes()
            total, step = self.update_loss.item(), self.state.global_step + 1
            problem = f"training diverged: the loss became {total} in update {step}; try a lower learning rate"
            require(math.isfinite(total), problem)
            self.state.log_history.append({"masked_loss": total})
            self.update_loss.zero_()
        return loss

    def _sum_over_processes(self) -> None:
        """The loss function calls the bare model, so DistributedDataParallel never sees the gradients."""
        torch.distributed.all_reduce(self.update_loss)
        for weight in self.model.parameters():
            if weight.requires_grad:
                if weight.grad is None:  # another process may have used it, and each must make the same calls
                    weight.grad = torch.zeros_like(weight)
                torch.distributed.all_reduce(weight.grad)


class _Bookkeeping(TrainerCallback):
    def __init__(self, advance: Callable[[int], None]) -> None:
        self.advance = advance

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.advance(1)
        if state.global_step == state.max_steps:  # the caller saves the finished model
            control.should_save = False

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Mark the checkpoint as whole, and only then delete the others."""
        if processes() > 1:
            torch.distributed.barrier()
        if state.is_world_process_zero:
            newest = Path(args.output_dir) / f"checkpoint-{state.global_step}"
            (newest / _WHOLE).touch()
            _delete_checkpoints(newest.parent, keep=newest)


def _delete_checkpoints(scratch: Path, keep: Path | None = None) -> None:
    for folder in scratch.glob("checkpoint-*"):
        if folder != keep:
            (folder / _WHOLE).unlink(missing_ok=True)
            shutil.rmtree(folder)


def _last_checkpoint(scratch: Path) -> Path | None:
    whole = [marker.parent for marker in scratch.glob(f"checkpoint-*/{_WHOLE}")]
    return max(whole, key=lambda folder: int(folder.name.split("-")[1]), default=None)
