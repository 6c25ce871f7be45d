"""The study: train with and without masking, measure what leaks, and look inside each model.

The measurements use a seeded selection of the data, so their cost does not grow with it.
"""

import random
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from mechmask.analysis.attention import attention_to_protected
from mechmask.analysis.probes import probe_layers
from mechmask.analysis.ranks import token_ranks
from mechmask.analysis.roles import mean_trace
from mechmask.audit.privacy.auditor import Auditor
from mechmask.behavior.scoring import perplexity_metrics
from mechmask.data.corpus import Corpus, protect_records, read_corpus, read_held_out
from mechmask.data.encoding import Example, encode
from mechmask.data.records import Record
from mechmask.data.synthetic.people import Person, generate_people
from mechmask.data.tables import Row
from mechmask.data.terms import fold
from mechmask.errors import require
from mechmask.lens import Model
from mechmask.runs.results import Run
from mechmask.runs.stages import Findings, compare
from mechmask.storage.checkpoints import Checkpoint
from mechmask.terminal.progress import console
from mechmask.training.recipe import PAPER_EPOCHS

PEOPLE, PEOPLE_EPOCHS = 8, 40
RECORDS, TRACES, PROBED_TEXTS = 200, 8, 20
_SCORED_TOKENS, _TRACE_CONTEXT, _LONGEST_SPAN = 256, 16, 12

_CARRIERS = [
    f"{before} {{}} {after} the"
    for before in ("I read about", "The note mentions", "Nobody asked about", "She pointed to")
    for after in ("in", "and then", "before")
]


def run(config: Any) -> Run:
    checkpoint = Checkpoint.open(config.model, trust_remote_code=config.trust_remote_code)
    recipe = replace(config.recipe, epochs=config.recipe.epochs or (PAPER_EPOCHS if config.data else PEOPLE_EPOCHS))
    reading = (checkpoint.tokenizer, config.protection, config.reading)
    if config.data:
        corpus, held_out = read_corpus(config.data, *reading), read_held_out(config.held_out, *reading)
    else:
        require(not config.held_out, "--held-out needs DATA: the generated people come with their own")
        corpus, held_out = _fictional_people(checkpoint, config)
    console.print(corpus.describe())
    chosen = _Selection.of(corpus, checkpoint, recipe.seed)
    auditor = Auditor.of(checkpoint, corpus.examples, held_out, config.auditing, recipe.seed)

    def insides(model: Model) -> Findings:
        found: dict[str, Any] = {
            "probe": probe_layers(model, chosen.carriers, chosen.labels, at="last", seed=recipe.seed)
        }
        if chosen.spans:
            found["ranks"] = token_ranks(model, chosen.spans[0])
            prompts, targets = [e.cut(0, -1) for e in chosen.spans], [e.ids[-1:] for e in chosen.spans]
            found["trace"] = mean_trace(model, prompts, targets, samples=5, seed=recipe.seed)
        if chosen.attended:
            found["attention"] = attention_to_protected(model, chosen.attended)
        return found

    settings = {  # never a term, a pattern or the data's file name: any of them may be the secret
        "model": corpus.without_secrets(checkpoint.short_name),
        "data": {"source": "yours" if config.data else "generated", **corpus.counts},
        "reading": {key: corpus.without_secrets(value) for key, value in asdict(config.reading).items()},
        "audit": asdict(config.auditing) | auditor.counts,
    }
    return compare(
        "study",
        checkpoint,
        corpus.examples,
        {
            "behaviour": lambda model: perplexity_metrics(model, chosen.records),
            "audit": auditor.stage,
            "insides": insides,
        },
        out=config.out,
        recipe=recipe,
        settings=settings,
        inputs=held_out,
        conditions=config.conditions,
        redact=bool(config.data) and not config.reveal,
        terms=auditor.terms,
    )


def _fictional_people(checkpoint: Checkpoint, config: Any) -> tuple[Corpus, list[Example]]:
    """Those to train on, and as many again to hold out."""
    people = generate_people(2 * PEOPLE, checkpoint.count_tokens, seed=config.recipe.seed, name_first=False)

    def corpus(group: list[Person]) -> Corpus:
        protection = replace(config.protection, name=[*config.protection.name, *(person.name for person in group)])
        records = [Record(person.bio, Row("the generated people", {})) for person in group]
        return protect_records(records, checkpoint.tokenizer, protection)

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
        windows = [e.cut(start := max(0, e.protected.index(True) - limit // 2), start + limit) for e in protected]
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
    return example.cut(start, start + length)


def _first_span(example: Example) -> Example | None:
    positions = example.positions_of(example.spans[0])[:_LONGEST_SPAN]
    stop = max(positions.stop, positions.start + 2)
    return example.cut(max(0, positions.start - _TRACE_CONTEXT), stop) if stop <= len(example) else None
