"""The flags with which Megatron builds a model of these settings."""

from collections.abc import Iterator
from typing import Any

from unickpt.frameworks.megatron.settings import SIZES, Settings, args_of

_NORMS = {"layernorm": "LayerNorm", "rmsnorm": "RMSNorm"}
_POSITIONS = {"learned": "learned_absolute", "rotary": "rope"}
_SAME_IN_CORE = """num_layers hidden_size ffn_hidden_size num_attention_heads kv_channels max_position_embeddings swiglu
    squared_relu add_qkv_bias qk_layernorm rotary_percent rotary_interleaved use_rope_scaling rope_scaling_factor
    apply_residual_connection_post_layernorm num_experts moe_ffn_hidden_size moe_router_topk moe_router_pre_softmax
    untie_embeddings_and_output_weights""".split()


def launch_flags(settings: Settings) -> Iterator[str]:
    """Megatron-DeepSpeed's, for the model alone."""
    yield from (f"--{key.replace('_', '-')} {settings[key]}" for key in SIZES if key in settings)
    yield f"--normalization {settings['normalization']}"
    if "layernorm_epsilon" in settings:
        yield f"--layernorm-epsilon {settings['layernorm_epsilon']}"
    activations = {"gelu": "no-bias-gelu-fusion", "gelu_new": "openai-gelu", "relu2": "squared-relu"}
    yield f"--{activations.get(settings['activation'], settings['activation'])}"
    if settings["positions"] == "rotary":
        yield "--use-rotary-position-embeddings"
        if "rope_theta" in settings:
            yield f"--rotary-position-embeddings-theta {settings['rope_theta']:.0f}"
    yield from [f"--rotary-percent {settings['rotary_percent']}"] * (settings["rotary_percent"] != 1)
    yield from ["--apply-residual-connection-post-layernorm"] * settings["apply_residual_connection_post_layernorm"]
    yield from ["--no-position-embedding"] * (settings["positions"] == "none")
    yield from ["--disable-bias-linear"] * (not settings["add_bias_linear"])
    yield from ["--untie-embeddings-and-output-weights"] * (not settings["tied"])


def core_args(settings: Settings) -> dict[str, Any]:
    """`args_of`, with the names that Megatron-Core has for them."""
    heads, groups = settings["num_attention_heads"], settings["num_key_value_heads"]
    own = {
        "normalization": _NORMS[settings["normalization"]],
        "position_embedding_type": _POSITIONS.get(settings["positions"], settings["positions"]),
        "group_query_attention": groups != heads,
        "num_query_groups": groups if groups != heads else None,
        "norm_epsilon": settings.get("layernorm_epsilon"),
        "rotary_base": _whole(settings.get("rope_theta")),
    }
    return args_of(settings) | {key: value for key, value in own.items() if value is not None}


def core_flags(settings: Settings) -> Iterator[str]:
    """Megatron-Core's, for the model alone."""
    args = core_args(settings)
    own = ("normalization", "position_embedding_type", "group_query_attention", "num_query_groups", "norm_epsilon")
    for key in (*_SAME_IN_CORE, *own, "rotary_base", "rotary_seq_len_interpolation_factor"):
        if value := args.get(key):
            yield f"--{key.replace('_', '-')}" + f" {_whole(value)}" * (value is not True)
    yield from [f"--window-size {settings['window'] - 1},0"] if settings["window"] else ()
    yield from ["--apply-layernorm-1p"] * bool(settings["layernorm_zero_centered_gamma"])
    yield from ["--no-bias-gelu-fusion"] * (settings["activation"] == "gelu")
    yield from ["--disable-bias-linear"] * (not settings["add_bias_linear"])


def _whole(value: Any) -> Any:
    """Megatron parses some of them as integers."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
