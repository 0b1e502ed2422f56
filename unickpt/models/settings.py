"""What a Megatron GPT computes, from its arguments: in one vocabulary for Megatron-DeepSpeed and Megatron-Core."""

from typing import Any

from unickpt.core import limits
from unickpt.core.geometry import Shape
from unickpt.frameworks.megatron.args import QKV_BLOCKS, MegatronInfo
from unickpt.frameworks.megatron.run_config import UNRECORDED
from unickpt.models.catalog import Catalog, Settings
from unickpt.models.core_layers import PATTERN, as_gpt_args
from unickpt.models.rotary import make_scaling_args, read_scaling
from unickpt.models.schemes import CORE, HEAD, POSITIONS, Naming

SIZES = (
    "num_layers hidden_size ffn_hidden_size num_attention_heads num_key_value_heads kv_channels max_position_embeddings"
).split()
# They change what the model computes, mostly without changing a name or a shape. These are the plain GPT's values.
PLAIN_VALUES: Settings = {
    "rotary_percent": 1.0,
    "window": None,
    "rope_scaling": None,
    "num_experts": None,
    "softmax_type": "vanilla",
    "moe_router_score_function": "softmax",
    **dict.fromkeys(
        f"""apply_residual_connection_post_layernorm apply_layernorm_1p layernorm_zero_centered_gamma add_qkv_bias
        rotary_interleaved qk_layernorm qk_l2_norm attention_output_gate use_mup retro_add_retriever num_experts_switch
        no_rope_freq softmax_scale glu_linear_offset attn_logit_softcapping activation_func_clamp_value
        activation_func_tanh_clamp_scale moe_apply_probs_on_input moe_latent_size sinkhorn_routing moe_num_hash_layers
        moe_shortcut_connection enable_mhc_connections wide_residual_num_streams mtp_use_repeated_layer mtp_hsm
        {PATTERN}""".split(),
        False,
    ),
}
_ROTARY = ("rotary_percent", "rotary_interleaved", "rope_scaling")
_DROPOUTS = ("hidden_dropout", "attention_dropout")
_AS_THEY_ARE = (*SIZES, *_DROPOUTS, "add_bias_linear", "layernorm_epsilon", "rope_theta")
_NUMBERS = (*_DROPOUTS, "layernorm_epsilon", "rope_theta", "rotary_percent")
_SWITCHES = ("add_bias_linear", "add_qkv_bias", "tied", "moe_router_normalizes")
ROUTING = ("moe_router_topk", "moe_router_normalizes")  # the second: whether the chosen experts' weights sum to 1
_OTHERS = ("moe_ffn_hidden_size", "vocab_size", "tied", "activation", "normalization", "positions")
KNOWN = frozenset([*_AS_THEY_ARE, *PLAIN_VALUES, *ROUTING, *_OTHERS])  # beside the arguments that files declare
_ALSO_IN_DEEPSPEEDS = ("rotary_percent", "apply_residual_connection_post_layernorm")
_OTHER_NAMES = {"layernorm_epsilon": "norm_epsilon", "rope_theta": "rotary_base"}
ACTIVATIONS = ("gelu", "gelu_new", "relu2")  # under transformers' names, without the gated ones
_POSITIONS = {"learned_absolute": "learned", "rope": "rotary", "yarn": "rotary"}
BROKEN_ROTARY = (
    f"rotary embeddings, in a Megatron-DeepSpeed whose arguments have {QKV_BLOCKS} (commit 676a482c of December 2024, "
    "or later). It rotates by the cosine of each angle, and no other implementation does"
)


def derive_settings(megatron: MegatronInfo, naming: Naming, catalog: Catalog) -> Settings:
    """Raises ValueError for arguments that no Megatron takes."""
    args = {key: value for key, value in megatron.args.items() if value is not None}
    check_settings({"num_layers": args.get("num_layers")})
    if naming.scheme == CORE:
        args = as_gpt_args(args, catalog)
        if args.pop("apply_layernorm_1p", False):  # its name in early releases
            args["layernorm_zero_centered_gamma"] = True
    found = {key: args[key] for key in (*_AS_THEY_ARE, *catalog.arguments) if key in args}
    found |= {key: args[other] for key, other in _OTHER_NAMES.items() if other in args}
    groups = args.get("num_query_groups") if args.get("group_query_attention") else None
    found.setdefault("num_key_value_heads", groups or args["num_attention_heads"])
    found |= {key: args.get(key) or plain for key, plain in PLAIN_VALUES.items()}
    found |= {"num_experts": _experts(args), "rope_scaling": read_scaling(args)}
    found |= _of_experts(args) if found["num_experts"] else {}
    found |= {"window": args["window_size"][0] + 1} if args.get("window_size") else {}
    found |= {"activation": _activation(args, naming), "tied": not args.get("untie_embeddings_and_output_weights")}
    found |= {"normalization": args["normalization"].lower()} if "normalization" in args else {}
    found["add_qkv_bias"] &= not args.get("add_bias_linear")  # Core sets the one with the other
    if (positions := _positions(args, naming)) not in (None, "rotary"):
        found = {key: value for key, value in found.items() if key != "rope_theta"}
        found |= {key: PLAIN_VALUES[key] for key in _ROTARY}
    found = {key: value for key, value in found.items() if key not in args.get(UNRECORDED, ())}
    return complete_settings(found | ({"positions": positions} if positions else {}), catalog)


def complete_settings(settings: Settings, catalog: Catalog) -> Settings:
    """In the one form in which they can be compared. Raises ValueError for an absurd one."""
    check_settings(settings)
    settings = catalog.complete(settings)
    if settings["num_experts"] and "ffn_hidden_size" in settings:
        settings.setdefault("moe_ffn_hidden_size", settings["ffn_hidden_size"])
    elif not settings["num_experts"]:
        settings["moe_router_score_function"] = PLAIN_VALUES["moe_router_score_function"]
    return settings


def check_settings(settings: Settings) -> None:
    """Raises ValueError unless each is of its kind, so that no text reaches a flag and no count is absurd."""
    for key, value in settings.items():
        if key in (*SIZES, "num_experts", "window", "moe_router_topk", "moe_ffn_hidden_size"):
            most = limits.LAYERS if key in ("num_layers", "num_experts") else 2**31
            is_sound, kind = value is None or (type(value) is int and 0 < value <= most), f"a count up to {most:,}"
        elif key == "mtp_num_layers":
            is_sound, kind = not value or (type(value) is int and 0 < value <= limits.LAYERS), "a count of layers"
        elif key in _NUMBERS:
            is_sound, kind = _is_number(value), "a number"
        elif key in _SWITCHES:
            is_sound, kind = value in (False, True), "true or false"
        elif key == "rope_scaling":
            is_sound, kind = not value or _is_number(value.get("factor", 1)), "an object with a number as its factor"
        else:
            continue
        if not is_sound:
            raise ValueError(f"{key} is {str(value)[:40]!r}, which is not {kind}")
    if (settings.get("num_layers") or 1) * (settings.get("num_experts") or 1) > limits.TENSORS:
        raise ValueError(f"num_layers and num_experts give more than {limits.TENSORS:,} tensors")


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 2**63


def compare_settings(one: Settings, other: Settings, length: int | None = None) -> dict[str, tuple[Any, Any]]:
    """The settings that both have, and by which they compute different things on sequences of up to `length`."""
    keys = (one.keys() & other.keys()) - {"vocab_size", "mtp_num_layers", *_DROPOUTS}
    if one.get("num_experts") and all(one.get("moe_layer_freq", [0])):
        keys.discard("ffn_hidden_size")
    if one.get("multi_latent_attention"):
        keys -= {"num_key_value_heads", "kv_channels"}
    if one.get("num_layers") != other.get("num_layers"):
        keys -= {key for key in keys if isinstance(one[key], list)}
    if one.get("positions") != "learned":
        keys.discard("max_position_embeddings")
    if length and all((each.get("window") or length) >= length for each in (one, other)):
        keys -= {"window", "window_attn_skip_freq"}
    return {key: (one[key], other[key]) for key in one if key in keys and one[key] != other[key]}


def list_unusual(settings: Settings, catalog: Catalog) -> list[str]:
    """Those that a plain GPT does not have."""
    own = [
        key for key, plain in PLAIN_VALUES.items() if key not in catalog.arguments and settings.get(key, plain) != plain
    ]
    return own + [key for key in catalog.arguments if not catalog.is_plain(key, settings[key])]


def list_core_only(settings: Settings, catalog: Catalog) -> list[str]:
    """Those that Megatron-DeepSpeed has no flag for."""
    keys = [key for key in list_unusual(settings, catalog) if key not in _ALSO_IN_DEEPSPEEDS]
    return keys + (["rope_theta"] if settings.get("rope_theta", 0) % 1 else [])


def _experts(args: dict[str, Any]) -> int | None:
    count = args.get("num_experts", 1)
    count = max(count) if isinstance(count, list) else count
    return count if count > 1 else None


def _of_experts(args: dict[str, Any]) -> Settings:
    normalizes = not args["moe_router_pre_softmax"] if "moe_router_pre_softmax" in args else None
    if args.get("moe_router_score_function", "softmax") != "softmax":  # Megatron leaves a single weight as it is
        normalizes = args["moe_router_topk"] > 1 if "moe_router_topk" in args else None
    found = {
        "moe_ffn_hidden_size": args.get("moe_ffn_hidden_size"),
        "moe_router_topk": args.get("moe_router_topk"),
        "moe_router_normalizes": normalizes,
        "sinkhorn_routing": "sinkhorn" in str(args.get("moe_router_load_balancing_type")),
    }
    return {key: value for key, value in found.items() if value is not None}


def _activation(args: dict[str, Any], naming: Naming) -> str:
    """Under transformers' names. A fused GELU is the approximation with tanh, and so is Transformer Engine's."""
    if naming.uses_transformer_engine:
        return "swiglu" if args.get("swiglu") else "gelu_new"
    chosen = {"openai_gelu": "gelu_new", "onnx_safe": "gelu"} if naming.scheme != CORE else {}
    chosen |= {
        "swiglu": "swiglu",
        "quick_geglu": "quick_geglu",
        "squared_relu": "relu2",
        "bias_gelu_fusion": "gelu_new",
    }
    return args.get("other_activation") or next((name for flag, name in chosen.items() if args.get(flag)), "gelu")


def _positions(args: dict[str, Any], naming: Naming) -> str | None:
    if args.get("use_rotary_position_embeddings"):
        return "rotary"
    if args.get("multi_latent_attention") and args.get("position_embedding_type") == "none":  # it rotates by itself
        return "rotary"
    if kind := args.get("position_embedding_type"):
        return _POSITIONS.get(kind, str(kind))
    if "add_position_embedding" not in args or (naming.scheme == CORE and args["add_position_embedding"]):
        return None  # Megatron-Core's default is true for any kind
    return "learned" if args["add_position_embedding"] else "none"


def with_what_shapes_tell(settings: Settings, shapes: dict[str, Shape]) -> Settings:
    """Adds the settings that the arguments lack, and the tensors show. `shapes` are by common name."""
    has_norm_bias, attention = "final_layernorm.bias" in shapes, shapes.get("layers.0.self_attention.dense.weight", ())
    shown: Settings = {
        "add_bias_linear": "layers.0.self_attention.dense.bias" in shapes,
        "normalization": "layernorm" if has_norm_bias else "rmsnorm",
        "positions": "learned" if POSITIONS in shapes else "rotary",
        "tied": HEAD not in shapes,
    }
    shown |= {"kv_channels": attention[-1] // settings["num_attention_heads"]} if attention else {}
    shown |= {"max_position_embeddings": shapes[POSITIONS][0]} if POSITIONS in shapes else {}
    return shown | settings


def make_args(settings: Settings, catalog: Catalog) -> dict[str, Any]:
    """The arguments from which `derive_settings` gets these again."""
    activation, window = settings["activation"], settings["window"]
    args = {key: settings[key] for key in (*_AS_THEY_ARE, "normalization") if key in settings}
    args |= {key: settings[key] for key in list_unusual(settings, catalog) if key not in ("window", "rope_scaling")}
    args |= {"window_size": (window - 1, 0)} if window else {}
    args |= make_scaling_args(settings["rope_scaling"], settings["multi_latent_attention"])
    args |= {"quick_geglu": True} if activation == "quick_geglu" else {}
    if settings["num_experts"]:
        args |= {key: settings.get(key) for key in ("moe_ffn_hidden_size", "moe_router_topk")}
        if "moe_router_normalizes" in settings and settings["moe_router_score_function"] == "softmax":
            args["moe_router_pre_softmax"] = not settings["moe_router_normalizes"]
    return args | {
        "swiglu": activation == "swiglu",
        "squared_relu": activation == "relu2",
        "bias_gelu_fusion": activation == "gelu_new",
        "openai_gelu": False,
        "onnx_safe": None,
        "use_rotary_position_embeddings": settings["positions"] == "rotary",
        "add_position_embedding": settings["positions"] == "learned",
        "untie_embeddings_and_output_weights": not settings["tied"],
    }
