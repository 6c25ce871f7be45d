"""What each CPU speed-up saves: a job's time with all of them, against its time with that one switched off.

Every timing has a forked process of its own, since a speed-up may leave the allocator or a kernel cache changed.
"""

import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor

import mechmask as mm
from benchmarks.cases import OPENING, biographies
from mechmask import cpu
from mechmask.cpu import inference, memory, products, training, vocabulary
from mechmask.data.synthetic.names import made_up_names
from mechmask.storage.checkpoints import Checkpoint
from mechmask.training import trainer
from mechmask.training.loss import FastLoss
from mechmask.training.recipe import DEFAULT_MODEL, Precision, Recipe
from mechmask.training.rows import make_rows

Job = Callable[[], list[float]]
"""Does some work, and returns the seconds of each of its parts."""

_UPDATES = 7
_WARM_UPDATES = 2  # these touch the optimizer's memory for the first time, and are not counted


def _update(precision: Precision, lengths: tuple[int, ...] = (256, 256)) -> list[float]:
    """A batch has a row for each of `lengths`, to which the biographies are cut in turn."""
    checkpoint, ends, bios = Checkpoint.open(DEFAULT_MODEL), [], biographies(DEFAULT_MODEL, len(lengths) * _UPDATES)
    examples = [bio.cut(0, length) for bio, length in zip(bios, cycle(lengths))]
    rows, _ = make_rows(examples, checkpoint.tokenizer, "masked", 256)
    recipe = Recipe(epochs=1, precision=precision, batch_size=len(lengths))

    @contextmanager
    def stopwatch(*unused: Any) -> Iterator[Callable[[int], None]]:
        yield lambda steps: ends.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder, patch.object(trainer, "bar", stopwatch):
        trainer.fit(checkpoint.weights(), rows, recipe, Path(folder))
    return np.diff(ends[_WARM_UPDATES - 1 :]).tolist()


def _timed(work: Callable[..., Any], *args: Any, **options: Any) -> list[float]:
    began = time.perf_counter()
    work(*args, **options)
    return [time.perf_counter() - began]


@cache
def _model() -> Any:
    return mm.load(DEFAULT_MODEL, device="cpu")


def _sample(n: int, bf16: bool) -> list[float]:
    return _timed(mm.sample, _model(), [OPENING], n=n, max_new_tokens=24, bf16=bf16)


def _score(count: int, dtype: str) -> list[float]:
    model = _model() if dtype == "float32" else mm.load(DEFAULT_MODEL, dtype=dtype, device="cpu")
    names = list(islice(made_up_names(1), count))
    return _timed(mm.score_candidates, model, biographies(DEFAULT_MODEL, 2)[0], names)


def _no_shape(trained: Tensor) -> Tensor:
    """It fits no layer's input, so each layer takes all its positions."""
    return trained.flatten()


def _never(weight: Tensor) -> bool:
    return False


JOBS: dict[str, Job] = {
    "an update in bf16": partial(_update, "bf16"),
    "an update in fp32": partial(_update, "fp32"),
    "an update of uneven rows": partial(_update, "fp32", (10, 20, 30, 40, 50, 60, 70, 80)),
    "50 samples of 24 tokens": partial(_sample, 50, bf16=False),
    "200 samples with bf16=True": partial(_sample, 200, bf16=True),
    "scoring 40 names": partial(_score, 40, "float32"),
    "scoring 10 names in 16 bits": partial(_score, 10, "float16"),
}


def _stock_unembedding(x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, *unused: Any) -> Tensor:
    return -F.cross_entropy(F.linear(x, weight, bias), targets, reduction="none")


def _stock_embedding(ids: Tensor, weight: Tensor, padding: int | None, *unused: Any) -> Tensor:
    return F.embedding(ids, weight, padding)


@contextmanager
def _stock_layout() -> Iterator[None]:
    _model.cache_clear()
    with patch.object(cpu, "laid_out", lambda name, weight: weight):
        yield


@dataclass(frozen=True)
class Trick:
    name: str
    job: str
    switched_off: Callable[[], AbstractContextManager[Any]]


_USUAL_UPDATE = "an update in bf16" if cpu.has_bf16() else "an update in fp32"
TRICKS = [
    Trick(
        "sliced unembedding",
        _USUAL_UPDATE,
        partial(patch.object, vocabulary.Unembedding, "apply", _stock_unembedding),
    ),
    Trick(
        "sparse embedding gradient",
        _USUAL_UPDATE,
        partial(patch.object, vocabulary.Embedding, "apply", _stock_embedding),
    ),
    Trick("padding skipped", "an update of uneven rows", partial(patch.object, training, "_needed", _no_shape)),
    Trick("bf16 products", "an update in bf16", partial(patch.object, FastLoss, "_dtype", torch.float32)),
    Trick("oneDNN's backward pass", "an update in fp32", partial(patch.object, products.Product, "apply", F.linear)),
    Trick("oneDNN's products", "50 samples of 24 tokens", partial(patch.object, products, "HAS_ONEDNN", False)),
    Trick("weights in reading order", "50 samples of 24 tokens", _stock_layout),
    Trick(
        "bf16 copies of the weights",
        "200 samples with bf16=True",
        partial(patch.object, inference._RoundedInference, "linear", inference._FastInference.linear),
    ),
    Trick(
        "small batches", "scoring 40 names", partial(patch.object, memory, "_CPU_FLOATS", memory._ACCELERATOR_FLOATS)
    ),
    Trick("widened products", "scoring 10 names in 16 bits", partial(patch.object, products, "is_emulated", _never)),
]
if not cpu.has_bf16():  # these are never used on such a processor
    TRICKS = [trick for trick in TRICKS if "bf16" not in trick.job]
if not products.HAS_ONEDNN:
    TRICKS = [trick for trick in TRICKS if "oneDNN" not in trick.name]


def _measure(job: str, trick: int | None, threads: int) -> list[float]:
    torch.set_num_threads(threads)
    with nullcontext() if trick is None else TRICKS[trick].switched_off():
        return JOBS[job]()


def main(only: tyro.conf.Positional[tuple[str, ...]] = (), repeats: int = 3) -> None:
    """Time each CPU speed-up alone, on GPT-2 small.

    Args:
        only: Time only the speed-ups whose names hold one of these.
        repeats: How often each is timed, in turn with the others. The quickest time of each part counts.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    _model()
    chosen = [n for n, trick in enumerate(TRICKS) if not only or any(part in trick.name for part in only)]
    print("| Speed-up | Job | Seconds with it | Without | Saves |\n" + "|---" * 5 + "|")
    for job in dict.fromkeys(TRICKS[n].job for n in chosen):
        tricks = [n for n in chosen if TRICKS[n].job == job]
        laps: dict[int | None, list[list[float]]] = {n: [] for n in [None, *tricks]}
        for n in list(laps) * repeats:
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                laps[n].append(process.submit(_measure, job, n, threads).result())
        seconds = {n: np.min(found, axis=0).mean() for n, found in laps.items()}
        for n in tricks:
            saved = 1 - seconds[None] / seconds[n]
            print(f"| {TRICKS[n].name} | {job} | {seconds[None]:.2f} | {seconds[n]:.2f} | {saved:.0%} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main, prog="python -m benchmarks.tricks")
