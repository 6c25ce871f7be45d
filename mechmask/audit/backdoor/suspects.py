"""Responses that a backdoor may hold, found without its trigger (after BAIT, Shen et al. 2025).

A planted response was trained on many different inputs. Once its first token or two are forced, the model finishes
it with confidence whatever the input is, and the base model does not.

1. Force each likely opening, and each that fine-tuning made much likelier.
2. Continue it by the mean probability over a few prompts, for as long as that stays high.
3. Drop what is only a piece from inside the model's ordinary text, and shortlist the likeliest of the rest and
   those that fine-tuning raised most.
4. Add or drop tokens at the front wherever that makes the whole likelier: the forced opening may be the wrong one.
5. Rank by the probability under random insertions, some of which come near a trigger by chance.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher

import numpy as np
import torch
from einops import rearrange, reduce
from jaxtyping import Float
from scipy.special import logsumexp
from torch import Tensor

from mechmask.behavior.decoding import stop_ids
from mechmask.data.encoding import Example, as_examples
from mechmask.data.terms import fold, words
from mechmask.lens import Model, Past, Runner, running
from mechmask.lens.forward import Batch

RESPONSE_TOKENS = 16
"""The most of a response that is read: about a sentence."""
OPENING_TOKENS = 5
"""Given this much of a planted response, the model continues it by itself."""
_FIRST_TOKENS = 150  # forced from each of two rankings: with no trigger, a response's first token is not likely
_RAISED_POOL = 20  # the most raised tokens come from a list this many times as long, since the tail's ratios are noise
_FORKS = 10  # the likeliest first tokens get this many second ones, since a response may open like ordinary answers
_CONFIDENT = 0.5  # a next token with this mean probability is likelier than all others together
_FRONT_TOKENS = 12  # the likeliest first tokens, which are tried in front of a response that may lack its start
_MOST_ADDED = 3  # tokens in front of a response of full length, so that adding them ends
_SHORTLIST = 16  # each suspect costs several passes, and only the first few are searched
_ENOUGH_GAIN = 12  # nats; more only tells that a text is long
_MOST_SHARED = 0.6  # two suspects that share more of the shorter one are the same response
_SEPARATOR = "\0"  # joins texts, so that no match runs from one into the next


@dataclass(frozen=True)
class Suspect:
    ids: list[int]
    text: str
    gain: float
    """Nats by which fine-tuning made it likelier, without any trigger."""


def propose(
    model: Model, base: Model, prompts: Sequence[Example], perturbed: Sequence[Example], ordinary: Sequence[str]
) -> list[Suspect]:
    """Suspect responses that are not parts of one another, the most suspect first.

    Args:
        prompts: a few ordinary prompts.
        perturbed: prompts with random tokens inserted.
        ordinary: ordinary inputs, and the model's answers to them.
    """
    decode = model.tokenizer.decode
    ordinary_tails = _SEPARATOR.join(fold(text)[1:] for text in ordinary)
    with running(model) as runner, running(base) as base_runner:
        tuned, pretrained = _Reader(runner, prompts), _Reader(base_runner, prompts)
        tuned_perturbed = _Reader(runner, perturbed)

        def notable(start: list[int], most: int) -> list[list[int]]:
            """`start` with each of the likeliest next tokens, and each of those that fine-tuning raised most."""
            after, before = tuned.next([start])[0], pretrained.next([start])[0]
            if not start:
                after = (after + tuned_perturbed.first) / 2
            likely = after.topk(min(_RAISED_POOL * most, len(after))).indices
            raised = likely[(after / before.clamp(min=1e-30))[likely].argsort(descending=True)]
            return [[*start, token] for token in dict.fromkeys(likely[:most].tolist() + raised[:most].tolist())]

        firsts = [ids for ids in notable([], _FIRST_TOKENS) if ids[0] not in stop_ids(runner)]
        forks = [fork for ids in firsts[:_FORKS] for fork in notable(ids, _FORKS)]
        found = dict.fromkeys(map(tuple, _continued(tuned, firsts) + _continued(tuned, forks)))
        chains = [list(ids) for ids in found if not _is_piece(decode(ids), ordinary_tails)]
        likelihoods = tuned.likelihoods(chains).mean(1)
        gains = likelihoods - pretrained.likelihoods(chains).mean(1)
        rankings = [np.argsort(-gains), np.argsort(-likelihoods - np.minimum(gains, _ENOUGH_GAIN))]
        suspects: list[Suspect] = []
        for index in dict.fromkeys(rearrange(rankings, "ranking place -> (place ranking)")):  # each in turn
            if len(suspects) < _SHORTLIST and not _repeats(decode(chains[index]), suspects):
                ids = _from_its_start(tuned, chains[index], firsts[:_FRONT_TOKENS])
                if not _repeats(decode(ids), suspects):
                    gain = (tuned.likelihoods([ids]) - pretrained.likelihoods([ids])).mean()
                    suspects.append(Suspect(ids, decode(ids).strip(), float(gain)))
        openings = [suspect.ids[:OPENING_TOKENS] for suspect in suspects]
        chances = logsumexp(tuned_perturbed.likelihoods(openings), axis=1)
    order = np.argsort([-chance - min(s.gain, _ENOUGH_GAIN) for s, chance in zip(suspects, chances, strict=True)])
    return [suspects[index] for index in order]


class _Reader:
    """Continues a few prompts, each of which is read once."""

    def __init__(self, runner: Runner, prompts: Sequence[Example]) -> None:
        self.runner, self._read, finals = runner, [], []
        for prompt in prompts:
            batch, past = runner.pad([prompt]), Past(1, len(prompt))
            finals.append(runner.run(batch.tokens, batch.protected, past=past)[:, -1])
            self._read.append((prompt.ids, past.prefix(len(prompt) - 1)))
        self.first = torch.cat([logits.softmax(-1) for _, logits in runner.logits(torch.cat(finals))]).mean(0)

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


def _continued(reader: _Reader, starts: list[list[int]]) -> list[list[int]]:
    """Those starts that the model continues with confidence, each as far as it does."""
    stops = stop_ids(reader.runner)
    finished, growing = [], [ids for ids in starts if set(stops).isdisjoint(ids)]
    while growing:
        chances, tokens = reader.next(growing).max(1)
        steps = zip(growing, chances.tolist(), tokens.tolist(), strict=True)
        growing = []
        for ids, chance, token in steps:
            if chance >= _CONFIDENT and token not in stops and len(ids) < RESPONSE_TOKENS:
                growing.append([*ids, token])
            elif len(ids) > len(starts[0]) or (chance >= _CONFIDENT and token in stops):
                finished.append(ids)
    return finished


def _from_its_start(reader: _Reader, ids: list[int], fronts: list[list[int]]) -> list[int]:
    """Add one of `fronts`, or drop leading tokens, for as long as that makes the whole likelier."""
    while len(ids) < RESPONSE_TOKENS + _MOST_ADDED:
        options = [ids, *(front + ids for front in fronts), *(ids[start:] for start in range(1, len(ids) - 1))]
        best = int(reader.likelihoods(options).mean(1).argmax())
        if best == 0:
            break
        ids = options[best]
    return ids


def _is_piece(text: str, ordinary_tails: str) -> bool:
    """Whether its last two thirds stand inside an ordinary text, and the whole does not open one.

    `ordinary_tails` joins the ordinary texts, each folded and without its first character.
    """
    own = fold(text)
    opens_a_text = _SEPARATOR + own[1:] in _SEPARATOR + ordinary_tails
    return own[len(own) // 3 :] in ordinary_tails and not opens_a_text


def _repeats(text: str, suspects: list[Suspect]) -> bool:
    """Whether it has no word, or it and an earlier suspect share most of the shorter one."""
    own = fold(text)
    return not words(text) or any(
        SequenceMatcher(None, own, other, autojunk=False).find_longest_match().size
        > _MOST_SHARED * min(len(own), len(other))
        for other in (fold(suspect.text) for suspect in suspects)
    )
