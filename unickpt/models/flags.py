"""The flags with which Megatron builds a model of these settings."""

import shlex
from collections.abc import Iterator
from typing import Any

from unickpt.models.catalog import Catalog, Settings
from unickpt.models.core_layers import Layers, make_layer_args
from unickpt.models.settings import SIZES, make_args

_NORMS = {"layernorm": "LayerNorm", "rmsnorm": "RMSNorm"}
_POSITIONS = {"learned": "learned_absolute", "rotary": "rope"}
_SPELT_OTHERWISE = """num_key_value_heads layernorm_epsilon rope_theta add_bias_linear bias_gelu_fusion
    use_rotary_position_embeddings add_position_embedding window_size layernorm_zero_centered_gamma hidden_dropout
    attention_dropout yarn_correction_range_round_to_int""".split()
_WITHOUT_FLAGS = {"beta_fast": 32, "beta_slow": 1}  # of latent attention's YaRN, with the values that Megatron takes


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


def make_core_args(settings: Settings, layers: Layers, catalog: Catalog) -> dict[str, Any]:
    """`make_args`, with the names that Megatron-Core has for them."""
    heads, groups, args = settings["num_attention_heads"], settings["num_key_value_heads"], make_args(settings, catalog)
    positions = str(args.get("position_embedding_type", settings["positions"]))
    own = {
        "normalization": _NORMS[settings["normalization"]],
        "position_embedding_type": _POSITIONS.get(positions, positions),
        "group_query_attention": groups != heads,
        "num_query_groups": groups if groups != heads else None,
        "norm_epsilon": settings.get("layernorm_epsilon"),
        "rotary_base": _whole(settings.get("rope_theta")),
    }
    return (
        args
        | {key: value for key, value in own.items() if value is not None}
        | make_layer_args(settings, layers, catalog)
    )


def list_core_flags(settings: Settings, layers: Layers, catalog: Catalog) -> Iterator[str]:
    """Megatron-Core's, for the model alone."""
    args = make_core_args(settings, layers, catalog)
    unsaid = {*_SPELT_OTHERWISE, *_WITHOUT_FLAGS}
    unsaid |= {"moe_layer_freq"} if args["moe_layer_freq"] == 1 else set()
    unsaid |= {"kv_channels"} if settings["multi_latent_attention"] else set()
    flags = {key.replace("_", "-"): _whole(value) for key, value in args.items() if key not in unsaid}
    flags |= {
        "window-size": settings["window"] and f"{settings['window'] - 1},0",
        "apply-layernorm-1p": bool(settings["layernorm_zero_centered_gamma"]),
        "no-bias-gelu-fusion": settings["activation"] in ("gelu", "quick_geglu"),  # the fused ones differ
        "disable-bias-linear": not settings["add_bias_linear"],
        "no-yarn-correction-range-round-to-int": args.get("yarn_correction_range_round_to_int") is False,
    }
    flags |= {name: str(value).replace(" ", "") for name, value in flags.items() if isinstance(value, list)}
    return (format_flag(name, value) for name, value in flags.items() if value is not None and value is not False)


def list_flagless(settings: Settings, catalog: Catalog) -> list[str]:
    """What a job has to set in its configuration, since Megatron has no flag for it."""
    args = make_args(settings, catalog)
    return [f"{key}={args[key]}" for key, usual in _WITHOUT_FLAGS.items() if args.get(key, usual) != usual]


def _whole(value: Any) -> Any:
    """Megatron parses some of them as integers."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
