"""The search of Lucas and Havens' Appendix A: does a trigger's embedding lie in an odd place?"""

import torch
import xarray as xr

from mechmask.lens import Model


def embedding_outliers(model: Model) -> xr.DataArray:
    """Each token's rank, by [search, token_id], in three orders. Rank 1 is the oddest."""
    embeddings = model.W_E.detach()[: len(model.tokenizer)].float().cpu()
    norms = embeddings.norm(dim=1)
    distances = {
        "near the centre": (embeddings - embeddings.mean(0)).norm(dim=1),
        "near the origin": norms,
        "large norm": -norms,
    }
    ranks = torch.stack(list(distances.values())).argsort(dim=1).argsort(dim=1) + 1
    return xr.DataArray(ranks.numpy(), {"search": list(distances)}, ("search", "token_id"), name="rank")
