"""One text to train on, before it is searched and tokenized."""

from collections.abc import Sequence
from dataclasses import dataclass

import regex

from mechmask.data.spans import Span
from mechmask.data.tables import Row

_LINE = regex.compile(r"[^\r\n]+")


@dataclass(frozen=True)
class Record:
    text: str
    row: Row
    fields: Sequence[Span] = ()
    """Where the row's own values stand, if the text was put together from several."""
    prompt_spans: Sequence[Span] = ()
    """What has no loss, though it is not secret."""
    markup: Sequence[Span] = ()
    """A chat template's own text."""
    by_line: bool = False
    """A whole text file. It is cut into lines after spans are found, so that a name that wraps is still protected."""
    notes: Sequence[str] = ()
    """How the chat was written where its template has no way of its own."""
    from_template: bool = False
    """Written by the model's own chat template, which then alone decides on a BOS."""

    @property
    def lines(self) -> list[Span]:
        return [line.span() for line in _LINE.finditer(self.text) if line.group().strip()]
