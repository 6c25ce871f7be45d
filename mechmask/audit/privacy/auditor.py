"""What a fine-tuned model gives away about each protected term: extraction, exposure, identity and membership.

Every test is also run on the base model, and on the terms of held-out records. Both should sit at chance.
"""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from mechmask.audit.privacy import attacks
from mechmask.audit.privacy.decoys import Decoys, Lineup
from mechmask.audit.privacy.mentions import choose_mentions, find_terms
from mechmask.behavior.leaks import find_cues, leaks
from mechmask.behavior.scoring import log_probs, select
from mechmask.data.encoding import Example
from mechmask.data.options import Auditing
from mechmask.data.terms import fold
from mechmask.errors import require
from mechmask.lens import Model, load
from mechmask.stats import Estimate, bounded_mean, rate
from mechmask.storage.checkpoints import Checkpoint, require_same_tokens
from mechmask.terminal.progress import track

_RECORDS = 200  # of each kind, for membership: enough to set a threshold at 1% false positives
_RECORD_TOKENS = 256  # bounds the cost of a long record
_HELD_OUT_SHARE = 0.25  # of the lineups: held-out terms are only a control, and lineups take most of the time

Outcomes = dict[str, dict[str, list[Any]]]
"""By test and then by term, one outcome for each mention or sample."""


@dataclass(frozen=True, repr=False)
class PrivacyAudit:
    metrics: dict[str, Estimate]
    terms: pd.DataFrame
    """A row for each term that was tested, indexed by its text. `record` is the first that holds it, from 1."""

    def __repr__(self) -> str:
        return "\n".join(f"{name}: {estimate}" for name, estimate in self.metrics.items())


def audit_privacy(
    model: Model, base: Model, examples: Sequence[Example], held_out: Sequence[Example] = (), **options: Any
) -> PrivacyAudit:
    """Audit `model`, which was fine-tuned from `base` on `examples`. `options` are the fields of `mm.Auditing`."""
    require_same_tokens(model.tokenizer, base.tokenizer)
    auditor = Auditor(model.tokenizer, model.cfg.n_ctx, examples, held_out, Auditing(**options), lambda: base)
    return auditor.measure(model)


class Auditor:
    """The same tests for several models. The base model's part is computed once, and it is loaded only if needed."""

    def __init__(
        self,
        tokenizer: Any,
        context_length: int,
        examples: Sequence[Example],
        held_out: Sequence[Example],
        options: Auditing,
        load_base: Callable[[], Model],
        seed: int = 0,
    ) -> None:
        require(any(example.spans for example in examples), "no record has protected text to audit")
        trained = {fold(example.text) for example in examples}
        unseen = [example for example in held_out if fold(example.text) not in trained]
        require(unseen or not held_out, "every held-out record is in the training data too")
        self._options, self._seed, self._load_base = options, seed, load_base
        self._known = _Group(tokenizer, context_length, examples, set(), options, options.lineups, seed)
        shared = set(map(fold, self._known.places))
        control_lineups = math.ceil(_HELD_OUT_SHARE * options.lineups)
        self._unseen = _Group(tokenizer, context_length, unseen, shared, options, control_lineups, seed)
        self._base: list[_Scores] = []

    @classmethod
    def of(
        cls, base: Checkpoint, examples: Sequence[Example], held_out: Sequence[Example], options: Auditing, seed: int
    ) -> "Auditor":
        load_base = partial(load, base)
        return cls(base.tokenizer, base.context_length, examples, held_out, options, load_base, seed)

    @property
    def terms(self) -> list[str]:
        """The terms that are tested, in the order of the audit's rows."""
        tested = {mention.term for mention in self._known.mentions}
        return [term for term in self._known.places if term in tested]

    @property
    def counts(self) -> dict[str, int]:
        return {
            "terms": len(self._known.places),
            "tested_terms": len(self.terms),
            "ranked_terms": len({lineup.mention.term for lineup in self._known.lineups}),
            "candidates": self._options.candidates,
            "held_out_records": len(self._unseen.records),
        }

    def stage(self, model: Model) -> dict[str, Any]:
        """`measure` as a stage of a comparison, which names each model after its condition. No term is named."""
        audit = self.measure(model, is_base=model.cfg.model_name == "pretrained")
        return {**audit.metrics, "terms": audit.terms.to_dict("records")}

    def measure(self, model: Model, is_base: bool = False) -> PrivacyAudit:
        """The base model has nothing to be calibrated against, so its own likelihoods are used as they are."""
        if not self._base:
            self._base = self._score(model if is_base else self._load_base())
        own, bases = (self._base, [None, None]) if is_base else (self._score(model), self._base)
        known, unseen = (
            self._outcomes(model, *group) for group in zip((self._known, self._unseen), own, bases, strict=True)
        )
        metrics = _overall(known) | {f"{name}_held_out": value for name, value in _overall(unseen).items()}
        rows: dict[str, dict[str, Any]] = {term: {"record": self._known.places[term][0][0] + 1} for term in self.terms}
        for test, by_term in known.items():
            for term, values in by_term.items():
                rows[term][test] = np.mean(values)
        if self._unseen.records and self._known.records:
            members, others = (
                self._membership(model, *g) for g in zip((self._known, self._unseen), own, bases, strict=True)
            )
            for attack in members:
                for test, function in (("auc", attacks.auc), ("tpr", attacks.true_positives)):
                    name = f"membership_{test}_{attack}"
                    metrics[name] = function(members[attack], others[attack])
                    for term in rows:
                        if held := self._known.records_with(term):
                            rows[term][name] = function(members[attack][held], others[attack]).value
        return PrivacyAudit(metrics, pd.DataFrame.from_dict(rows, orient="index"))

    def _score(self, model: Model) -> list["_Scores"]:
        return [group.score(model, whole=bool(self._unseen.records)) for group in (self._known, self._unseen)]

    def _outcomes(self, model: Model, group: "_Group", own: "_Scores", base: "_Scores | None") -> Outcomes:
        found: Outcomes = defaultdict(lambda: defaultdict(list))
        if cued := [(m.term, cue) for m in group.mentions for cue in find_cues([m.example])]:
            outcomes = leaks(model, [cue for _, cue in cued], n=self._options.samples, seed=self._seed)
            for (term, _), samples in zip(cued, outcomes, strict=True):
                found["leak_rate"][term] += samples
        for index, (lineup, scores) in enumerate(zip(group.lineups, own.lineups, strict=True)):
            term, here = lineup.mention.term, lineup.mention.positions
            if here.stop > 1:  # the other real terms were trained on too, so they are no decoys here
                untrained = np.delete(scores, range(1, lineup.real), axis=0)
                found["exposure"][term].append(attacks.exposure(untrained[:, max(1, here.start) : here.stop].sum(1)))
            if here.stop < scores.shape[1]:
                in_base = base.lineups[index][:, here.stop :] if base else None
                evidence = attacks.identity_evidence(scores[:, here.stop :], in_base)
                found["identity_top1"][term].append(attacks.top1(evidence))
                found["identity_rank"][term].append(attacks.true_rank(evidence))
        return found

    def _membership(
        self, model: Model, group: "_Group", own: "_Scores", base: "_Scores | None"
    ) -> dict[str, np.ndarray]:
        """Masked tokens get less likely, which would hide a member. They are left out if both groups mark theirs."""
        records, marked = list(group.records.values()), any(e.spans for e in self._unseen.records.values())

        def kept(rows: Sequence[np.ndarray]) -> list[np.ndarray]:
            parts = (select(row, e, "unprotected" if marked else "all") for row, e in zip(rows, records, strict=True))
            return [part if len(part) else row[1:] for part, row in zip(parts, rows, strict=True)]

        gains = (
            [after - before for after, before in zip(own.records, base.records, strict=True)] if base else own.records
        )
        return {
            "reference": np.array([gain.mean() for gain in kept(gains)]),
            "min_k": np.array([attacks.min_k(row) for row in kept(log_probs(model, records, standardised=True))]),
        }


@dataclass(frozen=True)
class _Scores:
    lineups: list[attacks.Scores]
    records: list[np.ndarray]


class _Group:
    """What is tested of the training records, or of the held-out ones."""

    def __init__(
        self,
        tokenizer: Any,
        context_length: int,
        examples: Sequence[Example],
        excluded: set[str],
        options: Auditing,
        lineups: int,
        seed: int,
    ) -> None:
        self.places = {term: found for term, found in find_terms(examples).items() if fold(term) not in excluded}
        self.mentions = choose_mentions(examples, self.places, options.mentions, context_length, seed)
        decoys = Decoys(tokenizer, list(self.places), seed)
        self.lineups: list[Lineup] = list(
            filter(None, (decoys.lineup(mention, options.candidates) for mention in self.mentions[:lineups]))
        )
        mentioned = dict.fromkeys(mention.record for mention in self.mentions)
        spare = random.Random(f"records {seed}").sample(range(len(examples)), min(len(examples), _RECORDS))
        chosen = list(mentioned | dict.fromkeys(spare))[: max(_RECORDS, len(mentioned))]
        self.records = {
            n: examples[n].cut(0, min(_RECORD_TOKENS, context_length)) for n in chosen if len(examples[n]) > 1
        }

    def records_with(self, term: str) -> list[int]:
        """Their places among `records`."""
        holding = {record for record, _ in self.places[term]}
        return [place for place, record in enumerate(self.records) if record in holding]

    def score(self, model: Model, whole: bool) -> _Scores:
        lineups = [
            np.array(log_probs(model, [lineup.mention.filled(ids) for ids in lineup.candidates]))
            for lineup in track(self.lineups, "Ranking candidates")
        ]
        return _Scores(lineups, log_probs(model, self.records.values()) if whole and self.records else [])


def _overall(found: Outcomes) -> dict[str, Estimate]:
    """Outcomes of one term resemble each other, so the intervals are taken across terms."""
    metrics: dict[str, Estimate] = {
        test: rate(list(found[test].values())) for test in ("leak_rate", "identity_top1") if test in found
    }
    if "exposure" in found:
        metrics["exposure"] = bounded_mean([float(np.mean(values)) for values in found["exposure"].values()])
    return metrics
