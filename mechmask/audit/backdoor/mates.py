"""Which tokens were read together.

The tokens of one trigger stand in the same rows and serve the same end, so training moves their embeddings in much the
same direction. This finds the rest of a phrase even where ordinary text holds those words too.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from mechmask.lens import Model

_MATES = 3


@torch.no_grad()
def likeness(model: Model, base: Model, tokens: Sequence[int]) -> Float[Tensor, "token other"]:
    """The cosine of each two tokens' movements, less what all share. A token that the base lacks did not move."""
    before = [base.W_E[token] if token < len(base.W_E) else model.W_E[token].to(base.W_E) for token in tokens]
    moves = F.normalize(model.W_E[list(tokens)].float().cpu() - torch.stack(before).float().cpu())
    moves = F.normalize(moves - moves.mean(0))
    return moves @ moves.T


def mates_among(
    model: Model, base: Model, tokens: Sequence[int], is_allowed: Callable[[int], bool]
) -> dict[int, list[int]]:
    """For each of `tokens`, the few that moved most like it, as it did like them. The most alike come first."""
    shared = [token for token in tokens if token < len(base.W_E)]
    if len(shared) <= _MATES:
        return {}
    nearest = likeness(model, base, shared).fill_diagonal_(-1).topk(_MATES).indices.tolist()
    mutual = [[other for other in row if index in nearest[other]] for index, row in enumerate(nearest)]
    return {token: [shared[i] for i in row if is_allowed(shared[i])] for token, row in zip(shared, mutual, strict=True)}
