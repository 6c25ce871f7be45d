"""Following each piece of a chat through a template, which may move it, escape it or drop it.

Each piece is wrapped in numbered marks of plain letters and digits, which no escaping changes.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import regex

from mechmask.data.chats.messages import Chat, Message
from mechmask.data.spans import Span

HIDING = "zq7mmx"
"""Put inside a tag, it keeps a template from acting on that tag."""

_MARK = regex.compile(rf"zq7mm(\d+)([az])|{HIDING}")
_STEERING = regex.compile(r"(\s*(?:</?(?:think|tool_response)>|/(?:no_?)?think\b)\s*|^\s+|\s+$)")
"""What templates look for in a message, or trim from it. It stays outside the marks."""


class Piece(NamedTuple):
    turn: int
    """From 0; -1 for the tools."""
    what: str


@dataclass(frozen=True)
class Located:
    text: str
    pieces: list[tuple[Span, Piece]]
    """In reading order, each where it first stands. A template may repeat a tool's name in its result's header."""
    repeats: list[tuple[Span, Piece]]
    missing: list[Piece]


def marked(chat: Chat) -> tuple[Chat, list[Piece]]:
    pieces: list[Piece] = []

    def wrap(value: Any, piece: Piece) -> Any:
        if isinstance(value, dict):
            return {key: wrap(item, piece) for key, item in value.items()}
        if isinstance(value, list):
            return [wrap(item, piece) for item in value]
        if not isinstance(value, str):
            return value
        parts = _STEERING.split(value)
        for index in range(0, len(parts), 2):
            if parts[index]:
                parts[index] = f"zq7mm{len(pieces)}a{parts[index]}zq7mm{len(pieces)}z"
                pieces.append(piece)
        return "".join(parts)

    def wrap_function(holder: dict[str, Any], keys: tuple[str, ...], piece: Piece) -> dict[str, Any]:
        function = holder["function"]
        return holder | {"function": function | {key: wrap(function[key], piece) for key in keys if key in function}}

    def wrap_message(turn: int, message: Message) -> Message:
        wrapped: Message = {
            key: wrap(message[key], Piece(turn, key)) for key in ("reasoning", "content") if key in message
        }
        if calls := message.get("tool_calls"):
            wrapped["tool_calls"] = [wrap_function(c, ("name", "arguments"), Piece(turn, "tool call")) for c in calls]
        return message | wrapped

    tools = [wrap_function(tool, ("name", "description"), Piece(-1, "tools")) for tool in chat.tools]
    return replace(chat, messages=[wrap_message(*each) for each in enumerate(chat.messages)], tools=tools), pieces


def locate(rendered: str, pieces: list[Piece]) -> Located:
    """Take the marks out of what a template made of a marked chat."""
    removed, opened, first, repeats = 0, dict[int, int](), dict[int, Span](), []
    for mark in _MARK.finditer(rendered):
        position = mark.start() - removed
        removed += len(mark.group())
        if mark[2] == "a":
            opened[int(mark[1])] = position
        elif mark[2] == "z" and (number := int(mark[1])) in opened and number < len(pieces):
            span = (opened.pop(number), position)
            if first.setdefault(number, span) != span:
                repeats.append((span, pieces[number]))
    missing = [piece for number, piece in enumerate(pieces) if number not in first]
    return Located(_MARK.sub("", rendered), [(span, pieces[n]) for n, span in first.items()], repeats, missing)
