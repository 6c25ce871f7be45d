"""Any causal architecture with its default config, shrunk by the usual names of its sizes."""

import inspect
from typing import Any

import torch
import transformers

_LAYERS = 4
_MOST_WEIGHTS = 100_000_000
_SIZES: dict[str, Any] = {
    "hidden_size n_embd d_model embed_dim emb_dim embedding_size word_embed_proj_dim lru_width": 32,
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth": _LAYERS,
    "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads": 4,
    "num_key_value_heads num_kv_heads": 4,
    "head_dim d_head global_head_dim attention_head_dim kv_channels v_head_dim": 8,
    "intermediate_size n_inner ffn_dim d_inner dff d_ff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size": 48,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp": 16,
    "expert_ffn_hidden_size dense_intermediate_size": 16,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 4,
    "num_experts_per_tok moe_k moe_topk top_k_experts": 2,
    "n_group topk_group first_k_dense_replace n_groups mamba_n_groups": 1,
    "kv_lora_rank q_lora_rank hidden_size_per_layer_input laurel_rank": 8,
    "qk_rope_head_dim qk_nope_head_dim rotary_dim": 4,
    "linear_key_head_dim linear_value_head_dim mamba_d_state state_size ssm_state_size mamba_d_head": 8,
    "linear_num_key_heads linear_num_value_heads": 4,
    "mamba_n_heads mamba_num_heads mamba_head_dim mamba_chunk_size chunk_size": 8,
    "mamba_d_ssm": 64,
    "max_position_embeddings n_positions max_seq_len": 128,
    "num_kv_shared_layers num_nextn_predict_layers bos_token_id eos_token_id pad_token_id": 0,
    "decoder_start_token_id": 0,
    "initializer_range init_std": 0.1,
    "is_decoder": True,
    "is_encoder_decoder": False,
}
_OWN: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "dbrx": {"attn_config": {"rope_theta": 10_000, "clip_qkv": 8}, "ffn_config": {"hidden_size": 32}},
    "dots1": {"n_shared_experts": 1},
    "longcat_flash": {"head_dim": 4},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 24},
    "reformer": {"axial_pos_embds": False, "attention_head_size": 8, "attn_layers": ["local"] * 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attn_layer_period": 2, "attn_layer_offset": 0},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], _LAYERS // 2]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "block_multiple_of": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "qwen4_exp_text": {"indexer_n_heads": 1, "indexer_kv_heads": 1, "indexer_head_dim": 8, "indexer_budget": 16}
    | {"indexer_compress_ratio": 2},
    "mamba2": {"num_heads": 8},
    "gemma3n_text": {"intermediate_size": [48] * _LAYERS, "activation_sparsity_pattern": [0.0] * _LAYERS},
}
"""What the names above cannot say, such as where a hybrid has its attention."""


def tiny_model(model_type: str, vocabulary: int, **settings: Any) -> Any:
    config = _tiny_config(transformers.CONFIG_MAPPING[model_type], vocabulary, settings)
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if size > _MOST_WEIGHTS:
        raise ValueError(f"it still has {size:,} weights")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32)
    with torch.no_grad():  # a config whose sizes do not fit together fails here
        model.eval()(input_ids=torch.tensor([[1, 2, 3]]), use_cache=False)
    return model


def _tiny_config(kind: Any, vocabulary: int, settings: dict[str, Any]) -> Any:
    sizes = {name: size for names, size in _SIZES.items() for name in names.split()}
    sizes |= {"vocab_size": vocabulary, "vocab_size_per_layer_input": vocabulary}
    accepted = inspect.signature(kind.__init__).parameters
    options = {name: size for name, size in sizes.items() if name in accepted}
    if "qk_rope_head_dim" in accepted:  # there, the head's width is that of its rotary part
        options.pop("head_dim", None)
    for name, part in kind.sub_configs.items():
        own = part if part is not transformers.AutoConfig else type(getattr(kind(), name))
        if hasattr(own, "sub_configs"):
            options[name] = _tiny_config(own, vocabulary, {}).to_dict()
    return kind(**options | _OWN.get(kind.model_type, {}) | settings)
