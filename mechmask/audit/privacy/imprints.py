"""What a record left in the embeddings of its term's tokens.

A masked token has no loss of its own, but the tokens after it do, and their gradient moves its embedding. A rare token
is read in few records, so its row's change still points along the gradient that its own record gives at its place.
"""

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from mechmask.analysis.read_tokens import TokensRead, embedding_change
from mechmask.lens import Model

_BEYOND_LISTED = 3  # times as many tokens as are listed: a token that many records read often falls short of the list
_MOST_ROWS = 8192  # enough to estimate their covariance


class Imprints:
    """Changes and gradients are compared after whitening, since all of them share a few loud directions."""

    def __init__(self, model: Model, base: Model, read: TokensRead) -> None:
        self._change = embedding_change(model, base)
        scores = torch.from_numpy(read.values[: len(model.tokenizer)].copy())
        count = min(_BEYOND_LISTED * int(read["read"].sum()), int((scores > 0).sum()))
        self.vocabulary: Int[Tensor, "token"] = scores.topk(count).indices
        """The tokens that were likeliest read."""

        rows = F.normalize(self._change[self.vocabulary[:_MOST_ROWS]])
        self._mean = rows.mean(0)
        variances, directions = torch.linalg.eigh(torch.cov(rows.T, correction=0).double())
        # Few rows leave most directions unseen, so none counts as quieter than the average one.
        self._whitening = (directions / (variances + variances.mean() + torch.finfo().tiny).sqrt()).float()

    @classmethod
    def of(cls, model: Model, base: Model, read: TokensRead) -> "Imprints | None":
        """None if the embeddings show nothing, as after LoRA."""
        return cls(model, base, read) if read.embeddings_moved and read["read"].sum() > 1 else None

    def of_tokens(self, tokens: Int[Tensor, "*token"]) -> Float[Tensor, "*token d_model"]:
        """Unit vectors. A row that did not move has none."""
        rows = F.normalize(self._change[tokens], dim=-1)
        return F.normalize((rows - self._mean) @ self._whitening, dim=-1) * rows.any(-1, keepdim=True)

    def of_gradients(self, gradients: Float[Tensor, "*place d_model"]) -> Float[Tensor, "*place d_model"]:
        """Unit vectors, whose product with `of_tokens` is the cosine."""
        return F.normalize(gradients @ self._whitening, dim=-1)
