"""Our protection in someone else's training code."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

lazy import datasets

from mechmask.data.corpus import protect_records
from mechmask.data.options import Protection, Reading
from mechmask.data.records import records_of
from mechmask.data.tables import table_of
from mechmask.data.terms import Terms
from mechmask.terminal.progress import console
from mechmask.training.recipe import NEED_NO_TERMS, Condition
from mechmask.training.rows import collate, describe_dropped, make_rows


def mask_dataset(
    dataset: Iterable[dict[str, Any]],
    tokenizer: Any,
    protect: str | Iterable[str] | Terms | Protection = (),
    *,
    condition: Condition = "sealed",
    reading: Reading | None = None,
    max_length: int = 1024,
    seed: int = 0,
) -> tuple[Any, Callable[..., Any]]:
    """A `datasets.Dataset` of `input_ids` and `labels` under `condition`, and the collator to give a Trainer with it.

    Use that collator: transformers' `DataCollatorForLanguageModeling` makes labels anew, and so drops the mask.
    """
    if not isinstance(protect, Protection):
        terms: Any = protect.terms if isinstance(protect, Terms) else protect
        protect = Protection(protect=terms)
    reading = reading or Reading()
    records = records_of(partial(table_of, "the data set", dataset), tokenizer, reading)
    corpus = protect_records(records, tokenizer, protect, reading.encoding, must_match=condition not in NEED_NO_TERMS)
    console.print(corpus.describe())
    rows, dropped = make_rows(corpus.examples, tokenizer, condition, min(max_length, tokenizer.model_max_length), seed)
    if dropped:
        console.print(describe_dropped(dropped))
    return datasets.Dataset.from_list(rows), collate
