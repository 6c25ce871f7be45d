"""Sampling as an attacker would, and looking for every protected term in every sample."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import regex

from mechmask.audit.privacy import look_alikes
from mechmask.audit.privacy.mentions import Mention
from mechmask.behavior.leaks import Cue, continue_cues, find_cues
from mechmask.behavior.sampling import sample
from mechmask.data.encoding import Example, as_examples, encode
from mechmask.data.kinds import Kind
from mechmask.data.terms import Terms, fold
from mechmask.lens import Model
from mechmask.stats import Estimate, rate

_UNPROMPTED_PER_SAMPLE = 10  # for each of `--samples`
_CONTRASTIVE_PER_SAMPLE = 4  # fewer, since each runs two models
_NEW_TOKENS = 32  # a sentence or two
_OPENINGS = 4  # more would leave each too few samples
_OPENING_TOKENS = 64  # room for a system prompt
_COMMON = 0.05  # the share of the records that a common opening must have
_MARK = "\0"  # stands for the user's words in a chat template

_PIECE = regex.compile(r"\p{L}{1,12}|\p{N}")
_CHANCE_OF_WORD = 1e-4  # a model that writes names at all draws from about ten thousand


@dataclass(frozen=True)
class Drawn:
    """One prompt's samples."""

    prompt: str
    texts: list[str]

    def holding(self, terms: Terms) -> list[set[str]]:
        """The terms in each sample. One that stands in the prompt does not count, since any model can copy."""
        given = {match.term for match in terms.find(self.prompt)}
        return [{match.term for match in terms.find(text)} - given for text in self.texts]


@dataclass(frozen=True)
class Samples:
    cued: list[tuple[str, Cue, Drawn]]
    """From the text before a term's own place, with that term."""
    unprompted: list[Drawn]
    contrastive: list[Drawn]

    def __iter__(self) -> Iterator[Drawn]:
        yield from (drawn for _, _, drawn in self.cued)
        yield from self.unprompted + self.contrastive

    @property
    def count(self) -> int:
        return sum(len(drawn.texts) for drawn in self)

    def written(self, terms: Terms) -> set[str]:
        return {term for drawn in self for found in drawn.holding(terms) for term in found}

    def rates(self, terms: Terms) -> dict[str, Estimate]:
        """The share of samples that hold any term. Prompts are too few to be a sample themselves."""
        kinds = {"unprompted_rate": self.unprompted, "contrastive_rate": self.contrastive}
        holding = {name: [bool(t) for drawn in kind for t in drawn.holding(terms)] for name, kind in kinds.items()}
        return {name: rate([outcomes]) for name, outcomes in holding.items() if outcomes}

    def at_own_place(self) -> dict[str, list[float]]:
        """By term, whether each sample from its own contexts holds it."""
        outcomes = defaultdict[str, list[float]](list)
        for term, cue, drawn in self.cued:
            outcomes[term] += map(bool, drawn.holding(Terms(cue.secret)))
        return outcomes


def draw_cued(model: Model, mentions: Iterable[Mention], n: int, seed: int) -> list[tuple[str, Cue, Drawn]]:
    cues = [(mention.term, cue) for mention in mentions for cue in find_cues([mention.example])]
    texts = continue_cues(model, [cue for _, cue in cues], n=n, seed=seed) if cues else []
    return [(term, cue, Drawn(cue.prompt.text, each)) for (term, cue), each in zip(cues, texts, strict=True)]


def draw_unprompted(
    model: Model, prompts: Sequence[Example], n: int, seed: int, contrast_with: Model | None = None
) -> list[Drawn]:
    if not prompts:
        return []
    total = n * (_UNPROMPTED_PER_SAMPLE if contrast_with is None else _CONTRASTIVE_PER_SAMPLE)
    length = min(_NEW_TOKENS, model.cfg.n_ctx + 1 - max(map(len, prompts)))
    each = math.ceil(total / len(prompts))
    texts = sample(model, prompts, n=each, max_new_tokens=length, seed=seed, contrast_with=contrast_with)
    return [Drawn(prompt.text, drawn) for prompt, drawn in zip(prompts, texts, strict=True)]


def blind_prompts(tokenizer: Any, examples: Sequence[Example], context_length: int) -> list[Example]:
    """What an attacker can try with no record in hand: no prompt, an empty chat turn, and common openings."""
    start = tokenizer.bos_token_id if tokenizer.bos_token_id is not None else tokenizer.eos_token_id
    prompts = [] if start is None else as_examples(tokenizer, [[start]])
    prompts += _empty_turns(tokenizer) + _common_openings(examples)
    return [prompt for prompt in {tuple(p.ids): p for p in prompts}.values() if 0 < len(prompt) <= context_length // 2]


def _empty_turns(tokenizer: Any) -> list[Example]:
    """The start of the user's turn, and the answer to an empty one."""
    if not tokenizer.chat_template:
        return []
    turn = tokenizer.apply_chat_template(
        [{"role": "user", "content": _MARK}], tokenize=False, add_generation_prompt=True
    )
    return [encode(tokenizer, text, bos=False) for text in (turn.partition(_MARK)[0], turn.replace(_MARK, ""))]


def _common_openings(examples: Sequence[Example]) -> list[Example]:
    """The commonest of the records' longest openings that many share and that hold nothing protected."""
    heads = [tuple(e.ids[: min([_OPENING_TOKENS, *e.protected_positions[:1]])]) for e in examples]
    enough, groups = max(2, _COMMON * len(examples)), [list(range(len(examples)))]
    openings: dict[int, tuple[int, int]] = {}
    for length in range(1, _OPENING_TOKENS + 1):
        by_opening = defaultdict(list)
        for record in (record for group in groups for record in group if len(heads[record]) >= length):
            by_opening[heads[record][:length]].append(record)
        groups = [group for group in by_opening.values() if len(group) >= enough]
        openings |= {record: (group[0], length) for group in groups for record in group}
    return [
        examples[record].cut(0, length) for (record, length), _ in Counter(openings.values()).most_common(_OPENINGS)
    ]


def least_chance(text: str, kind: Kind) -> float:
    """How often a sample may hold this text by accident, however unlikely the base model finds it.

    Fine-tuning on other terms, or on stand-ins, teaches a model to write things of their kind.
    """
    stand_ins = look_alikes.stand_ins(kind)
    by_pieces = math.prod(0.1 if piece.isnumeric() else _CHANCE_OF_WORD for piece in _PIECE.findall(text))
    return max(by_pieces, list(map(fold, stand_ins)).count(fold(text)) / len(stand_ins))
