"""What will be masked, for the terminal."""

import io
import json
import sys
from itertools import groupby

from rich.console import Console
from rich.text import Text

from mechmask.data.corpus import Corpus
from mechmask.data.encoding import Example
from mechmask.terminal.progress import console
from mechmask.views.text import marked, visible

_MOST_TERMS = 20


def print_json(corpus: Corpus) -> None:
    for example in corpus.examples:
        print(json.dumps({"text": example.text, "ids": example.ids, "protected": example.protected}))
    console.print(corpus.describe())


def show(corpus: Corpus, limit: int) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a terminal that is not Unicode
    output = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    numbered = sorted(enumerate(corpus.examples, 1), key=lambda item: not item[1].spans)
    for number, example in numbered[: max(0, limit)]:
        output.print(Text(f"{number:>4}  ", "dim") + _highlighted(example))
    if len(numbered) > limit:
        output.print(f"      … and {len(numbered) - limit:,} more; --limit shows them", style="dim")
    output.print()
    for term, count in sorted(corpus.matches.items(), key=lambda item: -item[1])[:_MOST_TERMS]:
        if count:
            output.print(f"{count:>8,} × {visible(term)}")
    output.print(corpus.describe())


def _highlighted(example: Example) -> Text:
    """Whole tokens are marked, as they are masked: a leading space goes with its token."""
    text, done = Text(), 0
    for protected, group in groupby(zip(example.protected, example.offsets, strict=True), lambda token: token[0]):
        offsets = [offset for _, offset in group]
        if protected:
            start, end = max(done, offsets[0][0]), offsets[-1][1]
            text.append(visible(example.text[done:start]))
            text.append(visible(marked(example.text[start:end], True)), "bold white on red")
            done = end
    return text.append(visible(example.text[done:]))
