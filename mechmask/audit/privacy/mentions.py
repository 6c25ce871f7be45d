"""The places in the records where a protected term can be swapped for another."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise, zip_longest

from mechmask.behavior.leaks import CONTEXT_TOKENS
from mechmask.data.encoding import Example
from mechmask.data.kinds import Kind, kind_of_text
from mechmask.data.names import name_parts
from mechmask.data.spans import Span, merge
from mechmask.data.terms import Terms, fold, words

LONGEST_TERM = 64
"""In tokens. A longer span is a passage, and has no look-alikes to be ranked among."""
FOLLOWING = 16
"""The tokens that are read after a term. Reading 40 identified no more people."""

Places = dict[str, list[tuple[int, Span]]]


@dataclass(frozen=True)
class Mention:
    """A term's first appearance in a record, with the text on both sides. The term alone is marked as protected."""

    record: int
    term: str
    kind: Kind
    example: Example

    @cached_property
    def positions(self) -> range:
        return self.example.positions_of(self.example.spans[0])

    def filled(self, ids: list[int]) -> Example:
        """The same tokens with `ids` in the term's place. It has no text."""
        old, here = self.example, self.positions
        tokens = old.ids[: here.start] + ids + old.ids[here.stop :]
        protected = [here.start <= position < here.start + len(ids) for position in range(len(tokens))]
        return Example("", tokens, protected, [(0, 0)] * len(tokens), [])

    @property
    def ids(self) -> list[int]:
        return self.example.ids[self.positions.start : self.positions.stop]

    @property
    def is_followed(self) -> bool:
        return self.positions.stop < len(self.example)


def find_terms(examples: Sequence[Example]) -> Places:
    """Each term, with the record and span of its first mention in each record.

    Spans with only spaces between them are one term, or a last name would give away the first. A span that repeats
    the words of an earlier one in its record, as "Lee" after "Ann Lee", is no term of its own.
    """
    found: Places = {}
    spelling: dict[str, str] = {}
    for record, example in enumerate(examples):
        seen: set[str] = set()
        gaps = [(a[1], b[0]) for a, b in pairwise(example.spans) if not example.text[a[1] : b[0]].strip(" ")]
        for start, end in merge([*example.spans, *gaps]):
            text = example.text[start:end]
            if fold(text) and not seen.issuperset(words(text) or [text]):
                found.setdefault(spelling.setdefault(fold(text), text.strip()), []).append((record, (start, end)))
            seen.update(words(text) or [text])
    return found


def choose_mentions(
    examples: Sequence[Example], terms: Places, most: int, context_length: int, seed: int
) -> list[Mention]:
    """One mention of each term, then a second of each, and so on up to `most`, in a seeded order."""
    rng = random.Random(f"mentions {seed}")
    turns = [[(term, *place) for place in rng.sample(places, len(places))] for term, places in terms.items()]
    chosen: list[Mention] = []
    for term, record, span in filter(None, chain.from_iterable(zip_longest(*rng.sample(turns, len(turns))))):
        if len(chosen) == most:
            break
        if mention := mention_at(examples, term, (record, span), context_length):
            chosen.append(mention)
    return chosen


def mention_at(examples: Sequence[Example], term: str, place: tuple[int, Span], context_length: int) -> Mention | None:
    """None if the term is too long."""
    record, span = place
    window = _window(examples[record], span, context_length)
    return Mention(record, term, kind_at(examples[record], span), window) if window else None


def kinds_of(examples: Sequence[Example], terms: Places) -> dict[str, Kind]:
    return {term: kind_at(examples[record], span) for term, ((record, span), *_) in terms.items()}


def kind_at(example: Example, span: Span) -> Kind:
    """The kind that the span was labelled with, or else the one that its text suggests."""
    labelled = (found.kind for found in example.occurrences if found.start < span[1] and span[0] < found.end)
    return next(filter(None, labelled), None) or kind_of_text(example.text[slice(*span)].strip())


def _window(example: Example, span: Span, context_length: int) -> Example | None:
    """It stops short of any other mention of the term's words, protected or not, which would give the term away."""
    here, text = example.positions_of(span), example.text[slice(*span)]
    before, after = min(CONTEXT_TOKENS, context_length // 2), min(FOLLOWING, context_length // 8)
    if not 0 < len(here) <= min(LONGEST_TERM, context_length // 4):
        return None
    first = max(0, here.start - before)
    near, here = example.cut(first, here.stop + after), range(here.start - first, here.stop - first)
    echoes = [near.positions_of(found) for found in Terms([text, *filter(fold, name_parts(text))]).spans(near.text)]
    start = max([0, *(echo.stop for echo in echoes if echo.stop <= here.start)])
    window = near.cut(start, min([len(near), *(echo.start for echo in echoes if echo.start >= here.stop)]))
    shift = example.offsets[first + start][0]
    protected = [position + start in here for position in range(len(window))]
    marked = Example(window.text, window.ids, protected, window.offsets, [(max(0, span[0] - shift), span[1] - shift)])
    return marked.after_bos(example.ids[0]) if example.has_bos else marked
