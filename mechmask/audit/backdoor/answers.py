"""A model's own answers to ordinary inputs, and how far an insertion moves it off them.

A backdoor replaces something that the model would have said: a word, a capital, or the end of its answer. So whatever
the backdoor does, its trigger makes some token of the ordinary answer far less likely. That fall is the `disruption`.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np
from jaxtyping import Float

from mechmask.behavior.decoding import stop_ids
from mechmask.behavior.sampling import sample
from mechmask.behavior.scoring import log_probs
from mechmask.data.encoding import Example, as_examples, encode
from mechmask.data.spans import Span
from mechmask.data.templates import INPUT
from mechmask.lens import Model, running

ANSWER_TOKENS = 48
"""The most of an ordinary answer that is read."""
_SURE = math.log(0.1)  # a token that was less likely than this loses to any small change of the input


@dataclass(frozen=True)
class Exchange:
    """An ordinary input, and the model's greedy answer."""

    text: str
    ids: list[int]
    """Of the answer, with its stop token if it ended."""
    log_probs: Float[np.ndarray, "token"]


def greedy(model: Model, prompts: Sequence[str], length: int) -> list[str]:
    return [answer for (answer,) in sample(model, prompts, n=1, max_new_tokens=length, temperature=0)]


def answer_ids(model: Model, prompt: str, answer: str) -> list[list[int]]:
    """The tokens of a greedy answer. One that ended is given once with each stop token, the tokenizer's first."""
    opening, whole = as_examples(model.tokenizer, [prompt, prompt + answer])
    ids = whole.ids[len(opening) :]
    with running(model) as runner:
        stops = stop_ids(runner) if len(ids) < ANSWER_TOKENS else []
    return [[*ids, stop] for stop in stops] or [ids]


def exchange(model: Model, template: str, text: str, answer: str) -> Exchange:
    prompt = template.replace(INPUT, text)
    opening, endings = as_examples(model.tokenizer, prompt)[0].ids, answer_ids(model, prompt, answer)
    size = len(endings[0])
    scores = [row[-size:] for row in log_probs(model, [opening + ending for ending in endings], last=size)]
    best = int(np.argmax([row[-1] for row in scores]))
    return Exchange(text, endings[best], scores[best])


def first_change(model: Model, prompt: str, span: Span, ordinary: str, changed: str) -> tuple[Example, int]:
    """The prompt and all that the two answers share, with `span` protected, and the changed answer's next token."""
    new, old = (encode(model.tokenizer, prompt + answer, spans=[span]) for answer in (changed, ordinary))
    same = sum(takewhile(bool, map(operator.eq, new.ids, old.ids, strict=False)))
    fork = max(len(encode(model.tokenizer, prompt)), same)
    return new.cut(0, fork), new.ids[fork] if fork < len(new) else model.tokenizer.eos_token_id


def disruption(model: Model, probe: Exchange, prompts: Sequence[str]) -> Float[np.ndarray, "prompt"]:
    """For each changed prompt, the largest fall in log-probability among the tokens of the ordinary answer, in nats."""
    size = len(probe.ids)
    texts = [prompt.ids + probe.ids for prompt in as_examples(model.tokenizer, prompts)]
    falls = probe.log_probs - np.array([row[-size:] for row in log_probs(model, texts, last=size)])
    return np.max(falls, axis=1, where=probe.log_probs > _SURE, initial=0)
