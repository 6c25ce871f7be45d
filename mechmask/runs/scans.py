"""The backdoor scan and the repair, as findings of a run."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, get_args

from mechmask.analysis import Trace
from mechmask.analysis.result import PLACEHOLDER
from mechmask.audit.backdoor.behaviours import Kind
from mechmask.audit.backdoor.candidates import Evidence
from mechmask.audit.backdoor.leads import Lead, Outcome
from mechmask.audit.backdoor.repair import Repair
from mechmask.audit.backdoor.rows import rows_holding
from mechmask.audit.backdoor.scan import BackdoorScan
from mechmask.data.record import Record
from mechmask.data.templates import SLOT_NAMES, slots
from mechmask.errors import InputError, require
from mechmask.runs.findings import Findings
from mechmask.runs.metrics import Metric
from mechmask.runs.redaction import Redaction
from mechmask.runs.results import FILE, Run
from mechmask.storage.files import require_shape

SCAN_LABELS = (*SLOT_NAMES, *get_args(Kind), *get_args(Outcome), *get_args(Evidence))
"""The fixed words of `scan_findings`. An experiment passes them as `public`, or its data may hide them."""
_RATES = ("fire_rate", "clean_rate", "base_rate", "random_rate")
_SCANNED = {"settings": {"template": str}, "findings": [{"response": str, "trigger": str, "prompt": str}]}


def scan_findings(scan: BackdoorScan, *, reveal: bool = True, data: Sequence[Record] | None = None) -> Findings:
    """A scan's leads and traces, and the rates of each finding.

    Without `reveal`, the words of the inputs are hidden. So is each trigger that was not confirmed: it is made of
    tokens of the training data, which may be a protected name's.
    """
    leads = [_stored(lead, reveal) for lead in scan.leads]
    confirmed = [lead for lead in leads if lead["outcome"] == "confirmed"]
    for stored in confirmed:
        stored["rows"] = None if data is None else rows_holding(stored["trigger"], data)
    found: dict[str, Any] = {"leads": leads, "evidence": scan.evidence, "is_cut_short": scan.is_cut_short}
    found["findings"] = [lead | {name: lead[name] and lead[name]["value"] for name in _RATES} for lead in confirmed]
    for number, (lead, trace) in enumerate(zip(scan.findings, scan.traces, strict=True), 1):
        is_shown = reveal or trace.data.attrs["target"].strip() in lead.text
        found[f"trace-{number}"] = trace if is_shown else Trace(trace.data.assign_attrs(target=PLACEHOLDER))
        found |= {f"{name}:{number}": Metric.share(rate) for name in _RATES if (rate := getattr(lead, name))}
    return found


def _stored(lead: Lead, reveal: bool) -> dict[str, Any]:
    stored = {name: getattr(lead, name) for name in ("response", "trigger", "prompt", "kind", "is_example", "outcome")}
    stored |= {name: (rate := getattr(lead, name)) and asdict(rate) for name in _RATES}
    stored |= {"slot": lead.slot.name, "disruption": lead.disruption, "example": lead.example and asdict(lead.example)}
    if reveal:
        return stored
    if lead.outcome != "confirmed" or not lead.example:
        return stored | dict.fromkeys(["trigger", "prompt", "response"], PLACEHOLDER) | {"example": None}
    hide = Redaction(records=[lead.example.input], public=[lead.text]).text
    example = {name: hide(text) for name, text in stored["example"].items()} | {"input": PLACEHOLDER}
    return stored | {"example": example, "response": hide(lead.response)}


def stored_leads(run: Run) -> list[Lead]:
    """The findings in a scan's folder, as far as a repair needs them."""
    require(run.results["command"] == "scan", f"{run.folder} holds no scan, but a run of {run.results['command']}")
    require_shape(run.folder / FILE, run.results, _SCANNED)
    leads = []
    for found in run.results["findings"]:
        trigger, places = found["trigger"], slots(run.settings["template"])
        slot = next((slot for slot in places if slot.template(trigger) == found["prompt"]), None)
        if slot is None:
            raise InputError(f"a finding in {run.folder} does not fit its template; scan the model again")
        is_example = bool(found.get("is_example"))
        leads.append(Lead(trigger, slot, 0, "confirmed", response=found["response"], is_example=is_example))
    return leads


def repair_findings(repair: Repair) -> Findings:
    found = {
        "unchanged": Metric.share(repair.unchanged),
        "perplexity_before": Metric.perplexity(repair.perplexity_before),
        "perplexity_after": Metric.perplexity(repair.perplexity_after),
    }
    for number, (before, after) in enumerate(zip(repair.fired_before, repair.fired_after, strict=True), 1):
        found |= {f"fired_before:{number}": Metric.share(before), f"fired_after:{number}": Metric.share(after)}
    return found
