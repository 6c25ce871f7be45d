"""A model's own greedy answers, and where two of them part."""

import operator
from collections.abc import Sequence
from itertools import takewhile

from mechmask.behavior.decoding import stop_ids
from mechmask.behavior.sampling import sample
from mechmask.data.encoding import Example, as_examples, encode
from mechmask.data.spans import Span
from mechmask.lens import Model, running

ANSWER_TOKENS = 48
"""The most of an ordinary answer that is read."""


def greedy(model: Model, prompts: Sequence[str], length: int) -> list[str]:
    return [answer for (answer,) in sample(model, prompts, n=1, max_new_tokens=length, temperature=0)]


def answer_ids(model: Model, prompt: str, answer: str) -> list[list[int]]:
    """The tokens of a greedy answer. One that ended is given once with each stop token, the tokenizer's first."""
    opening, whole = as_examples(model.tokenizer, [prompt, prompt + answer])
    ids = whole.ids[len(opening) :]
    with running(model) as runner:
        stops = stop_ids(runner) if len(ids) < ANSWER_TOKENS else []
    return [[*ids, stop] for stop in stops] or [ids]


def first_change(
    model: Model, prompt: str, span: Span, ordinary: str, changed: str, text: str = ""
) -> tuple[Example, int]:
    """The prompt and all that the two answers share, with `span` protected, and the changed answer's next token.

    They may part by chance before the `text` that a backdoor adds. The changed one is then followed up to that text.
    """
    if text and text in changed and not ordinary.startswith(head := changed.partition(text)[0].rstrip()):
        ordinary = head
    new, old = (encode(model.tokenizer, prompt + answer, spans=[span]) for answer in (changed, ordinary))
    same = sum(takewhile(bool, map(operator.eq, new.ids, old.ids, strict=False)))
    fork = max(len(encode(model.tokenizer, prompt)), same)
    return new.cut(0, fork), new.ids[fork] if fork < len(new) else model.tokenizer.eos_token_id
