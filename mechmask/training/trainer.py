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
from torch import Tensor
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments, set_seed

from mechmask.cpu.kernels import fuse_activations, reused_memory
from mechmask.cpu.optimizer import OnePassAdamW
from mechmask.errors import optional, require
from mechmask.storage.checkpoints import pick_device, quietly
from mechmask.terminal.progress import bar, console
from mechmask.training.loss import StockLoss, choose_loss
from mechmask.training.recipe import PAPER_EPOCHS, Recipe
from mechmask.training.rows import IGNORE, Row, collate, kept_labels

_WHOLE = "whole"
_PRECISION_TOKENS = 512
_ACTIVATION_BYTES = 4 * 2**30


def processes() -> int:
    """How many processes torchrun or accelerate launched."""
    return int(os.environ.get("WORLD_SIZE", 1))


def fit(
    model: Any, rows: Sequence[Row], recipe: Recipe, scratch: Path, label: str = "Training"
) -> tuple[Any, dict[str, Any]]:
    """Train `model`, going on from the last whole checkpoint in `scratch`. Returns it, and a record of the run."""
    arguments = _arguments(recipe, scratch)
    set_seed(recipe.seed)
    used_cache = model.config.use_cache
    fuse_activations(model)
    if recipe.gradient_checkpointing:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # older releases lack its new name
            model.gradient_checkpointing_enable({"use_reentrant": False})
    if recipe.lora_rank:
        peft, rank = optional("peft", "lora"), recipe.lora_rank
        layout = any(type(module).__name__ == "Conv1D" for module in model.modules())
        config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", fan_in_fan_out=layout)
        model = peft.get_peft_model(model, config)
    loss = choose_loss(model.to(arguments.device), _trial_batch(rows, arguments.device), recipe.precision)

    updates, last = _Updates(rows, recipe), _last_checkpoint(scratch)
    if updates.passes == 1 and arguments.device.type == "cpu":  # gradients that are summed stay in fp32
        loss.weights.gradient_dtype = loss.weights.dtype
    done = int(last.name.split("-")[1]) if last else 0
    if last:
        console.print(f"{label}: going on from update {done}")
    memory = reused_memory(_ACTIVATION_BYTES + 12 * model.num_parameters(), arguments.device)  # with AdamW's state
    with bar(label, len(updates.rows), done) as advance, loss.installed(), memory, quietly():
        trainer = _MaskedTrainer(model, arguments, updates, loss, advance)
        trainer.train(resume_from_checkpoint=str(last) if last else None)
    model.zero_grad()
    model = model.merge_and_unload() if recipe.lora_rank else model
    model.config.use_cache = used_cache
    losses = [entry["masked_loss"] for entry in trainer.state.log_history if "masked_loss" in entry]
    per_epoch = np.reshape(losses, (recipe.epochs or PAPER_EPOCHS, -1)).mean(1).tolist()
    return model.eval(), {"precision": loss.precision, "updates": len(losses), "loss_by_epoch": per_epoch}


def _arguments(recipe: Recipe, scratch: Path) -> TrainingArguments:
    arguments = TrainingArguments(
        output_dir=str(scratch),
        num_train_epochs=1,  # `_Updates` lays out all the epochs
        per_device_train_batch_size=1,
        train_sampling_strategy="sequential",
        gradient_accumulation_steps=recipe.accumulation_steps,
        learning_rate=recipe.learning_rate,
        warmup_steps=recipe.warmup,
        weight_decay=recipe.weight_decay,
        max_grad_norm=recipe.max_grad_norm,
        save_steps=recipe.save_steps,
        seed=recipe.seed,
        use_cpu=pick_device().type == "cpu",
        report_to=[],
        logging_strategy="no",
        disable_tqdm=True,
        remove_unused_columns=False,
        dataloader_pin_memory=False,
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)  # several GPUs take one process each, never DataParallel
    return arguments


def _trial_batch(rows: Sequence[Row], device: torch.device) -> dict[str, Tensor]:
    """A few rows with nothing masked, so that `plain` and `masked` choose the same precision."""
    ids = [row["input_ids"][: _PRECISION_TOKENS // 4] for row in rows[:: max(1, len(rows) // 4)][:4]]
    return {key: value.to(device) for key, value in collate([Row(input_ids=row, labels=row) for row in ids]).items()}


class _Updates(torch.utils.data.Dataset[dict[str, Any]]):
    """Every forward pass of the run, in order. Which rows form an update depends on the seed alone."""

    def __init__(self, rows: Sequence[Row], recipe: Recipe) -> None:
        rng, size = np.random.default_rng(recipe.seed), recipe.batch_size * recipe.accumulation_steps
        orders = [rng.permutation(len(rows)) for _ in range(recipe.epochs or PAPER_EPOCHS)]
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
        loss: StockLoss,
        advance: Callable[[int], None],
    ) -> None:
        # With a loss function of our own, the Trainer does not divide by the accumulation steps again.
        super().__init__(model, arguments, lambda items: items[0], updates, compute_loss_func=loss.log_probs)
        self.remove_callback(PrinterCallback)
        self.add_callback(_Bookkeeping(loss, advance))
        self.loss, self.update_loss = loss, torch.zeros((), device=arguments.device)

    def compute_loss(self, model: Any, inputs: dict[str, Any], **unused: Any) -> Tensor:
        return -self.loss.log_probs(inputs).sum() / inputs["kept"]

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().training_step(*args, **kwargs)
        self.update_loss += loss
        if self.accelerator.sync_gradients:
            if processes() > 1:  # `FastLoss` writes gradients itself, so DistributedDataParallel never sees them
                for tensor in [self.update_loss, *(p.grad for p in self.model.parameters() if p.grad is not None)]:
                    torch.distributed.all_reduce(tensor)
            total, step = self.update_loss.item(), self.state.global_step + 1
            require(math.isfinite(total), f"the loss became {total} in update {step}; try a lower learning rate")
            self.state.log_history.append({"masked_loss": total})
            self.update_loss.zero_()
        return loss

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        stock = super().create_optimizer(*args, **kwargs)
        if self.args.device.type == "cpu":
            self.optimizer = OnePassAdamW(stock.param_groups, self.loss.weights.copies, self.args.max_grad_norm)
        return self.optimizer

    def _clip_grad_norm(self, model: Any) -> Tensor | None:
        return None if self.args.device.type == "cpu" else super()._clip_grad_norm(model)  # `OnePassAdamW` clips

    def _get_grad_norm(self, *args: Any, **kwargs: Any) -> None:
        return None  # it is not logged, and would cost a pass over every gradient

    def floating_point_ops(self, inputs: Any) -> int:
        return 0  # the Trainer would count the parameters again at every step


class _Bookkeeping(TrainerCallback):
    def __init__(self, loss: StockLoss, advance: Callable[[int], None]) -> None:
        self.loss, self.advance = loss, advance

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.loss.weights.round_again()  # a checkpoint may have been loaded

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.device.type != "cpu":  # `OnePassAdamW` has done it
            self.loss.weights.round_again()
        self.advance(1)
        control.should_save &= state.global_step < state.max_steps

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Mark the checkpoint as whole, and only then delete the others."""
        if processes() > 1:
            torch.distributed.barrier()
        if state.is_world_process_zero:
            newest = Path(args.output_dir) / f"checkpoint-{state.global_step}"
            (newest / _WHOLE).touch()
            for older in set(newest.parent.glob("checkpoint-*")) - {newest}:
                (older / _WHOLE).unlink(missing_ok=True)
                shutil.rmtree(older)


def _last_checkpoint(scratch: Path) -> Path | None:
    whole = [marker.parent for marker in scratch.glob(f"checkpoint-*/{_WHOLE}")]
    return max(whole, key=lambda folder: int(folder.name.split("-")[1]), default=None)
