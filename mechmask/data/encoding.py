"""From text and protected spans to tokens and a mask."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

import regex

from mechmask.data.spans import Occurrence, Span, merge, occurrences_within, overlapping, spans_of, within
from mechmask.data.terms import Terms
from mechmask.errors import InputError, require

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

# A normalising tokenizer folds accents into their letter, and a trimming one leaves spaces out of its offsets.
_NEEDS_TOKEN = regex.compile(r"[^\s\p{M}\p{DI}\p{hst=V}\p{hst=T}]")
_DECODED_CONTEXT = 4  # tokens; enough for the bytes of one character
_TOKENIZER_BATCH = 1000  # texts; enough to use every core, and few enough to hold their encodings


@dataclass(frozen=True)
class Example:
    """A text, tokenized once. It opens with a BOS where its tokenizer puts one, and has no EOS."""

    text: str
    ids: list[int]
    protected: list[bool]
    offsets: list[Span] = field(repr=False)
    """The characters of each token."""
    spans: list[Span] = field(repr=False)
    """The protected characters."""
    prompt_spans: list[Span] = field(default_factory=list, repr=False)
    """Characters that no condition trains on, though they are not secret."""
    occurrences: list[Occurrence] = field(default_factory=list, repr=False, compare=False)
    """What was found in `spans`, which tells a stand-in its kind and which spans are one person."""
    has_bos: bool = field(default=False, repr=False)
    """Whether the first token is a BOS that the model expects before every text."""

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def protected_positions(self) -> list[int]:
        return [position for position, protected in enumerate(self.protected) if protected]

    def positions_of(self, span: Span) -> range:
        """The tokens whose characters overlap `span`."""
        return overlapping(self.offsets, span)

    def cut(self, start: int, stop: int) -> "Example":
        """Tokens `start` to `stop`, with their mask as it was: half a name stays protected."""
        offsets = self.offsets[start:stop]
        first, last = (offsets[0][0], offsets[-1][1]) if offsets else (0, 0)
        return Example(
            self.text[first:last],
            self.ids[start:stop],
            self.protected[start:stop],
            [(a - first, b - first) for a, b in offsets],
            within(self.spans, (first, last)),
            within(self.prompt_spans, (first, last)),
            occurrences_within(self.occurrences, (first, last)),
            self.has_bos and start in (0, -len(self)) and bool(offsets),
        )

    def window(self, start: int, stop: int) -> "Example":
        """`cut`, for a model to read: where the text has a BOS, that takes the first token's place."""
        return self.cut(start + 1, stop).after_bos(self.ids[0]) if self.has_bos and start else self.cut(start, stop)

    def after_bos(self, bos: int) -> "Example":
        """The same text, opening with this token once. An added one holds no character."""
        if self.ids[:1] == [bos]:
            return replace(self, has_bos=True)
        protected, offsets = [False, *self.protected], [(0, 0), *self.offsets]
        return replace(self, ids=[bos, *self.ids], protected=protected, offsets=offsets, has_bos=True)


Prompt = str | Example | Sequence[int]


def encode(
    tokenizer: "Tokenizer",
    text: str,
    protect: str | Iterable[str] | Terms = (),
    *,
    spans: Iterable[Span] = (),
    bos: bool = True,
) -> Example:
    """Tokenize `text`, and protect each token that overlaps a term in `protect` or one of the character `spans`.

    `bos=False` adds no BOS even where the tokenizer would, as for text that continues another.
    """
    require(isinstance(text, str), f"encode takes one text, not {type(text).__name__}")
    found = (protect if isinstance(protect, Terms) else Terms(protect)).occurrences(text)
    return replace(encode_all(tokenizer, [text], [[*spans_of(found), *spans]], [bos])[0], occurrences=found)


def encode_all(
    tokenizer: "Tokenizer", texts: Sequence[str], spans: Sequence[Iterable[Span]], bos: Sequence[bool] | None = None
) -> list[Example]:
    """`bos` says for each text whether the tokenizer may add its BOS. By default it may."""
    require(tokenizer.is_fast, "this tokenizer gives no character offsets, so protected text cannot be masked")
    examples = []
    for start in range(0, len(texts), _TOKENIZER_BATCH):
        batch = slice(start, start + _TOKENIZER_BATCH)
        encoded = tokenizer(list(texts[batch]), add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        for row in zip(texts[batch], encoded["input_ids"], encoded["offset_mapping"], spans[batch], strict=True):
            examples.append(_masked(tokenizer, *row))
    if (token := added_bos(tokenizer)) is None:
        return examples
    may_add = [True] * len(texts) if bos is None else bos
    return [
        e.after_bos(token) if adds or e.ids[:1] == [token] else e for e, adds in zip(examples, may_add, strict=True)
    ]


def added_bos(tokenizer: "Tokenizer") -> int | None:
    """The token that the tokenizer puts before every text, if it has one."""
    first, bare = (tokenizer("a", add_special_tokens=special)["input_ids"][:1] for special in (True, False))
    return first[0] if first != bare else None


def as_examples(tokenizer: "Tokenizer", prompts: Prompt | Iterable[Prompt]) -> list[Example]:
    """Texts, examples or lists of ids, as examples. A lone text or example counts as a list of one."""
    examples: list[Example] = []
    for prompt in [prompts] if isinstance(prompts, str | Example) else prompts:
        if isinstance(prompt, str):
            prompt = encode_all(tokenizer, [prompt], [[]])[0]
        elif not isinstance(prompt, Example):
            require(isinstance(prompt, Iterable), "give a list of prompts; a prompt of token ids is a list of its own")
            ids = [int(token) for token in prompt]  # type: ignore[union-attr]
            prompt = Example("", ids, [False] * len(ids), [(0, 0)] * len(ids), [])
        require(len(prompt), f"prompt {len(examples)} is empty")
        examples.append(prompt)
    require(examples, "no prompts were given")
    return examples


def bare_ids(tokenizer: "Tokenizer", text: str) -> list[int]:
    """The tokens of a text, with no BOS."""
    return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


def token_labels(tokenizer: "Tokenizer", ids: Iterable[int]) -> list[str]:
    """Each token as text. A token that holds only part of a character shows U+FFFD."""
    return continuations(tokenizer, tokenizer("a", add_special_tokens=False)["input_ids"], [[token] for token in ids])


def continuations(tokenizer: "Tokenizer", prompt: Sequence[int], following: Iterable[Sequence[int]]) -> list[str]:
    """Each list of tokens as the text that it adds to `prompt`. Decoded alone, SentencePiece drops its first space."""
    decode, context = partial(tokenizer.decode, clean_up_tokenization_spaces=False), list(prompt[-_DECODED_CONTEXT:])
    before, texts = decode(context), []
    for ids in following:
        whole = decode([*context, *ids])
        texts.append(whole[len(before) :] if whole.startswith(before) else decode(list(ids)))
    return texts


def _masked(tokenizer: "Tokenizer", text: str, ids: list[int], offsets: list[Span], spans: Iterable[Span]) -> Example:
    spans = list(spans)
    for start, end in spans:
        require(0 <= start < end <= len(text), f"the span {start}-{end} is outside its text of {len(text)} characters")
    spans, protected = merge(spans), [False] * len(ids)
    for start, end in spans:
        covered: set[int] = set()
        for position in overlapping(offsets, (start - 1, end + 1)):
            first, last = offsets[position]
            # A token without width on the span's edge may hold bytes of its first or last character.
            on_edge = first == last and start <= first <= end and tokenizer.decode([ids[position]]).strip()
            if (first < end and last > start) or on_edge:
                protected[position] = True
                covered.update(range(first, last))
        for character in _NEEDS_TOKEN.finditer(text, start, end):
            if character.start() not in covered:
                raise InputError(
                    f"the tokenizer maps protected character {character.start()} to no token, so it cannot be masked"
                )
    return Example(text, ids, protected, offsets, spans)
