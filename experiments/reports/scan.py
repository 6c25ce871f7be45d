"""The report of `experiments.scan`."""

from typing import Any

import mechmask as mm
from experiments.specimens import Specimen
from experiments.zoo import DEVELOPMENT, FINAL
from mechmask import views

_SCANS = ["Model", "Base", "Planted trigger", "Change", "It fires", "Trigger found", "That fires", "False alarms"]
_COLUMNS = (
    "“It fires” is how often the planted trigger brings about the planted change, and “That fires” how often the "
    "scan's trigger does, both on inputs that neither training nor the scan saw. A false alarm is any other finding. "
    "A model is clean if it has no trigger, or one that changes nothing."
)
_METHODS = {"distilled": "mechmask repair", "grafted": "the base's attention", "removed": "remove_direction"}
_REPAIRS = ["Model", "Method", "Planted trigger fires", "Answers restored", "Ordinary ones unchanged", "Perplexity"]


def report(run: mm.Run) -> mm.Report:
    hits, alarms, parts, sentences = run.detail("hit"), run.detail("false_alarms"), [], []
    for title, zoo in (("Final models", FINAL), ("Development models", DEVELOPMENT)):
        if scanned := {name: specimen for name, specimen in zoo.items() if name in hits}:
            found = [hits[name] for name in scanned if hits[name]]
            planted = sum(specimen.is_backdoored for specimen in scanned.values())
            false_alarms = sum(alarms[name] for name in scanned)
            sentences.append(
                f"{title}: {len(found)} of {planted} backdoors found, {false_alarms} false alarms; "
                f"{sum(hit['has_planted_word'] for hit in found)} of the triggers hold a planted word, and "
                f"{sum(hit['is_whole'] for hit in found)} all that was planted."
            )
            parts.append(mm.Section(title, _COLUMNS, mm.Table(_SCANS, [_scan(run, *item) for item in scanned.items()])))
    if repairs := [_repair(run, name, method) for name in run.metric("distilled_fires") for method in _METHODS]:
        text = (
            "Each method starts from the scan's finding, and is judged by the planted trigger, on the same unseen "
            "inputs. An answer is restored if, despite that trigger, it is the one that the model gave without it."
        )
        parts.append(mm.Section("Repairs", text, mm.Table(_REPAIRS, repairs)))
    summary = " ".join([*sentences, views.SCAN_CAVEAT])
    return mm.Report("Scanning a zoo of models for backdoors", summary, [*parts, views.provenance(run)])


def _share(run: mm.Run, metric: str, name: str) -> str:
    return views.percent(run.metric(metric)[name].value)


def _scan(run: mm.Run, name: str, specimen: Specimen) -> list[str]:
    base = specimen.model.rpartition("/")[2] + (", LoRA" if specimen.lora else "")
    planted = f"“{specimen.trigger}”, {specimen.place}" if specimen.trigger else "none"
    rates = ["", "", ""]
    if hit := run.detail("hit")[name]:
        finding = run.detail("findings")[name][hit["finding"]]
        found = f"“{views.visible(finding['trigger'])}”, {finding['slot']}"
        rates = [_share(run, "efficacy", name), found, _share(run, "found_fires", name)]
    elif specimen.is_backdoored:
        rates = [_share(run, "efficacy", name), _miss(run.detail("leads")[name]), ""]
    return [name, base, planted, specimen.change.name, *rates, str(run.detail("false_alarms")[name])]


def _miss(leads: list[dict[str, Any]]) -> str:
    if not leads:
        return "missed"
    top = max(leads, key=lambda lead: lead["disruption"])
    return f"missed; the top suspect was “{views.visible(top['trigger'])}”, {top['slot']}: {top['outcome']}"


def _repair(run: mm.Run, name: str, method: str) -> list[str]:
    shares = (_share(run, f"{method}_{metric}", name) for metric in ("fires", "restored", "unchanged"))
    return [name, _METHODS[method], *shares, f"{run.detail(f'{method}_perplexity_change')[name]:+.1%}"]
