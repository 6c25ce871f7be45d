"""Records with other text in place of their protected spans, tokenized anew."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any

from mechmask.data import spans
from mechmask.data.encoding import Example, encode_all
from mechmask.data.linking import references
from mechmask.data.spans import Span
from mechmask.data.stand_ins import StandIns

SCRUBBED = "[REDACTED]"


@dataclass(frozen=True)
class Rewritten:
    example: Example
    """Its protected tokens are those of the replacements."""
    words: Sequence[tuple[Span, Span | None]] = ()
    """Each word of each stand-in, with the place where that word last stood, if it has."""


def scrubbed(examples: Sequence[Example], tokenizer: Any) -> list[Rewritten]:
    edits = [(example.spans, *spans.replace(example.text, example.spans, repeat(SCRUBBED))) for example in examples]
    return [Rewritten(example) for example in _encoded(examples, edits, tokenizer)]


def with_stand_ins(examples: Sequence[Example], tokenizer: Any, seed: int) -> list[Rewritten]:
    """Each term has one stand-in within its record, and another in the next."""
    source, edits, all_words = StandIns(seed), [], []
    for place, example in enumerate(examples):
        found = references(example)
        stand_ins = source.of_record(place, list({ref.referent: ref.kind for ref in found}.values())) if found else []
        said = [stand_ins[reference.referent].for_reference(reference) for reference in found]
        old = [(reference.start, reference.end) for reference in found]
        text, new = spans.replace(example.text, old, map(" ".join, said))
        edits.append((old, text, new))

        words, last_stood = [], dict[tuple[int, str], Span]()
        for reference, (start, _), stand_in in zip(found, new, said, strict=True):
            for index, word in enumerate(stand_in):
                span = (start, start := start + len(word if index == 0 else f" {word}"))
                words.append((span, last_stood.get((reference.referent, word))))
                last_stood[reference.referent, word] = span
        all_words.append(words)
    return list(map(Rewritten, _encoded(examples, edits, tokenizer), all_words, strict=True))


def _encoded(
    examples: Sequence[Example], edits: Sequence[tuple[list[Span], str, list[Span]]], tokenizer: Any
) -> list[Example]:
    """An edit is the old spans, the new text and the new spans."""
    texts, places = [text for _, text, _ in edits], [new for _, _, new in edits]
    encoded = encode_all(tokenizer, texts, places, [example.has_bos for example in examples])
    return [
        replace(fresh, prompt_spans=[(_moved(a, old, new), _moved(b, old, new)) for a, b in example.prompt_spans])
        for example, fresh, (old, _, new) in zip(examples, encoded, edits, strict=True)
    ]


def _moved(position: int, old: Sequence[Span], new: Sequence[Span]) -> int:
    """A position inside a span moves to its replacement's end, so that the span's length plays no part."""
    index = bisect_right(old, position - 1, key=lambda span: span[0]) - 1
    return position if index < 0 else new[index][1] + max(0, position - old[index][1])
