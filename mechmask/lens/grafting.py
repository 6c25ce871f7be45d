"""Grafting: one model with some of another's weights."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from mechmask.errors import require
from mechmask.lens.convert import convert, kind_of
from mechmask.lens.export import require_unhooked
from mechmask.lens.forward import Model
from mechmask.lens.parts import chosen_names
from mechmask.lens.weights import Source, Weights, comparable
from mechmask.storage.loading import pick_device


def graft(model: Source, donor: Source, parts: str | Iterable[str], layers: int | Iterable[int] | None = None) -> Model:
    """A new model: `model`, with `donor`'s weights in `parts`. Both stay as they were, and share nothing with it.

    Args:
        model, donor: loaded models, folders or Hub names. Tokens that only `model` has keep their rows.
        parts: some of "embeddings" (of tokens and positions, and the unembedding), "attention", "mlp" and "norms".
        layers: take the blocks' parts only from these blocks. The final norm then stays `model`'s.
    """
    ours, theirs = comparable(model, donor)
    taken = set(chosen_names(ours.shapes, parts, layers, ours.config.num_hidden_layers))
    if hasattr(model, "hook_dict"):
        require_unhooked(model, "a graft")
    grafted = _assembled(ours, theirs, taken, like=model)
    grafted.cfg.model_name = f"{ours.name} with parts of {theirs.name}"
    return grafted


def as_donor(model: Model, donor: Source) -> Model:
    """`donor` in the very form of `model`, so that `borrowing` can lend its weights."""
    ours, theirs = comparable(model, donor)
    if hasattr(donor, "hook_dict") and _form(donor) == _form(model):
        return donor
    alike = _assembled(ours, theirs, set(ours.shapes), like=model)
    alike.cfg.model_name = theirs.name
    require(_form(alike) == _form(model), "only one of the two models ties its embeddings; use mm.graft")
    return alike


@contextmanager
def borrowing(
    model: Model,
    donor: Model,
    parts: Iterable[str],
    layers: int | Iterable[int] | None = None,
) -> Iterator[None]:
    """Inside this block, `model` computes as `graft` would, with no weight copied. `donor` comes from `as_donor`."""
    ours, theirs = _parameters(model), _parameters(donor)
    own = {name: ours[name].data for name in chosen_names(ours, parts, layers, model.cfg.n_layers)}
    try:
        for name in own:
            ours[name].data = theirs[name].data
        yield
    finally:
        for name, tensor in own.items():
            ours[name].data = tensor


def _assembled(ours: Weights, theirs: Weights, taken: set[str], like: Any) -> Model:
    """A model of the same kind as `like`, and on its device, if that is loaded."""
    is_loaded = hasattr(like, "hook_dict")
    device, dtype = (like.W_E.device, like.W_E.dtype) if is_loaded else (pick_device(), torch.float32)
    tensors = {}
    for name, shape in ours.shapes.items():
        is_replaced = name in taken and theirs.shapes[name] == shape
        tensors[name] = (theirs if is_replaced else ours).read(name).to(device, dtype, copy=True)
        if name in taken and not is_replaced:
            shared_rows = min(shape[0], theirs.shapes[name][0])
            tensors[name][:shared_rows] = theirs.read(name)[:shared_rows]
    return convert(ours.build(tensors), copy.deepcopy(ours.tokenizer), kind_of(like) if is_loaded else "auto")


def _parameters(model: Model) -> dict[str, Tensor]:
    return dict(torch.nn.Module.named_parameters(model))  # the Bridge's own method leaves out its split projections


def _form(model: Model) -> dict[str, tuple[torch.Size, torch.dtype, torch.device]]:
    return {name: (weight.shape, weight.dtype, weight.device) for name, weight in _parameters(model).items()}
