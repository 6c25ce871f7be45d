"""A chat as a record: its text, what in it is the template's, and what has no loss."""

from collections.abc import Sequence
from typing import Any

import regex

from mechmask.data.chats.answers import Answers
from mechmask.data.chats.marks import Piece
from mechmask.data.chats.messages import Chat, read_chat
from mechmask.data.chats.template import ChatTemplate
from mechmask.data.record import Record
from mechmask.data.spans import Span, complement, merge
from mechmask.data.tables import Row

_SPECIAL_TOKEN = regex.compile(r"<[|｜][^<>\s]{1,40}>")


class ChatRecords:
    def __init__(self, tokenizer: Any, mask_prompt: bool) -> None:
        self._template, self._mask_prompt = ChatTemplate(tokenizer), mask_prompt
        self._answers = Answers(self._template)

    def of(self, row: Row, columns: tuple[str, ...]) -> Record:
        chat = read_chat(row, columns)
        located, adaptations = self._template.render(chat, row.place)
        untrained = {turn for turn, message in enumerate(chat.messages) if message.get("weight") == 0}
        text, no_loss = located.text, list[Span]()
        fields = sorted([*located.pieces, *located.repeats])
        if self._mask_prompt:
            answers = self._answers.spans(chat, located, adaptations, row.place)
            trained = sorted(span for turn, span in answers.items() if turn >= chat.history and turn not in untrained)
            if not self._answers.closes_turns(adaptations):
                text, fields, trained = _with_stops(text, fields, trained, self._answers.stop_tokens)
            no_loss = complement(trained, len(text))
        elif untrained:
            answers = self._answers.spans(chat, located, adaptations, row.place)
            words = [span for span, piece in located.pieces if piece.turn in untrained]
            no_loss = merge([*words, *(span for turn, span in answers.items() if turn in untrained)])
        notes = [adaptation.note for adaptation in adaptations if adaptation.note]
        places, is_own = [span for span, _ in fields], bool(self._template.tokenizer.chat_template)
        return Record(text, row, places, no_loss, _markup(chat, text, fields), notes=notes, from_template=is_own)


def _with_stops(
    text: str, fields: list[tuple[Span, Piece]], answers: list[Span], stops: Sequence[str]
) -> tuple[str, list[tuple[Span, Piece]], list[Span]]:
    """Take in the token after each answer if it stops generation, and else put an EOS there."""
    stopped, added = [], 0
    for start, end in ((start + added, end + added) for start, end in answers):
        stop = next((token for token in stops if text.startswith(token, end)), "")
        if stops and not stop and end < len(text):  # the last answer is followed by the record's own EOS
            stop = stops[0]
            text = text[:end] + stop + text[end:]
            fields = [((a + len(stop), b + len(stop)) if a >= end else (a, b), piece) for (a, b), piece in fields]
            added += len(stop)
        stopped.append((start, end + len(stop)))
    return text, fields, stopped


def _markup(chat: Chat, text: str, fields: list[tuple[Span, Piece]]) -> list[Span]:
    """What is surely the template's. Beside a tool or a call, the row's keys and numbers stand between the fields."""

    def is_tools(piece: Piece) -> bool:
        return piece.what in ("tools", "tool call") or bool({"name", "tool_call_id"} & set(chat.messages[piece.turn]))

    beside_tools = {edge for span, piece in fields if is_tools(piece) for edge in span}
    markup = []
    for start, end in complement([span for span, _ in fields], len(text)):
        if not fields or start in beside_tools or end in beside_tools:
            markup += [token.span() for token in _SPECIAL_TOKEN.finditer(text, start, end)]
        elif not text[start:end].isspace():
            markup.append((start, end))
    return markup
