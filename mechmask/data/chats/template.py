"""A chat through the model's own template, with every piece of its text accounted for."""

import json
from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import cache
from itertools import combinations
from typing import Any

import regex

from mechmask.data.chats.adaptations import ADAPTATIONS, Adaptation
from mechmask.data.chats.marks import HIDING, Located, locate, marked
from mechmask.data.chats.messages import Chat, Message
from mechmask.errors import InputError, first_line

PLAIN_TEMPLATE = (
    "{% for m in messages %}{{ '' if loop.first else ' ' }}<|{{ m.role }}|> {{ m.content }}"
    "{{ eos_token if m.role == 'assistant' and not loop.last }}{% endfor %}"
    "{% if add_generation_prompt %} <|assistant|>{% endif %}"
)
"""For a model without one: `<|system|> … <|user|> … <|assistant|> …`, as in the loss-masking paper."""

TEMPLATE_DATE = datetime(2025, 1, 1)
"""What a template is told that today is. With the real date, a run could not resume tomorrow."""
_ASKS_FOR_DATE = regex.compile(r"""strftime_now\(\s*(["'])(?P<format>[^"']*)\1\s*\)""")


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._worked: dict[Any, Sequence[Adaptation]] = {}

    def render(self, chat: Chat, place: str) -> tuple[Located, Sequence[Adaptation]]:
        """With the fewest adaptations under which the template keeps all of the chat's text."""
        with_marks, pieces = marked(chat)
        shape, complaints = (tuple(message["role"] for message in chat.messages), *pieces), []
        for adaptations in self._candidates(chat, shape):
            try:
                located = locate(self.apply(with_marks, adaptations), pieces)
                text = self.apply(chat, adaptations).replace(HIDING, "")
            except Exception as error:  # a template is a program, and may raise anything
                complaints.append(f"refuses this chat: {first_line(error)}")
                continue
            if not located.missing:
                self._worked[shape] = adaptations
                # A template that acts on what a message says may write the marked chat otherwise.
                return (located if located.text == text else Located(text, [], [], [])), adaptations
            turn, what = located.missing[0]
            complaints.append(f"leaves out the {what}" + (f" of message {turn + 1}" if turn >= 0 else ""))
        raise InputError(f"{place}: the model's chat template {complaints[0]}")

    def apply(self, chat: Chat, adaptations: Sequence[Adaptation] = (), opened: bool = False) -> str:
        """`opened` adds the header of the assistant's next turn."""
        for adaptation in adaptations:
            chat = adaptation.change(chat)
        has_own = self.tokenizer.chat_template
        source = self.tokenizer.get_chat_template(tools=chat.tools or None) if has_own else PLAIN_TEMPLATE
        return str(
            self.tokenizer.apply_chat_template(
                list(map(_for_any_template, chat.messages)),
                tools=chat.tools or None,
                chat_template=_with_fixed_date(source),
                tokenize=False,
                add_generation_prompt=opened,
            )
        )

    def _candidates(self, chat: Chat, shape: Any) -> Iterator[Sequence[Adaptation]]:
        if shape in self._worked:
            yield self._worked[shape]
        possible = [adaptation for adaptation in ADAPTATIONS if adaptation.applies(chat)]
        for count in range(len(possible) + 1):
            yield from combinations(possible, count)


@cache
def _with_fixed_date(template: str) -> str:
    """transformers lets no function be passed to a template, so each call is replaced by its result."""
    return _ASKS_FOR_DATE.sub(lambda call: json.dumps(TEMPLATE_DATE.strftime(call["format"])), template)


def _for_any_template(message: Message) -> Message:
    """Templates know the reasoning by three names."""
    return (
        message | dict.fromkeys(["reasoning_content", "thinking"], message["reasoning"])
        if "reasoning" in message
        else message
    )
