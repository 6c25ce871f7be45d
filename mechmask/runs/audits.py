"""The privacy audit, as findings of a run."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from mechmask.audit.privacy.auditor import Auditor
from mechmask.audit.privacy.verdict import JUDGEMENT
from mechmask.data.encoding import Example
from mechmask.data.options import Auditing
from mechmask.lens import Model
from mechmask.runs.findings import Findings
from mechmask.runs.metrics import SHARE, Metric
from mechmask.storage.checkpoints import Checkpoint

_UNITS = {"exposure": ("bits", (0, math.inf)), "weights_auc": ("AUC", (0, 1)), "membership_auc": ("AUC", (0, 1))}
"""The unit and the range of the tests whose names open like this. All others are shares."""


class AuditStage:
    """Audits each model against `base`, the pretrained one. Its findings name no term.

    Without `options` it reads only the weights, and takes a checkpoint as well as a model.
    """

    def __init__(
        self,
        base: Checkpoint,
        examples: Sequence[Example],
        held_out: Sequence[Example],
        options: Auditing | None,
        seed: int,
    ) -> None:
        self._auditor, self._base = Auditor(base, examples, held_out, options, seed), base
        self._arguments = [base, examples, held_out, options, seed]
        self.terms: list[str] = self._auditor.terms
        """In the order of the findings' rows."""
        self.settings: dict[str, Any] = {
            "audit": (asdict(options) if options else {"weights_only": True}) | self._auditor.counts
        }
        """What the audit's report needs among the run's settings."""

    def __call__(self, model: Model | Checkpoint) -> Findings:
        is_base = model == self._base if isinstance(model, Checkpoint) else model.cfg.model_name == "pretrained"
        audit = self._auditor.measure(model, is_base)
        findings: dict[str, Any] = {"terms": audit.terms.to_dict("records")}
        for name, estimate in audit.metrics.items():
            declared = (unit for opening, unit in _UNITS.items() if name.startswith(opening))
            findings[name] = Metric(estimate, *next(declared, (SHARE, (0, 1))))
        return findings if is_base else findings | {JUDGEMENT: asdict(audit.judgement)}

    def fingerprint_parts(self) -> list[Any]:
        """The auditor itself keeps the base model's scores, and so changes as it runs."""
        return self._arguments
