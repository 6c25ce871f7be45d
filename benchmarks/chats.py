"""Reading, encoding and training on chats, beside TRL's `SFTTrainer`: `python -m benchmarks.chats`.

Both train on every token, in fp32, and their token ids must be equal. All chats are read and encoded. Training is
timed on the first few updates, which take the same rows.
"""

import json
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import trl
import tyro

import mechmask as mm
from benchmarks.peers import trainer_options
from mechmask.data.synthetic.support import generate_support_chats
from mechmask.training.recipe import Condition
from mechmask.training.rows import Row, make_rows
from mechmask.training.trainer import fit

RECIPE = mm.Recipe(epochs=1, precision="fp32")
_NAMES = mm.Protection(name_column=["name"], protect_column=["email", "phone"])


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    began = time.perf_counter()
    return work(), time.perf_counter() - began


def our_rows(file: Path, checkpoint: mm.Checkpoint, condition: Condition) -> list[Row]:
    corpus = mm.read_corpus(file, checkpoint.tokenizer, None if condition == "plain" else _NAMES)
    return make_rows(corpus.examples, checkpoint.tokenizer, condition, RECIPE.max_length)[0]


def their_trainer(file: Path, model: Any, tokenizer: Any, updates: int) -> Any:
    chats = datasets.load_dataset("json", data_files=str(file), split="train", cache_dir=str(file.parent / "cache"))
    options = trainer_options(RECIPE, bf16=False)
    arguments = trl.SFTConfig(str(file.parent / "trl"), max_steps=updates, gradient_checkpointing=False, **options)
    return trl.SFTTrainer(model, arguments, train_dataset=chats, processing_class=tokenizer)


def one_run(checkpoint: mm.Checkpoint, chats: int, updates: int) -> dict[str, float]:
    """The seconds of each job."""
    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "chats.jsonl"
        file.write_text("\n".join(json.dumps(asdict(chat)) for chat in generate_support_chats(chats)), encoding="utf-8")
        rows, seconds["Reading and encoding"] = timed(lambda: our_rows(file, checkpoint, "plain"))
        _, seconds["Reading and encoding, sealed"] = timed(lambda: our_rows(file, checkpoint, "sealed"))
        our_model, their_model = checkpoint.weights(), checkpoint.weights()
        trainer, seconds["Reading and encoding, TRL"] = timed(
            lambda: their_trainer(file, their_model, checkpoint.tokenizer, updates)
        )
        mm.require(list(trainer.train_dataset["input_ids"]) == [row["input_ids"] for row in rows], "the tokens differ")

        first = rows[: updates * RECIPE.batch_size]
        in_their_order = [
            first[index] for index in np.random.default_rng(RECIPE.seed).permutation(len(first)).argsort()
        ]
        (_, record), seconds["Training"] = timed(lambda: fit(our_model, in_their_order, RECIPE, Path(folder) / "ours"))
        outcome, seconds["Training, TRL"] = timed(trainer.train)
        print(f"Mean loss: ours {record['loss_by_epoch'][0]:.4f}, TRL's {outcome.training_loss:.4f}")
    return seconds


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", chats: int = 10_000, updates: int = 10, runs: int = 3
) -> None:
    datasets.disable_progress_bars()
    checkpoint = mm.Checkpoint.open(model, device="cpu")
    found = [one_run(checkpoint, chats, updates) for _ in range(runs)]
    print("| Work | Median seconds | Fastest to slowest |\n|---|---|---|")
    for job in found[0]:
        seconds = [run[job] for run in found]
        print(f"| {job} | {np.median(seconds):.1f} | {min(seconds):.1f} to {max(seconds):.1f} |")


if __name__ == "__main__":
    tyro.cli(main)
