"""From rows of any usual shape to texts."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import regex

from mechmask.data.chats.messages import holds_messages
from mechmask.data.chats.records import ChatRecords
from mechmask.data.options import Reading
from mechmask.data.record import Record
from mechmask.data.row_templates import column_of, filled, template_pieces
from mechmask.data.sources import files_of, is_local, is_plain_text, part_of, read_hub
from mechmask.data.spans import Span
from mechmask.data.tables import Row, Shapes, Table, read_table, read_text, table_of
from mechmask.errors import require

Source = str | Path | Sequence[str | Path]
"""A file, a folder or a Hub data set, or a list of them."""

SUMMARY_SEPARATOR = "\nSUMMARY: \n"

_CHATS = [("conversations", "chosen"), ("messages",), ("conversations",), ("conversation",)]
_TEXTS = [("text",), ("full_text",), ("content",)]
_JOINED = {
    ("prompt", "completion"): "",
    ("prompt", "chosen"): "",
    ("dialogue", "summary"): SUMMARY_SEPARATOR,
    ("dialogue", "summary1"): SUMMARY_SEPARATOR,
}
_EXCHANGES = [
    ("instruction", "output"),
    ("question", "answer"),
    ("question", "best answer"),
    *((question, answer) for question in ("instruction", "question", "prompt") for answer in ("response", "chosen")),
    ("input", "output"),
]
_TOKENS = ("tokens",)
_SURROGATE = regex.compile(r"\p{Cs}")


def read_records(source: Source, tokenizer: Any, reading: Reading) -> list[Record]:
    if not isinstance(source, str | Path):
        require(source, "give at least one file, folder or data set")
        return [record for each in source for record in read_records(each, tokenizer, reading)]
    if is_local(source):
        files = files_of(source, reading.split)
        if not all(map(is_plain_text, files)):
            texts = [path.name for path in files if is_plain_text(path)]
            require(not texts, f"the folder {source} holds text files, such as {texts[:1]}, beside other kinds")
            table = partial(read_table, source, split=reading.split, encoding=reading.encoding)
            return records_of(table, tokenizer, reading)
        with_text = [path for path in files if len(files) == 1 or path.stat().st_size]
        documents = [(str(path), read_text(path, reading.encoding)) for path in with_text]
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
    chosen, kept = part_of([(record, line) for record in records for line in record.lines], split), []
    for _, same_file in groupby(chosen, key=lambda pair: id(pair[0])):
        owners, lines = zip(*same_file, strict=True)
        kept.append(replace(owners[0], text=owners[0].text[lines[0][0] : lines[-1][1]]))
    return kept


def records_of(table: Callable[[Shapes], Table], tokenizer: Any, reading: Reading) -> list[Record]:
    shape, rows = table(_shapes(reading))
    chats = ChatRecords(tokenizer, reading.mask_prompt)
    records = [_record(row, tuple(shape), chats, reading) for row in rows]
    for record in records:
        require(not _SURROGATE.search(record.text), f"{record.row.place}: the text holds half of a surrogate pair")
    kept = [record for record in records if record.text.strip()]
    require(kept, f"{rows[0].place}: this and every other text is empty")
    if len(kept) < len(records):
        kept[0].row.left_out.add(f"rows with no text ({len(records) - len(kept):,})")
    return kept


def _shapes(reading: Reading) -> list[tuple[str, ...]]:
    require(not (reading.column and reading.template), "give --column or --template, not both")
    if reading.template:
        fields = tuple(name for _, name in template_pieces(reading.template) if name)
        require(fields, "the template names no column; write one as {column}")
        return list(dict.fromkeys([fields, tuple(map(column_of, fields))]))
    if reading.column:
        return [(reading.column,)]
    with_answers = list(dict.fromkeys([*_JOINED, *_EXCHANGES]))
    # Many instruction sets also have a finished `text`, in which the answer could not be told from its prompt.
    return [*_CHATS, *(with_answers + _TEXTS if reading.mask_prompt else _TEXTS + with_answers), ("chosen",), _TOKENS]


def _record(row: Row, shape: tuple[str, ...], chats: ChatRecords, reading: Reading) -> Record:
    if reading.template:
        pieces = [(literal, filled(row, name) if name else None) for literal, name in template_pieces(reading.template)]
        return _join(row, pieces, reading.mask_prompt)
    if shape != _TOKENS:
        is_chat = shape in _CHATS or (shape in _EXCHANGES and shape not in _JOINED)
        if is_chat or any(holds_messages(row.get(column)) for column in shape):
            return chats.of(row, shape)
    if shape in _JOINED:
        return _join(row, [("", row.text(shape[0])), (_JOINED[shape], row.text(shape[1]))], reading.mask_prompt)
    require(not reading.mask_prompt, f"{row.place}: --mask-prompt needs chats, or a prompt and a completion")
    return Record(" ".join(map(str, row.items(*_TOKENS))) if shape == _TOKENS else row.text(shape[0]), row)


def _join(row: Row, pieces: list[tuple[str, str | None]], mask_prompt: bool) -> Record:
    """Literal text and cell values in turn. The last value is the answer, and what precedes it is the prompt."""
    text, fields = "", list[Span]()
    for literal, value in pieces:
        text += literal
        if value is not None:
            fields.append((len(text), len(text) + len(value)))
            text += value
    return Record(text, row, fields, [(0, fields[-1][0])] if mask_prompt else [])
