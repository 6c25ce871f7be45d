"""What --mask-prompt trains under each chat template that trl ships: `python -m benchmarks.chat_templates`.

A `_training` twin marks the assistant's text by itself, and so gives an independent answer.
"""

from collections import defaultdict
from contextlib import suppress
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import regex
from jinja2 import TemplateError
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from mechmask.data.chats.answers import MARKER
from mechmask.data.chats.records import ChatRecords
from mechmask.data.spans import complement
from mechmask.data.tables import Row
from mechmask.errors import InputError

TURNS = ["Be brief.", "Who signed?", "It was Ann Lee, today.", "Where?", "In Oslo."]
ROLES = ["system", "user", "assistant", "user", "assistant"]
CHAT = [{"role": role, "content": content} for role, content in zip(ROLES, TURNS, strict=True)]
_EMPTY_REASONING = regex.compile(r"\s|</?think>")
"""A twin adds an empty block of reasoning to earlier turns on purpose, so these and white space are not compared."""
_LAST_TOKEN = regex.compile(rf"(?<=\.)(?:{MARKER})(?=$|In)")


def templates() -> dict[str, str]:
    folder = Path(str(distribution("trl").locate_file("trl/chat_templates")))
    return {path.stem: path.read_text(encoding="utf-8") for path in sorted(folder.glob("*.jinja"))}


def ours(tokenizer: Any, template: str) -> list[str]:
    tokenizer.chat_template = template
    record = ChatRecords(tokenizer, mask_prompt=True).of(Row("the chat", {"messages": CHAT}), ("messages",))
    return [record.text[start:end] for start, end in complement(record.prompt_spans, len(record.text))]


def theirs(tokenizer: Any, twin: str) -> str:
    """Some twins take no system turn, and some take content only as a list of parts."""
    as_parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in CHAT[1:]]
    for chat in (CHAT[1:], as_parts):
        with suppress(TemplateError):
            (text,), (spans,) = render_jinja_template(
                [chat], chat_template=twin, return_assistant_tokens_mask=True, **tokenizer.special_tokens_map
            )
            if TURNS[-1] in text:
                return "".join(text[start:end] for start, end in spans)
    return ""


def verdict(tokenizer: Any, template: str, twin: str | None) -> str:
    try:
        answers = ours(tokenizer, template)
    except InputError:
        return "refused"
    if twin is None:
        only_answers = [regex.sub(rf"{MARKER}|to=user", "", answer).strip() for answer in answers] == TURNS[2::2]
        return "no twin, but trains the answers and special tokens alone" if only_answers else "differs"
    mine, other = (_EMPTY_REASONING.sub("", text) for text in ("".join(answers), theirs(tokenizer, twin)))
    if mine == other:
        return "equals its twin"
    closed_alike = _LAST_TOKEN.sub("", mine) == _LAST_TOKEN.sub("", other)
    return "equals its twin, but ends with another stop token" if closed_alike else "differs"


def main() -> None:
    tokenizer, shipped = AutoTokenizer.from_pretrained("openai-community/gpt2"), templates()
    verdicts = defaultdict(list)
    for name, template in shipped.items():
        if not name.endswith("_training"):
            verdicts[verdict(tokenizer, template, shipped.get(f"{name}_training"))].append(name)
    for outcome, names in verdicts.items():
        print(f"{len(names):>4} {outcome}" + ("" if outcome == "equals its twin" else f": {', '.join(names)}"))


if __name__ == "__main__":
    main()
