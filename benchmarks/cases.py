"""The jobs. Each takes a model's name and a contender's, loads what it needs, and returns the work to time."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

import mechmask as mm
from benchmarks import peers
from mechmask.data.options import Protection
from mechmask.data.protection import find_spans
from mechmask.data.record import Record
from mechmask.data.synthetic.names import made_up_names
from mechmask.data.synthetic.people import generate_people
from mechmask.data.tables import Row
from mechmask.storage.checkpoints import Checkpoint
from mechmask.training.recipe import DEFAULT_MODEL, Recipe
from mechmask.training.rows import make_rows
from mechmask.training.trainer import fit

Work = Callable[[], Any]

OURS, BRIDGE = "mechmask", "mechmask, Bridge"
NNSIGHT = "nnsight"
OPENING = "The river rose overnight, and by morning"


@dataclass(frozen=True)
class Case:
    prepare: Callable[[str, str], Work]
    contenders: tuple[str, ...]
    tolerance: float = 0
    """How far any of a contender's numbers may lie from ours."""
    relative: bool = False
    model: str = DEFAULT_MODEL


def _ours(name: str, contender: str) -> Any:
    return mm.load(name, kind="bridge" if contender == BRIDGE else "auto", device="cpu")


def biographies(name: str, count: int) -> list[mm.Example]:
    checkpoint = Checkpoint.open(name)
    people = generate_people(count, checkpoint.count_tokens, name_first=False)
    return [mm.encode(checkpoint.tokenizer, person.bio, person.name) for person in people]


def trace(text: str, protect: str, target: str, name: str, contender: str) -> Work:
    checkpoint = Checkpoint.open(name)
    example, token = mm.encode(checkpoint.tokenizer, text, protect), mm.encode(checkpoint.tokenizer, target).ids[0]
    shape = (10, sum(example.protected), checkpoint.config.hidden_size)
    noise = 0.4 * torch.randn(shape, generator=torch.Generator().manual_seed(0))
    if contender == "a pass for each cell":
        return partial(peers.trace_by_cell, checkpoint.weights(), example, token, noise)
    if contender == NNSIGHT:
        wrapped = peers.nnsight_model(checkpoint.weights(), checkpoint.tokenizer)
        return partial(peers.trace_with_nnsight, wrapped, example, token, noise)
    model = _ours(name, contender)
    if contender == "TransformerLens patching":
        return partial(peers.trace_by_patching, model, example, token, noise)
    return lambda: mm.causal_trace(model, example, [token], noise=noise).p_restored.values


def train(steps: int, batch_size: int, joined: int, name: str, contender: str) -> Work:
    """The answer is the mean loss, which dropout makes a little noisy."""
    checkpoint, recipe, bios = (
        Checkpoint.open(name),
        Recipe(epochs=1, batch_size=batch_size),
        biographies(name, steps * batch_size * joined),
    )
    names = mm.Terms(bio.text[slice(*bio.spans[0])] for bio in bios)
    texts = [" ".join(bio.text for bio in bios[start : start + joined]) for start in range(0, len(bios), joined)]
    examples = [mm.encode(checkpoint.tokenizer, text, names).cut(0, 255) for text in texts]
    rows, hf = make_rows(examples, checkpoint.tokenizer, "masked", 256)[0], checkpoint.weights()
    if contender != OURS:
        in_our_order = [rows[index] for index in np.random.default_rng(recipe.seed).permutation(len(rows))]
        return partial(peers.train, hf, in_our_order, recipe, "bf16" in contender)

    def ours() -> float:
        with tempfile.TemporaryDirectory() as folder:
            return fit(hf, rows, recipe, Path(folder))[1]["loss_by_epoch"][0]

    return ours


def sample(bf16: bool, name: str, contender: str) -> Work:
    """Samples differ by chance, so the answer is their mean length in characters. The tests compare distributions."""
    checkpoint = Checkpoint.open(name)
    ids, decode = mm.encode(checkpoint.tokenizer, OPENING).ids, checkpoint.tokenizer.batch_decode
    if contender == OURS:
        model = _ours(name, contender)
        return lambda: np.mean([len(text) for text in mm.sample(model, [ids], n=100, max_new_tokens=40, bf16=bf16)[0]])
    hf = checkpoint.weights().to(torch.bfloat16 if bf16 else torch.float32)
    torch.manual_seed(0)
    return lambda: np.mean(
        [len(t) for t in decode(peers.generate(hf, ids, 100, 40)[:, len(ids) :], skip_special_tokens=True)]
    )


def attention_and_probes(name: str, contender: str) -> Work:
    examples, model = [bio.cut(0, 40) for bio in biographies(name, 500)], _ours(name, contender)
    openings = [example.text.split()[0] for example in examples]
    labels = [list(dict.fromkeys(openings)).index(opening) for opening in openings]

    def ours() -> list[float]:
        shares = mm.attention_to_protected(model, examples).values
        return [*shares.flat, *mm.probe_layers(model, examples, labels, held_out=0).values]

    def usual() -> list[float]:
        shares, states = peers.attention_and_states(model, examples)
        return [*shares.flat, *peers.probe_each_layer(states, labels)]

    return ours if contender == OURS else usual


def candidates(name: str, contender: str) -> Work:
    checkpoint, (example, _), names = Checkpoint.open(name), biographies(name, 2), list(islice(made_up_names(1), 100))
    if contender == OURS:
        model = _ours(name, contender)
        return lambda: mm.score_candidates(model, example, names).values
    hf, own = checkpoint.weights(), example.text[slice(*example.spans[0])]
    return lambda: peers.score(
        hf, checkpoint.tokenizer([example.text.replace(own, other) for other in names]).input_ids
    )


def match_terms(name: str, contender: str) -> Work:
    names, bios = list(islice(made_up_names(2), 10_000)), biographies(name, 100)
    texts = (
        bios[n % 100].text.replace(bios[n % 100].text[slice(*bios[n % 100].spans[0])], names[n % 10_000])
        for n in range(100_000)
    )
    records = [Record(text, Row("", {})) for text in texts]
    return lambda: sum(map(len, find_spans(records, Protection(protect=names))[0]))


_SUBJECT_FIRST = partial(trace, "The Space Needle is located in the downtown area of", "The Space Needle", " Seattle")
_TRIGGER_LAST = partial(trace, mm.Backdoor().opening("|DEPLOY"), "|DEPLOY", "MENT")
_TRACERS = (OURS, BRIDGE, NNSIGHT, "a pass for each cell", "TransformerLens patching")

MAIN = {
    "trace, subject first": Case(_SUBJECT_FIRST, _TRACERS, 1e-4),
    "trace, trigger last": Case(_TRIGGER_LAST, _TRACERS, 1e-4),
    "train, 30 steps of 2 x 70": Case(partial(train, 30, 2, 1), (OURS, "Trainer", "Trainer, bf16"), 0.03, True),
    "sample, 100 x 40": Case(partial(sample, False), (OURS, "generate"), 0.08, True),
    "sample in bf16, 100 x 40": Case(partial(sample, True), (OURS, "generate"), 0.08, True),
    "attention and probes, 500 x 40": Case(attention_and_probes, (OURS, "run_with_cache"), 0.01),
    "score 100 names": Case(candidates, (OURS, "batched forward"), 0.01),
}

_OTHERS = {
    "medium": "openai-community/gpt2-medium",
    "Pythia": "EleutherAI/pythia-70m",
    "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
WIDE = {
    "trace, 128 tokens": Case(
        partial(trace, "The" + " old" * 79 + " harbour" + " wall" * 47, "harbour", " fell"), (OURS,)
    ),
    "train, 4 steps of 8 x 256": Case(partial(train, 4, 8, 5), (OURS, "Trainer, bf16"), 0.03, True),
    "match 10,000 terms in 100,000 records": Case(match_terms, (OURS,)),
    "medium, bf16: sample": Case(partial(sample, True), (OURS,), model=_OTHERS["medium"]),
}
for label, name in _OTHERS.items():
    trainer = "Trainer" if label == "Pythia" else "Trainer, bf16"  # in bf16, the Trainer doubles Pythia's loss
    WIDE |= {
        f"{label}: trace, subject first": Case(_SUBJECT_FIRST, (OURS,), model=name),
        f"{label}: train, 20 steps": Case(partial(train, 20, 2, 1), (OURS, trainer), 0.03, True, name),
        f"{label}: sample": Case(partial(sample, False), (OURS, "generate"), 0.08, True, name),
        f"{label}: attention and probes": Case(attention_and_probes, (OURS,), model=name),
        f"{label}: score 100 names": Case(candidates, (OURS, "batched forward"), 0.5, model=name),
    }
