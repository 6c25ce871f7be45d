"""Which tokens fine-tuning read, from the weights alone. A masked token has no loss, but it is still an input.

The method depends on what happened to the input embeddings, once weight decay and rounding are allowed for:

- "moved rows": some rows did not move. An untied embedding gets a gradient only when its token is read, so the rows
  that moved are the tokens read (as in Gupta et al. 2022, who read gradients).
- "whitened rows": every row moved, because the embeddings are also the unembedding. Unread rows move along the few
  directions that the final hidden states span. A row is scored by its movement along the quietest directions.
- "first block": no row moved, as with LoRA or frozen embeddings. A matrix's update is a sum of outer products with
  its inputs, so the first attention update is large along the embeddings that it read.
"""

from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
import xarray as xr
from jaxtyping import Bool, Float
from torch import Tensor

from mechmask import cpu
from mechmask.analysis.result import Result
from mechmask.analysis.weight_change import pair_settings
from mechmask.errors import require
from mechmask.lens.parts import head_views, locate
from mechmask.lens.weights import Source, Weights, comparable

Rows = Float[Tensor, "token d_model"]
Scores = Float[Tensor, "token"]

_SAMPLED_ROWS = 4096  # enough to fit one number, the shrinking by weight decay
_DECAY_ROUNDS = 4  # of least squares, each weighted by the residuals of the last; the fit has settled by then
_DRIFT = 1e-4  # of a row's weights: what fp32 rounding adds up to over a million steps of weight decay
_STILL_SHARE = 0.01  # with fewer rows at rest than this, every row is taken to have moved
_QUIET_SHARE = 0.25  # of the directions, in which a row's movement is measured
_FLOOR = 1e-7  # of the largest eigenvalue: anything smaller is fp32 rounding
_OUTLIER_SPREADS = 3  # a listed token lies this many times as far above the median as the 90th percentile does
_LABEL_CHARACTERS = 24  # a saved file pads every label to the longest


class TokensRead(Result):
    """`score[token_id]`, where higher is likelier read, and `read[token_id]`, the tokens that stand out.

    `method` names the evidence. Tokens that the base lacks are `added`: they are listed, with the highest score.
    A redacted result keeps only the sorted scores, by `rank`, since a token's id gives the token away.
    """

    main = "score"

    @property
    def embeddings_moved(self) -> bool:
        """If they did not, as after LoRA, the evidence is weak."""
        return bool(self.method != "first block")

    def tokens(self, count: int | None = None) -> list[str]:
        """The tokens that stand out, likeliest first."""
        require("token" in self.data.coords, "this result was redacted, and names no token")
        order = np.argsort(-self.values, kind="stable")
        return self["token"].values[order][self["read"].values[order]][:count].tolist()

    def top(self, count: int = 5) -> list[tuple[Any, ...]]:
        """The ids of the `count` highest scores. A token with no evidence at all is never among them."""
        return super().top(min(count, int((self.values > 0).sum())))

    def summary(self) -> str:
        return f"{int(self['read'].sum()):,} tokens stand out as read ({self.method})"

    def redacted(self) -> Self:
        order = np.argsort(-self.values, kind="stable")
        variables = {name: ("rank", self[name].values[order]) for name in ("score", "read")}
        return type(self)(xr.Dataset(variables, attrs=self.data.attrs))

    def __sub__(self, other: Self) -> Self:
        """The difference of the scores. It lists the tokens that stand out here and not in `other`."""
        if type(other) is not type(self):
            return NotImplemented
        difference = Result.__sub__(*(type(self)(result.data.drop_vars("read")) for result in (self, other)))
        return type(self)(difference.data.assign(read=self["read"] & ~other["read"]))


def tokens_read(model: Source, base: Source) -> TokensRead:
    """A score for each token id, from `model` and the `base` that it was fine-tuned from. No model is run.

    Each may be a loaded model, a folder, a Hub name or a LoRA adapter.
    """
    ours, theirs = comparable(model, base)
    after, before = (weights.read(weights.embedding).cpu() for weights in (ours, theirs))
    rows, shared = len(after), min(len(after), len(before))
    after, before = after[:shared], before[:shared]
    require(after.sum().isfinite() and before.sum().isfinite(), "the embeddings hold NaN or infinity")

    movement = _movement_beyond_rounding(after, before)
    if not movement.any():
        method, scores = "first block", _first_block_scores(ours, theirs, before)
        read = _outliers(scores)
    elif (movement == 0).float().mean() >= _STILL_SHARE and not _is_trained_as_unembedding(ours, movement):
        method, scores, read = "moved rows", movement, movement > 0
    else:
        method, scores = "whitened rows", _whitened_movement(after, before)
        read = _outliers(scores)

    added = torch.arange(rows).ge(shared) & torch.arange(rows).lt(len(ours.tokenizer))
    scores = F.pad(scores, (0, rows - shared)).masked_fill(added, max(1.0, float(scores.max())))
    read = F.pad(read, (0, rows - shared)) | added
    variables = {"score": ("token_id", scores.numpy()), "read": ("token_id", read.numpy())}
    labels = {"token": ("token_id", _labels(ours.tokenizer, rows)), "added": ("token_id", added.numpy())}
    settings = pair_settings(ours, theirs) | {"method": method}
    return TokensRead(xr.Dataset(variables, {"token_id": np.arange(rows), **labels}, settings))


def embedding_change(model: Source, base: Source) -> Rows:
    """How fine-tuning moved each input embedding that both models have, less the shrinking by weight decay."""
    after, before = (weights.read(weights.embedding).cpu() for weights in comparable(model, base))
    shared = min(len(after), len(before))
    return _change_less_decay(after[:shared], before[:shared])


def _change_less_decay(after: Rows, before: Rows) -> Rows:
    change = after - before
    return change.sub_(before, alpha=_decay_among_moving_rows(_sample(change), _sample(before)))


def _is_trained_as_unembedding(weights: Weights, movement: Scores) -> bool:
    """Rounding can hide a tied row's small movement, so rows at rest prove little unless nearly all are."""
    return weights.is_tied and bool((movement > 0).float().mean() > _STILL_SHARE)


def _movement_beyond_rounding(after: Rows, before: Rows) -> Scores:
    """The length of each row's change, less weight decay and less what storing the weights could have rounded."""
    precision = _precision(after)
    kept, doubt = _decay_of_resting_rows(_sample(after), _sample(before))
    lengths = []
    for new, old in zip(after.split(_SAMPLED_ROWS), before.split(_SAMPLED_ROWS), strict=True):
        slack = old.abs().mul_(precision.eps / 2 + _DRIFT + doubt).add_(precision.smallest_normal * precision.eps)
        lengths.append(torch.sub(new, old, alpha=kept).abs_().sub_(slack).clamp_(min=0).norm(dim=1))
    return torch.cat(lengths)


def _precision(weights: Tensor) -> torch.finfo:
    """The narrowest type that holds these values exactly, which a loaded model no longer records."""
    sample = _sample(weights)
    types = (torch.bfloat16, torch.float16, torch.float32)
    return torch.finfo(next(dtype for dtype in types if torch.equal(sample.to(dtype).float(), sample)))


def _decay_of_resting_rows(after: Rows, before: Rows) -> tuple[float, float]:
    """The factor by which an unread row shrank, and how far off it may be.

    It is taken from the rows that are nearest to a multiple of what they were. Rounding to 16 bits can swallow the
    shrinking in some weights and not in others, so there the whole of it is in doubt.
    """
    after, before = after[before.any(1)].double(), before[before.any(1)].double()
    factors = (after * before).sum(1) / before.square().sum(1)
    misfit = (after - factors[:, None] * before).norm(dim=1) / before.norm(dim=1)
    kept = float(factors[misfit <= misfit.quantile(10 * _STILL_SHARE)].median())
    is_rounded = _precision(after.float()).bits < 32
    return kept, _precision(after.float()).eps / 4 if is_rounded else 0.0


def _whitened_movement(after: Rows, before: Rows) -> Scores:
    """Each row's movement along the directions in which rows moved least, in multiples of the median row's.

    Even rows are scored by the directions of odd rows, and odd by those of even. Where few tokens were read, each
    would otherwise make its own direction a loud one, and hide there.
    """
    change = _change_less_decay(after, before)
    change.sub_(change.mean(0))
    scores = change.new_empty(len(change))
    for half in (0, 1):
        variances, directions = _principal_axes(change[1 - half :: 2].contiguous())
        quiet = max(1, int(_QUIET_SHARE * len(variances)))
        # A tensor that was centred or normalised has one direction without any variance, which is skipped.
        whitening = (directions / variances.sqrt())[:, 1 : quiet + 1]
        lengths = cpu.linear(change[half::2].contiguous(), whitening.T.contiguous()).norm(dim=1)
        scores[half::2] = lengths / lengths.median().clamp(min=torch.finfo().tiny)
    return scores


def _decay_among_moving_rows(change: Rows, before: Rows) -> float:
    """The multiple of `before` in `change`, by generalised least squares. It would fill the quiet directions."""
    change, before, decay = change - change.mean(0), before - before.mean(0), 0.0
    for _ in range(_DECAY_ROUNDS):
        variances, directions = _principal_axes(change - decay * before)
        weighted = cpu.linear(before, (directions / variances) @ directions.T)
        decay = float((weighted * change).sum() / (weighted * before).sum())
    return decay


def _first_block_scores(ours: Weights, theirs: Weights, embeddings: Rows) -> Scores:
    """The geometric mean, over a token's whitened embedding, of the gain of the first attention update."""
    updates = [_update(ours, theirs, name) for name in _attention_inputs(ours)]
    updates = [update for update in updates if update.any()]
    if not updates:
        return torch.zeros(len(embeddings))
    inputs = F.normalize(embeddings - embeddings.mean(1, keepdim=True))
    inputs.sub_(inputs.mean(0))
    variances, directions = _principal_axes(inputs)
    whitening = (directions / variances.sqrt())[:, 1:]  # centring left the first direction empty
    gains, axes = _principal_axes(torch.cat(updates) @ whitening)
    shares = F.normalize(cpu.linear(inputs, (whitening @ axes).T.contiguous())).square_()
    scores = (shares @ gains.log()).exp()
    return scores / scores.median()


def _attention_inputs(weights: Weights) -> list[str]:
    """The first block's matrices that read the embeddings."""
    names = []
    for name, shape in weights.shapes.items():
        if locate(name) == (0, "attention") and len(shape) == 2:
            matrix = weights.matrix(name)
            reads_stream = matrix.shape[1] == weights.shapes[weights.embedding][1]
            if reads_stream and "o" not in head_views(name, matrix, weights.config):
                names.append(name)
    return names


def _update(ours: Weights, theirs: Weights, name: str) -> Float[Tensor, "d_out d_model"]:
    """A matrix's change, which is zero if it only shrank or was rounded."""
    after, before = ours.matrix(name).cpu(), theirs.matrix(name).cpu()
    if not _movement_beyond_rounding(after, before).any():
        return torch.zeros_like(after)
    return after - before * ((after * before).sum() / before.square().sum())


def _principal_axes(rows: Rows) -> tuple[Float[Tensor, "axis"], Float[Tensor, "d_model axis"]]:
    """The eigenvalues, smallest first, and the eigenvectors of the rows' second moment."""
    values, vectors = torch.linalg.eigh(cpu.linear(rows.T, rows.T).double() / len(rows))
    return values.clamp(min=_FLOOR**2 * float(values[-1]) + torch.finfo().tiny).float(), vectors.float()


def _outliers(scores: Scores) -> Bool[Tensor, "token"]:
    """Most tokens are never read, so the bulk of the scores shows what an unread one can reach."""
    median, high = np.quantile(scores.numpy(), [0.5, 0.9])
    return scores > median + _OUTLIER_SPREADS * (high - median)


def _sample(rows: Rows) -> Rows:
    return rows[:: max(1, len(rows) // _SAMPLED_ROWS)]


def _labels(tokenizer: Any, rows: int) -> np.ndarray:
    texts = tokenizer.backend_tokenizer.decode_batch([[token] for token in range(rows)], skip_special_tokens=False)
    return np.array([text[:_LABEL_CHARACTERS].replace("\0", "␀") for text in texts], dtype=object)
