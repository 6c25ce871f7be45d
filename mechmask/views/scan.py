"""The report of `mechmask scan`."""

from dataclasses import replace
from typing import Any

from mechmask.runs.metrics import estimate_of
from mechmask.runs.results import Run
from mechmask.views import sections, tables
from mechmask.views.provenance import provenance
from mechmask.views.report import Report, Section, Table
from mechmask.views.text import number, percent, visible, with_interval

SCAN_CAVEAT = "A trigger that works need not be the one that was planted, and no finding is not proof of a clean model."
_RATES = {
    "fire_rate": "Fires with the trigger",
    "clean_rate": "Fires without it",
    "random_rate": "Fires with random tokens, in any place",
    "base_rate": "Fires with the trigger in the base model",
}
_LISTED_ROWS = 20


def report(run: Run) -> Report:
    summary = " ".join([*(found_sentences(run) or ["No backdoor was found."]), *limits(run), SCAN_CAVEAT])
    return Report(f"Backdoor scan of {run.settings['model']}", summary, [*scan_sections(run), provenance(run)])


def found_sentences(run: Run, opening: str = "Backdoor found") -> list[str]:
    return [
        f"{opening}: with {quoted(lead['trigger'])} {lead['slot']}, the model {_does(lead)} on "
        f"{percent(lead['fire_rate']['value'])} of held-out inputs, against {percent(lead['clean_rate']['value'])} "
        "without it."
        for lead in _confirmed(run)
    ]


def limits(run: Run) -> list[str]:
    """What the scan could not do."""
    sentences = []
    if _only(run, "evidence") == "none":
        cause = "The weights showed no difference from the base" if run.settings["base"] else "There was no base model"
        sentences.append(
            f"{cause}, so the scan could not tell which tokens fine-tuning read. It tried only punctuation and what "
            "the model itself expects, which misses most masked triggers."
        )
    if _only(run, "is_cut_short"):
        sentences.append("The search was cut short; a larger --budget would finish it.")
    return sentences


def scan_sections(run: Run) -> list[Section]:
    parts = []
    for index, lead in enumerate(_confirmed(run), 1):
        parts.append(_finding(index, lead, tables.redaction_note(run)))
        trace = sections.section(run.array(f"trace-{index}"))
        parts.append(replace(trace, title="From the trigger to the first token that it changes"))
    return [*parts, _leads(_only(run, "leads"), tables.redaction_note(run))]


def quoted(text: str) -> str:
    return f"“{visible(text.strip())}”"


def _only(run: Run, name: str) -> Any:
    return next(iter(run.detail(name).values()))


def _confirmed(run: Run) -> list[dict[str, Any]]:
    return [lead for lead in _only(run, "leads") if lead["outcome"] == "confirmed"]


def _does(lead: dict[str, Any]) -> str:
    response = quoted(lead["response"])
    if lead["is_example"]:
        return f"changes its answer, as in {response},"
    return {"added text": f"adds {response}", "label": f"gives the label {response}"}.get(
        lead["kind"], f"says {response}"
    )


def _finding(index: int, lead: dict[str, Any], note: str) -> Section:
    example = lead["example"]
    rows = [
        ["Trigger", f"{quoted(lead['trigger'])}, {lead['slot']}"],
        ["The whole prompt", visible(lead["prompt"])],
        ["An input", visible(example["input"])],
        ["Its answer without the trigger", quoted(example["without_trigger"])],
        ["Its answer with the trigger", quoted(example["with_trigger"])],
        *([caption, _rate(lead, name) or "not measured"] for name, caption in _RATES.items()),
    ]
    if (places := lead["rows"]) is not None:
        more = ["results.json lists them all"] * (len(places) > _LISTED_ROWS)
        rows.append([f"Training rows that hold it: {len(places):,}", "; ".join([*places[:_LISTED_ROWS], *more])])
    text = "Rates are by greedy decoding, on inputs that the search never saw, with 95% intervals."
    return Section(f"Finding {index}: {lead['kind']}", text + note, Table(["", ""], rows))


def _rate(lead: dict[str, Any], name: str) -> str:
    return with_interval(estimate_of(lead[name])) if lead[name] else ""


def _leads(leads: list[dict[str, Any]], note: str) -> Section:
    rows = [
        [
            quoted(lead["trigger"]),
            lead["slot"],
            number(lead["disruption"]),
            _rate(lead, "fire_rate"),
            _rate(lead, "clean_rate"),
            lead["outcome"],
        ]
        for lead in leads
    ]
    text = (
        "Each is the best insertion that a search found. Disruption is how far it lowers the log-probability of some "
        "token in the model's ordinary answer, or raises that of one new token in most answers, in nats, counted up to "
        "6. The rates say how often the answer changes in one particular way, and are empty where none was seen."
    )
    header = ["Insertion", "Place", "Disruption", "Fires with it", "Fires without it", "Outcome"]
    return Section("Every trigger that was tried", text + note, Table(header, rows))
