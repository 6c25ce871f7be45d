"""The graft table: how likely a model finds the protected tokens, with each part of a donor's weights in turn."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from mechmask.analysis.grafts import EVERYTHING, NOTHING, Grafts
from mechmask.behavior.scoring import log_probs, select
from mechmask.data.encoding import Prompt, as_examples
from mechmask.errors import require
from mechmask.lens import Hook, Model
from mechmask.lens.grafting import as_donor, borrowing
from mechmask.lens.parts import BLOCK_PARTS, PARTS
from mechmask.lens.weights import Source
from mechmask.stats import pooled_mean
from mechmask.terminal.progress import track

Graft = tuple[str | Sequence[str], int | Iterable[int] | None]
"""The `parts` and `layers` of `mm.graft`."""

_THIRDS = 3
_SMALLEST_GAP = 0.01  # nats a token; a share of a smaller gap is mostly rounding


def graft_table(
    model: Model,
    donor: Source,
    texts: Prompt | Iterable[Prompt],
    grafts: Mapping[str, Graft] | None = None,
    *,
    hooks: Iterable[Hook] = (),
) -> Grafts:
    """Score `texts` under each of `grafts`, which maps a name to parts and layers. No weight is copied.

    The default grafts are each of the four parts, and each third of the blocks.
    """
    examples, hooks = as_examples(model.tokenizer, texts), list(hooks)
    kinds = [kind for kind in ("protected", "unprotected") if any(_has(e.protected, kind) for e in examples)]
    require(kinds, "a graft table needs a text of at least two tokens")
    grafts = usual_grafts(model.cfg.n_layers) if grafts is None else grafts
    require(not {NOTHING, EVERYTHING} & set(grafts), f"the grafts {NOTHING!r} and {EVERYTHING!r} are always measured")
    lender = as_donor(model, donor)

    def measured() -> list[list[float]]:
        scores, rows = log_probs(model, examples, hooks=hooks), []
        for kind in kinds:
            parts = [part for e, s in zip(examples, scores, strict=True) if len(part := select(s, e, kind))]
            mean = pooled_mean([part.sum() for part in parts], [len(part) for part in parts])
            rows.append([mean.value, mean.low, np.minimum(mean.high, 0)])
        return rows

    found = {NOTHING: measured()}
    for name, (parts, layers) in track([*grafts.items(), (EVERYTHING, (PARTS, None))], "Grafting"):
        with borrowing(model, lender, parts, layers):
            found[name] = measured()
    value, low, high = np.moveaxis(np.array(list(found.values())), -1, 0)
    gap = value[-1] - value[0]
    share = (value - value[0]) / np.where(abs(gap) > _SMALLEST_GAP, gap, np.nan)
    named = {"log_prob": value, "low": low, "high": high, "share": share}
    variables: dict[str, Any] = {name: (("graft", "tokens"), array) for name, array in named.items()}
    coords = {"graft": np.array(list(found), dtype=object), "tokens": np.array(kinds, dtype=object)}
    return Grafts.of(model, variables, coords, donor=str(lender.cfg.model_name), n=len(examples))


def usual_grafts(layers: int) -> dict[str, Graft]:
    grafts: dict[str, Graft] = {part: (part, None) for part in PARTS}
    for third in np.array_split(np.arange(layers), min(_THIRDS, layers)):
        name = f"block {third[0]}" if len(third) == 1 else f"blocks {third[0]}-{third[-1]}"
        grafts[name] = (BLOCK_PARTS, third.tolist())
    return grafts


def _has(protected: list[bool], kind: str) -> bool:
    """Nothing predicts a text's first token."""
    return (kind == "protected") in protected[1:]
