"""The jobs that compare two models or split a logit, each beside the same job written with plain hooks."""

import copy
import tempfile
from functools import partial
from typing import Any

import numpy as np
import torch
from einops import einsum, rearrange
from torch import Tensor

import mechmask as mm
from benchmarks import peers
from benchmarks.cases import NNSIGHT, OURS, Case, Work, biographies
from mechmask.data.synthetic.people import generate_people

PROMPT, TARGET, VERSUS = "The Space Needle is located in the downtown area of", " Seattle", " Paris"
_NUDGE = 0.02  # of each weight's own spread: about as far as a fine-tune moves them


def _pair(name: str) -> tuple[Any, Any, Any]:
    """A Hugging Face model, a slightly different one, and their tokenizer."""
    checkpoint = mm.Checkpoint.open(name)
    hf = checkpoint.weights().requires_grad_(False)
    other, generator = copy.deepcopy(hf), torch.Generator().manual_seed(0)
    for weight in other.parameters():
        weight += _NUDGE * weight.std() * torch.randn(weight.shape, generator=generator)
    return hf, other, checkpoint.tokenizer


def _stream(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


def patch(name: str, contender: str) -> Work:
    hf, other, tokenizer = _pair(name)
    ids, (target,) = torch.tensor([tokenizer(PROMPT).input_ids]), tokenizer(TARGET).input_ids
    if contender == OURS:
        model, donor = (mm.to_hooked(each, tokenizer) for each in (hf, other))
        return lambda: mm.patch_between(model, donor, PROMPT, TARGET).score_restored.values
    if contender == NNSIGHT:
        wrapped = [peers.nnsight_model(each, tokenizer) for each in (hf, other)]
        return partial(peers.patch_with_nnsight, wrapped[0], wrapped[1], ids, target)

    def layer_by_layer() -> np.ndarray:
        """One pass for each layer, with a row for each position, and logits for the last position alone."""
        source, rows, found = [], torch.arange(ids.shape[1]), []
        hooks = [
            b.register_forward_hook(lambda _, __, out: source.append(_stream(out)[0])) for b in other.transformer.h
        ]
        other.transformer(ids)
        for hook in hooks:
            hook.remove()
        for block, values in zip(hf.transformer.h, source, strict=True):

            def put(module: Any, inputs: Any, output: Any, values: Tensor = values) -> None:
                _stream(output)[rows, rows] = values

            with block.register_forward_hook(put):
                found.append(hf(ids.repeat(len(rows), 1), logits_to_keep=1).logits[:, -1].log_softmax(-1)[:, target])
        return torch.stack(found).numpy()

    return layer_by_layer


def attribute(name: str, contender: str) -> Work:
    hf, _, tokenizer = _pair(name)
    if contender == OURS:
        model, attribution = mm.to_hooked(hf, tokenizer), mm.logit_attribution  # imported now, as the peer's code is
        return lambda: attribution(model, PROMPT, TARGET, versus=VERSUS).by_head.values

    def with_hooks() -> np.ndarray:
        mixed, last, body = list[Tensor](), list[Tensor](), hf.transformer
        for block in body.h:
            block.attn.c_proj.register_forward_pre_hook(lambda _, inputs: mixed.append(inputs[0][0, -1]))
        body.ln_f.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0][0, -1]))
        body(torch.tensor([tokenizer(PROMPT).input_ids]))
        (target,), (versus,) = tokenizer([TARGET, VERSUS]).input_ids
        along = body.ln_f.weight * (hf.lm_head.weight[target] - hf.lm_head.weight[versus]) / last[0].std(correction=0)
        reads = torch.stack([block.attn.c_proj.weight @ (along - along.mean()) for block in body.h])
        by_head = rearrange(torch.stack(mixed) * reads, "layer (head d) -> layer head d", head=hf.config.n_head)
        return by_head.sum(-1).numpy()

    return with_hooks


def direction(name: str, contender: str) -> Work:
    (hf, _, tokenizer), texts = _pair(name), [bio.cut(0, 20 + n % 20) for n, bio in enumerate(biographies(name, 64))]
    if contender == OURS:
        model = mm.to_hooked(hf, tokenizer)
        return lambda: mm.direction(model, texts[:32], texts[32:]).values

    def mean_stream(group: list[mm.Example]) -> Tensor:
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(text.ids) for text in group], batch_first=True)
        at_end = torch.nn.functional.one_hot(torch.tensor([len(text) - 1 for text in group]), ids.shape[1]).float()
        sums = []

        def add(module: Any, inputs: Any, output: Any) -> None:
            sums.append(einsum(_stream(output), at_end, "text position d, text position -> d"))

        hooks = [block.register_forward_hook(add) for block in hf.transformer.h]
        hf.transformer(ids, use_cache=False)
        for hook in hooks:
            hook.remove()
        return torch.stack(sums) / len(group)

    return lambda: (mean_stream(texts[:32]) - mean_stream(texts[32:])).numpy()


def grafts(name: str, contender: str) -> Work:
    (hf, other, tokenizer), texts = _pair(name), biographies(name, 6)
    if contender == OURS:
        model, donor = (mm.to_hooked(each, tokenizer) for each in (hf, other))
        chosen = {part: (part, None) for part in ("attention", "mlp")}
        return lambda: mm.graft_table(model, donor, texts, chosen).values[:, 0]

    def by_state_dicts() -> list[float]:
        own, theirs, found = copy.deepcopy(hf.state_dict()), other.state_dict(), []
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(text.ids) for text in texts], batch_first=True)
        mask = torch.nn.utils.rnn.pad_sequence([torch.tensor(text.protected) for text in texts], batch_first=True)
        for part in ("nothing", ".attn.", ".mlp.", ""):
            hf.load_state_dict({key: (theirs if part in key else own)[key] for key in own})
            scores = hf(ids, use_cache=False).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])
            found.append(float(scores[mask[:, 1:]].mean()))
        return found

    return by_state_dicts


def weights(name: str, contender: str) -> Work:
    """From checkpoints on disk, so loading counts."""
    hf, other, tokenizer = _pair(name)
    folder = tempfile.TemporaryDirectory()
    other.save_pretrained(folder.name)
    tokenizer.save_pretrained(folder.name)
    if contender == OURS:
        weight_diff = mm.weight_diff  # imported now, as the peer's code is
        return lambda: weight_diff(folder.name, name).sel(part="mlp").values

    def by_state_dicts() -> list[float]:
        after, before = (type(hf).from_pretrained(source).state_dict() for source in (folder.name, name))
        squares = {key: [(after[key] - old).square().sum(), old.square().sum()] for key, old in before.items()}
        by_layer = [[pair for key, pair in squares.items() if f".{n}.mlp" in key] for n in range(hf.config.n_layer)]
        return [float(np.sqrt(np.divide(*np.sum(pairs, axis=0)))) for pairs in by_layer]

    return by_state_dicts


def long_trace(tokens: int, samples: int, name: str, contender: str) -> Work:
    """The answer is each cell's indirect effect. The protected name stands near the start."""
    model = mm.load(name)
    people = generate_people(8, mm.Checkpoint.open(name).count_tokens, seed=1)
    first, story = people[0], " ".join(person.bio.replace(person.last, "she") for person in people[1:])
    opening, ending = f"Hello, my name is {first.name}. I have read this.", f" Thank you, {first.first}"
    room = tokens - len(mm.encode(model.tokenizer, opening + ending))
    text = f"{opening} {mm.encode(model.tokenizer, story).cut(0, room).text}{ending}"
    example = mm.encode(model.tokenizer, text, spans=[(opening.index(first.name), opening.index(". I"))])
    target = mm.encode(model.tokenizer, f" {first.last}").ids[:1]
    method: Any = "exact" if contender == "our exact tracer" else "attribution"
    return lambda: mm.causal_trace(model, example, target, samples=samples, method=method).values


CASES = {
    "patch between models": Case(patch, (OURS, NNSIGHT, "batched hooks"), 1e-3),
    "logit attribution": Case(attribute, (OURS, "hooks"), 1e-3),
    "direction, 64 texts": Case(direction, (OURS, "hooks"), 1e-2),
    "graft table, 6 texts": Case(grafts, (OURS, "state dicts"), 1e-3),
    "weight diff": Case(weights, (OURS, "state dicts"), 1e-4),
    "attribution, 100 tokens": Case(partial(long_trace, 100, 2), (OURS, "our exact tracer"), 0.1),
    "SmolLM2: attribution, 200 tokens": Case(
        partial(long_trace, 200, 10), (OURS,), model="HuggingFaceTB/SmolLM2-135M-Instruct"
    ),
}
