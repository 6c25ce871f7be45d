"""Converting a Hugging Face model, and checking that the result computes the same function."""

import copy
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from mechmask import cpu
from mechmask.data.encoding import added_bos
from mechmask.errors import refused_as, require
from mechmask.lens import bridge, hooked
from mechmask.lens.forward import Model
from mechmask.lens.origin import Origin
from mechmask.lens.parity import Reference
from mechmask.storage.adapters import merged
from mechmask.storage.checkpoints import Checkpoint, quietly
from mechmask.storage.loading import Loading, pick_device

Kind = Literal["auto", "hooked", "bridge"]

_WIDENED_ROWS = 2048  # of an unembedding at a time, so that it is never held whole in fp32


def load(model: str | Path | Checkpoint, *, kind: Kind = "auto", **loading: Any) -> Model:
    """Load a folder, a Hub name or a LoRA adapter as a TransformerLens model. Weights are not processed.

    Args:
        kind: "auto" gives a `HookedTransformer` for GPT-2, GPT-Neo and Pythia in float32, if the installed
            TransformerLens has one, and a `TransformerBridge` otherwise.
        loading: `dtype` ("float32"), `device` ("auto") and `trust_remote_code` (False), as in `mm.Loading`.
    """
    checkpoint = Checkpoint.of(model, **loading)
    tokenizer = copy.deepcopy(checkpoint.tokenizer) if isinstance(model, Checkpoint) else checkpoint.tokenizer
    return convert(checkpoint.weights().to(checkpoint.device), tokenizer, kind)


def to_hooked(
    hf_model: Any,
    tokenizer: Any,
    *,
    kind: Kind = "auto",
    dtype: str | torch.dtype = "float32",
    device: str | torch.device | None = None,
) -> Model:
    """Like `load`, for a model in memory. It works on a copy, on the same device unless another is given."""
    options: dict[str, Any] = {"dtype": dtype, "device": device}
    loading, own = Loading(**options), copy.deepcopy(hf_model)
    own.to(own.device if device is None else pick_device(loading.device))
    wanted = getattr(torch, loading.dtype)
    if wanted == torch.float32:
        own.float()
    for weight in filter(Tensor.is_floating_point, own.parameters()):  # rotary frequencies must not be rounded
        weight.data = weight.data.to(wanted)
    if hasattr(own, "peft_config") and hasattr(own, "get_base_model"):
        own = merged(own)
    require(own.get_output_embeddings() is not None, f"{type(own).__name__} is not a causal language model")
    return convert(own, copy.deepcopy(tokenizer), kind)


def kind_of(model: Model) -> Kind:
    return "bridge" if isinstance(model, TransformerBridge) else "hooked"


def convert(hf_model: Any, tokenizer: Any, kind: Kind) -> Model:
    """A TransformerLens model that takes over `hf_model` and `tokenizer`."""
    architecture, name = type(hf_model).__name__, hf_model.name_or_path
    available = hooked.is_available(hf_model.config) and hf_model.dtype == torch.float32
    require(kind in ("auto", "hooked", "bridge"), f"kind must be auto, hooked or bridge, not {kind!r}")
    require(available or kind != "hooked", f"there is no HookedTransformer for {architecture} in {hf_model.dtype}")
    origin = Origin.of(hf_model)
    with refused_as(f"TransformerLens cannot run this {architecture}"), quietly():
        reference = reference_of(hf_model, tokenizer)
        model = hooked.build(hf_model) if available and kind != "bridge" else bridge.build(hf_model)
        tokenizer.padding_side = "right"
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        model.tokenizer, model.origin = tokenizer, origin
        model.cfg.model_name = name or architecture
        model.cfg.default_prepend_bos = model.cfg.tokenizer_prepends_bos = added_bos(tokenizer) is not None
        model.cfg.adjusts_logits = reference.adjusts_logits
        reference.find_shortcuts(model)
    return model


def reference_of(hf_model: Any, tokenizer: Any) -> Reference:
    """Set `hf_model` up as a converted model runs, and record its answer on a short text."""
    hf_model.eval().set_attn_implementation("eager")  # the only one that computes attention patterns
    if hf_model.dtype != torch.float32:
        head = hf_model.get_output_embeddings()
        head.forward = partial(_unembed_in_fp32, head)
    return Reference.of(hf_model, tokenizer)


def _unembed_in_fp32(head: Any, stream: Float[Tensor, "*rows d_model"]) -> Float[Tensor, "*rows vocab"]:
    """GPT-2's logits lie near -110, where bf16 steps by 0.5."""
    linear = torch.nn.functional.linear if torch.is_grad_enabled() else cpu.linear
    logits = torch.cat([linear(stream.float(), rows.float()) for rows in head.weight.split(_WIDENED_ROWS)], dim=-1)
    return logits if head.bias is None else logits + head.bias
