"""Character spans that a column gives for each record."""

from collections.abc import Iterator
from typing import Any

import regex

from mechmask.data.kinds import kind_of_label
from mechmask.data.record import Record
from mechmask.data.spans import Occurrence, Span
from mechmask.data.terms import cuts_word, fold
from mechmask.errors import require

_PLACE_IN_SPAN = regex.compile(r"^[BIELSU]-")


def given_spans(record: Record, column: str) -> Iterator[Occurrence]:
    """As Presidio, doccano, Label Studio and transformers' pipeline write them, or as a tag for each of `tokens`."""
    place, text, given = record.row.place, record.text, record.row.items(column)
    if record.row.get("tokens") and all(type(tag) in (str, int) for tag in given):
        yield from _tagged(record, given)
        return
    require(text in record.row.cells.values(), f"{place}: character spans need the text in one column, unchanged")
    for fields in _flattened(given, place):
        start, end = (_first(fields, edge, f"{edge}_position", f"{edge}_offset") for edge in ("start", "end"))
        require(type(start) is int and type(end) is int, f"{place}: a span needs whole numbers as its start and end")
        labels = _first(fields, "entity_type", "label", "labels", "entity_group", "entity", "type") or "span"
        for first, last in _meant(text, start, end, _first(fields, "entity_value", "value", "text"), place):
            for label in map(_type_of, labels if isinstance(labels, list) else [labels]):
                yield Occurrence(first, last, text[first:last], label, kind_of_label(label))


def _flattened(spans: list[Any], place: str) -> Iterator[dict[str, Any]]:
    for span in spans:
        fields = dict(zip(("start", "end", "label"), span, strict=False)) if isinstance(span, list) else span
        require(isinstance(fields, dict), f"{place}: a span must be [start, end], or an object with those fields")
        if isinstance(fields.get("result"), list):  # Label Studio's annotation, which may also hold choices
            values = (result.get("value") for result in fields["result"] if isinstance(result, dict))
            yield from (value for value in values if isinstance(value, dict) and "start" in value)
        else:
            yield fields


def _tagged(record: Record, tags: list[str | int]) -> list[Occurrence]:
    place, text, tokens = record.row.place, record.text, list(map(str, record.row.items("tokens")))
    require(len(tags) == len(tokens), f"{place}: there are {len(tokens)} tokens but {len(tags)} tags")
    found: list[Occurrence] = []
    end = 0
    for token, tag in zip(tokens, map(str, tags), strict=True):
        previous_end, start = end, text.find(token, end)
        require(start >= 0, f"{place}: its tokens are not those of its text")
        end = start + len(token)
        if tag in ("O", "0", "") or not token.strip():
            continue
        label = _type_of(tag)
        if found and (found[-1].end, found[-1].source) == (previous_end, label) and tag[:2] not in ("B-", "S-", "U-"):
            start = found.pop().start
        found.append(Occurrence(start, end, text[start:end], label, kind_of_label(label)))
    return found


def _type_of(label: Any) -> str:
    return _PLACE_IN_SPAN.sub("", str(label))


def _first(fields: dict[str, Any], *names: str) -> Any:
    return next((fields[name] for name in names if fields.get(name) not in (None, "")), None)


def _meant(text: str, start: int, end: int, stated: Any, place: str) -> list[Span]:
    """Python counts characters, a browser's labelling tool UTF-16 units, and some programs UTF-8 bytes.

    A stated value settles which was meant. Without one, every count that may be meant is protected.
    """
    counts = [_counted_in(text, start, end, *unit) for unit in (("utf-32-le", 4), ("utf-16-le", 2), ("utf-8", 1))]
    possible = list(dict.fromkeys(filter(None, counts)))
    require(possible, f"{place}: the span {start}-{end} is outside its text of {len(text)} characters")
    if stated is not None:
        holding = [span for span in possible if fold(text[slice(*span)]) == fold(str(stated))]
        require(holding, f"{place}: the span {start}-{end} does not hold its stated value")
        return holding[:1]
    in_characters, in_utf16, in_bytes = counts
    if _is_whole_words(text, in_characters):
        meant = [in_characters, in_utf16 if _is_whole_words(text, in_utf16) else None]
    else:
        meant = [in_characters, in_utf16, in_bytes if _is_whole_words(text, in_bytes) else None]
    chosen = list(dict.fromkeys(filter(None, meant)))
    require(chosen, f"{place}: the span {start}-{end} is outside its text of {len(text)} characters")
    return chosen


def _counted_in(text: str, start: int, end: int, encoding: str, unit_bytes: int) -> Span | None:
    """The characters that these offsets cover in that encoding. None if they lie outside the text."""
    if text.isascii():
        return (start, end) if 0 <= start < end <= len(text) else None
    raw = text.encode(encoding)
    if not 0 <= start < end <= len(raw) // unit_bytes:
        return None
    first, last = (len(raw[: edge * unit_bytes].decode(encoding, errors="ignore")) for edge in (start, end))
    return (first, last) if first < last else None


def _is_whole_words(text: str, span: Span | None) -> bool:
    if span is None:
        return False
    covered = text[slice(*span)]
    return covered == covered.strip() and not any(cuts_word(text, edge) for edge in span)
