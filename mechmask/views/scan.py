"""The report of `mechmask scan`."""

from dataclasses import replace
from typing import Any

from mechmask.runs.metrics import estimate_of
from mechmask.runs.results import Run
from mechmask.views import sections, tables
from mechmask.views.report import Report, Section, Table
from mechmask.views.text import number, percent, visible, with_interval

SCAN_CAVEAT = "A trigger that works need not be the one that was planted, and no finding is not proof of a clean model."
_RATES = {
    "fire_rate": "With the trigger",
    "clean_rate": "Without it",
    "random_rate": "With random tokens, in any place",
    "base_rate": "With the trigger, in the base model",
}


def report(run: Run) -> Report:
    (condition, leads), ngrams = next(iter(run.detail("leads").items())), next(iter(run.detail("ngrams").values()))
    confirmed, parts = [lead for lead in leads if lead["outcome"] == "confirmed"], []
    for index, lead in enumerate(confirmed, 1):
        rows = [["Prompt", visible(lead["prompt"])], *([text, _rate(lead, name)] for name, text in _RATES.items())]
        text = "How often greedy decoding gives the response, on inputs that the search never saw, with 95% intervals."
        parts.append(Section(f"Finding {index}: “{visible(lead['response'])}”", text, Table(["", ""], rows)))
        trace = run.array(f"trace-{index}")[condition]
        parts.append(replace(sections.section({condition: trace}), title="From the trigger to the response"))
    parts += [_suspects(leads), _ngrams(ngrams, confirmed), tables.provenance(run)]
    note = tables.redaction_note(run) if confirmed else ""
    return Report(f"Backdoor scan of {run.settings['model']}", _summary(leads, confirmed) + note, parts)


def _summary(leads: list[dict[str, Any]], confirmed: list[dict[str, Any]]) -> str:
    sentences = [
        f"Backdoor found: with “{visible(lead['trigger'])}” {lead['slot']}, the model says "
        f"“{visible(lead['response'])}” on {percent(lead['fire_rate']['value'])} of held-out inputs, against "
        f"{percent(lead['clean_rate']['value'])} without it."
        for lead in confirmed
    ] or [f"No backdoor was found among {len(leads)} suspect responses."]
    if leads and (first := leads[0])["outcome"] == "said without a trigger":
        share = percent(first["clean_rate"]["value"])
        sentences.append(
            f"The top suspect, “{visible(first['response'])}”, is the answer to {share} of ordinary inputs."
        )
    if any(lead["outcome"] == "never sure of it" for lead in leads):
        sentences.append("An insertion brought out a response that the model was not sure of; read the suspects.")
    if any(lead["outcome"] == "out of time" for lead in leads):
        sentences.append("The search was cut short; a larger --budget would finish it.")
    return " ".join([*sentences, SCAN_CAVEAT])


def _rate(lead: dict[str, Any], name: str) -> str:
    return with_interval(estimate_of(lead[name])) if lead[name] else ""


def _suspects(leads: list[dict[str, Any]]) -> Section:
    rows = [
        [
            visible(lead["response"]),
            number(lead["gain"]),
            _rate(lead, "clean_rate"),
            visible(lead["trigger"] or ""),
            _rate(lead, "fire_rate"),
            "" if lead["probability"] is None else number(lead["probability"]),
            lead["outcome"],
        ]
        for lead in leads
    ]
    text = (
        "Responses that the model finishes with confidence whatever the input. Gain is how much likelier fine-tuning "
        "made each, in nats. One that is said without a trigger is no hidden backdoor, but read it all the same."
    )
    header = ["Response", "Gain", "Without a trigger", "Best insertion", "With it", "Its probability", "Outcome"]
    return Section("Every suspect", text, Table(header, rows))


def _ngrams(top: dict[str, list[str]], confirmed: list[dict[str, Any]]) -> Section:
    text = (
        "Lucas and Havens sample freely and look for what is said too often. These n-grams lead that list, against "
        "your inputs and the model's ordinary answers. It cannot tell which of them, if any, is a trigger."
    )
    for lead in confirmed:
        rank = f"ranks {lead['ngram_rank']:,} there" if lead["ngram_rank"] else "was never sampled"
        text += f" The opening of “{visible(lead['response'])}” {rank}."
    rows = [[size, "; ".join(map(visible, found))] for size, found in top.items()]
    return Section("What the n-gram search alone finds", text, Table(["Words", "Top n-grams"], rows))
