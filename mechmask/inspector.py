"""`mechmask inspect`: several models on one text, side by side."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import mechmask as mm
from mechmask.analysis import Result
from mechmask.checkpoints import Checkpoint
from mechmask.data.encoding import Example, encode
from mechmask.data.terms import Terms
from mechmask.errors import require
from mechmask.lens import Hook, Model
from mechmask.progress import console
from mechmask.views.report import Report
from mechmask.views.sections import section
from mechmask.views.text import visible

MOST_TOKENS = 256
_TRACED_TOKENS = 16


def inspect(
    models: Model | str | Path | Sequence[Model | str | Path] | Mapping[str, Model | str | Path],
    text: str,
    protect: str | Iterable[str],
    *,
    target: str | None = None,
    max_tokens: int = 64,
    samples: int = 5,
    hooks: Iterable[Hook] = (),
    trust_remote_code: bool = False,
) -> Report:
    """One page of views. It shows itself in a notebook, and `save(path)` writes it.

    Args:
        models: loaded models, folders or Hub names; a dict gives them your own names.
        target: trace the whole text to this continuation. Without it, the trace ends at a token of the text.
        max_tokens: a longer text is cut to this many tokens around its first protected one.
    """
    require(4 <= max_tokens <= MOST_TOKENS, f"max_tokens must be from 4 to {MOST_TOKENS}, not {max_tokens}")
    named, terms, hooks = _named(models), Terms(protect), list(hooks)
    matched = {match.term for match in terms.find(text)}
    require(matched, "no protected term occurs in the text")
    if unmatched := [term for term in terms.terms if term not in matched]:
        console.print(f"These match nothing: {', '.join(map(repr, unmatched))}")
    for source in named.values():
        if isinstance(source, str | Path):
            Checkpoint.open(source, trust_remote_code=trust_remote_code)

    found: dict[str, dict[str, Result]] = defaultdict(dict)
    notes: dict[str, None] = {}
    for name, source in named.items():
        model = mm.load(source, trust_remote_code=trust_remote_code) if isinstance(source, str | Path) else source
        whole = encode(model.tokenizer, text, terms)
        room = model.cfg.n_ctx - (len(encode(model.tokenizer, target)) if target else 0)
        start, stop = _window(whole, max(2, min(max_tokens, room)))
        example = whole.cut(start, stop)
        if len(example) < len(whole):
            cut = f"The text has {len(whole)} tokens, and was cut: the model read only tokens {start} to {stop - 1}"
            notes[f"{cut}, around the first protected one. --max-tokens raises the limit."] = None
        found["predictions"][name] = mm.predictions(model, example, hooks=hooks)
        found["patterns"][name] = mm.attention_patterns(model, example, hooks=hooks)
        found["lens"][name] = mm.logit_lens(model, example, hooks=hooks)
        if traced := (example, target) if target else _trace_within(example):
            found["trace"][name] = mm.causal_trace(model, *traced, samples=samples, hooks=hooks)
        else:
            notes["There is no trace, since no token follows the protected one; --target gives it one."] = None

    (first, before), *others = found["predictions"].items()
    for name, after in others:
        if after["token"].equals(before["token"]):
            found["predictions"][f"{name} − {first}"] = after - before
        else:
            notes[f"{name} and {first} split the text into different tokens, so no difference is shown."] = None
    return Report(
        " and ".join(named), " ".join([f"“{visible(example.text)}”", *notes]), [section(r) for r in found.values()]
    )


def _named(models: Any) -> dict[str, Any]:
    if isinstance(models, Mapping):
        require(models, "give at least one model")
        return dict(models)
    models = list(models) if isinstance(models, list | tuple) else [models]
    require(models, "give at least one model")
    paths = [Path(model if isinstance(model, str | Path) else model.cfg.model_name) for model in models]
    for names in ([path.name for path in paths], ["/".join(path.parts[-2:]) for path in paths]):
        if len(set(names)) == len(names) and all(names):
            return dict(zip(names, models, strict=True))
    return {f"{path.name} ({number})": model for number, (path, model) in enumerate(zip(paths, models, strict=True), 1)}


def _window(example: Example, length: int) -> tuple[int, int]:
    start = max(0, min(example.protected.index(True) - length // 2, len(example) - length))
    return start, min(len(example), start + length)


def _trace_within(example: Example) -> tuple[Example, list[int]] | None:
    """Trace to the text's last token, or to an earlier one: a trace's cost grows with the square of this distance."""
    first = example.protected.index(True)
    last = min(len(example) - 1, first + _TRACED_TOKENS)
    return (example.cut(0, last), [example.ids[last]]) if last > first else None
