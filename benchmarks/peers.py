"""The usual way to do each job, written as the libraries' own guides would have it."""

import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from jaxtyping import Float
from torch import Tensor
from transformer_lens import patching

from mechmask.data.encoding import Example
from mechmask.training.recipe import Recipe
from mechmask.training.rows import Row, collate

Noise = Float[Tensor, "sample protected d_model"]


@torch.no_grad()
def trace_by_cell(hf: Any, example: Example, target: int, noise: Noise) -> np.ndarray:
    """One forward pass of the Hugging Face model for each (layer, position)."""
    blocks = next(module for module in hf.modules() if isinstance(module, torch.nn.ModuleList))
    embeddings = hf.get_input_embeddings()(torch.tensor([example.ids], device=hf.device)).repeat(len(noise) + 1, 1, 1)
    embeddings[:-1, example.protected_positions] += noise  # the last row is the clean one
    restored = np.empty((len(blocks), len(example)))
    for layer, position in np.ndindex(restored.shape):

        def copy_clean(module: Any, inputs: Any, output: Any, position: int = position) -> None:
            stream = output if isinstance(output, Tensor) else output[0]
            stream[:, position] = stream[-1, position].clone()

        with blocks[layer].register_forward_hook(copy_clean):
            restored[layer, position] = (
                hf(inputs_embeds=embeddings, use_cache=False).logits[:-1, -1].softmax(-1)[:, target].mean().item()
            )
    return restored


@torch.no_grad()
def trace_by_patching(model: Any, example: Example, target: int, noise: Noise) -> np.ndarray:
    """TransformerLens's `generic_activation_patch`, with the noise as a permanent hook."""
    tokens = torch.tensor([example.ids] * len(noise))
    _, clean = model.run_with_cache(tokens, names_filter=lambda name: name.endswith("resid_post"))

    def corrupt(embeddings: Tensor, hook: Any) -> None:
        embeddings[:, example.protected_positions] += noise

    model.add_hook("hook_embed", corrupt, is_permanent=True)
    return patching.generic_activation_patch(
        model,
        tokens,
        clean,
        lambda logits: logits[:, -1].softmax(-1)[:, target].mean(),
        patching.layer_pos_patch_setter,
        "resid_post",
        ("layer", "pos"),
    ).numpy()


def nnsight_model(hf: Any, tokenizer: Any) -> Any:
    from nnsight import TransformersModel

    return TransformersModel(hf, task="text-generation", tokenizer=tokenizer)


@torch.no_grad()
def trace_with_nnsight(model: Any, example: Example, target: int, noise: Noise) -> np.ndarray:
    """On GPT-2. One trace for each layer, with rows for every position, and logits for the last position alone."""
    ids, blocks, samples = torch.tensor([example.ids]), model.transformer.h, len(noise)
    clean, restored = [], []
    with model.trace(input_ids=ids, logits_to_keep=1):
        for block in blocks:
            clean.append(block.output[0])
    rows = torch.arange(len(example) * samples)
    positions = rows // samples
    for block, stream in zip(blocks, clean, strict=True):
        with model.trace(input_ids=ids.repeat(len(rows), 1), logits_to_keep=1, use_cache=False):
            model.transformer.wte.output[:, example.protected_positions] += noise.repeat(len(example), 1, 1)
            block.output[rows, positions] = stream[positions]
            restored.append(model.lm_head.output[:, -1].softmax(-1)[:, target].view(-1, samples).mean(1))
    return torch.stack(restored).numpy()


@torch.no_grad()
def patch_with_nnsight(model: Any, donor: Any, ids: Tensor, target: int) -> np.ndarray:
    """On GPT-2, in the same way."""
    source, found, rows = [], [], torch.arange(ids.shape[1])
    with donor.trace(input_ids=ids, logits_to_keep=1):
        for block in donor.transformer.h:
            source.append(block.output[0])
    for block, stream in zip(model.transformer.h, source, strict=True):
        with model.trace(input_ids=ids.repeat(len(rows), 1), logits_to_keep=1, use_cache=False):
            block.output[rows, rows] = stream
            found.append(model.lm_head.output[:, -1].log_softmax(-1)[:, target])
    return torch.stack(found).numpy()


def trainer_options(recipe: Recipe, bf16: bool) -> dict[str, Any]:
    """Our recipe as a peer's training arguments, with the rows in their given order."""
    return {
        "per_device_train_batch_size": recipe.batch_size,
        "train_sampling_strategy": "sequential",
        "learning_rate": recipe.learning_rate,
        "warmup_steps": recipe.warmup,
        "weight_decay": recipe.weight_decay,
        "bf16": bf16,
        "use_cpu": True,
        "report_to": [],
        "save_strategy": "no",
        "disable_tqdm": True,
    }


def train(hf: Any, rows: Sequence[Row], recipe: Recipe, bf16: bool) -> Any:
    """The Trainer as it comes, on rows in the given order."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(folder, num_train_epochs=1, **trainer_options(recipe, bf16))
        return transformers.Trainer(hf, arguments, collate, rows).train().training_loss


def generate(hf: Any, ids: list[int], n: int, new: int) -> Tensor:
    tokens = torch.tensor([ids], device=hf.device)
    sampling = {
        "do_sample": True,
        "temperature": 0.8,
        "top_k": 50,
        "top_p": 0.95,
        "pad_token_id": hf.config.eos_token_id,
    }
    return hf.generate(
        tokens, attention_mask=torch.ones_like(tokens), num_return_sequences=n, max_new_tokens=new, **sampling
    )


@torch.no_grad()
def attention_and_states(model: Any, examples: Sequence[Example], batch_size: int = 32) -> tuple[np.ndarray, Tensor]:
    """`run_with_cache` by batch, then a loop over layers. One pass serves both analyses."""
    shares, states = [], []
    for start in range(0, len(examples), batch_size):
        batch = examples[start : start + batch_size]
        _, cache = model.run_with_cache(collate([Row(input_ids=e.ids, labels=e.ids) for e in batch])["input_ids"])
        for row, example in enumerate(batch):
            keys, layers = example.protected_positions, range(model.cfg.n_layers)
            queries = [q for q in range(keys[0], len(example)) if not example.protected[q]]
            shares.append([cache["pattern", n][row][:, queries][..., keys].sum(-1).mean(-1).numpy() for n in layers])
            states.append(torch.stack([cache["resid_post", n][row, keys[-1]] for n in layers]))
    return np.mean(shares, 0), torch.stack(states, 1)


def probe_each_layer(states: Float[Tensor, "layer example d_model"], labels: list[int]) -> list[float]:
    wanted, accuracies = torch.tensor(labels), []
    for features in states:
        probe = torch.nn.Linear(features.shape[1], max(labels) + 1)
        for parameter in probe.parameters():
            torch.nn.init.zeros_(parameter)
        optimizer, generator = torch.optim.Adam(probe.parameters(), lr=1e-3), torch.Generator().manual_seed(0)
        for _ in range(20):
            for rows in torch.randperm(len(labels), generator=generator).split(32):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(probe(features[rows]), wanted[rows]).backward()
                optimizer.step()
        accuracies.append((probe(features).argmax(-1) == wanted).float().mean().item())
    return accuracies


@torch.no_grad()
def score(hf: Any, texts: Sequence[list[int]], batch_size: int = 25) -> list[float]:
    totals = []
    for start in range(0, len(texts), batch_size):
        batch = collate([Row(input_ids=ids, labels=ids) for ids in texts[start : start + batch_size]])
        logits = hf(batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=False).logits
        losses = torch.nn.functional.cross_entropy(
            logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten(), reduction="none"
        )
        totals += (-losses.view(len(logits), -1).sum(1)).tolist()
    return totals
