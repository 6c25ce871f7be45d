"""From rows of any usual shape to texts."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from string import Formatter
from typing import Any

import regex

from mechmask.data.chats import messages_of, render_chat
from mechmask.data.options import Reading
from mechmask.data.sources import files_of, is_local, is_plain_text, part_of, read_hub
from mechmask.data.spans import Span
from mechmask.data.tables import Row, Shapes, Table, read_table, read_text, table_of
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
_LINE = regex.compile(r"[^\r\n]+")
_SURROGATE = regex.compile(r"\p{Cs}")


@dataclass(frozen=True)
class Record:
    text: str
    row: Row
    fields: list[Span] = field(default_factory=list)
    """Where the row's own values stand, if the text was put together from several."""
    prompt_spans: list[Span] = field(default_factory=list)
    is_chat: bool = False
    """Whether all that lies outside `fields` is a chat template's."""
    by_line: bool = False
    """A whole text file. It is cut into lines after spans are found, so that a name that wraps is still protected."""

    @property
    def lines(self) -> list[Span]:
        return [line.span() for line in _LINE.finditer(self.text) if line.group().strip()]


def read_records(source: str | Path, tokenizer: Any, reading: Reading) -> list[Record]:
    if is_local(source):
        files = files_of(source, reading.split)
        if not all(map(is_plain_text, files)):
            texts = [path.name for path in files if is_plain_text(path)]
            require(not texts, f"the folder {source} holds text files, such as {texts[:1]}, beside other kinds")
            table = partial(read_table, source, split=reading.split, encoding=reading.encoding)
            return records_of(table, tokenizer, reading)
        filled = [path for path in files if len(files) == 1 or path.stat().st_size]
        documents = [(str(path), read_text(path, reading.encoding)) for path in filled]
    else:
        rows, is_text = read_hub(str(source), reading.split)
        if not is_text:
            return records_of(partial(table_of, str(source), rows), tokenizer, reading)
        documents = [(str(source), row["text"]) for row in rows]
    has_options = reading.column not in (None, "text") or reading.template or reading.mask_prompt
    require(not has_options, f"{source} is plain text: it has no columns")
    records = [Record(text, Row(place, {}), by_line=True) for place, text in documents if text.strip()]
    require(records, f"{source} has no text")
    return _some_lines(records, reading.split) if "[" in reading.split else records


def _some_lines(records: list[Record], split: str) -> list[Record]:
    """A split such as 'train[:10%]' counts lines, since each becomes a record."""
    chosen = part_of([(record, line) for record in records for line in record.lines], split)
    kept = []
    for _, same_file in groupby(chosen, key=lambda pair: id(pair[0])):
        owners, lines = zip(*same_file, strict=True)
        kept.append(replace(owners[0], text=owners[0].text[lines[0][0] : lines[-1][1]]))
    return kept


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
        text, fields, prompt_spans = render_chat(tokenizer, messages_of(row, shape), row.place, reading.mask_prompt)
        return Record(text, row, fields, prompt_spans, is_chat=bool(fields))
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
