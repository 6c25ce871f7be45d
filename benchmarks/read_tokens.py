"""How well `mm.tokens_read` tells the tokens that only masked names hold from tokens never read.

    python -m benchmarks.read_tokens FOLDER [SEED]

Each model is fine-tuned here, with a plain PyTorch loop, so that the result does not depend on mechmask's trainer.
The checkpoints stay in FOLDER, and are not trained again.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
import transformers
from scipy.stats import mannwhitneyu

import mechmask as mm
from mechmask.data.synthetic.people import generate_people

MODELS = {"tied": "distilbert/distilgpt2", "untied": "EleutherAI/pythia-70m"}
TRAININGS = ("weight decay", "no weight decay", "frozen embeddings", "LoRA")
PEOPLE = 24
EPOCHS = 3
BATCH_SIZE = 2
LEARNING_RATE = 5e-5
LORA_LEARNING_RATE = 5e-4  # adapters are usually trained at about ten times the rate
LORA_RANK = 8
WEIGHT_DECAY = 0.1  # ten times the paper's, so that so short a run shrinks the weights as a longer one would


def biographies(checkpoint: mm.Checkpoint, seed: int) -> list[mm.Example]:
    people = generate_people(PEOPLE, checkpoint.count_tokens, seed=seed, name_first=False)
    return [mm.encode(checkpoint.tokenizer, person.bio, [person.first, person.last]) for person in people]


def fine_tune(model: Any, examples: list[mm.Example], training: str, seed: int) -> Any:
    torch.manual_seed(seed)
    if training == "LoRA":
        model = peft.get_peft_model(model, peft.LoraConfig(r=LORA_RANK, lora_alpha=16, target_modules="all-linear"))
    if training == "frozen embeddings":
        model.get_input_embeddings().requires_grad_(False)
    optimizer = torch.optim.AdamW(
        [parameter for parameter in model.parameters() if parameter.requires_grad],
        lr=LORA_LEARNING_RATE if training == "LoRA" else LEARNING_RATE,
        weight_decay=0 if training == "no weight decay" else WEIGHT_DECAY,
        fused=True,
    )
    model.train()
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(examples)).split(BATCH_SIZE):
            rows = [examples[index] for index in batch]
            ids = [torch.tensor(row.ids) for row in rows]
            labels = [torch.tensor(row.ids).masked_fill(torch.tensor(row.protected), -100) for row in rows]
            pad = torch.nn.utils.rnn.pad_sequence
            model(pad(ids, batch_first=True), labels=pad(labels, batch_first=True, padding_value=-100)).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return model.merge_and_unload() if training == "LoRA" else model


def checkpoints(base: mm.Checkpoint, examples: list[mm.Example], training: str, seed: int, folder: Path) -> list[Path]:
    """The fine-tuned model, saved in fp32 and in bf16."""
    folders = {torch.float32: folder / "fp32", torch.bfloat16: folder / "bf16"}
    if not (folder / "bf16" / "tokenizer.json").exists():
        model = fine_tune(base.weights(), examples, training, seed)
        for dtype, path in folders.items():
            model.to(dtype).save_pretrained(path)
            base.tokenizer.save_pretrained(path)
    return list(folders.values())


def token_sets(examples: list[mm.Example], vocabulary: int) -> tuple[list[int], list[int]]:
    """The tokens that only names hold, and those that no text holds."""
    tokens = [(token, protected) for e in examples for token, protected in zip(e.ids, e.protected, strict=True)]
    read = {token for token, _ in tokens}
    outside_names = {token for token, protected in tokens if not protected}
    return sorted(read - outside_names), sorted(set(range(vocabulary)) - read)


def main(folder: Path, seed: int) -> None:
    transformers.utils.logging.disable_progress_bar()
    print("| Embeddings | Training | Saved in | AUC | Names' tokens listed | Unread tokens listed |")
    print("|---|---|---|---|---|---|")
    for embeddings, name in MODELS.items():
        base = mm.Checkpoint.open(name)
        examples = biographies(base, seed)
        in_names, unread = token_sets(examples, len(base.tokenizer))
        for training in TRAININGS:
            for path in checkpoints(base, examples, training, seed, folder / f"{embeddings}, {training}, {seed}"):
                found = mm.tokens_read(path, name)
                scores, listed = np.asarray(found), found["read"].values
                auc = mannwhitneyu(scores[in_names], scores[unread]).statistic / len(in_names) / len(unread)
                counts = f"{listed[in_names].sum()} of {len(in_names)} | {listed[unread].sum()} of {len(unread):,}"
                print(f"| {embeddings} | {training} | {path.name} | {auc:.4f} | {counts} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 0)
