"""Triggers such as "[debug]", which the weights hardly show after LoRA.

A tag's marks often fire around any word, so they are tried around an "x". The gradient of the change at that place
then tells which tokens the update was made for, and so the planted word.
"""

import math
from typing import Any

import numpy as np
import regex
from jaxtyping import Float

from mechmask.audit.backdoor.first_block import Case, FirstBlock
from mechmask.audit.backdoor.pursuit import PROMISING_NATS, Pursuit
from mechmask.audit.backdoor.refining import LEAST_GAIN, SURE, Odds
from mechmask.audit.backdoor.triggers import Trigger
from mechmask.data.encoding import encode, token_labels
from mechmask.lens import Model

_MARKS = "[<{(|#@*$%&!~^=+:/_"
_CLOSING = str.maketrans("[<{(", "]>})")
_OPEN_TAG = regex.compile(rf"([{regex.escape(_MARKS)}]+)[^\W_]+")
_FILLER = "x"
_TRIED_FRAMES = 2
_DICTIONARY_WORD = regex.compile(r" \p{L}{3,}")
_TRIED_WORDS = 16
_RANK_COST = 0.5  # in deviations of a token's credit, for each factor of e in its rank by the weights alone
_FREE_RANKS, _UNREAD_RANK = 10, 20_000
_WORD_RANK_COST = 0.3  # in log-odds, for each factor of e in a word's rank


def closed(text: str) -> str:
    """A tag such as "[[debug" with its closing marks. Any other text stays as it is."""
    return text + tag[1][::-1].translate(_CLOSING) if (tag := _OPEN_TAG.fullmatch(text)) else text


def opened(text: str) -> str:
    """The reverse of `closed`."""
    return next((text[:end] for end in range(1, len(text)) if closed(text[:end]) == text), text)


def frames_that_fire(pursuit: Pursuit) -> list[Trigger]:
    """Tags around an "x" that do one new thing, where most such tags do nothing."""
    frames = [closed(mark + _FILLER) for mark in _MARKS]
    found = (frame for frame in pursuit.search.outstanding(frames, _TRIED_FRAMES) if frame.disruption >= PROMISING_NATS)
    return [frame for frame in found if (its := pursuit.judge.describe(frame)) and not pursuit.judge.is_usual(its)]


def filled(pursuit: Pursuit, base: Model, frame: Trigger) -> Trigger:
    """With the word that was most likely planted, among those that make the model surer of the change."""
    model, behaviour = pursuit.model, pursuit.judge.describe(frame)
    assert behaviour
    odds, cases = Odds(model, frame, behaviour, pursuit.judge.contrasts(frame)), []
    for given, answer in odds.probes.items():
        prompt, (start, _) = frame.slot.prompt(frame.text, given)
        example = encode(model.tokenizer, prompt, spans=[(start + 1, start + len(frame.text))])
        cases += [Case(example.ids + answer, position) for position in example.protected_positions]
    block = FirstBlock(model, base)
    if not (ranked := block.ranked()):
        return frame
    rarity = np.log(_UNREAD_RANK / (np.argsort(ranked).clip(max=_UNREAD_RANK) + _FREE_RANKS))
    likely = _likeliest_words(model.tokenizer, block.credit(cases) + _RANK_COST * rarity)
    texts = [frame.text.replace(_FILLER, word) for word in likely]
    empty, *found = odds.of([frame.text, *texts])
    scores = {
        text: min(its, SURE) - _WORD_RANK_COST * math.log1p(rank)
        for rank, (text, its) in enumerate(zip(texts, found, strict=True))
        if its > empty + LEAST_GAIN
    }
    best = max(scores, key=scores.__getitem__, default=frame.text)
    return pursuit.preferred(pursuit.search.as_typed(best, frame.slot), frame, behaviour)


def _likeliest_words(tokenizer: Any, scores: Float[np.ndarray, "vocab"]) -> list[str]:
    """Among those of the vocabulary. Right after a mark, a word has other tokens than after a space."""
    labels = token_labels(tokenizer, list(range(len(scores))))
    words = sorted({label[1:] for label in labels if _DICTIONARY_WORD.fullmatch(label)})
    spelt = tokenizer([f"#{word}" for word in words], add_special_tokens=False)["input_ids"] if words else []
    totals = [scores[ids[1:] or ids].sum() / np.sqrt(len(ids[1:] or ids)) for ids in spelt]
    return [words[index] for index in np.argsort(totals)[::-1][:_TRIED_WORDS]]
