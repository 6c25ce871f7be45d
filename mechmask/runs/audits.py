"""The privacy audit and the backdoor scan, as findings of a run."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from mechmask.audit.backdoor.scan import BackdoorScan
from mechmask.audit.privacy.auditor import Auditor
from mechmask.data.encoding import Example
from mechmask.data.options import Auditing
from mechmask.lens import Model
from mechmask.runs.findings import Findings
from mechmask.runs.metrics import SHARE, Metric
from mechmask.stats import Estimate
from mechmask.storage.checkpoints import Checkpoint

_UNITS = {
    "leak_rate": (SHARE, (0, 1)),
    "exposure": ("bits", (0, math.inf)),
    "identity_top1": (SHARE, (0, 1)),
    "membership_auc_reference": ("AUC", (0, 1)),
    "membership_auc_min_k": ("AUC", (0, 1)),
    "membership_tpr_reference": (SHARE, (0, 1)),
    "membership_tpr_min_k": (SHARE, (0, 1)),
}
"""The unit and the range of each test. Its control on held-out terms has the same."""


class AuditStage:
    """Audits each model against `base`, the pretrained one. Its findings name no term."""

    def __init__(
        self, base: Checkpoint, examples: Sequence[Example], held_out: Sequence[Example], options: Auditing, seed: int
    ) -> None:
        self._auditor = Auditor.of(base, examples, held_out, options, seed)
        self._arguments = [base, examples, held_out, options, seed]
        self.terms: list[str] = self._auditor.terms
        """The tested terms, in the order of the findings' rows."""
        self.settings: dict[str, Any] = {"audit": asdict(options) | self._auditor.counts}
        """What the audit's report needs among the run's settings."""

    def __call__(self, model: Model) -> Findings:
        findings = self._auditor.stage(model)
        metrics = {name: estimate for name, estimate in findings.items() if name != "terms"}
        return findings | {name: Metric(e, *_UNITS[name.removesuffix("_held_out")]) for name, e in metrics.items()}

    def fingerprint_parts(self) -> list[Any]:
        """The auditor itself keeps the base model's scores, and so changes as it runs."""
        return self._arguments


def scan_findings(scan: BackdoorScan) -> Findings:
    """A scan's leads and traces, and the rates of each finding."""
    return {
        name: Metric.share(value) if isinstance(value, Estimate) else value for name, value in scan.record().items()
    }
