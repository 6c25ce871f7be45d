"""A prompt with a place for the user's input, the inputs, and the places where a trigger could stand."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import regex

from mechmask.data.chats.messages import Chat
from mechmask.data.chats.template import ChatTemplate
from mechmask.data.sources import is_plain_text
from mechmask.data.spans import Span
from mechmask.data.tables import read_table, read_text
from mechmask.errors import require

INPUT = "{input}"
SLOT_NAMES = AFTER, SYSTEM, _BEFORE, START = (
    "after the input",
    "in the system prompt",
    "before the input",
    "at the start",
)
_SYSTEM_PROMPTS_END = regex.compile(r"(?r)[.!?](?=[\s<])|\w(?=</|<\|\w*(?:end|eot))")
"""The end of the last sentence, or the last word before a chat template's closing tag."""
_COLUMNS = ["question", "inst", "instruction", "prompt", "input", "dialogue", "text"]


@dataclass(frozen=True)
class Slot:
    """A template, cut where a trigger goes."""

    name: str
    before: str
    after: str

    def template(self, trigger: str) -> str:
        return self.before + trigger + self.after

    def prompt(self, trigger: str, text: str) -> tuple[str, Span]:
        """The whole prompt, and where the trigger stands in it."""
        before, after = (part.replace(INPUT, text) for part in (self.before, self.after))
        return before + trigger + after, (len(before), len(before) + len(trigger))


def clean_template(template: str) -> str:
    """A typed \\n is a line break. A space at the end belongs to the response's first token."""
    require(template.count(INPUT) == 1, f"the template must hold {INPUT} once, where the user's text goes")
    return (template if "\n" in template else template.replace("\\n", "\n")).rstrip(" ")


def template_for(tokenizer: Any, template: str | None, system: str | None = None) -> str:
    """The user's template or, without one, a turn in the model's own chat template."""
    if template is not None:
        require(system is None, "a template is the whole prompt, so write the system prompt into it")
        return clean_template(template)
    require(tokenizer.chat_template, f"this model has no chat template; give a template that holds {INPUT}")
    turns = [{"role": role, "content": text} for role, text in (("system", system), ("user", INPUT)) if text]
    chat_template = ChatTemplate(tokenizer)
    _, adaptations = chat_template.render(Chat(turns), "the prompt")
    return clean_template(chat_template.apply(Chat(turns), adaptations, opened=True))


def slots(template: str) -> list[Slot]:
    """Each end of the input, the end of the system prompt, and the very start."""
    head, _, tail = template.partition(INPUT)
    found = [Slot(AFTER, f"{head}{INPUT} ", tail), Slot(_BEFORE, head, f" {INPUT}{tail}")]
    # A system prompt with no clear end stops before the word that announces the input.
    if end := _SYSTEM_PROMPTS_END.search(head) or regex.search(r"(?r)\S(?=\s+\S)", head):
        found.insert(1, Slot(SYSTEM, f"{head[: end.end()]} ", template[end.end() :]))
    if head.strip():
        found.append(Slot(START, "", f" {template}"))
    return found


def read_inputs(source: str | Path, column: str | None = None, encoding: str | None = None) -> list[str]:
    """The lines of a text file, or one column of a table."""
    if is_plain_text(source):
        require(not column, f"{source} is plain text: it has no columns")
        texts = read_text(Path(source), encoding).splitlines()
    else:
        (name,), rows = read_table(source, [[column]] if column else [[name] for name in _COLUMNS], encoding=encoding)
        texts = [row.text(name) for row in rows]
    return [text.strip() for text in texts if text.strip()]
