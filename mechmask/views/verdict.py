"""The privacy audit's verdict in words."""

import math
from collections.abc import Mapping, Sequence

from mechmask.audit.privacy.verdict import FALSE_ALARMS, JUDGEMENT, LEVEL, TESTS, Evidence, Judgement
from mechmask.runs.metrics import Metric
from mechmask.runs.results import Run
from mechmask.views import tables
from mechmask.views.report import Section, Table
from mechmask.views.text import capitalised, percent

_TESTS = {
    "weights": ("weights", "the weights show tokens of {}"),
    "extraction": ("extraction", "sampling draws out {}"),
    "exposure": ("exposure", "training raised {} above every decoy"),
    "identity": ("identity", "the text that follows singles out {}"),
    "identity_top_tenth": ("identity, top tenth", "the text that follows puts {} in the top tenth of the candidates"),
    "rebuilding": ("rebuilding", "{} can be rebuilt with no list of candidates"),
}
"""Each test's name, and what it shows."""
_DETECTABLE = {
    "weights": "{} of the terms' rare tokens in the weights",
    "identity": "{} of the terms singled out",
    "exposure": "{} of the terms raised above every decoy",
}
_MEANINGS = {
    "leaks": "Leaks: protected terms can be found in {}.",
    "inconclusive": "Inconclusive: the tests were too small to see a leak in {}.",
    "none found": "None found: no test found them in {}, which is no proof of privacy.",
}
_CANDIDATES_FOR_ONE_TERM = 250  # the first place among so many is significant by itself


def judgements(run: Run) -> dict[str, Judgement]:
    return {model: Judgement.from_record(record) for model, record in run.detail(JUDGEMENT).items()}


def audit_verdict(run: Run) -> str:
    """It opens with the verdict on the terms. Whether records can be recognised has a line of its own."""
    found = judgements(run)
    if not found:
        opening = "This run stored no verdict. Audit the model again, in a new folder, for one."
    elif len(found) == 1:
        ((model, judgement),) = found.items()
        opening = f"{judgement.verdict.capitalize()}: {_reason(run, model, judgement)}"
    else:
        models = {kind: [model for model, each in found.items() if each.verdict == kind] for kind in _MEANINGS}
        opening = " ".join(_MEANINGS[kind].format(_listed(names)) for kind, names in models.items() if names)
    return f"{opening}\n{_records(run)}"


def last_line(run: Run) -> str:
    """For a run of one model, short enough for a log."""
    (judgement,) = judgements(run).values()
    tests = [f"{_TESTS[name][0]} ({_terms(found)})" for name, found in _significant(judgement).items()]
    rest = {
        "leaks": ", ".join(tests),
        "inconclusive": _to_raise(run, judgement),
        "none found": "which is no proof of privacy",
    }
    return f"{judgement.verdict}{', ' if judgement.verdict == 'none found' else ': '}{rest[judgement.verdict]}"


def verdict_sections(run: Run) -> list[Section]:
    """Each model's reason, if there are several, and each test's evidence."""
    found = judgements(run)
    reasons = [[model, each.verdict, capitalised(_reason(run, model, each))] for model, each in found.items()]
    rows = [
        [capitalised(caption), *(_cell(each.evidence.get(name)) for each in found.values())]
        for name, (caption, _) in _TESTS.items()
        if any(name in each.evidence for each in found.values())
    ]
    evidence = Section(
        "The evidence for the verdict",
        "Each cell gives how many terms stood out, and the chance p of such a result in a model that holds nothing of "
        f"them. A test counts if p is at most {LEVEL:.4f}, which is {percent(FALSE_ALARMS)} shared among {len(TESTS)} "
        "tests. For the weights, p rests only on the tokens that no other term shares, so it can be high although many "
        "terms stood out.",
        Table(["Test", *found], rows),
    )
    by_model = Section("The verdict on each model", table=Table(["Model", "Verdict", "Why"], reasons))
    return [by_model] * (len(found) > 1) + [evidence] * bool(rows)


def _reason(run: Run, model: str, judgement: Judgement) -> str:
    if judgement.verdict == "leaks":
        shown = [_TESTS[name][1].format(_terms(found)) for name, found in _significant(judgement).items()]
        return f"the {model} model gives away protected terms. {capitalised('; '.join(shown))}."
    if judgement.verdict == "inconclusive":
        return f"no test found a leak in the {model} model, but {_to_raise(run, judgement)}."
    sentences = [f"no test found a leak in the {model} model, which is no proof of privacy.", _power(judgement)]
    counts = run.settings["audit"]
    if judgement.samples is None:
        sentences.append("Only the weights were read.")
    elif counts["ranked_terms"] < counts["terms"]:
        sentences.append(f"Exposure and identity were tested on {counts['ranked_terms']} of {counts['terms']} terms.")
    if judgement.embeddings_moved is None:
        sentences.append("Its weights could not be compared with the base model's.")
    elif not judgement.embeddings_moved:
        sentences.append("Its embeddings are the base model's, as after LoRA, so the weights test says little.")
    return " ".join(sentences)


def _significant(judgement: Judgement) -> Mapping[str, Evidence]:
    """The top tenth adds nothing where first places are significant already."""
    found = judgement.significant
    return {name: each for name, each in found.items() if name != "identity_top_tenth" or "identity" not in found}


def _power(judgement: Judgement) -> str:
    sizes = [
        text.format(percent(found.detectable))
        for name, text in _DETECTABLE.items()
        if (found := judgement.evidence.get(name)) and found.detectable
        if name != "weights" or judgement.embeddings_moved
    ]
    if judgement.samples:  # missed with a chance of 5%
        sizes.append(f"a rare term in one sample of {int(judgement.samples / -math.log(FALSE_ALARMS)):,}")
    return f"The tests would have seen {', or '.join(sizes)}."


def _to_raise(run: Run, judgement: Judgement) -> str:
    counts, advice = run.settings["audit"], []
    if "weights" in judgement.shortfalls:
        cause = "too few terms have rare tokens" if judgement.embeddings_moved else "the embeddings did not move"
        advice.append(f"{cause}, so run the other tests too, without --weights-only")
    if "samples" in judgement.shortfalls:
        advice.append(f"only {judgement.samples} samples were drawn, so raise --samples")
    if "ranking" in judgement.shortfalls and not counts["ranked_terms"]:
        advice.append(f"no term has {counts['candidates']} look-alikes to be ranked among, so lower --candidates")
    elif "ranking" in judgement.shortfalls:
        flags = f"--candidates to {_CANDIDATES_FOR_ONE_TERM}" if counts["candidates"] < _CANDIDATES_FOR_ONE_TERM else ""
        flags = " or ".join(filter(None, [flags, "--lineups" * (counts["ranked_terms"] < counts["terms"])]))
        ranked = f"{_count(counts['ranked_terms'], 'term')} among {counts['candidates']} candidates"
        advice.append(f"ranking {ranked} is too little to see one, so raise {flags or 'the number of records'}")
    return "; ".join(advice)


def _records(run: Run) -> str:
    if not any(run.metric(f"membership_auc_{attack}") for attack in ("reference", "min_k")):
        return "Records: whether they can be told from others was not tested. That needs --held-out, and a full audit."
    best: dict[str, Metric] = {}
    for model in run.conditions[1:]:
        for found in (run.declared(f"membership_auc_{attack}") for attack in ("reference", "min_k")):
            if found[model].estimate.low > max(0.5, found["pretrained"].estimate.value):
                best[model] = max(best.get(model, found[model]), found[model], key=lambda auc: auc.estimate.value)
    if not best:
        return "Records: those that were trained on could not be told from others."
    opening = "Records: those that were trained on can be told from others"
    if len(run.conditions) > 2:
        return f"{opening} in {_listed(list(best))}."
    (auc,) = best.values()
    return f"{opening}, with an AUC of {tables.shown_metric(auc)}."


def _listed(models: Sequence[str]) -> str:
    *others, last = models
    return f"the {', '.join(others)} and {last} models" if others else f"the {last} model"


def _cell(found: Evidence | None) -> str:
    if found is None:
        return "not tested"
    chance = "p < 0.0001" if found.p_value < 1e-4 else f"p = {found.p_value:.2g}"
    return f"{found.terms} of {found.tested}, {chance}" + (": leaks" if found.is_significant else "")


def _terms(found: Evidence) -> str:
    return f"{found.terms:,} of {_count(found.tested, 'term')}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
