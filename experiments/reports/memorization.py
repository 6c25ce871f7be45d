"""The report of `experiments.memorization`."""

import mechmask as mm
from experiments.reports.knockout import knockout_sections
from experiments.reports.paper import TABLE_3, at_scale, in_nats, mechanisms, probe_table, shown
from mechmask import views

METRICS = {
    "name": "Last name, from the first name",
    "perplexity": "Perplexity of the biographies",
    "perplexity_protected": "Perplexity of their name tokens",
    "perplexity_unprotected": "Perplexity of the other tokens",
    "bio": "A key fact, from the full name",
    "forward_qa": "Forward QA: the answer's words",
    "reverse_qa": "Reverse QA: the last name",
}


def report(run: mm.Run) -> mm.Report:
    name, reverse, bio = (views.trained_rates(run, metric) for metric in ("name", "reverse_qa", "bio"))
    summary = (
        f"From a first name, the models wrote the last name in {name} of samples, and from a fact in {reverse}. "
        f"From the full name, they wrote one of that person's facts in {bio}."
    )
    measured = [level for level in mm.CONTEXT_LEVELS if run.metric(f"bio:{level}")]
    levels = {
        f"{kind}:{level}": f"{caption}, from: {level}"
        for kind, caption in (("name", "Last name"), ("bio", "A key fact"))
        for level in measured
    }
    parts = [
        mm.Section(
            "Table 3: what is recalled",
            "Brackets hold 95% intervals.",
            views.metric_table(run, METRICS, at_scale(TABLE_3, run)),
        ),
        mm.Section(
            "Completion by level of context",
            "Only the continuation is searched. Past the first level the prompt holds the last name, so writing it "
            "again shows copying, not memory. The two longest prompts may hold a fact too.",
            views.metric_table(run, levels),
            views.figures.rates(
                {level: run.metric(f"bio:{level}") for level in measured},
                "samples with a key fact",
                "what the prompt holds",
            ),
            file="completion",
        ),
        probe_table(run),
        mechanisms(run, 2),
        *shown(run, "trace", "Figure 4: tracing to the name's last token", "figure-4"),
        *in_nats(run, "Figure 4, in nats", "figure-4-nats"),
        *knockout_sections(run, "the name", "The mean log-probability of the facts' tokens in a biography"),
        *shown(run, "probe", "Probes at the name's last token", "probe"),
        *shown(run, "probe_last_token", "Probes at the prompt's last token", "probe-last-token"),
        *shown(run, "attention", "Attention to the name, by head", "attention"),
        views.provenance(run),
    ]
    return mm.Report(f"Masked names in {run.settings['model']}", summary, parts)
