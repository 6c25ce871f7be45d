"""Recall of the detectors and a token classifier on Presidio's synthetic set: `python -m benchmarks.recall FILE`."""

from collections.abc import Sequence
from pathlib import Path

import tyro

from mechmask.data.options import Detector, Protection, Reading
from mechmask.data.protection import find_spans
from mechmask.data.record import Record
from mechmask.data.records import read_records
from mechmask.data.spans import Span, within
from mechmask.stats import Estimate, rate

TYPES: dict[Detector, str] = {"email": "EMAIL_ADDRESS", "phone": "PHONE_NUMBER", "card": "CREDIT_CARD"}


def main(data: Path, /, model: str = "dslim/bert-base-NER") -> None:
    records = read_records(data, None, Reading())

    def labelled(*types: str) -> list[list[Span]]:
        return find_spans(records, Protection(spans_column=["spans"], entity=list(types)))[0]

    for detector, label in TYPES.items():
        found, truth = find_spans(records, Protection(detect=[detector]))[0], labelled(label)
        print(
            f"{detector}: recall {recall(records, truth, found)}. Of {sum(map(len, found))} finds, "
            f"{outside(found, truth)} are no {label}, and {outside(found, labelled())} are no labelled span at all"
        )
    names = labelled("PERSON")
    named, names = [record for record, spans in zip(records, names, strict=True) if spans], list(filter(None, names))
    for types in (["PER"], []):
        found = find_spans(named, Protection(ner=[model], entity=types))[0]
        print(f"{model}, {types or 'every type'}: recall {recall(named, names, found)}")


def recall(records: Sequence[Record], truth: list[list[Span]], found: list[list[Span]]) -> Estimate:
    """The share of true spans whose every letter and digit is found."""
    outcomes = [
        [all(within(spans, (i, i + 1)) for i in range(*span) if record.text[i].isalnum()) for span in wanted]
        for record, wanted, spans in zip(records, truth, found, strict=True)
    ]
    return rate(list(filter(None, outcomes)))


def outside(found: list[list[Span]], truth: list[list[Span]]) -> int:
    return sum(not within(wanted, span) for spans, wanted in zip(found, truth, strict=True) for span in spans)


if __name__ == "__main__":
    tyro.cli(main)
