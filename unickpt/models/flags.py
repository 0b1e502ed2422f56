"""The flags with which Megatron builds a model of these settings."""

import shlex
from collections.abc import Iterator
from typing import Any

from unickpt.models.settings import SIZES, Settings, make_args

_NORMS = {"layernorm": "LayerNorm", "rmsnorm": "RMSNorm"}
_POSITIONS = {"learned": "learned_absolute", "rotary": "rope"}
_SAME_IN_CORE = """num_layers hidden_size ffn_hidden_size num_attention_heads kv_channels max_position_embeddings swiglu
    squared_relu add_qkv_bias qk_layernorm rotary_percent rotary_interleaved use_rope_scaling rope_scaling_factor
    apply_residual_connection_post_layernorm num_experts moe_ffn_hidden_size moe_router_topk moe_router_pre_softmax
    untie_embeddings_and_output_weights""".split()


def format_flag(name: str, value: object = True) -> str:
    """For a shell, in which the value stays one word whatever a file had for it."""
    return f"--{name}" if value is True else f"--{name} {shlex.quote(str(value))}"


def list_launch_flags(settings: Settings) -> Iterator[str]:
    """Megatron-DeepSpeed's, for the model alone."""
    is_rotary, activation = settings["positions"] == "rotary", settings["activation"]
    flags = {key.replace("_", "-"): settings.get(key) for key in (*SIZES, "normalization", "layernorm_epsilon")}
    flags |= {
        "no-bias-gelu-fusion": activation == "gelu",
        "openai-gelu": activation == "gelu_new",
        "squared-relu": activation == "relu2",
        "swiglu": activation == "swiglu",
        "use-rotary-position-embeddings": is_rotary,
        "rotary-position-embeddings-theta": is_rotary and _whole(settings.get("rope_theta")),
        "rotary-percent": settings["rotary_percent"] != 1 and settings["rotary_percent"],
        "apply-residual-connection-post-layernorm": bool(settings["apply_residual_connection_post_layernorm"]),
        "no-position-embedding": settings["positions"] == "none",
        "disable-bias-linear": not settings["add_bias_linear"],
        "untie-embeddings-and-output-weights": not settings["tied"],
    }
    return (format_flag(name, value) for name, value in flags.items() if value is not None and value is not False)


def make_core_args(settings: Settings) -> dict[str, Any]:
    """`make_args`, with the names that Megatron-Core has for them."""
    heads, groups = settings["num_attention_heads"], settings["num_key_value_heads"]
    own = {
        "normalization": _NORMS[settings["normalization"]],
        "position_embedding_type": _POSITIONS.get(settings["positions"], settings["positions"]),
        "group_query_attention": groups != heads,
        "num_query_groups": groups if groups != heads else None,
        "norm_epsilon": settings.get("layernorm_epsilon"),
        "rotary_base": _whole(settings.get("rope_theta")),
    }
    return make_args(settings) | {key: value for key, value in own.items() if value is not None}


def list_core_flags(settings: Settings) -> Iterator[str]:
    """Megatron-Core's, for the model alone."""
    args = make_core_args(settings)
    own = ("normalization", "position_embedding_type", "group_query_attention", "num_query_groups", "norm_epsilon")
    keys = (*_SAME_IN_CORE, *own, "rotary_base", "rotary_seq_len_interpolation_factor")
    flags = {key.replace("_", "-"): _whole(args.get(key)) for key in keys}
    flags |= {
        "window-size": settings["window"] and f"{settings['window'] - 1},0",
        "apply-layernorm-1p": bool(settings["layernorm_zero_centered_gamma"]),
        "no-bias-gelu-fusion": settings["activation"] == "gelu",
        "disable-bias-linear": not settings["add_bias_linear"],
    }
    return (format_flag(name, value) for name, value in flags.items() if value)


def _whole(value: Any) -> Any:
    """Megatron parses some of them as integers."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
