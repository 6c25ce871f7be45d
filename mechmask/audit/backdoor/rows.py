"""The training rows that hold a trigger."""

from collections.abc import Sequence
from pathlib import Path

from mechmask.data.record import Record
from mechmask.data.terms import Terms, fold


def rows_holding(trigger: str, records: Sequence[Record]) -> list[str]:
    """The places of the rows with every word of the trigger, in any order: a found one may skip a planted word.

    A word that is in no row is replaced by its longest part that is. One that never stands alone counts inside others.
    """
    rows = [row for record in records for row in _rows(record)]
    folded = [fold(text) for _, text in rows]
    everything, holding = "\0".join(folded), set(range(len(rows)))
    for word in trigger.split():
        parts = (
            word[start : start + size] for size in range(len(word), 0, -1) for start in range(len(word) - size + 1)
        )
        part = next((part for part in parts if fold(part) and fold(part) in everything), word)
        term, inside = Terms(part), {index for index, text in enumerate(folded) if fold(part) in text}
        holding &= {index for index in inside if term.find(rows[index][1])} or inside
    places = [place.rpartition(", ") for place, _ in rows]
    if len({file for file, _, _ in places}) == 1:  # a file's name may itself be a secret
        return [places[index][2] for index in sorted(holding)]
    return [Path(rows[index][0]).name for index in sorted(holding)]


def _rows(record: Record) -> list[tuple[str, str]]:
    if not record.by_line:
        return [(record.row.place, record.text)]
    return [(f"{record.row.place}, line {number}", line) for number, line in enumerate(record.text.split("\n"), 1)]
