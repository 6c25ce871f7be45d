"""A row's chat, in the form that transformers' chat templates take."""

import json
from dataclasses import dataclass, field
from typing import Any

import regex

from mechmask.data.tables import Row, parse_cell
from mechmask.errors import InputError, require

Message = dict[str, Any]
"""`role` and `content`, and perhaps `reasoning`, `tool_calls`, `tool_call_id`, a tool's `name`, and `weight`."""

_ROLES = {
    "user": ("human",),
    "assistant": ("gpt", "bot", "model", "function_call"),
    "tool": ("observation", "function", "function_response", "ipython"),
}
_REASONING = ("reasoning_content", "reasoning", "thinking")
_WEIGHT = ("weight", "train", "training")
_WRITTEN_MESSAGES = regex.compile(r"""\s*\[\s*\{\s*["'](?:role|content|from|value)["']""")


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    history: int = 0
    """How many of the first messages are a prompt, whoever speaks in them."""


def holds_messages(value: Any) -> bool:
    if isinstance(value, dict):
        return "role" in value or "from" in value
    return isinstance(value, list) or (isinstance(value, str) and bool(_WRITTEN_MESSAGES.match(value)))


def read_chat(row: Row, columns: tuple[str, ...]) -> Chat:
    """From lists of messages in OpenAI's or ShareGPT's form, or from a question and its answer."""
    if len(columns) == 1:
        prompt, answer = [], _turns(row, columns[0], "user")
    else:
        prompt, answer = _turns(row, columns[0], "user"), _turns(row, columns[1], "assistant")
        if answer[: len(prompt)] == prompt:  # a preference row's `chosen` often repeats its prompt
            answer = answer[len(prompt) :]
    require(answer, f"{row.place}: no messages in column {columns[-1]!r}")
    opening = [{"role": "system", "content": row.text("system")}] if row.get("system") else []
    for earlier in row.items("history"):
        pair = zip(("user", "assistant"), earlier, strict=False) if isinstance(earlier, list) else None
        opening += [earlier] if pair is None else [{"role": role, "content": content} for role, content in pair]
    messages = [_message(turn, row, number) for number, turn in enumerate([*opening, *prompt, *answer], 1)]
    # Alpaca's history is trained, as its makers intend; the earlier turns of a prompt are not.
    history = len(opening) + len(prompt) if holds_messages(row.get(columns[0])) and prompt else 0
    tools = [_as_function(tool, row.place) for name in ("tools", "functions") for tool in row.items(name)]
    return Chat(messages, tools, history)


def _turns(row: Row, column: str, role: str) -> list[Any]:
    value = row.value(column)
    if isinstance(value, dict):
        return [value]
    if holds_messages(value) or column in ("messages", "conversations", "conversation"):
        return row.items(column)
    extras = [row.text(name) for name in ("input", "context") if role == "user" and name != column and row.get(name)]
    return [{"role": role, "content": "\n\n".join(filter(None, [row.text(column), *extras]))}]


def _message(turn: Any, row: Row, number: int) -> Message:
    place = f"{row.place}, message {number}"
    require(isinstance(turn, dict), f"{place}: expected an object with a role and content")
    turn = {str(key).casefold(): value for key, value in turn.items() if value is not None}

    def take(*keys: str) -> Any:
        values = [turn.pop(key) for key in keys if key in turn]
        return next((value for value in values if value != ""), "")

    said = take("role", "from")
    require(isinstance(said, str) and said, f"{place}: needs a role")
    said = said.strip().casefold()
    role = next((role for role, others in _ROLES.items() if said in others), said)
    has_text, content, calls = "content" in turn or "value" in turn, take("content", "value"), take("tool_calls")
    if said == "function_call":
        content, calls = "", content
    calls = [*_listed(calls, place), *_listed(take("function_call"), place)]
    message = {"role": role, "content": _text(content, role, place)}
    if calls:
        message["tool_calls"] = [_call(call, f"{number:05}{index:04}", place) for index, call in enumerate(calls)]
    if reasoning := take(*_REASONING):
        message["reasoning"] = _text(reasoning, role, place)
    require(has_text or calls or reasoning, f"{place}: needs text as its content")
    if role == "tool":
        message |= {key: str(turn.pop(key)) for key in ("name", "tool_call_id") if key in turn}
    if (weight := take(*_WEIGHT)) != "":
        require(weight in (0, 1), f"{place}: a turn's weight must be 0 or 1")
        message["weight"] = weight
    row.left_out.update(f"the turns' {key}" for key, value in turn.items() if value not in ("", [], {}))
    return message


def _text(content: Any, role: str, place: str) -> str:
    if isinstance(content, list) and all(isinstance(part, dict) and _is_text_part(part) for part in content):
        return "\n".join(str(part.get("text") or part.get("value") or part.get("content") or "") for part in content)
    if role == "tool" and not isinstance(content, str):
        return json.dumps(content, ensure_ascii=False, default=str)
    require(type(content) in (str, int, float), f"{place}: its content must be text, and nothing else")
    return str(content)


def _is_text_part(part: dict[str, Any]) -> bool:
    return part.get("text") is not None or part.get("type") == "text"


def _listed(value: Any, place: str) -> list[Any]:
    value = parse_cell(value, place) if isinstance(value, str) and value else value
    return value if isinstance(value, list) else [value] if value else []


def _as_function(given: Any, place: str) -> dict[str, Any]:
    """OpenAI's wrapping, which its older form and ShareGPT's lack."""
    given = parse_cell(given, place) if isinstance(given, str) else given
    function = given.get("function") or given if isinstance(given, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise InputError(f"{place}: a tool, and a call of one, must be an object with a name")
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def _call(given: Any, default_id: str, place: str) -> dict[str, Any]:
    function = _as_function(given, place)["function"]
    arguments = function.get("arguments", function.get("parameters")) or {}
    arguments = parse_cell(arguments, f"{place}, a call's arguments") if isinstance(arguments, str) else arguments
    call_id = isinstance(given, dict) and given.get("id")
    function = {"name": function["name"], "arguments": arguments}
    return {"id": str(call_id or default_id), "type": "function", "function": function}
