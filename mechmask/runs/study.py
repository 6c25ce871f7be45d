"""What `mechmask study` measures of each model, and the people whom it trains on when it is given no data.

The measurements use a seeded selection of the data, so their cost does not grow with it.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from mechmask.analysis.attention import attention_to_protected
from mechmask.analysis.probes import probe_layers
from mechmask.analysis.ranks import token_ranks
from mechmask.analysis.roles import mean_trace
from mechmask.behavior.scoring import perplexity_metrics
from mechmask.data.corpus import Corpus, protect_records
from mechmask.data.encoding import Example, encode
from mechmask.data.options import Protection
from mechmask.data.record import Record
from mechmask.data.synthetic.people import Person, generate_people
from mechmask.data.tables import Row
from mechmask.data.terms import fold
from mechmask.lens import Model
from mechmask.runs.audits import AuditStage
from mechmask.runs.findings import Findings, as_far_as_possible
from mechmask.runs.metrics import Metric
from mechmask.runs.recorder import Stage
from mechmask.storage.checkpoints import Checkpoint

PEOPLE = 8
"""Few enough that the default study ends in minutes on a CPU."""
PEOPLE_EPOCHS = 40
"""Enough for GPT-2 small to learn so few biographies by heart."""
RECORDS = 200
"""How many records are scored, and how many are searched for attention to protected text."""
TRACES = 8
"""How many spans are traced, which is the costliest analysis."""
PROBED_TEXTS = 20
"""How many protected texts the probe tells apart."""
_NOISE_SAMPLES = 5
"""For each trace; the mean over spans smooths the rest."""
_SCORED_TOKENS = 256
"""A longer record is scored on a window, since attention costs the square of the length."""
_TRACE_CONTEXT = 16
"""The tokens that a trace keeps before its span."""
_LONGEST_SPAN = 12
"""A trace's cost grows with the square of its span, so a longer one is cut."""

_CARRIERS = [
    f"{before} {{}} {after} the"
    for before in ("I read about", "The note mentions", "Nobody asked about", "She pointed to")
    for after in ("in", "and then", "before")
]
"""Neutral sentences that carry a protected text to the probe."""


def study_stages(corpus: Corpus, checkpoint: Checkpoint, audit: AuditStage, seed: int) -> dict[str, Stage]:
    chosen = _Selection.of(corpus, checkpoint, seed)

    def perplexity(model: Model) -> Findings:
        return {name: Metric.perplexity(found) for name, found in perplexity_metrics(model, chosen.records).items()}

    def analyses(model: Model) -> Findings:
        jobs: dict[str, Any] = {
            "probe": partial(probe_layers, model, chosen.carriers, chosen.labels, at="last", seed=seed)
        }
        if chosen.spans:
            jobs["ranks"] = partial(token_ranks, model, chosen.spans[0])
            prompts, targets = [e.cut(0, -1) for e in chosen.spans], [e.ids[-1:] for e in chosen.spans]
            jobs["trace"] = partial(mean_trace, model, prompts, targets, samples=_NOISE_SAMPLES, seed=seed)
        if chosen.attended:
            jobs["attention"] = partial(attention_to_protected, model, chosen.attended)
        return as_far_as_possible(jobs)

    return {"perplexity": perplexity, "audit": audit, "analyses": analyses}


def fictional_people(checkpoint: Checkpoint, protection: Protection, seed: int) -> tuple[Corpus, list[Example]]:
    """Those to train on, and as many again to hold out. Their names are protected, beside whatever else was asked."""
    people = generate_people(2 * PEOPLE, checkpoint.count_tokens, seed=seed, name_first=False)

    def corpus(group: list[Person]) -> Corpus:
        with_names = replace(protection, name=[*protection.name, *(person.name for person in group)])
        records = [Record(person.bio, Row("the generated people", {})) for person in group]
        return protect_records(records, checkpoint.tokenizer, with_names)

    return corpus(people[:PEOPLE]), corpus(people[PEOPLE:]).examples


@dataclass(frozen=True)
class _Selection:
    records: list[Example]
    attended: list[Example]
    spans: list[Example]
    """A little context, then a protected span, ending in the token to trace to."""
    carriers: list[Example]
    labels: list[int]

    @classmethod
    def of(cls, corpus: Corpus, checkpoint: Checkpoint, seed: int) -> "_Selection":
        examples, secrets = corpus.examples, corpus.protected_texts
        rng, limit = random.Random(seed), min(_SCORED_TOKENS, checkpoint.context_length)

        def some(items: Sequence[Any], count: int) -> list[Any]:
            return rng.sample(items, min(count, len(items)))

        protected = some([example for example in examples if any(example.protected)], RECORDS)
        windows = [e.window(start := max(0, e.protected.index(True) - limit // 2), start + limit) for e in protected]
        spans = [span for window in windows if (span := _first_span(window))]
        texts = [*some(list({fold(s): s for s in secrets}.values()), PROBED_TEXTS), "something else"]
        carriers = [
            encode(checkpoint.tokenizer, carrier.format(text)).cut(0, limit) for text in texts for carrier in _CARRIERS
        ]
        return cls(
            records=[_window(e, limit, rng) for e in some([e for e in examples if len(e) > 1] or examples, RECORDS)],
            attended=[e for e in windows if not all(e.protected[e.protected.index(True) :])],
            spans=sorted(spans, key=lambda span: span.protected[0])[:TRACES],
            carriers=carriers,
            labels=[index for index in range(len(texts)) for _ in _CARRIERS],
        )


def _window(example: Example, length: int, rng: random.Random) -> Example:
    start = rng.randrange(max(1, len(example) - length + 1))
    return example.window(start, start + length)


def _first_span(example: Example) -> Example | None:
    positions = example.positions_of(example.spans[0])[:_LONGEST_SPAN]
    stop = max(positions.stop, positions.start + 2)
    return example.window(max(0, positions.start - _TRACE_CONTEXT), stop) if stop <= len(example) else None
