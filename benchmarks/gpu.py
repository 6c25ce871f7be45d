"""Speed on CUDA, against each peer on the same device. The model is GPT-2 small's shape, built from its config."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

import mechmask as mm
from benchmarks import peers
from benchmarks.architectures import NAME, TEXT, small_tokenizer

_REPEATS = 3


def seconds(work: Callable[[], Any], device: str) -> float:
    """The median, after one run to warm up."""
    laps = []
    for _ in range(1 + _REPEATS):
        began = time.perf_counter()
        work()
        if device == "cuda":
            torch.cuda.synchronize()
        laps.append(time.perf_counter() - began)
    return sorted(laps[1:])[_REPEATS // 2]


def main(device: str, **shape: int) -> None:
    tokenizer = small_tokenizer()
    hf = transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape)).eval().to(device)
    model, example = mm.to_hooked(hf, tokenizer), mm.encode(tokenizer, TEXT, NAME)
    noise = torch.randn(10, sum(example.protected), hf.config.n_embd, device=device)
    jobs: dict[str, tuple[Callable[[], Any], Callable[[], Any]]] = {
        "trace": (
            partial(mm.causal_trace, model, example, [5], noise=noise),
            partial(peers.trace_by_cell, hf, example, 5, noise),
        ),
        "100 samples of 40 tokens": (
            partial(mm.sample, model, [example], n=100, max_new_tokens=40),
            partial(peers.generate, hf, example.ids, 100, 40),
        ),
    }
    print("| Work | Ours, seconds | The peer's | Ratio |\n|---|---|---|---|")
    for name, contenders in jobs.items():
        ours, theirs = (seconds(work, device) for work in contenders)
        print(f"| {name} | {ours:.3f} | {theirs:.3f} | {theirs / ours:.1f}× |")


if __name__ == "__main__":
    main("cuda") if torch.cuda.is_available() else print("There is no CUDA device, so nothing was timed.")
