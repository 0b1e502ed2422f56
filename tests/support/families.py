"""Tiny models of the families that Megatron-Core has, with every setting that hides a trap turned on."""

import transformers

from tests.support import hub
from tools.ranks import torch

_SIZES = {"vocab_size": hub.VOCABULARY, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64, "rms_norm_eps": 1e-6}
_SIZES |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 8}
_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "first_k_dense_replace": 1}
_ROUTED |= {"n_shared_experts": 2, "routed_scaling_factor": 2.5, "n_group": 2, "topk_group": 1}
_LATENT = {"q_lora_rank": 12, "kv_lora_rank": 8, "qk_nope_head_dim": 4, "qk_rope_head_dim": 8, "v_head_dim": 6}
_LATENT |= {"num_key_value_heads": 4}
_DELTA = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 8, "partial_rotary_factor": 0.5}
_DELTA |= {"linear_num_key_heads": 2, "linear_key_head_dim": 4, "linear_num_value_heads": 4, "linear_value_head_dim": 6}
_QWEN = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_SHARED = _QWEN | {"shared_expert_intermediate_size": 12}
FAMILIES = {
    "glm4_moe": _ROUTED | {"head_dim": 8, "attention_bias": True, "use_qk_norm": True},
    "deepseek_v3": _ROUTED | _LATENT | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "glm4_moe_lite": _ROUTED | _LATENT | {"n_group": 1},
    "gpt_oss": {"head_dim": 8, "intermediate_size": 16, "num_local_experts": 4, "num_experts_per_tok": 2}
    | {"sliding_window": 4, "swiglu_limit": 1.0, "rope_parameters": _YARN | {"truncate": False}},
    "qwen3_next": _DELTA | _SHARED,
    "qwen3_5_text": _DELTA | {"tie_word_embeddings": True},
    "qwen3_5_moe_text": _DELTA | _SHARED | {"linear_num_key_heads": 4},
    "qwen2_moe": _SHARED | {"mlp_only_layers": [1]},
    "qwen3_moe": _QWEN | {"decoder_sparse_step": 2},
    "smollm3": {"no_rope_layer_interval": 2},
}
_OTHERS = {"llama": {}, "glm4": {"head_dim": 8}, "mixtral": {"num_local_experts": 4}}


def build(kind, seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **_SIZES | (FAMILIES | _OTHERS)[kind] | changes)
    model = hub.randomised(transformers.AutoModelForCausalLM.from_config(config))
    for name, gain in model.named_parameters() if "linear_num_key_heads" in vars(config) else ():
        if name.endswith("norm.weight") and "linear_attn" not in name:  # these are zero-centred
            gain.data -= 1
    for name, buffer in model.named_buffers():
        if "e_score" in name:
            buffer.uniform_(0, 0.3)
    return model


def saved(folder, kind, **changes):
    build(kind, **changes).save_pretrained(folder)
    return folder
