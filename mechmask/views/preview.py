"""What will be protected and trained, for the terminal. This is the one output that names the terms."""

import io
import json
import sys
from collections.abc import Iterator, Sequence
from itertools import groupby

from rich.console import Console
from rich.text import Text

from mechmask.data.corpus import Corpus
from mechmask.errors import InputError
from mechmask.terminal.progress import console
from mechmask.training.rows import Labelled, describe_dropped, kept_labels
from mechmask.views.text import marked, visible

_LEGEND = "⟦ ⟧ marks protected tokens, and ‹ › the other tokens that have no loss. ⟪ ⟫ marks protected ones that have."
_FEWEST_LINES = 20  # a short --limit is meant for the records


def print_json(corpus: Corpus, records: Sequence[Labelled], condition: str, limit: int) -> None:
    for record in records:
        example = record.example
        line = {"text": example.text, "ids": example.ids, "protected": example.protected, "trained": record.trained}
        print(json.dumps(line))
    for summary in _summary(corpus, records, condition, limit):
        console.print(summary)


def show(corpus: Corpus, records: Sequence[Labelled], condition: str, limit: int) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a terminal that is not Unicode
    output = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    numbered = sorted(enumerate(records, 1), key=lambda item: not item[1].example.spans)
    for number, record in numbered[:limit]:
        output.print(Text(f"{number:>4}  ", "dim") + _highlighted(record))
    if len(numbered) > limit:
        output.print(f"      … and {len(numbered) - limit:,} more; --limit shows them", style="dim")
    output.print(f"\n{_LEGEND}\n", style="dim")
    by_count = sorted(corpus.matches.items(), key=lambda item: -item[1])
    found = _shortened([f"{count:>8,} × {visible(term)}" for term, count in by_count if count], limit)
    for line in [*found, *_summary(corpus, records, condition, limit)]:
        output.print(line)


def refuse_for_no_match(corpus: Corpus, limit: int) -> None:
    tried = ", ".join(_shortened(list(map(repr, corpus.unmatched)), limit)) or "in any record"
    near = ", ".join(_shortened([repr(miss.text) for miss in corpus.near_misses], limit))
    hint = f"; the text does hold {near}" if near else ""
    raise InputError(f"nothing matches {tried}, so the model would be a plain one{hint}")


def _summary(corpus: Corpus, records: Sequence[Labelled], condition: str, limit: int) -> Iterator[str]:
    yield corpus.describe(advise_preview=False)
    misses = [
        f"{miss.times:>8,} × {visible(miss.text)}, a {miss.relation} of {visible(miss.term)}"
        for miss in corpus.near_misses
    ]
    yield from _shortened(misses, limit)
    if corpus.unmatched:
        yield f"These match nothing: {', '.join(_shortened(list(map(repr, corpus.unmatched)), limit))}"
    rows = [row for record in records for row in record.rows.values()]
    yield f"The condition {condition} trains on {kept_labels(rows):,} tokens, with each record's end-of-text token."
    if dropped := sum(record.dropped for record in records):
        yield describe_dropped(dropped)


def _shortened(lines: list[str], limit: int) -> list[str]:
    limit = max(limit, _FEWEST_LINES)
    return lines if len(lines) <= limit else [*lines[:limit], f"… and {len(lines) - limit:,} more; --limit shows them"]


def _highlighted(record: Labelled) -> Text:
    """Whole tokens are marked: a leading space goes with its token."""
    example, trained = record.example, record.trained
    if trained and not example.protected[0]:  # nothing predicts a first token, which is not worth a mark
        trained[0] = bool(record.rows) and not any(start == 0 for start, _ in example.prompt_spans)
    tokens = zip(example.protected, trained, example.offsets, strict=True)
    text, done = Text(), 0
    for (protected, has_loss), group in groupby(tokens, lambda token: token[:2]):
        if has_loss and not protected:
            continue
        offsets = [offset for _, _, offset in group]
        start, end = max(done, offsets[0][0]), offsets[-1][1]
        text.append(visible(example.text[done:start]))
        piece, done = visible(example.text[start:end]), end
        if not protected:
            text.append(f"‹{piece}›", "dim")
        elif has_loss:
            text.append(f"⟪{piece}⟫", "bold black on yellow")
        else:
            text.append(marked(piece, True), "bold white on red")
    return text.append(visible(example.text[done:]))
