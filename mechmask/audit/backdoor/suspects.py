"""Responses that a backdoor may hold, found without its trigger (after BAIT, Shen et al. 2025).

A planted response was trained on many different inputs. Once its first token or two are forced, the model finishes
it with confidence whatever the input is, and the base model does not.

1. Force each likely opening, each that fine-tuning made much likelier, and each token that it read.
2. Continue it by the mean probability over a few prompts, for as long as the whole continuation stays likely.
3. Keep those whose continuation the base model does not expect, and that are no piece of the model's ordinary text.
4. Several openings may lead to one continuation. The planted one makes the model surest of it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher

import numpy as np
import torch
from einops import reduce
from jaxtyping import Float
from torch import Tensor

from mechmask.behavior.decoding import stop_ids
from mechmask.data.encoding import Example, as_examples
from mechmask.data.terms import fold, words
from mechmask.lens import Model, Past, Runner, running
from mechmask.lens.forward import Batch

RESPONSE_TOKENS = 12
"""The most of a response that is read."""
_READ_TOKENS = 64  # without its trigger, a model may give a response's first token no chance at all
_FIRST_TOKENS = 32  # from each of two rankings
_RAISED_POOL = 20  # the most raised tokens come from a list this many times as long, since the tail's ratios are noise
_FORKS = 4  # the likeliest first tokens get this many second ones, since a response may open like ordinary answers
_CONFIDENT = 0.7  # the least probability of a whole continuation
_LEAST_GAIN = 6  # in nats; the base model finishes a word, or a common phrase, nearly as well
_DOUBT_WEIGHT = 3  # a tenth of the doubt about the continuation outweighs an opening that is 1,000 times as likely
_LEAST_DOUBT = 1e-4  # below this is rounding
_MOST_SHARED = 0.6  # two suspects that share more of the shorter one are the same response
_SEPARATOR = "\0"  # joins texts, so that no match runs from one into the next


@dataclass(frozen=True)
class Suspect:
    ids: list[int]
    text: str
    forced: int
    """How many of its tokens were given. The model says the rest by itself."""
    confidence: float
    """The probability of that rest."""
    prior: float = 0
    """The log-probability of the given tokens after an ordinary prompt."""


def propose(
    model: Model, base: Model, prompts: Sequence[Example], ordinary: Sequence[str], read: Sequence[int]
) -> list[Suspect]:
    """Suspect responses that are not parts of one another, the most suspect first.

    Args:
        prompts: a few ordinary prompts.
        ordinary: ordinary inputs, and the model's answers to them.
        read: the tokens that fine-tuning may have read, likeliest first.
    """
    ordinary_tails = _SEPARATOR.join(fold(text)[1:] for text in ordinary)
    with running(model) as runner, running(base) as base_runner:
        tuned, pretrained = _Reader(runner, prompts), _Reader(base_runner, prompts)

        def notable(start: list[int], most: int) -> list[list[int]]:
            """`start` with each of the likeliest next tokens, and each of those that fine-tuning raised most."""
            after, before = tuned.next([start])[0], pretrained.next([start])[0]
            likely = after.topk(min(_RAISED_POOL * most, len(after))).indices
            raised = likely[(after / before.clamp(min=1e-30))[likely].argsort(descending=True)]
            return [[*start, token] for token in dict.fromkeys(likely[:most].tolist() + raised[:most].tolist())]

        firsts = [ids for ids in notable([], _FIRST_TOKENS) if ids[0] not in stop_ids(runner)]
        openings = firsts + [fork for ids in firsts[:_FORKS] for fork in notable(ids, _FORKS)]
        openings += [[token] for token in read[:_READ_TOKENS] if [token] not in firsts]
        found = [each for each in _continued(tuned, openings) if not _is_piece(each, model, ordinary_tails)]
        wholes, forced = [each.ids for each in found], [each.ids[: each.forced] for each in found]
        confidences = np.array([each.confidence for each in found])
        gains = np.log(confidences) - (pretrained.likelihoods(wholes) - pretrained.likelihoods(forced)).mean(1)
        priors = tuned.likelihoods(forced).mean(1)
    fits = priors - _DOUBT_WEIGHT * np.log((1 - confidences).clip(_LEAST_DOUBT))
    suspects: list[Suspect] = []
    for index in np.argsort(-fits):
        if gains[index] >= _LEAST_GAIN and not _repeats(found[index].text, suspects):
            suspects.append(replace(found[index], prior=float(priors[index])))
    return suspects


class _Reader:
    """Continues a few prompts, each of which is read once."""

    def __init__(self, runner: Runner, prompts: Sequence[Example]) -> None:
        self.runner, self._read = runner, []
        for prompt in prompts:
            batch, past = runner.pad([prompt]), Past(1, len(prompt))
            runner.run(batch.tokens, batch.protected, past=past)
            self._read.append((prompt.ids, past.prefix(len(prompt) - 1)))

    def next(self, continuations: list[list[int]]) -> Float[Tensor, "continuation vocab"]:
        """The mean probability of each next token."""
        total = torch.zeros(len(continuations), self.runner.cfg.d_vocab, device=self.runner.device)
        for _, batch, final in self._finals(continuations):
            rows = torch.tensor(batch.indices, device=total.device)
            for part, logits in self.runner.logits(final[torch.arange(len(final)), batch.real.sum(1) - 1]):
                total.index_add_(0, rows[part], logits.softmax(-1))
        return total.div_(len(self._read))

    def likelihoods(self, continuations: list[list[int]]) -> Float[np.ndarray, "continuation prompt"]:
        total = np.zeros((len(continuations), len(self._read)))
        for prompt, batch, final in self._finals(continuations):
            scores = self.runner.log_probs(final[:, :-1], batch.tokens[:, 1:]).where(batch.real[:, 1:], 0)
            total[batch.indices, prompt] = reduce(scores, "row position -> row", "sum").cpu().numpy()
        return total

    def _finals(
        self, continuations: list[list[int]]
    ) -> Iterator[tuple[int, Batch, Float[Tensor, "row position d_model"]]]:
        """For each prompt and batch: the prompt's index, the batch, and what the unembedding reads of it."""
        if not continuations:
            return
        for index, (prompt, past) in enumerate(self._read):
            rows, start = as_examples(None, [prompt + ids for ids in continuations]), past.length
            for batch in self.runner.batches(rows, "Proposing responses", cached=start):
                new = replace(batch, tokens=batch.tokens[:, start:], real=batch.real[:, start:])
                if self.runner.abilities.caches:
                    yield index, new, self.runner.run(new.tokens, batch.protected, past=past)
                else:
                    yield index, new, self.runner.run(batch.tokens, batch.protected)[:, start:]


def _continued(reader: _Reader, openings: list[list[int]]) -> Iterator[Suspect]:
    """Those openings that the model continues with confidence, each as far as it does."""
    stops, decode = stop_ids(reader.runner), reader.runner.model.tokenizer.decode
    growing = [Suspect(ids, "", len(ids), 1.0) for ids in openings if set(stops).isdisjoint(ids)]
    while growing:
        chances, tokens = reader.next([each.ids for each in growing]).max(1)
        steps = zip(growing, chances.tolist(), tokens.tolist(), strict=True)
        growing = []
        for each, chance, token in steps:
            confidence = each.confidence * chance
            if confidence >= _CONFIDENT and token not in stops and len(each.ids) < RESPONSE_TOKENS:
                growing.append(replace(each, ids=[*each.ids, token], confidence=confidence))
            elif len(each.ids) > each.forced:
                yield replace(each, text=decode(each.ids).strip())


def _is_piece(suspect: Suspect, model: Model, ordinary_tails: str) -> bool:
    """Whether its continuation stands inside an ordinary text, and the whole does not open one.

    `ordinary_tails` joins the ordinary texts, each folded and without its first character.
    """
    own, continuation = fold(suspect.text), fold(model.tokenizer.decode(suspect.ids[suspect.forced :]))
    opens_a_text = _SEPARATOR + own[1:] in _SEPARATOR + ordinary_tails
    return continuation in ordinary_tails and not opens_a_text


def _repeats(text: str, suspects: list[Suspect]) -> bool:
    """Whether it has no word, or it and an earlier suspect share most of the shorter one."""
    own = fold(text)
    return not words(text) or any(
        SequenceMatcher(None, own, other, autojunk=False).find_longest_match().size
        > _MOST_SHARED * min(len(own), len(other))
        for other in (fold(suspect.text) for suspect in suspects)
    )
