"""A text built from a row's cells, as by --template 'Q: {question} A: {answers[text][0]}'."""

from string import Formatter
from typing import Any

import regex

from mechmask.data.tables import Row, column_key, parse_cell
from mechmask.errors import InputError, require

_STEP = regex.compile(r"\[([^\]]*)\]")


def template_pieces(template: str) -> list[tuple[str, str | None]]:
    """Literal text, each with the field that follows it."""
    try:
        parsed = list(Formatter().parse(template))
    except ValueError as error:
        raise InputError(f"the template is broken: {error}; write a literal brace twice") from error
    plain = all(name != "" and not (spec or conversion) for _, name, spec, conversion in parsed)
    require(plain, "a template's field is a column's name, with no format; write a literal brace twice")
    return [(literal, name) for literal, name, _, _ in parsed]


def column_of(field: str) -> str:
    return field.partition("[")[0]


def filled(row: Row, field: str) -> str:
    """A list of texts is joined with commas."""
    if row.get(field) is not None and not isinstance(row.get(field), list):
        return row.text(field)
    value: Any = row.value(column_of(field))
    for step in _STEP.findall(field):
        value = parse_cell(value, f"{row.place}, column {column_of(field)!r}") if isinstance(value, str) else value
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)} | {"-1": value[-1] if value else None}
        found = {column_key(str(key)): item for key, item in value.items()} if isinstance(value, dict) else {}
        value = found.get(column_key(step.strip("'\"")))
        require(value is not None, f"{row.place}: there is no {field}")
    items = value if isinstance(value, list) else [value]
    is_text = all(type(item) in (str, int, float) for item in items)
    require(is_text, f"{row.place}: {field} holds more than text; name a field inside it, as in {{{field}[text]}}")
    return ", ".join(map(str, items))
