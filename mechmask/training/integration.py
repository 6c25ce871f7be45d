"""Our mask in someone else's training code."""

from collections.abc import Callable, Iterable
from typing import Any

from mechmask.data.corpus import protect_records
from mechmask.data.options import Protection, Reading
from mechmask.data.records import records_of
from mechmask.data.tables import table_of
from mechmask.terminal.progress import console
from mechmask.training.rows import collate, make_rows


def mask_dataset(
    dataset: Iterable[dict[str, Any]],
    tokenizer: Any,
    protect: str | Iterable[str] | Protection,
    *,
    reading: Reading | None = None,
    max_length: int = 1024,
) -> tuple[Any, Callable[..., Any]]:
    """A `datasets.Dataset` of `input_ids` and masked `labels`, and the collator to give a Trainer with it.

    Use that collator: transformers' `DataCollatorForLanguageModeling` makes labels anew, and so drops the mask.
    """
    import datasets

    if not isinstance(protect, Protection):
        protect = Protection(protect=[protect] if isinstance(protect, str) else list(protect))
    records = records_of(lambda shapes: table_of("the data set", dataset, shapes), tokenizer, reading or Reading())
    corpus = protect_records(records, tokenizer, protect)
    console.print(corpus.describe())
    rows, _ = make_rows(corpus.examples, tokenizer, "masked", min(max_length, tokenizer.model_max_length))
    return datasets.Dataset.from_list(rows), collate
