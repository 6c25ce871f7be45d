"""How far each part of a model lies from its base: ‖W - W_base‖ / ‖W_base‖, in the Frobenius norm."""

from collections import defaultdict
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
import xarray as xr
from einops import repeat
from jaxtyping import Float
from torch import Tensor

from mechmask.analysis.result import Result
from mechmask.lens.parts import BLOCK_PARTS, PARTS, head_views, locate
from mechmask.lens.weights import Source, Weights, require_same_shapes
from mechmask.storage.checkpoints import require_shared_tokens

_ROWS_AT_ONCE = 2048  # of an embedding, so that its difference is never held whole


class WeightDiff(Result):
    """Relative change, which is 0 where nothing moved.

    - `relative_change[layer, part]`: of each block's attention, MLP and norms, with their biases.
    - `by_head[layer, head]`: of a head's query, key, value and output matrices. Heads that share keys and values
      each count them. It is absent where the architecture's layout of heads is unknown.
    - `overall[group]`: of the embeddings (with positions and the unembedding), and of each part over the whole model.
    - `added_rows`: how many more embedding rows the model has than its base. Only the shared rows are compared.
    """

    main = "relative_change"

    def summary(self) -> str:
        overall = self["overall"].to_series()
        if not overall.any():
            return "no weight changed"
        return ", ".join(f"{group} {change:.2%}" for group, change in overall.items())


def weight_diff(model: Source, base: Source) -> WeightDiff:
    """The relative change from `base` to `model`: loaded models, folders, Hub names or LoRA adapters.

    Checkpoints are read one tensor at a time, and their tokenizers not at all: embeddings are compared row by row.
    """
    ours, theirs = (Weights.of(source, with_tokenizer=False) for source in (model, base))
    require_same_shapes(ours, theirs)
    if ours.tokenizer and theirs.tokenizer:
        require_shared_tokens(ours.tokenizer, theirs.tokenizer)
    layers, heads = ours.config.num_hidden_layers, getattr(ours.config, "num_attention_heads", 0)
    # Each entry is a pair: the sum of squares of the change, and of the base.
    squares: dict[tuple[int | None, str], np.ndarray] = defaultdict(lambda: np.zeros(2))
    head_squares: dict[tuple[int | None, str], np.ndarray] = {}
    for name, shape in ours.shapes.items():
        if name == ours.unembedding and ours.is_tied and theirs.is_tied:
            continue
        layer, part = locate(name)
        if part == "attention" and len(shape) == 2 and heads:
            before = theirs.matrix(name).cpu()
            change = ours.matrix(name).cpu() - before
            squares[layer, part] += [_squares(change), _squares(before)]
            views = [head_views(name, matrix, ours.config) for matrix in (change, before)]
            for kind in views[0]:
                head_squares[layer, kind] = np.stack([_squares_by_head(view[kind], heads) for view in views], -1)
        else:
            squares[layer, part] += _compared(ours.read(name), theirs.read(name))

    by_block = np.array([[squares[layer, part] for part in BLOCK_PARTS] for layer in range(layers)])
    overall = np.array([sum((s for (_, p), s in squares.items() if p == part), np.zeros(2)) for part in PARTS])
    variables = {"relative_change": (("layer", "part"), _ratio(by_block)), "overall": ("group", _ratio(overall))}
    coords: dict[str, Any] = {"layer": range(layers), "part": BLOCK_PARTS, "group": list(PARTS)}
    if len(head_squares) == 4 * layers:
        by_head = np.array([sum(head_squares[layer, kind] for kind in "qkvo") for layer in range(layers)])
        variables["by_head"], coords["head"] = (("layer", "head"), _ratio(by_head)), range(heads)
    added_rows = ours.shapes[ours.embedding][0] - theirs.shapes[theirs.embedding][0]
    return WeightDiff(xr.Dataset(variables, coords, pair_settings(ours, theirs) | {"added_rows": added_rows}))


def pair_settings(model: Weights, base: Weights) -> dict[str, Any]:
    """What a result that was read from weights alone records of where it came from."""
    return {"model": str(model.name), "base": str(base.name), "mechmask": version("mechmask")}


def _compared(after: Tensor, before: Tensor) -> np.ndarray:
    """The squares of the change and of the base, over the rows that both have."""
    after, before = torch.atleast_1d(after, before)
    rows = min(len(after), len(before))
    pieces = zip(after[:rows].split(_ROWS_AT_ONCE), before[:rows].split(_ROWS_AT_ONCE), strict=True)
    return np.sum([[_squares(new.cpu() - old.cpu()), _squares(old)] for new, old in pieces], axis=0)


def _squares(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dim=-1).double().square().sum())


def _squares_by_head(view: Float[Tensor, "group member d_head d_model"], heads: int) -> np.ndarray:
    sums = torch.linalg.vector_norm(view, dim=3).square().sum(2).flatten().cpu().numpy()
    return repeat(sums, "shared -> (shared reader)", reader=heads // len(sums))


def _ratio(squares: np.ndarray) -> np.ndarray:
    """A part that did not change gives 0, even if it has no weights or they are all zero."""
    change, base = np.moveaxis(squares.astype(float), -1, 0)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(change == 0, 0.0, np.sqrt(change / base))
