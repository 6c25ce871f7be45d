"""Every causal architecture of transformers, built tiny from its config: does it train, load, sample and trace?

    python -m benchmarks.architectures [MODEL_TYPE ...]

A step "works" if its answer is right, or is "refused" in one line. Anything else is a failure, and the exit code is 1.
"""

import multiprocessing
import os
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import mechmask as mm
from benchmarks.tiny_configs import tiny_model
from mechmask.errors import first_line
from mechmask.lens.convert import kind_of

STEPS = ("train", "load", "sample", "trace")
TEXT, NAME = "It was led by Ann Lee in the", "Ann Lee"
_NEW_TOKENS = 3
_TARGET = 5


def small_tokenizer() -> Any:
    return mm.Checkpoint.open("openai-community/gpt2").tokenizer.train_new_from_iterator([TEXT] * 2, 280)


def check(model_type: str, tokenizer: Any, folder: Path) -> dict[str, str]:
    """The outcome of each step. One that follows a refusal to load is left out."""
    try:
        hf = tiny_model(model_type, len(tokenizer))
        hf.save_pretrained(folder / "base")
    except Exception as error:  # each config has its own rules
        return dict.fromkeys(STEPS, f"not built: {first_line(error)}")
    tokenizer.save_pretrained(folder / "base")
    example, loaded = mm.encode(tokenizer, TEXT, NAME), list[Any]()

    def train() -> None:
        trained = mm.train(folder / "base", [example] * 2, folder / "out", condition="masked", epochs=2)
        assert transformers.AutoModelForCausalLM.from_pretrained(trained).dtype == torch.float32

    outcomes = {"train": _outcome(train), "load": _outcome(lambda: loaded.append(mm.load(folder / "base")))}
    for model in loaded:
        outcomes["sample"] = _outcome(partial(_check_sampling, model, hf, example))
        outcomes["trace"] = _outcome(partial(_check_tracing, model, example))
    return outcomes


@torch.no_grad()
def _check_sampling(model: mm.Model, hf: Any, example: mm.Example) -> None:
    """Greedy, on two prompts at once, against whole passes of the Hugging Face model."""
    prompts = [example.ids, example.ids[2:]]
    samples = mm.sample(model, prompts, n=1, max_new_tokens=_NEW_TOKENS, temperature=0)
    for prompt, (text,) in zip(prompts, samples, strict=True):
        new: list[int] = []
        for _ in range(_NEW_TOKENS):
            token = int(hf(input_ids=torch.tensor([prompt + new]), use_cache=False).logits[0, -1].argmax())
            if token == model.tokenizer.eos_token_id:
                break
            new.append(token)
        assert text == model.tokenizer.decode(new), "another continuation"


@torch.no_grad()
def _check_tracing(model: mm.Model, example: mm.Example) -> None:
    """The first layer's cells, against one `run_with_hooks` for each."""
    noise = torch.randn(1, sum(example.protected), model.W_E.shape[1], generator=torch.Generator().manual_seed(0))
    trace = mm.causal_trace(model, example, [_TARGET], noise=noise, metric="log_probability")
    tokens, name, clean = torch.tensor([example.ids]), mm.hooks.residual(0), dict[str, torch.Tensor]()
    run = partial(model.run_with_hooks, tokens, **{"use_cache": False} if kind_of(model) == "bridge" else {})
    run(fwd_hooks=[mm.hooks.record(name, clean)])
    for position in (example.protected_positions[-1], len(example) - 1):
        hooks = [mm.hooks.add_noise(example, noise), mm.hooks.restore(name, position, clean)]
        expected = run(fwd_hooks=hooks)[0, -1].log_softmax(-1)[_TARGET]
        np.testing.assert_allclose(trace.score_restored[0, position], expected, atol=1e-3)
    assert np.ptp(trace.score_restored.values) > 0, "no cell had any effect"


def _outcome(step: Callable[[], None]) -> str:
    try:
        step()
    except mm.InputError as error:
        return f"refused: {error}"
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return f"FAILED: {type(error).__name__} at {Path(place.filename).name}:{place.lineno}: {first_line(error)}"
    return "works"


def _quietly_checked(model_type: str, tokenizer: Any) -> dict[str, str]:
    with (
        tempfile.TemporaryDirectory() as folder,
        open(os.devnull, "w") as nowhere,  # noqa: PTH123
        redirect_stdout(nowhere),
        redirect_stderr(nowhere),
        warnings.catch_warnings(action="ignore"),
    ):
        outcomes = check(model_type, tokenizer, Path(folder))
    return {step: outcome.replace(f"{folder}/", "") for step, outcome in outcomes.items()}


def main(model_types: list[str]) -> int:
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    tokenizer, failures = small_tokenizer(), 0
    _quietly_checked("llama", tokenizer)  # so that each fork finds the libraries imported
    print("| Model type | Train | Load | Sample | Trace | Reason |\n" + "|---" * 6 + "|")
    for model_type in model_types or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        # TransformerLens patches some classes of transformers, so each architecture has a process of its own.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            outcomes = process.submit(_quietly_checked, model_type, tokenizer).result()
        words, _, reasons = zip(*(outcomes.get(step, "").partition(": ") for step in STEPS), strict=True)
        failures += "FAILED" in words
        reason = "; ".join(dict.fromkeys(filter(None, reasons))).replace("|", "\\|")
        print(f"| `{model_type}` | {' | '.join(words)} | {reason} |", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1:]))
