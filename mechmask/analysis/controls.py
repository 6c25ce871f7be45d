"""A control for an intervention on the protected tokens: the same intervention on as many others."""

import random
from collections.abc import Iterable
from dataclasses import replace

from mechmask.data.encoding import Example
from mechmask.data.spans import merge
from mechmask.errors import require


def protect_others(example: Example, *, among: Iterable[int] | None = None, seed: int = 0) -> Example:
    """The same tokens, with as many others protected instead, so that a hook on "protected" acts on those.

    They are drawn from the positions `among`. The default leaves out the first, on which idle heads rest, and the
    last, which is predicted from.
    """
    positions = range(1, len(example) - 1) if among is None else among
    others = [position for position in dict.fromkeys(positions) if not example.protected[position]]
    count = len(example.protected_positions)
    require(count, "the example has no protected token to match")
    require(count <= len(others), f"a control needs {count} unprotected tokens, and the text offers {len(others)}")
    chosen = set(random.Random(f"control {seed} {example.ids}").sample(others, count))
    protected = [position in chosen for position in range(len(example))]
    return replace(
        example, protected=protected, spans=merge(example.offsets[position] for position in chosen), occurrences=[]
    )
