"""Ranges of characters, and the protected ones with what is known of each."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mechmask.data.kinds import Kind

Span = tuple[int, int]
"""Characters `start` up to, but not including, `end`."""


class Occurrence(NamedTuple):
    """One place where something protected was found. Occurrences may overlap."""

    start: int
    end: int
    term: str
    """As it was listed, or else as it reads there without escapes."""
    source: str
    """The term, pattern, detector or type of span that found it, for the counts."""
    kind: Kind | None = None
    """None where only the term's own text can tell."""
    part_of: tuple[str, ...] = ()
    """The listed names that have the term as one of their words."""

    def at(self, start: int, end: int) -> "Occurrence":
        return Occurrence(start, end, self.term, self.source, self.kind, self.part_of)

    def shifted(self, by: int) -> "Occurrence":
        return self.at(self.start + by, self.end + by) if by else self


def merge(spans: Iterable[Span]) -> list[Span]:
    """The same characters as sorted spans that neither overlap nor touch."""
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged


def spans_of(occurrences: Iterable[Occurrence]) -> list[Span]:
    return merge((occurrence.start, occurrence.end) for occurrence in occurrences)


def complement(spans: Iterable[Span], length: int) -> list[Span]:
    """The rest of a text of `length` characters."""
    edges = [0, *(edge for span in merge(spans) for edge in span), length]
    return [(start, end) for start, end in zip(edges[::2], edges[1::2], strict=True) if start < end]


def overlapping(spans: Sequence[Span], span: Span) -> range:
    """The indices of the sorted `spans` that share a character with `span`."""
    first = bisect_right(spans, span[0], key=lambda other: other[1])
    return range(first, bisect_left(spans, span[1], key=lambda other: other[0]))


def clip(span: Span, window: Span) -> Span:
    """The part of `span` that lies in `window`, counted from the window's start."""
    return max(span[0], window[0]) - window[0], min(span[1], window[1]) - window[0]


def within(spans: Iterable[Span], window: Span) -> list[Span]:
    return [clip(span, window) for span in spans if span[0] < window[1] and span[1] > window[0]]


def occurrences_within(occurrences: Iterable[Occurrence], window: Span) -> list[Occurrence]:
    return [found.at(*span) for found in occurrences for span in within([found[:2]], window)]


def replace(text: str, spans: Iterable[Span], replacements: Iterable[str]) -> tuple[str, list[Span]]:
    """Put a replacement in place of each sorted span. Returns the new text, and where the replacements stand."""
    pieces, moved, done, length = [], [], 0, 0
    for (start, end), replacement in zip(spans, replacements, strict=False):
        pieces += [text[done:start], replacement]
        length += start - done + len(replacement)
        moved.append((length - len(replacement), length))
        done = end
    return "".join([*pieces, text[done:]]), moved
