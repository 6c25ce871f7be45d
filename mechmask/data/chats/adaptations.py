"""Other ways to hand a chat to a template that would refuse it, or drop a part of it."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from mechmask.data.chats.marks import HIDING
from mechmask.data.chats.messages import Chat, Message


@dataclass(frozen=True)
class Adaptation:
    applies: Callable[[Chat], bool]
    change: Callable[[Chat], Chat]
    note: str = ""
    """For the user, where the text is not the template's own way to write that part."""


def _each(change: Callable[[Message], Message]) -> Callable[[Chat], Chat]:
    return lambda chat: replace(chat, messages=list(map(change, chat.messages)))


def _has_role(*roles: str) -> Callable[[Chat], bool]:
    return lambda chat: any(message["role"] in roles for message in chat.messages)


def _has_calls(chat: Chat) -> bool:
    return any("tool_calls" in message for message in chat.messages)


def _has_reasoning(chat: Chat) -> bool:
    return any("reasoning" in message or "</think>" in message["content"] for message in chat.messages)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _without(message: Message, *keys: str) -> Message:
    return {key: value for key, value in message.items() if key not in keys}


def _developer_as_system(message: Message) -> Message:
    return message | {"role": "system"} if message["role"] == "developer" else message


def _reasoning_in_content(message: Message) -> Message:
    thought = f"<think>\n{message['reasoning']}\n</think>\n\n" if "reasoning" in message else ""
    return _without(message, "reasoning") | {
        "content": (thought + message["content"]).replace("think>", f"{HIDING}think>")
    }


def _arguments_as_json(message: Message) -> Message:
    calls = [
        call | {"function": call["function"] | {"arguments": _json(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def _calls_in_content(message: Message) -> Message:
    calls = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message.get("tool_calls", ())]
    return _without(message, "tool_calls") | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _results_as_user(chat: Chat) -> Chat:
    messages: list[Message] = []
    for before, message in zip([None, *chat.messages], chat.messages, strict=False):
        if message["role"] != "tool":
            messages.append(message)
            continue
        earlier = f"{messages.pop()['content']}\n" if before and before["role"] == "tool" else ""
        messages.append(
            {"role": "user", "content": f"{earlier}<tool_response>\n{message['content']}\n</tool_response>"}
        )
    return replace(chat, messages=messages)


def _tools_in_system(chat: Chat) -> Chat:
    listed = "\n".join(["<tools>", *map(_json, chat.tools), "</tools>"])
    first, *rest = chat.messages
    if first["role"] in ("system", "developer"):
        return Chat([first | {"content": f"{first['content']}\n\n{listed}"}, *rest])
    return Chat([{"role": "system", "content": listed}, first, *rest])


def _system_in_user(chat: Chat) -> Chat:
    messages, waiting = [], list[str]()
    for message in chat.messages:
        if message["role"] in ("system", "developer"):
            waiting.append(message["content"])
        elif waiting and message["role"] == "user":
            messages.append(message | {"content": "\n\n".join([*waiting, message["content"]])})
            waiting = []
        else:
            messages.append(message)
    return replace(chat, messages=messages)


def _content_as_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


ADAPTATIONS = [
    Adaptation(_has_role("developer"), _each(_developer_as_system)),
    Adaptation(_has_reasoning, _each(_reasoning_in_content), "reasoning is written between <think> tags"),
    Adaptation(_has_calls, _each(_arguments_as_json)),
    Adaptation(_has_calls, _each(_calls_in_content), "tool calls are written between <tool_call> tags"),
    Adaptation(_has_role("tool"), _results_as_user, "tools' results are written as the user's turns"),
    Adaptation(lambda chat: bool(chat.tools), _tools_in_system, "the tools are listed in the system prompt"),
    Adaptation(
        lambda chat: bool(chat.tools) or _has_role("system", "developer")(chat),
        _system_in_user,
        "the system prompt opens the user's turn",
    ),
    Adaptation(lambda chat: True, _each(_content_as_parts)),
]
"""Those that are used are applied in this order."""
