"""From rows of any usual shape to texts."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from string import Formatter
from typing import Any

import regex

from mechmask.data.chats import messages_of, render_chat
from mechmask.data.options import Reading
from mechmask.data.tables import TEXT_SUFFIXES, Row, Shapes, Table, read_table, read_text
from mechmask.data.terms import Span
from mechmask.errors import InputError, require

SUMMARY_SEPARATOR = "\nSUMMARY: \n"

_TEXTS = [("text",), ("full_text",), ("content",)]
_CHATS = [("messages",), ("conversations",)]
_EXCHANGES = [("instruction", "output"), ("question", "answer"), ("question", "best answer")]
_JOINED = {
    ("prompt", "completion"): "",
    ("dialogue", "summary"): SUMMARY_SEPARATOR,
    ("dialogue", "summary1"): SUMMARY_SEPARATOR,
}
_SURROGATE = regex.compile(r"\p{Cs}")


@dataclass(frozen=True)
class Record:
    text: str
    row: Row
    parts: list[Span] = field(default_factory=list)
    """Fields that were joined without a space. Each is searched by itself too, lest a name seem part of a word."""
    prompt_spans: list[Span] = field(default_factory=list)
    by_line: bool = False
    """A whole text file. It is cut into lines after spans are found, so that a name that wraps is still masked."""


def is_plain_text(source: str | Path) -> bool:
    path = Path(source)
    return path.is_file() if not path.suffix else path.suffix.lower() in TEXT_SUFFIXES


def read_records(source: str | Path, tokenizer: Any, reading: Reading) -> list[Record]:
    if not is_plain_text(source):
        return records_of(
            partial(read_table, source, split=reading.split, encoding=reading.encoding), tokenizer, reading
        )
    require(
        not (reading.column or reading.template or reading.mask_prompt), f"{source} is plain text: it has no columns"
    )
    text = read_text(Path(source), reading.encoding)
    require(text.strip(), f"{source} has no text")
    return [Record(text, Row(str(source), {}), by_line=True)]


def records_of(table: Callable[[Shapes], Table], tokenizer: Any, reading: Reading) -> list[Record]:
    shape, rows = table(_shapes(reading))
    records = [_record(row, tuple(shape), tokenizer, reading) for row in rows]
    for record in records:
        require(not _SURROGATE.search(record.text), f"{record.row.place}: the text holds half of a surrogate pair")
    require(any(record.text.strip() for record in records), f"{rows[0].place}: this and every other text is empty")
    return [record for record in records if record.text.strip()]


def _shapes(reading: Reading) -> list[tuple[str, ...]]:
    require(not (reading.column and reading.template), "give --column or --template, not both")
    if reading.template:
        fields = tuple(name for _, name in _template_pieces(reading.template) if name)
        require(fields, "the template names no column; write one as {column}")
        return [fields]
    return [(reading.column,)] if reading.column else [*_CHATS, *_TEXTS, *_JOINED, *_EXCHANGES]


def _template_pieces(template: str) -> list[tuple[str, str | None]]:
    try:
        return [(literal, name) for literal, name, _, _ in Formatter().parse(template)]
    except ValueError as error:
        raise InputError(f"the template is broken: {error}; write a literal brace twice") from error


def _record(row: Row, shape: tuple[str, ...], tokenizer: Any, reading: Reading) -> Record:
    if reading.template:
        pieces = [(literal, row.text(name) if name else None) for literal, name in _template_pieces(reading.template)]
        return _join(row, pieces, reading.mask_prompt)
    if shape in _CHATS or shape in _EXCHANGES or isinstance(row.get(shape[0]), list):
        text, prompt_spans = render_chat(tokenizer, messages_of(row, shape), row.place, reading.mask_prompt)
        return Record(text, row, prompt_spans=prompt_spans)
    if shape in _JOINED:
        return _join(row, [("", row.text(shape[0])), (_JOINED[shape], row.text(shape[1]))], reading.mask_prompt)
    require(not reading.mask_prompt, f"{row.place}: --mask-prompt needs chats, or a prompt and a completion")
    return Record(row.text(shape[0]), row)


def _join(row: Row, pieces: list[tuple[str, str | None]], mask_prompt: bool) -> Record:
    """Literal text and cell values in turn. The last value is the answer, and what precedes it is the prompt."""
    text, parts = "", []
    for literal, value in pieces:
        text += literal
        if value is not None:
            parts.append((len(text), len(text) + len(value)))
            text += value
    return Record(text, row, parts, [(0, parts[-1][0])] if mask_prompt else [])
