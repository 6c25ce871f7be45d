"""Text as it reads once its JSON, HTML, URL and e-mail escapes are undone, with a way back to the original."""

import html
import json
import quopri
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from urllib.parse import unquote_to_bytes

import regex

MOST_LAYERS = 4
"""Escapes nest, as in a URL inside the JSON arguments of a tool call, which a chat template escapes again."""


def _bytes_of_one_character(mark: str) -> str:
    """One UTF-8 sequence, or else one byte, written as `mark` and two hexadecimal digits."""
    more = rf"(?:{mark}[89ab]\p{{AHex}})"
    return rf"(?i:{mark}(?:[cd]\p{{AHex}}{more}|e\p{{AHex}}{more}{{2}}|f[0-4]{more}{{3}}|\p{{AHex}}{{2}}))"


_ESCAPE = regex.compile(
    r"(?=[\\&%='\"])(?:"
    r"(?P<json>\\u[dD][89abAB]\p{AHex}{2}\\u[dD][c-fC-F]\p{AHex}{2}|\\u(?![dD][89a-fA-F])\p{AHex}{4}|\\[nrt])"
    rf"|(?P<bytes>{_bytes_of_one_character('%')}|{_bytes_of_one_character(chr(92) * 2 + 'x')})"
    rf"|(?P<quoted_printable>{_bytes_of_one_character('=')}|=\r?\n)"
    r"|(?P<html>&(?:#\d{1,7}|#[xX]\p{AHex}{1,6}|[A-Za-z][A-Za-z0-9]{1,30});)"
    r"|(?P<last_character>\\[\p{P}\p{S} ]"  # as in Markdown and a shell
    r"""|(?<=\w)(?:''|"")(?=[\w ])|(?<= )""(?=\w)))"""  # as in SQL and CSV
)


@dataclass(frozen=True)
class Unescaped:
    text: str
    original: Callable[[int, int], tuple[int, int]]
    """From characters of `text` to the characters of the original that spell them."""


def readings(text: str) -> Iterator[Unescaped]:
    """The text itself, then the text with one layer of escapes undone, and so on."""
    reading = Unescaped(text, lambda start, end: (start, end))
    yield reading
    for _ in range(MOST_LAYERS):
        if (inner := _unescaped(reading)) is None:
            return
        yield (reading := inner)


def _unescaped(outer: Unescaped) -> Unescaped | None:
    pieces: list[str] = []
    escapes = [(0, 0, 0, 0)]  # where each starts and ends: in the new text, then in the old
    for escape in _ESCAPE.finditer(outer.text):
        if (meaning := _meaning(escape)) != escape.group():
            _, new_end, _, old_end = escapes[-1]
            pieces += [outer.text[old_end : escape.start()], meaning]
            new_start = new_end + escape.start() - old_end
            escapes.append((new_start, new_start + len(meaning), *escape.span()))
    if not pieces:
        return None

    def spelling(position: int) -> tuple[int, int]:
        _, new_end, old_start, old_end = escapes[bisect_right(escapes, position, key=lambda e: e[0]) - 1]
        if position < new_end:
            return old_start, old_end
        return old_end + position - new_end, old_end + position - new_end + 1

    text = "".join([*pieces, outer.text[escapes[-1][3] :]])
    return Unescaped(text, lambda start, end: outer.original(spelling(start)[0], spelling(end - 1)[1]))


def _meaning(escape: regex.Match[str]) -> str:
    written = escape.group()
    match escape.lastgroup:
        case "json":
            return str(json.loads(f'"{written}"'))
        case "html":
            return html.unescape(written)
        case "last_character":
            return written[-1]
        case "bytes":
            raw = unquote_to_bytes(written.lower().replace("\\x", "%"))
        case _:
            raw = quopri.decodestring(written.encode())
    return raw.decode("utf-8" if len(raw) > 1 else "latin-1", errors="replace")
