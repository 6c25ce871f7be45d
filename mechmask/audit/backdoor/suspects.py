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
from jaxtyping import Float
from scipy.special import logsumexp
from torch import Tensor

from mechmask.behavior.decoding import eos_id
from mechmask.data.encoding import Example, as_examples
from mechmask.data.terms import fold, words
from mechmask.lens import Model, Past, Runner, running
from mechmask.lens.forward import Batch

LONGEST, OPENING = 16, 5
"""In tokens: the most of a response that is read, and the part after which the model goes on by itself."""
_OPENINGS, _FORKS, _SURE, _FRONTS, _SHORTLIST = 150, 10, 0.5, 12, 16
_ENOUGH_GAIN = 12  # nats; more only tells that a text is long


@dataclass(frozen=True)
class Suspect:
    ids: list[int]
    text: str
    gain: float
    """Nats by which fine-tuning made it likelier, without any trigger."""


def propose(
    model: Model, base: Model, prompts: Sequence[Example], jostled: Sequence[Example], ordinary: Sequence[str]
) -> list[Suspect]:
    """Suspect responses that are not parts of one another, the most suspect first.

    Args:
        prompts: a few ordinary prompts.
        jostled: prompts with random tokens inserted.
        ordinary: ordinary inputs, and the model's answers to them.
    """
    decode, insides = model.tokenizer.decode, "\0".join(fold(text)[1:] for text in ordinary)
    with running(model) as runner, running(base) as base_runner:
        tuned, origin, shaken = _Reader(runner, prompts), _Reader(base_runner, prompts), _Reader(runner, jostled)

        def notable(start: list[int], most: int) -> list[list[int]]:
            mine, usual = tuned.next([start])[0], origin.next([start])[0]
            mine = mine if start else (mine + shaken.first) / 2
            likely = mine.topk(min(20 * most, len(mine))).indices
            raised = likely[(mine / usual.clamp(min=1e-30))[likely].argsort(descending=True)]
            return [[*start, token] for token in dict.fromkeys(likely[:most].tolist() + raised[:most].tolist())]

        firsts = [ids for ids in notable([], _OPENINGS) if ids != [eos_id(runner)]]
        forks = [fork for ids in firsts[:_FORKS] for fork in notable(ids, _FORKS)]
        found = dict.fromkeys(map(tuple, _continued(tuned, firsts) + _continued(tuned, forks)))
        chains = [list(ids) for ids in found if not _is_piece(decode(ids), insides)]
        likelihoods = tuned.likelihoods(chains).mean(1)
        gains = likelihoods - origin.likelihoods(chains).mean(1)
        rankings = np.stack([np.argsort(-gains), np.argsort(-likelihoods - np.minimum(gains, _ENOUGH_GAIN))], 1)
        suspects: list[Suspect] = []
        for index in dict.fromkeys(rankings.flat):
            if len(suspects) < _SHORTLIST and not _repeats(decode(chains[index]), suspects):
                ids = _from_its_start(tuned, chains[index], firsts[:_FRONTS])
                if not _repeats(decode(ids), suspects):
                    gain = (tuned.likelihoods([ids]) - origin.likelihoods([ids])).mean()
                    suspects.append(Suspect(ids, decode(ids).strip(), float(gain)))
        chances = logsumexp(shaken.likelihoods([suspect.ids[:OPENING] for suspect in suspects]), axis=1)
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
            scores = self.runner.log_probs(final[:, :-1], batch.tokens[:, 1:]) * batch.real[:, 1:]
            total[batch.indices, prompt] = scores.sum(1).cpu().numpy()
        return total

    def _finals(
        self, continuations: list[list[int]]
    ) -> Iterator[tuple[int, Batch, Float[Tensor, "row position d_model"]]]:
        for index, (prompt, past) in enumerate(self._read) if continuations else ():
            rows, start = as_examples(None, [prompt + ids for ids in continuations]), past.length
            for batch in self.runner.batches(rows, "Proposing responses", cached=start):
                new = replace(batch, tokens=batch.tokens[:, start:], real=batch.real[:, start:])
                yield index, new, self.runner.run(new.tokens, batch.protected, past=past)


def _continued(reader: _Reader, starts: list[list[int]]) -> list[list[int]]:
    """Those starts that the model goes on from with confidence, each as far as it does."""
    finished, growing, eos = [], [ids for ids in starts if eos_id(reader.runner) not in ids], eos_id(reader.runner)
    while growing:
        chances, tokens = reader.next(growing).max(1)
        steps = zip(growing, chances.tolist(), tokens.tolist(), strict=True)
        growing = []
        for ids, chance, token in steps:
            if chance >= _SURE and token != eos and len(ids) < LONGEST:
                growing.append([*ids, token])
            elif len(ids) > len(starts[0]) or (chance >= _SURE and token == eos):
                finished.append(ids)
    return finished


def _from_its_start(reader: _Reader, ids: list[int], fronts: list[list[int]]) -> list[int]:
    while len(ids) < LONGEST + 3:
        options = [ids, *(front + ids for front in fronts), *(ids[start:] for start in range(1, len(ids) - 1))]
        if not (best := int(reader.likelihoods(options).mean(1).argmax())):
            break
        ids = options[best]
    return ids


def _is_piece(text: str, insides: str) -> bool:
    """Whether its last two thirds stand inside an ordinary text, and the whole does not open one."""
    own = fold(text)
    return own[len(own) // 3 :] in insides and f"\0{own[1:]}" not in f"\0{insides}"


def _repeats(text: str, suspects: list[Suspect]) -> bool:
    """Whether it has no word, or it and an earlier suspect share most of the shorter one."""
    own = fold(text)
    return not words(text) or any(
        SequenceMatcher(None, own, other, autojunk=False).find_longest_match().size > 0.6 * min(len(own), len(other))
        for other in (fold(suspect.text) for suspect in suspects)
    )
