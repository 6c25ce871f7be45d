"""The user's regular expressions, run within a limit on time."""

import time
from collections.abc import Iterator

import regex

from mechmask.data.spans import Span
from mechmask.errors import InputError, require

SPARE_SECONDS = 1.0
"""How far a pattern may fall behind the pace below before it is refused."""
SECONDS_PER_CHARACTER = 1e-4
"""An ordinary pattern is a thousand times as fast."""
MOST_REPEATS = 100_000
"""`regex` writes out the required repeats of x{n} when it compiles, and nested ones multiply."""

_PIECE = regex.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*+\]|\{(?P<count>\d+)(?:,\d*)?\}|.", regex.S)


class Pattern:
    """Errors give the pattern's number, since its text may hold a protected term."""

    def __init__(self, pattern: str, number: int) -> None:
        self.text, self._name, self._spare = pattern, f"pattern {number}", SPARE_SECONDS
        require(_written_out(pattern) <= MOST_REPEATS, f"{self._name} repeats past the limit of {MOST_REPEATS:,}")
        try:
            self._compiled = regex.compile(pattern)
        except (regex.error, RecursionError, OverflowError, ValueError) as error:
            raise InputError(f"{self._name} is broken: {error}") from error

    def spans(self, text: str) -> Iterator[Span]:
        allowed, started = self._spare + SECONDS_PER_CHARACTER * len(text), time.process_time()
        matches = self._compiled.finditer(text, timeout=min(allowed, _most_seconds(text)))
        try:
            found = [match.span() for match in matches if match.group().strip()]
        except (TimeoutError, MemoryError) as error:
            advice = "it backtracks; rewrite any repeat inside a repeat, such as (a|aa)+"
            raise InputError(f"{self._name} takes too long on {len(text):,} characters: {advice}") from error
        self._spare = min(SPARE_SECONDS, max(0.0, allowed - (time.process_time() - started)))
        yield from found


def _most_seconds(text: str) -> float:
    """A long text is held to a tighter pace, so that its refusal still comes soon."""
    return 3 * SPARE_SECONDS + len(text) * SECONDS_PER_CHARACTER / 100


def _written_out(pattern: str) -> float:
    """About how many elements the pattern has once its required repeats are written out."""
    groups, last = [0.0], 0.0
    for piece in _PIECE.finditer(pattern):
        if piece["count"]:
            groups[-1] += last * max(0, float(piece["count"]) - 1)
        elif piece.group() == "(":
            groups.append(0)
        else:
            last = groups.pop() if piece.group() == ")" and len(groups) > 1 else 1
            groups[-1] += last
    return sum(groups) - len(pattern)
