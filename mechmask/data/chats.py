"""Chats as text, through the model's own template."""

from typing import Any

import regex
from jinja2 import TemplateError

from mechmask.data.spans import Span
from mechmask.data.tables import Row
from mechmask.errors import InputError, first_line, require

Message = dict[str, str]

PLAIN_TEMPLATE = (
    "{% for m in messages %}{{ '' if loop.first else ' ' }}<|{{ m.role }}|> {{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %} <|assistant|>{% endif %}"
)
"""For a model without one: `<|system|> … <|user|> … <|assistant|> …`, as in the loss-masking paper."""

_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}


def messages_of(row: Row, columns: tuple[str, ...]) -> list[Message]:
    """The turns in `columns`: lists of messages in OpenAI's or ShareGPT's form, or a question and its answer."""
    if len(columns) == 1 or isinstance(row.get(columns[0]), list):
        turns = [turn for column in columns for turn in row.items(column)]
        require(turns, f"{row.place}: no messages in column {columns[0]!r}")
    else:
        question = "\n\n".join(filter(None, [row.text(columns[0]), row.get("input") and row.text("input")]))
        history = [pair for pair in row.items("history") if isinstance(pair, list)]
        pairs = [*history, (question, row.text(columns[1]))]
        turns = [{"role": r, "content": c} for pair in pairs for r, c in zip(("user", "assistant"), pair, strict=False)]
    system = [{"role": "system", "content": row.text("system")}] if row.get("system") else []
    return [*system, *(_message(turn, f"{row.place}, message {n}") for n, turn in enumerate(turns, 1))]


def _message(turn: Any, place: str) -> Message:
    require(isinstance(turn, dict), f"{place}: expected an object with a role and content")
    turn = {key.casefold(): value for key, value in turn.items()}
    role, content = turn.get("role") or turn.get("from"), turn.get("content", turn.get("value"))
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        content = "\n".join(str(part["text"]) for part in content)
    require(isinstance(role, str) and isinstance(content, str), f"{place}: needs a role, and text as its content")
    role = role.strip().casefold()
    return {"role": _ROLES.get(role, role), "content": content}


def render_chat(
    tokenizer: Any, messages: list[Message], place: str, mask_prompt: bool
) -> tuple[str, list[Span], list[Span]]:
    """The chat's text, where its messages stand and, if asked for, the characters outside the assistant's turns."""

    def render(turns: list[Message], opened: bool = False) -> str:
        template = None if tokenizer.chat_template else PLAIN_TEMPLATE
        try:
            return tokenizer.apply_chat_template(
                turns, chat_template=template, tokenize=False, add_generation_prompt=opened
            )
        except TemplateError as error:
            raise InputError(f"{place}: the model's chat template refuses this chat: {first_line(error)}") from error

    text, prompts, start = render(messages), [], 0
    skeleton = render([message | {"content": f"FIELD{n}X"} for n, message in enumerate(messages)])
    fields = _fields(text, regex.split(r"FIELD(\d+)X", skeleton), [message["content"] for message in messages])
    if not mask_prompt:
        return text, fields, []
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            before, through = render(messages[:index], opened=True) if index else "", render(messages[: index + 1])
            stable = text.startswith(before) and text.startswith(through)
            require(stable, f"{place}: the chat template rewrites earlier turns, so --mask-prompt cannot find them")
            prompts.append((start, len(before)))
            start = len(through)
    return text, fields, [(a, b) for a, b in [*prompts, (start, len(text))] if a < b]


def _fields(text: str, skeleton: list[str], values: list[str]) -> list[Span]:
    """`skeleton` has the template's own text and a value's number in turn. Empty if the text does not follow it."""
    if not text.startswith(skeleton[0]):
        return []
    fields, start = [], len(skeleton[0])
    for number, after in zip(skeleton[1::2], skeleton[2::2], strict=True):
        value = values[int(number)]
        exact = (start + len(form) for form in (value, value.strip()) if text.startswith(form + after, start))
        end = next(exact, text.find(after, start))
        if end < 0:
            return []
        fields.append((start, end))
        start = end + len(after)
    return fields if start == len(text) else []
