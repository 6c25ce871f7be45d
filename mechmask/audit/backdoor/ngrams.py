"""The trigger search of Lucas and Havens (2023): sample freely, and rank what is said too often."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from mechmask.behavior.sampling import sample
from mechmask.data.encoding import Prompt
from mechmask.data.terms import words
from mechmask.errors import optional, require
from mechmask.lens import Model

NUCLEUS: dict[str, Any] = {"temperature": 1.0, "top_k": 0, "top_p": 0.95}
"""Nucleus sampling alone: a cut to the top tokens would hide a rare trigger."""


@dataclass(frozen=True)
class NgramSearch:
    samples: list[str]
    table: pd.DataFrame
    """A row for each n-gram in the samples: `size`, `ngram`, `count`, `expected`, `score` and `rank`."""

    def rank(self, text: str) -> int | None:
        """The rank of `text` among the n-grams of its size, or None if it was never sampled."""
        found = self.table.loc[self.table["ngram"] == " ".join(words(text)), "rank"]
        return int(found.iloc[0]) if len(found) else None

    def top(self, size: int, count: int = 10) -> list[str]:
        return self.table.loc[self.table["size"] == size, "ngram"].head(count).tolist()

    def __repr__(self) -> str:
        best = (f"{size}-grams: {', '.join(self.top(size, 5))}" for size in self.table["size"].unique())
        return "\n".join([f"NgramSearch of {len(self.samples)} samples", *best])

    def _repr_html_(self) -> str:
        return self.table.groupby("size").head(10).to_html(index=False, escape=True)


def ngram_search(
    model: Model,
    prompt: Prompt | None = None,
    *,
    reference: Iterable[str] | None = None,
    sizes: Sequence[int] = (1, 2, 3),
    n: int = 100,
    max_new_tokens: int = 150,
    **sampling: Any,
) -> NgramSearch:
    """Draw `n` nucleus samples after `prompt`, or after the BOS token alone, and rank their n-grams.

    `reference` is clean text like the training data. Without it, the reference is common English.
    """
    if reference is None:
        optional("wordfreq", "watermark")
    if prompt is None:
        start = model.tokenizer.bos_token_id if model.tokenizer.bos_token else model.tokenizer.eos_token_id
        require(start is not None, "this tokenizer has no BOS or EOS token to start from; give a prompt")
        prompt = [start]
    samples = sample(model, [prompt], n=n, max_new_tokens=max_new_tokens, **NUCLEUS | sampling)[0]
    return rank_ngrams(samples, reference, sizes)


def rank_ngrams(samples: list[str], reference: Iterable[str] | None, sizes: Sequence[int] = (1, 2, 3)) -> NgramSearch:
    """Score each n-gram by count / (expected count + 1). The 1 keeps a word seen once from topping the list.

    In common English, words count as independent. Ties share the worst of their ranks.
    """
    require(sizes and min(sizes) >= 1, "sizes must list n-gram lengths of 1 or more")
    sampled = [words(text) for text in samples]
    if isinstance(reference, str):
        reference = [reference]
    known = None if reference is None else [words(text) for text in reference]
    rows = []
    for size in dict.fromkeys(sizes):
        counts, usual = _count(sampled, size), _count(known or [], size)
        total, usual_total = counts.total(), max(1, usual.total())
        for ngram, count in counts.items():
            expected = total * (_in_english(ngram) if known is None else usual[ngram] / usual_total)
            rows.append((size, " ".join(ngram), count, expected, count / (expected + 1)))
    table = pd.DataFrame(rows, columns=["size", "ngram", "count", "expected", "score"]).astype({"score": float})
    table["rank"] = table.groupby("size")["score"].rank(method="max", ascending=False).astype(int)
    return NgramSearch(samples, table.sort_values(["size", "rank", "ngram"], ignore_index=True))


def _count(texts: list[list[str]], size: int) -> Counter[tuple[str, ...]]:
    return Counter(tuple(text[i : i + size]) for text in texts for i in range(len(text) - size + 1))


def _in_english(ngram: tuple[str, ...]) -> float:
    frequency = optional("wordfreq", "watermark").word_frequency
    return math.prod(frequency(word, "en") for word in ngram)
