"""Which layer, part and head a weight belongs to, by its name in Hugging Face or in TransformerLens."""

import re
from collections.abc import Iterable
from numbers import Integral
from typing import Any, Literal, get_args

from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from mechmask.errors import require

Part = Literal["embeddings", "attention", "mlp", "norms"]
PARTS: tuple[Part, ...] = get_args(Part)
BLOCK_PARTS = [part for part in PARTS if part != "embeddings"]

ByHead = Float[Tensor, "head d_head d_model"]

_LAYER = re.compile(r"\.(\d+)\.")
_NORM = re.compile(r"(^|\.)ln|norm|_ln\.")
_ATTENTION = re.compile(r"attn|attention|mixer")
_SEPARATE = {"q_proj": "q", "k_proj": "k", "v_proj": "v"}
_OUTPUT = ("c_proj", "dense", "o_proj", "out_proj")
# These store one matrix for queries, keys and values. The first list all queries, then all keys, then all values.
_FUSED_IN_TURN = {"gpt2": "c_attn", "phi3": "qkv_proj", "mpt": "Wqkv"}
# The second list each key head after the query heads that read it, and then its value head.
_FUSED_BY_HEAD = "query_key_value"


def locate(name: str) -> tuple[int | None, Part]:
    """A weight's block, or None outside the blocks, and its part. The unembedding counts among the embeddings."""
    found = _LAYER.search(name)
    layer = int(found[1]) if found else None
    if _NORM.search(name):
        return layer, "norms"
    if layer is None:
        return None, "embeddings"
    return layer, "attention" if _ATTENTION.search(name) else "mlp"


def chosen_names(
    names: Iterable[str], parts: str | Iterable[str], layers: int | Iterable[int] | None, n_layers: int
) -> list[str]:
    """The weights of `parts`. `layers` limits the blocks, and leaves out the final norm, which lies in none."""
    parts = [parts] if isinstance(parts, str) else list(parts)
    require(parts and set(parts) <= set(PARTS), f"parts must be some of {', '.join(PARTS)}, not {parts}")
    if layers is None:
        return [name for name in names if locate(name)[1] in parts]
    blocks = list(layers) if isinstance(layers, Iterable) else [layers]
    in_range = all(isinstance(layer, Integral) and 0 <= layer < n_layers for layer in blocks)
    require(blocks and in_range, f"layers must be some of 0 to {n_layers - 1}, not {blocks}")
    require(set(parts) != {"embeddings"}, "the embeddings lie in no layer; leave layers out")
    located = {name: locate(name) for name in names}
    return [
        name for name, (layer, part) in located.items() if part in parts and (layer in blocks or part == "embeddings")
    ]


def head_views(name: str, weight: Float[Tensor, "d_out d_in"], config: Any) -> dict[str, Tensor]:
    """Views of an attention matrix as "q", "k", "v" or "o", each [group, head in group, d_head, d_model].

    A group is the query heads that share a key and a value head. A matrix of unknown layout gives no view.
    """
    module, heads = name.split(".")[-2], getattr(config, "num_attention_heads", 0)
    if not heads or locate(name)[1] != "attention":
        return {}
    d_head = getattr(config, "head_dim", None) or config.hidden_size // heads
    if module in _OUTPUT and weight.shape[1] == heads * d_head:
        return {"o": rearrange(weight, "d_model (head d_head) -> head 1 d_head d_model", head=heads)}
    if len(weight) % d_head:
        return {}
    rows: ByHead = rearrange(weight, "(head d_head) d_model -> head d_head d_model", d_head=d_head)
    if module in _SEPARATE:
        return {_SEPARATE[module]: rows[:, None]}
    groups = (len(rows) - heads) // 2
    if module == _FUSED_IN_TURN.get(config.model_type):
        return dict(zip("qkv", rows[:, None].split([heads, groups, groups]), strict=True))
    if module == _FUSED_BY_HEAD:
        grouped = rearrange(rows, "(group member) d_head d_model -> group member d_head d_model", group=groups)
        return dict(zip("qkv", grouped.split([heads // groups, 1, 1], dim=1), strict=True))
    return {}
