"""Where each of the assistant's turns starts and ends in a chat's text.

Between two turns' own words lies the template's text: the end of one, then the header of the next. Short probe chats
show what those are. Comparing whole prefixes would not do, since many templates rewrite earlier turns.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache, cached_property
from itertools import takewhile

import regex
lazy from transformers import GenerationConfig

from mechmask.data.chats.adaptations import Adaptation
from mechmask.data.chats.marks import Located, locate, marked
from mechmask.data.chats.messages import Chat, Message
from mechmask.data.chats.template import ChatTemplate
from mechmask.data.spans import Span
from mechmask.errors import InputError, first_line

MARKER = r"<[^<>\s]{1,40}>|\[/?[A-Z_]{2,30}\]"
"""The usual forms of a template's special tokens."""

_UNIT = regex.compile(rf"{MARKER}|\w+|.", regex.S)
_QUESTION = {"role": "user", "content": "Q"}
_ANSWER = {"role": "assistant", "content": "A"}


class Answers:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._plain_ending = cache(lambda adaptations: self._after_last_words([_QUESTION, _ANSWER], adaptations))
        self._headers = cache(self._find_headers)
        self._always_opens = cache(self._find_always_opens)

    def spans(self, chat: Chat, located: Located, adaptations: Sequence[Adaptation], place: str) -> dict[int, Span]:
        """By turn: from the end of its header to the end of the token that closes it."""
        if not located.pieces:
            raise InputError(f"{place}: the chat template rewrites this chat's text, so its answers cannot be found")
        text, pieces, found = located.text, located.pieces, {}
        for turn, first, last in _runs(located):
            if turn < 0 or chat.messages[turn]["role"] != "assistant":
                continue
            start, end = pieces[first][0][0], pieces[last][0][1]
            before = text[pieces[first - 1][0][1] if first else 0 : start]
            after = text[end : pieces[last + 1][0][0] if last + 1 < len(pieces) else None]
            try:
                opening = self._opening(before, tuple(adaptations))
                closing = self._closing(after, chat.messages[turn], tuple(adaptations))
            except Exception as error:  # a template is a program, and may raise anything
                raise InputError(
                    f"{place}: the chat template's answers cannot be found: {first_line(error)}"
                ) from error
            found[turn] = (start - len(opening), end + len(closing))
        return found

    def closes_turns(self, adaptations: Sequence[Adaptation]) -> bool:
        """GLM's answers end with no token of their own: the next turn's header stops them."""
        return bool(self._plain_ending(tuple(adaptations)).strip())

    def _opening(self, before: str, adaptations: tuple[Adaptation, ...]) -> str:
        """What the model writes ahead of the turn's first words, such as <think> or <tool_call>."""
        for header in self._headers(adaptations):
            if header in before:
                return before.rpartition(header)[2]
        return before[len(before.rstrip(" ")) :]

    def _find_headers(self, adaptations: tuple[Adaptation, ...]) -> list[str]:
        """The generation prompt and its beginnings, longest first. Mistral's is empty, and [/INST] serves."""
        closed, opened = (self._after_last_words([_QUESTION], adaptations, opened) for opened in (False, True))
        units = _UNIT.findall(opened[len(_shared_start(closed, opened)) :].lstrip() or opened.lstrip())
        return ["".join(units[:count]) for count in range(len(units), 0, -1)]

    def _find_always_opens(self, adaptations: tuple[Adaptation, ...]) -> bool:
        """Whether the template ends every chat with the assistant's header, asked for or not."""
        ending = self._plain_ending(adaptations)
        return "assistant" in ending and "assistant" in self._after_last_words([_QUESTION], adaptations)

    def _closing(self, after: str, message: Message, adaptations: tuple[Adaptation, ...]) -> str:
        """As much of the text after the turn's last words as would also follow them if the chat ended there."""
        is_plain = "tool_calls" not in message and message["content"].strip() and "think>" not in message["content"]
        ending = (
            self._plain_ending(adaptations) if is_plain else self._after_last_words([_QUESTION, message], adaptations)
        )
        if self._always_opens(adaptations):
            ending = "".join(_UNIT.findall(ending)[:1])
        if (shared := _shared_start(after, ending)).strip():
            return shared
        # gpt-oss closes its last turn with one token, and the earlier ones with another.
        other = regex.match(rf"\s*(?:{MARKER})\n*", after)
        return other.group() if other and ending.strip() else ""

    def _after_last_words(
        self, messages: list[Message], adaptations: Sequence[Adaptation], opened: bool = False
    ) -> str:
        chat, pieces = marked(Chat(messages))
        usable = [adaptation for adaptation in adaptations if adaptation.applies(chat)]
        located = locate(self._template.apply(chat, usable, opened), pieces)
        return located.text[located.pieces[-1][0][1] :]

    @cached_property
    def stop_tokens(self) -> tuple[str, ...]:
        """The tokenizer's EOS, and those of the generation config that lies beside it."""
        tokenizer, ids = self._template.tokenizer, []
        with suppress(OSError, ValueError):  # many checkpoints have none
            given = GenerationConfig.from_pretrained(tokenizer.name_or_path).eos_token_id
            ids = given if isinstance(given, list) else [given]
        known = [token for token in [tokenizer.eos_token_id, *ids] if token is not None and token < len(tokenizer)]
        return tuple(tokenizer.decode([token]) for token in known)


def _runs(located: Located) -> list[tuple[int, int, int]]:
    """Each turn, with its first and its last piece."""
    runs: dict[int, tuple[int, int]] = {}
    for index, (_, piece) in enumerate(located.pieces):
        runs[piece.turn] = (runs.get(piece.turn, (index, index))[0], index)
    return [(turn, *run) for turn, run in runs.items()]


def _shared_start(one: str, other: str) -> str:
    pairs = zip(_UNIT.findall(one), _UNIT.findall(other), strict=False)
    return "".join(unit for unit, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
