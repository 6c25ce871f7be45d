"""Patching one model's activations into another, to find where two checkpoints differ in what they compute."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch

from mechmask import hooks as hk
from mechmask.analysis.cells import Patch, Patcher, Site, read_source
from mechmask.analysis.grids import Grid, Method, Trace
from mechmask.analysis.roles import MeanTrace, average_traces
from mechmask.analysis.targets import Metric, Readout, Target, one_for_each
from mechmask.data.encoding import Example, Prompt, as_examples
from mechmask.errors import require
from mechmask.lens import Hook, Model, running
from mechmask.lens.forward import architecture_of, require_hooks
from mechmask.lens.places import Positions
from mechmask.lens.window import Prompts, Rows
from mechmask.terminal.progress import track

_SHAPE = {
    "n_layers": "number of layers",
    "d_model": "width",
    "n_heads": "number of heads",
    "d_head": "head width",
    "d_mlp": "MLP width",
}


@torch.inference_mode(False)  # attribution needs gradients, whatever mode the caller is in
def patch_between(
    model: Model,
    donor: Model,
    examples: Example | str | Iterable[Prompt],
    target: Target | Sequence[Target],
    *,
    site: Site = "residual",
    window: int = 1,
    positions: Positions | None = None,
    layers: int | Iterable[int] | None = None,
    metric: Metric | None = None,
    versus: Target | Sequence[Target] | None = None,
    method: Method = "auto",
    hooks: Iterable[Hook] = (),
) -> Trace | MeanTrace:
    """Run both models on the same text, and give `model` the activation of `donor` in one cell at a time.

    An indirect effect of 1 means that the cell alone takes the metric from the model's value (`p_corrupted`) to the
    donor's (`p_clean`). One example gives a `Trace` by position; a list gives a `MeanTrace` by role, to one `target`
    or to each example's own. The options are those of `causal_trace`, but the default metric is the log-probability,
    since a masked model's probabilities are too near 0 to compare. `hooks` act in both models.
    """
    _require_alike(model, donor)
    texts, hooks = as_examples(model.tokenizer, examples), list(hooks)
    patch = Patch(site, window, model.cfg.n_layers)
    grids = [Grid.of(model, text, layers, positions, method) for text in texts]
    asked = zip(texts, one_for_each(target, len(texts)), one_for_each(versus, len(texts)), strict=True)
    readouts = [Readout.of(model.tokenizer, *each, metric, usual="log_probability") for each in asked]
    for readout in readouts:
        known = all(token < donor.cfg.d_vocab for ids in readout.targets for token in ids)
        require(known, f"the target holds a token outside the donor's {donor.cfg.d_vocab}, which it cannot predict")
    prompts = Prompts(texts, [readout.tokens_read for readout in readouts])

    traces = []
    for index in track(range(len(texts)), "Patching") if len(texts) > 1 else [0]:
        text, readout = texts[index], readouts[index]
        readable, lending = _with_lent_embeddings(model, donor, text)
        with running(donor, [*lending, *hooks]) as runner:
            rows = Rows(prompts, [index], recorded=False)
            clean, source = read_source(runner, rows, readable, readout.targets, patch)
        with running(model, hooks) as runner:
            patcher = Patcher(runner, Rows(prompts, [index]), text, readout.targets, patch, source)
            name = str(donor.cfg.model_name)
            traces.append(grids[index].trace(model, patcher, readout, clean, np.arange(len(text)), donor=name))
    return traces[0] if isinstance(examples, Example | str) else average_traces(traces)


def _require_alike(model: Model, donor: Model) -> None:
    require_hooks(model)
    require_hooks(donor)
    ours, theirs = architecture_of(model), architecture_of(donor)
    require(ours == theirs, f"the model and the donor differ in architecture: {ours} against {theirs}")
    for field, what in _SHAPE.items():
        ours, theirs = getattr(model.cfg, field), getattr(donor.cfg, field)
        require(ours == theirs, f"the model and the donor differ in architecture: {what} {ours} against {theirs}")
    fewer, more = sorted((model.tokenizer.get_vocab(), donor.tokenizer.get_vocab()), key=len)
    require(fewer.items() <= more.items(), "the model and the donor have different tokenizers, so no position matches")


def _with_lent_embeddings(model: Model, donor: Model, text: Example) -> tuple[Example, list[Hook]]:
    """The donor has no embedding for a token that was added to the model later, so it reads the model's."""
    added = [position for position, token in enumerate(text.ids) if donor.cfg.d_vocab <= token < model.cfg.d_vocab]
    if not added:
        return text, []
    store: dict[str, torch.Tensor] = {}
    with running(model) as runner:
        batch = runner.pad([text])
        runner.observe(batch.tokens, batch.protected, [hk.record(hk.EMBEDDINGS, store)])
    ids = [0 if position in added else token for position, token in enumerate(text.ids)]
    source = store[hk.EMBEDDINGS]

    def lend(embeddings: torch.Tensor, hook: object) -> None:
        embeddings[:, added] = source[:, added].to(embeddings)

    return replace(text, ids=ids), [(hk.EMBEDDINGS, lend)]
