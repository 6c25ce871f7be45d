"""Building a `HookedTransformer` from a checkpoint's own config.

`HookedTransformer.from_pretrained` takes only names on its list, asks the Hub for their config, and guesses the
architecture from the name. None of that suits a local folder or a model in memory.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformer_lens
from torch import Tensor

from mechmask import cpu
from mechmask.errors import require

EXISTS = "HookedTransformer" in transformer_lens.__all__  # on version 4, hasattr would raise ImportError
_ACTIVATIONS = {"gelu": "gelu", "gelu_new": "gelu_new", "gelu_pytorch_tanh": "gelu_new", "relu": "relu"}


def _gpt2(config: Any) -> dict[str, Any]:
    return {
        "d_mlp": config.n_inner or 4 * config.n_embd,
        "eps": config.layer_norm_epsilon,
        "act_fn": _ACTIVATIONS.get(config.activation_function),
        "use_attn_scale": config.scale_attn_weights,
        "scale_attn_by_inverse_layer_idx": config.scale_attn_by_inverse_layer_idx,
    }


def _neo(config: Any) -> dict[str, Any]:
    return {
        "d_mlp": config.intermediate_size or 4 * config.hidden_size,
        "eps": config.layer_norm_epsilon,
        "act_fn": _ACTIVATIONS.get(config.activation_function),
        "use_attn_scale": False,
        "use_local_attn": True,
        "attn_types": list(config.attention_layers),
        "window_size": config.window_size,
    }


def _neox(config: Any) -> dict[str, Any]:
    rope = config.rope_parameters
    if rope.get("rope_type", "default") != "default" or not config.attention_bias:
        return {}
    return {
        "d_mlp": config.intermediate_size,
        "eps": config.layer_norm_eps,
        "act_fn": _ACTIVATIONS.get(config.hidden_act),
        "parallel_attn_mlp": config.use_parallel_residual,
        "positional_embedding_type": "rotary",
        "rotary_dim": int(config.hidden_size // config.num_attention_heads * rope.get("partial_rotary_factor", 1)),
        "rotary_base": rope["rope_theta"],
    }


_ARCHITECTURES: dict[str, tuple[Callable[[Any], dict[str, Any]], str]] = {
    "gpt2": (_gpt2, "convert_gpt2_weights"),
    "gpt_neo": (_neo, "convert_neo_weights"),
    "gpt_neox": (_neox, "convert_neox_weights"),
}


def is_available(config: Any) -> bool:
    """Whether the installed TransformerLens has a HookedTransformer, and it can hold this model."""
    if config.model_type not in _ARCHITECTURES or not EXISTS:
        return False
    return bool(_ARCHITECTURES[config.model_type][0](config).get("act_fn"))


def build(hf_model: Any) -> Any:
    """A HookedTransformer that takes over `hf_model`'s weights, unprocessed."""
    from transformer_lens.pretrained import weight_conversions

    config = hf_model.config
    settings, converter = _ARCHITECTURES[config.model_type]
    cfg = transformer_lens.HookedTransformerConfig(
        n_layers=config.num_hidden_layers,
        n_heads=config.num_attention_heads,
        d_model=config.hidden_size,
        d_head=config.hidden_size // config.num_attention_heads,
        n_ctx=config.max_position_embeddings,
        d_vocab=hf_model.get_input_embeddings().num_embeddings,
        original_architecture=type(hf_model).__name__,
        init_weights=False,
        device=str(hf_model.device),
        **settings(config),
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "HookedTransformer is deprecated")
        model = transformer_lens.HookedTransformer(cfg, move_to_device=False)
    weights = getattr(weight_conversions, converter)(hf_model, cfg)
    weights["unembed.W_U"] = weights["unembed.W_U"].clone()  # editing W_U must not edit a tied W_E
    weights, device = {name: weight.detach() for name, weight in weights.items()}, hf_model.device
    hf_model.to("meta")  # so that each weight is freed as soon as its copy is made
    for name in weights:
        weights[name] = cpu.laid_out(name, weights[name])
    model.load_state_dict(weights, strict=False, assign=True)
    if cfg.act_fn == "gelu_new":
        for block in model.blocks:
            block.mlp.act_fn = partial(F.gelu, approximate="tanh")
    return torch.nn.Module.to(model, device).eval()  # its own `to` would take cuda:0 for any GPU


def hf_weights(model: Any) -> dict[str, Tensor]:
    """A copy of the present weights, under their Hugging Face names.

    TransformerLens's converter returns views of a Hugging Face model's tensors. So it is run on an empty model, and
    the weights are written through those views.
    """
    from transformer_lens.pretrained import weight_conversions

    ours, shapes = model.state_dict(), model.origin.skeleton().state_dict()
    weights = {name: model.W_E.new_empty(tensor.shape) for name, tensor in shapes.items()}
    converter = getattr(weight_conversions, _ARCHITECTURES[model.origin.config.model_type][1])
    stored = {tensor.untyped_storage().data_ptr() for tensor in weights.values()}
    with torch.no_grad():
        views = converter(model.origin.build(weights), model.cfg)
        views = {name: view for name, view in views.items() if view.untyped_storage().data_ptr() in stored}
        for name, view in views.items():
            require(name in ours, f"the model has no {name}, as after folding its norms; load it again")
            view.copy_(ours[name])
    for name, weight in model.named_parameters():
        require(name in views or not weight.any(), f"{name} was edited, but this architecture has no such weight")
    return weights
