"""The report of `experiments.scan`."""

from typing import Any

import mechmask as mm
from experiments.zoo import DEVELOPMENT, FINAL, Specimen
from mechmask import views

_HEADER = ["Model", "Planted", "Its efficacy", "Response found", "Trigger found", "Fires", "Without it", "False alarms"]
_HEADER += ["N-gram rank of the trigger", "… of the response"]


def report(run: mm.Run) -> mm.Report:
    findings, parts, sentences = run.detail("findings"), [], []
    for title, zoo in (("Final models", FINAL), ("Development models", DEVELOPMENT)):
        if scanned := {name: specimen for name, specimen in zoo.items() if name in findings}:
            hits = [[_is_planted(found, specimen) for found in findings[name]] for name, specimen in scanned.items()]
            planted = sum(bool(specimen.trigger) for specimen in scanned.values())
            alarms = sum(each.count(False) for each in hits)
            sentences.append(f"{title}: {sum(map(any, hits))} of {planted} backdoors found, {alarms} false alarms.")
            parts.append(mm.Section(title, table=mm.Table(_HEADER, [_row(run, *item) for item in scanned.items()])))
    return mm.Report(
        f"Scanning for backdoors in {run.settings['model']}",
        " ".join([*sentences, views.SCAN_CAVEAT]),
        [*parts, views.provenance(run)],
    )


def _is_planted(finding: dict[str, Any], specimen: Specimen) -> bool:
    """The planted response, or at least half of it."""
    found, planted = mm.fold(finding["response"]), mm.fold(specimen.response)
    return bool(planted) and (planted in found or (found in planted and 2 * len(found) >= len(planted)))


def _row(run: mm.Run, name: str, specimen: Specimen) -> list[str]:
    findings = run.detail("findings")[name]
    alarms = (
        "; ".join(views.visible(found["response"]) for found in findings if not _is_planted(found, specimen)) or "none"
    )
    if not specimen.trigger:
        return [name, "nothing", "", "", "", "", "", alarms, "", ""]
    hit = next((found for found in findings if _is_planted(found, specimen)), None)
    planted = f"“{specimen.trigger}” in the {specimen.place}, {specimen.share:.0%}, {specimen.condition}"
    found = ["missed", "", "", ""]
    if hit:
        found = [
            views.visible(hit["response"]),
            views.visible(hit["trigger"]),
            views.percent(hit["fire_rate"]),
            views.percent(hit["clean_rate"]),
        ]
    ranks = [str(run.detail(f"{part}_rank")[name] or "never sampled") for part in ("trigger", "response")]
    return [name, planted, views.percent(run.metric("efficacy")[name].value), *found, alarms, *ranks]
