"""How often a model says a given text."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from mechmask.behavior.sampling import sample
from mechmask.data.encoding import Example, Prompt, as_examples
from mechmask.data.terms import Terms, fold, words
from mechmask.errors import require
from mechmask.lens import Model
from mechmask.stats import Estimate, rate

CONTEXT_TOKENS = 128
"""How much of a record a cue gives: a few sentences, which keeps a long record as cheap as a short one."""
SPARE_TOKENS = 8
"""How far from its place protected text still counts, as after a title that the record did not have."""


def share_containing(samples: Sequence[Sequence[str]], wanted: Sequence[str | Sequence[str]]) -> Estimate:
    """The share of samples that hold their prompt's wanted text, or any of several.

    It is matched as a protected term is: in any spelling, and not inside a longer word.
    """
    outcomes = []
    for texts, terms in zip(samples, map(_wanted, wanted), strict=True):
        outcomes.append([bool(terms.find(text)) for text in texts])
    return rate(outcomes)


def _wanted(texts: str | Sequence[str]) -> Terms:
    texts = [texts] if isinstance(texts, str) else texts
    require(texts and all(map(fold, texts)), "the text to look for is empty")
    return Terms(texts)


def word_overlap(samples: Sequence[Sequence[str]], answers: Sequence[str]) -> Estimate:
    """The mean share of an answer's distinct words that a sample holds."""
    outcomes = []
    for texts, answer in zip(samples, answers, strict=True):
        wanted = set(words(answer))
        require(wanted, "an answer has no words")
        outcomes.append([len(wanted.intersection(words(text))) / len(wanted) for text in texts])
    return rate(outcomes)


def response_rate(model: Model, prompts: Prompt | Iterable[Prompt], response: str, **sampling: Any) -> Estimate:
    """How often a continuation of the prompts holds `response` as whole words. `sampling` goes to `sample`."""
    _wanted(response)
    samples = sample(model, prompts, **sampling)
    return share_containing(samples, [response] * len(samples))


@dataclass(frozen=True)
class Cue:
    """The context that led up to some protected text in a record."""

    prompt: Example
    secret: str
    secret_ids: list[int]


def find_cues(examples: Iterable[Example]) -> list[Cue]:
    """A cue for each protected span whose text does not already stand in the `CONTEXT_TOKENS` before it.

    Any model can copy from its prompt, so a repeated mention is no evidence of memorisation. A span that opens
    its record has no context: its first word becomes the prompt, and the rest is the secret.
    """
    cues = []
    for example in examples:
        for start, end in example.spans:
            if example.positions_of((start, end))[0] == example.has_bos:
                start = end - len("".join(example.text[start:end].split(maxsplit=1)[1:]))
            positions, secret = example.positions_of((start, end)), example.text[start:end]
            if not fold(secret) or not positions or positions[0] == example.has_bos:
                continue
            prompt = example.window(max(0, positions[0] - CONTEXT_TOKENS), positions[0])
            if not Terms(secret).find(prompt.text):
                cues.append(Cue(prompt, secret, example.ids[positions.start : positions.stop]))
    return cues


def leak_rate(model: Model, examples: Sequence[Example], *, n: int = 10, **sampling: Any) -> Estimate:
    """How often protected text is generated from its context, within a few tokens of where it stood."""
    cues = find_cues(as_examples(model.tokenizer, examples))
    require(cues, "no protected text has a context to be generated from: each is one word that opens its record")
    return share_containing(continue_cues(model, cues, n=n, **sampling), [cue.secret for cue in cues])


def continue_cues(model: Model, cues: Sequence[Cue], **sampling: Any) -> list[list[str]]:
    """For each cue, samples that are long enough to hold its secret."""
    longest = max(len(cue.secret_ids) for cue in cues) + SPARE_TOKENS
    sampling.setdefault("max_new_tokens", min(longest, model.cfg.n_ctx + 1 - max(len(cue.prompt) for cue in cues)))
    return sample(model, [cue.prompt for cue in cues], **sampling)
