"""A token classifier's recall on Presidio's synthetic names: `python -m benchmarks.ner_recall FILE`."""

from pathlib import Path

import tyro

from mechmask.data.options import Protection, Reading
from mechmask.data.protection import find_spans
from mechmask.data.records import read_records
from mechmask.stats import rate


def main(data: Path, /, model: str = "dslim/bert-base-NER") -> None:
    records = read_records(data, None, Reading())
    truth, _ = find_spans(records, Protection(spans_column="spans", entity=["PERSON"]))
    named = [(record, names) for record, names in zip(records, truth, strict=True) if names]
    for types in (["PER"], []):
        found, _ = find_spans([record for record, _ in named], Protection(ner=model, entity=types))
        whole, partly = [], []
        for (record, names), spans in zip(named, found, strict=True):
            masked = [
                [any(a <= i < b for a, b in spans) for i in range(*name) if record.text[i].isalnum()] for name in names
            ]
            whole.append([all(letters) for letters in masked])
            partly.append([any(letters) for letters in masked])
        print(f"{types or 'every type'}: every letter masked {rate(whole)}; some letter {rate(partly)}")


if __name__ == "__main__":
    tyro.cli(main)
