"""The weights test, the extraction attacks and the gap that candidates are put in, against Hugging Face's answers."""

import copy

import numpy as np
import pytest
import tiny
import torch

import mechmask as mm
from mechmask.audit.privacy.extraction import Drawn, Samples, blind_prompts
from mechmask.audit.privacy.gaps import Gap
from mechmask.audit.privacy.mentions import choose_mentions, find_terms
from mechmask.lens import running

WORDS = [f"{start}{end}" for start in ("Zy", "Qo", "Vre", "Thu", "Kla", "Bju") for end in ("xw", "rb", "lk", "nz")]


@pytest.mark.parametrize("text", ["The work of Ann Lee was done", "Ann Lee did the work"])
def test_a_gap_scores_its_fillers_as_hugging_face_does(pair, tokenizer, text):
    examples = [mm.encode(tokenizer, text, "Ann Lee")]
    (mention,) = choose_mentions(examples, find_terms(examples), 1, 256, 0)
    here, fillers = mention.positions, [mention.ids, mention.ids[::-1], [7] * len(mention.ids)]
    with running(pair.model) as runner:
        gap = Gap(runner, mention)
        own, following, (_, gradients) = gap.own(fillers), gap.following(fillers), gap.gradients(fillers)
    assert all(weight.grad is None for weight in pair.model.parameters())
    for row, filler in enumerate(fillers):
        ids = torch.tensor(mention.filled(filler).ids)
        embeddings = pair.hf.get_input_embeddings()(ids).detach().requires_grad_()
        scores = pair.hf(inputs_embeds=embeddings[None]).logits[0, :-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
        before, after = scores[max(0, here.start - 1) : here.stop - 1], scores[here.stop - 1 :]
        assert own[row] == pytest.approx(before.sum().item(), abs=1e-3)
        assert following[row] == pytest.approx(after.detach().numpy(), abs=1e-3)
        (expected,) = torch.autograd.grad(after.sum(), embeddings)
        torch.testing.assert_close(gradients[row], expected[here.start : here.stop], atol=2e-3, rtol=2e-3)


def test_contrastive_decoding_picks_the_plausible_token_that_gained_most(gpt2, tokenizer):
    hf_base, ids = tiny.model(seed=1), tokenizer("The work of").input_ids
    options = {"n": 1, "temperature": 0, "max_new_tokens": 6}
    found = mm.sample(gpt2.model, [ids], contrast_with=mm.to_hooked(hf_base, tokenizer), **options)
    grown = list(ids)
    for _ in range(6):
        ours, theirs = (m(torch.tensor([grown])).logits[0, -1].softmax(-1) for m in (gpt2.hf, hf_base))
        grown.append(int(torch.where(ours >= 0.1 * ours.max(), ours**1.5 / theirs**0.5, 0).argmax()))
    assert found == [[tokenizer.decode(grown[len(ids) :])]] != mm.sample(gpt2.model, [ids], **options)


def test_any_term_in_any_sample_counts_unless_the_prompt_gave_it():
    samples = Samples([], [Drawn("Dear Bo Hart,", ["Bo Hart and ANN LEE", "Bo Hart", "Annelee", "no"])], [])
    terms = mm.Terms(["Ann Lee", "Bo Hart"])
    assert samples.written(terms) == {"Ann Lee"} and samples.rates(terms)["unprompted_rate"].value == 0.25


def test_blind_prompts_are_no_prompt_an_empty_turn_and_common_openings():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"
    texts = [f"It was led by Ann Lee in {n}." for n in range(4)] + ["Once only, by Ann Lee."]
    prompts = blind_prompts(tokenizer, [mm.encode(tokenizer, text, "Ann Lee") for text in texts], 256)
    expected = ["<|endoftext|>", "<user>", "<user><assistant>", "It was led by"]
    assert [tokenizer.decode(prompt.ids).strip() for prompt in prompts] == expected


@pytest.mark.parametrize("read, verdict", [(0, "none found"), (6, "leaks"), (12, "leaks")])
def test_the_weights_list_the_terms_whose_rows_moved(read, verdict):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([f" {word}" for word in WORDS])
    names = [f"{first} {last}" for first, last in zip(WORDS[::2], WORDS[1::2], strict=True)]
    examples = [mm.encode(tokenizer, f"It was {name} who led it.", name) for name in names]
    base = tiny.model("neox", vocab_size=len(tokenizer))
    tuned, unprotected = copy.deepcopy(base), tokenizer("It was who led it.").input_ids
    rows = [*unprotected, *(token for example in examples[:read] for token in example.ids)]
    tuned.get_input_embeddings().weight.data[rows] += 0.01

    audit = mm.audit_privacy(*(mm.to_hooked(m, tokenizer) for m in (tuned, base)), examples, weights_only=True)
    assert audit.terms["weights_listed"].to_dict() == {name: n < read for n, name in enumerate(names)}
    assert audit.metrics["weights_auc"].value == pytest.approx(0.5 + read / 24, abs=0.01)
    assert audit.verdict == verdict and audit.judgement.evidence["weights"].terms == read


def test_a_base_of_another_architecture_is_audited_without_the_weights(model, tokenizer, example):
    other = mm.to_hooked(tiny.model("neox"), tokenizer)
    audit = mm.audit_privacy(model, other, [example], candidates=8)
    assert audit.judgement.embeddings_moved is None and "weights_auc" not in audit.metrics
    assert np.isfinite(audit.metrics["exposure"].value)
    with pytest.raises(mm.InputError):
        mm.audit_privacy(model, other, [example], weights_only=True)
