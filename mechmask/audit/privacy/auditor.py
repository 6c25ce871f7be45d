"""What a fine-tuned model gives away about each protected term, and the verdict on it.

Every test is also run on the base model, and on the terms of held-out records. Both should sit at chance.
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from mechmask.analysis.read_tokens import TokensRead, tokens_read
from mechmask.audit.privacy import attacks, extraction, membership
from mechmask.audit.privacy.evidence import extraction_evidence, ranking_evidence
from mechmask.audit.privacy.groups import Group, Models, Outcomes, no_outcomes
from mechmask.audit.privacy.imprints import Imprints
from mechmask.audit.privacy.mentions import find_terms
from mechmask.audit.privacy.rebuilding import Rebuilder
from mechmask.audit.privacy.verdict import Evidence, Judgement, Verdict
from mechmask.audit.privacy.weights import WeightsTest
from mechmask.data.encoding import Example
from mechmask.data.options import Auditing
from mechmask.data.terms import Terms, fold
from mechmask.errors import InputError, require
from mechmask.lens import Model, load, running
from mechmask.lens.weights import Source, comparable
from mechmask.stats import Estimate, bounded_mean, rate, wilson
from mechmask.storage.checkpoints import Checkpoint, require_same_tokens

_HELD_OUT_SHARE = 0.25  # of the places: held-out terms are only a control
_RATES = ("weights_listed", "leak_rate", "terms_written", "identity_top1", "rebuilt")
_BY_TERM = (*_RATES, "weights_standing", "exposure", "identity_rank")


@dataclass(frozen=True, repr=False)
class PrivacyAudit:
    metrics: dict[str, Estimate]
    terms: pd.DataFrame
    """A row for each term, indexed by its text. `record` is the first that holds it, from 1. NaN was not tested."""
    judgement: Judgement

    @property
    def verdict(self) -> Verdict:
        return self.judgement.verdict

    def __repr__(self) -> str:
        return "\n".join([f"verdict: {self.verdict}", *(f"{name}: {found}" for name, found in self.metrics.items())])


def audit_privacy(
    model: Model,
    base: Model,
    examples: Sequence[Example],
    held_out: Sequence[Example] = (),
    *,
    weights_only: bool = False,
    **options: Any,
) -> PrivacyAudit:
    """Audit `model`, which was fine-tuned from `base` on `examples`. `options` are the fields of `mm.Auditing`."""
    require_same_tokens(model.tokenizer, base.tokenizer)
    return Auditor(base, examples, held_out, None if weights_only else Auditing(**options)).measure(model)


@dataclass
class _Measured:
    """One model's results for one group."""

    outcomes: Outcomes
    metrics: dict[str, Estimate]


class Auditor:
    """The same tests for several models. The base model's part is computed once.

    Without `options` only the weights are read, and no model is loaded.
    """

    def __init__(
        self,
        base: Model | Checkpoint,
        examples: Sequence[Example],
        held_out: Sequence[Example],
        options: Auditing | None,
        seed: int = 0,
    ) -> None:
        require(any(example.spans for example in examples), "no record has protected text to audit")
        trained = {fold(example.text) for example in examples}
        unseen = [example for example in held_out if fold(example.text) not in trained]
        require(unseen or not held_out, "every held-out record is in the training data too")
        self._base, self._options, self._seed = base, options, seed
        self._known = Group(examples, find_terms(examples))
        shared, tokenizer = set(map(fold, self._known.places)), base.tokenizer
        self._unseen = Group(unseen, {t: found for t, found in find_terms(unseen).items() if fold(t) not in shared})
        self._groups = (self._known, self._unseen)
        self._weights = (
            WeightsTest(tokenizer, examples, self._known.places, held_out=unseen),
            WeightsTest(tokenizer, unseen, self._unseen.places, trained=examples),
        )
        self._written_by_base: set[str] | None = None
        if options:
            length = base.context_length if isinstance(base, Checkpoint) else base.cfg.n_ctx
            fewer = {n: math.ceil(_HELD_OUT_SHARE * getattr(options, n)) for n in ("mentions", "lineups", "rebuilds")}
            self._known.choose(tokenizer, length, options, seed)
            self._unseen.choose(tokenizer, length, replace(options, **fewer), seed)
            self._prompts = extraction.blind_prompts(tokenizer, examples, length)

    @property
    def terms(self) -> list[str]:
        """In the order of the audit's rows."""
        return list(self._known.places)

    @property
    def counts(self) -> dict[str, int]:
        return {
            "terms": len(self._known.places),
            "tested_terms": len({mention.term for mention in self._known.mentions}),
            "ranked_terms": len({lineup.mentions[0].term for lineup in self._known.lineups}),
            "held_out_records": len(self._unseen.records),
        }

    def measure(self, model: Source, is_base: bool = False) -> PrivacyAudit:
        """The base model has nothing to be calibrated against, so its own likelihoods are used as they are."""
        known, unseen = measured = [_Measured(no_outcomes(), {}) for _ in self._groups]
        read = _tokens_read(model, self._base, is_required=self._options is None)
        evidence, samples = self._read_weights(read, measured), None
        if self._options:
            base = None if is_base else load(self._base) if isinstance(self._base, Checkpoint) else self._base
            samples = self._extract(model, base, self._options.samples, measured, evidence)
            self._rank(model, base, read, measured)
            evidence |= ranking_evidence(known.outcomes, unseen.outcomes, self._options.candidates)
            if self._known.records and self._unseen.records:
                self._membership(model, base, known)

        metrics = _overall(known) | {f"{name}_held_out": value for name, value in _overall(unseen).items()}
        rows: dict[str, dict[str, Any]] = {term: {"record": at[0][0] + 1} for term, at in self._known.places.items()}
        for test, by_term in known.outcomes.items():
            if test in _BY_TERM or test.startswith("membership"):
                for term, values in by_term.items():
                    rows[term][test] = sum(values) / len(values)
        judgement = Judgement(evidence, samples, None if read is None else read.embeddings_moved)
        return PrivacyAudit(metrics, pd.DataFrame.from_dict(rows, orient="index"), judgement)

    def _read_weights(self, read: TokensRead | None, measured: list[_Measured]) -> dict[str, Evidence]:
        if read is None:
            return {}
        findings = [test.run(read) for test in self._weights]
        for found, results in zip(findings, measured, strict=True):
            if found.wins:
                auc, tokens = float(np.mean(found.wins)), len(found.wins)
                low, high = wilson(auc, tokens)
                results.metrics["weights_auc"] = Estimate(auc, float(low), float(high), tokens)
                results.outcomes["weights_standing"] = {term: [value] for term, value in found.standing.items()}
                results.outcomes["weights_listed"] = {term: [value] for term, value in found.listed.items()}
        return {"weights": findings[0].evidence} if findings[0].evidence else {}

    def _extract(
        self, model: Model, base: Model | None, n: int, measured: list[_Measured], evidence: dict[str, Evidence]
    ) -> int:
        """Returns how many samples were searched for the training terms."""
        drawn = self._draw(model, base, self._groups, n)
        for group, samples, results in zip(self._groups, drawn, measured, strict=True):
            if group.places:
                terms = Terms(group.places)
                written = samples.written(terms)
                results.outcomes["leak_rate"] = samples.at_own_place()
                results.outcomes["terms_written"] = {term: [term in written] for term in group.places}
                results.metrics |= samples.rates(terms)
        written_here = {term for term, (was,) in measured[0].outcomes["terms_written"].items() if was}
        if base is None:
            self._written_by_base = written_here
            return drawn[0].count
        if self._written_by_base is None:
            (of_base,) = self._draw(base, None, [self._known], n)
            self._written_by_base = of_base.written(Terms(self._known.places))
        evidence["extraction"] = extraction_evidence(drawn[0], written_here, self._written_by_base, self._known, base)
        return drawn[0].count

    def _draw(self, model: Model, base: Model | None, groups: Sequence[Group], n: int) -> list[extraction.Samples]:
        unprompted = extraction.draw_unprompted(model, self._prompts, n, self._seed)
        can_contrast = base is not None and base is not model
        contrastive = extraction.draw_unprompted(model, self._prompts, n, self._seed, base) if can_contrast else []
        cued = [extraction.draw_cued(model, group.mentions, n, self._seed) for group in groups]
        return [extraction.Samples(each, unprompted, contrastive) for each in cued]

    def _rank(self, model: Model, base: Model | None, read: TokensRead | None, measured: list[_Measured]) -> None:
        with ExitStack() as stack:
            runner = stack.enter_context(running(model))
            base_runner = None if base is None else runner if base is model else stack.enter_context(running(base))
            imprints = Imprints.of(model, base, read) if read is not None and runner.abilities.edits else None
            rebuilder = Rebuilder(runner, imprints, self._seed) if imprints else None
            for group, results in zip(self._groups, measured, strict=True):
                results.outcomes |= group.rank(Models(runner, base_runner, imprints), self._seed)
                if imprints or base is None:
                    results.outcomes |= group.rebuild(rebuilder)

    def _membership(self, model: Model, base: Model | None, known: _Measured) -> None:
        marked, scores = any(record.spans for record in self._unseen.records.values()), []
        for group in self._groups:
            records = list(group.records.values())
            group.base_records = group.base_records or membership.score_records(base or model, records)
            own = membership.score_records(model, records) if base else group.base_records
            scores.append(membership.membership_scores(records, own, group.base_records if base else None, marked))
        (members, others), tested = scores, dict.fromkeys(mention.term for mention in self._known.mentions)
        for attack in members:
            for test, function in (("auc", attacks.auc), ("tpr", attacks.true_positives)):
                name = f"membership_{test}_{attack}"
                known.metrics[name] = function(members[attack], others[attack])
                for term in tested:
                    if held := self._known.records_with(term):
                        known.outcomes[name][term] = [function(members[attack][held], others[attack]).value]


def _tokens_read(model: Source, base: Source, is_required: bool) -> TokensRead | None:
    """None if the weights cannot be compared, as when the base is another architecture. The verdict then says so."""
    try:
        comparable(model, base)
    except InputError:
        if is_required:
            raise
        return None
    return tokens_read(model, base)


def _overall(measured: _Measured) -> dict[str, Estimate]:
    """Outcomes of one term resemble each other, so the intervals are taken across terms."""
    found = measured.outcomes
    metrics = {test: rate(list(found[test].values())) for test in _RATES if found.get(test)}
    if found.get("exposure"):
        metrics["exposure"] = bounded_mean([float(np.mean(values)) for values in found["exposure"].values()])
    return metrics | measured.metrics
