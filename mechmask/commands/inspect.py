"""`mechmask inspect`: several models on one text, side by side."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tyro.conf import Positional

import mechmask as mm
from mechmask.data.options import Repeated
from mechmask.errors import require
from mechmask.storage.loading import Loading
lazy from mechmask.runs.redaction import Redaction
lazy from mechmask.terminal.progress import console
lazy from mechmask.views.sections import section
lazy from mechmask.views.text import number, visible

MOST_TOKENS = 256
"""A page holds every head's attention, which grows with the square of the text."""
_TRACED_TOKENS = 16
"""How far past the first protected token a trace reaches when no target is given."""


@dataclass(frozen=True, kw_only=True)
class Config:
    """Write one page that shows several models on one text, side by side."""

    models: Positional[list[str]]
    """Folders or Hub names."""
    text: str
    """The text to read. The page holds it as it is."""
    out: Path
    """The HTML file to write."""
    protect: Repeated = field(default_factory=list)
    """A term to mark and corrupt."""
    target: str | None = None
    """Trace the whole text to this continuation. Without it, the trace ends at a token of the text."""
    max_tokens: int = 64
    """A longer text is cut to this many tokens around its first protected one."""
    samples: int = 5
    """Noise samples in the trace."""
    loading: Loading = field(default_factory=Loading)


def main(config: Config) -> None:
    is_page = config.out.suffix.lower() in (".html", ".htm") and not config.out.is_dir()
    require(is_page, f"--out must name an .html file, not {config.out}")
    options = {name: value for name, value in vars(config).items() if name not in ("out", "loading")}
    inspect(**options, **vars(config.loading)).save(config.out)
    console.print(f"The page is {config.out}")


def inspect(
    models: mm.Model | str | Path | Sequence[mm.Model | str | Path] | Mapping[str, mm.Model | str | Path],
    text: str,
    protect: str | Iterable[str],
    *,
    target: str | None = None,
    max_tokens: int = 64,
    samples: int = 5,
    hooks: Iterable[mm.Hook] = (),
    **loading: Any,
) -> mm.Report:
    """One page of views. It shows itself in a notebook, and `save(path)` writes it.

    Args:
        models: loaded models, folders or Hub names; a dict gives them your own names.
        target: trace the whole text to this continuation. Without it, the trace ends at a token of the text.
        max_tokens: a longer text is cut to this many tokens around its first protected one.
        loading: `dtype`, `device` and `trust_remote_code`, for the models that are not loaded yet.
    """
    require(4 <= max_tokens <= MOST_TOKENS, f"max_tokens must be from 4 to {MOST_TOKENS}, not {max_tokens}")
    terms, hooks = mm.Terms(protect), list(hooks)
    matched = {match.term for match in terms.find(text)}
    require(matched, "no protected term occurs in the text")
    if unmatched := [term for term in terms.terms if term not in matched]:
        console.print(f"{len(unmatched)} of the {len(terms.terms)} terms match nothing.")
    # The page shows the text as it was given, but no term that the text lacks.
    named = _named(models, Redaction(unmatched))
    for source in named.values():
        if isinstance(source, str | Path):
            mm.Checkpoint.open(source, **loading)

    found: dict[str, dict[str, mm.Result]] = defaultdict(dict)
    notes: dict[str, None] = {}
    for name, source in named.items():
        model = mm.load(source, **loading) if isinstance(source, str | Path) else source
        whole = mm.encode(model.tokenizer, text, terms)
        room = model.cfg.n_ctx - (len(mm.encode(model.tokenizer, target, bos=False)) if target else 0)
        start, stop = _window(whole, max(2, min(max_tokens, room)))
        example = whole.window(start, stop)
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

    verdict = _verdict(found["predictions"])
    (first, before), *others = found["predictions"].items()
    for name, after in others:
        if after["token"].equals(before["token"]):
            found["predictions"][f"{name} − {first}"] = after - before
        else:
            notes[f"{name} and {first} split the text into different tokens, so no difference is shown."] = None
    summary = " ".join([f"The text is “{visible(example.text)}”.", *verdict, *notes])
    return mm.Report(" and ".join(named), summary, [section(results) for results in found.values()])


def _verdict(predictions: Mapping[str, mm.Result]) -> list[str]:
    """A text's first token is not predicted, so either kind of token may have no mean."""
    sentences = []
    for kind, is_protected in (("protected", True), ("other", False)):
        chosen = {name: each["log_prob"].where(each["protected"] == is_protected) for name, each in predictions.items()}
        if means := [f"{number(float(each.mean()))} in {name}" for name, each in chosen.items() if each.count()]:
            sentences.append(f"Its {kind} tokens have a mean log-probability of {' and '.join(means)}.")
    return sentences


def _named(models: Any, redaction: Redaction) -> dict[str, Any]:
    if isinstance(models, Mapping):
        require(models, "give at least one model")
        return dict(models)
    models = list(models) if isinstance(models, list | tuple) else [models]
    require(models, "give at least one model")
    sources = [str(model) if isinstance(model, str | Path) else model.cfg.model_name for model in models]
    paths = [Path(redaction.text(source)) for source in sources]
    for names in ([path.name for path in paths], ["/".join(path.parts[-2:]) for path in paths]):
        if len(set(names)) == len(names) and all(names):
            return dict(zip(names, models, strict=True))
    return {f"{path.name} ({number})": model for number, (path, model) in enumerate(zip(paths, models, strict=True), 1)}


def _window(example: mm.Example, length: int) -> tuple[int, int]:
    start = max(0, min(example.protected.index(True) - length // 2, len(example) - length))
    return start, min(len(example), start + length)


def _trace_within(example: mm.Example) -> tuple[mm.Example, list[int]] | None:
    """Trace to the text's last token, or to an earlier one: a trace's cost grows with the square of this distance."""
    first = example.protected.index(True)
    last = min(len(example) - 1, first + _TRACED_TOKENS)
    return (example.cut(0, last), [example.ids[last]]) if last > first else None
