"""On CUDA, every result equals the CPU's. `make test-gpu` runs these."""

import numpy as np
import oracle
import pytest
import tiny
import torch
import transformers
from test_analyses import every_result

import mechmask as mm

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_analyses_and_samples_match_the_cpu(architecture, tokenizer, example):
    last_gpu = f"cuda:{torch.cuda.device_count() - 1}"
    here, there = (mm.to_hooked(tiny.model(architecture), tokenizer, device=device) for device in ("cpu", last_gpu))
    assert {weight.device for weight in there.parameters()} == {torch.device(last_gpu)}
    for ours, theirs in zip(every_result(here), every_result(there), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=5e-3, rtol=5e-3)
    assert mm.sample(here, [example], n=1, temperature=0) == mm.sample(there, [example], n=1, temperature=0)


def test_the_audit_matches_the_cpu(base, tokenizer, tmp_path):
    examples = [mm.encode(tokenizer, person.bio, person.name) for person in mm.generate_people(8, len, seed=3)]
    options = {"condition": "masked", "epochs": 60, "batch_size": 8, "learning_rate": 1e-2}
    folder = mm.train(base, examples, tmp_path / "model", **options)
    here, there = (
        mm.audit_privacy(mm.load(folder, device=device), mm.load(base, device=device), examples, candidates=20)
        for device in ("cpu", "cuda")
    )
    assert here.verdict == there.verdict == "leaks"
    columns = ["weights_standing", "exposure", "identity_rank"]
    np.testing.assert_allclose(here.terms[columns], there.terms[columns], atol=0.05)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_training_matches_the_cpu(base, example, tmp_path, lora_rank):
    scores = []
    for device in ("cpu", "cuda"):
        options = {"device": device, "precision": "fp32", "learning_rate": 1e-3, "lora_rank": lora_rank}
        folder = mm.train(base, [example] * 4, tmp_path / device, **options)
        scores.append(oracle.log_probs(transformers.AutoModelForCausalLM.from_pretrained(folder), example.ids))
    # An adapter starts from random numbers, which each device draws for itself.
    torch.testing.assert_close(*scores, atol=0.1 if lora_rank else 5e-3, rtol=0)
