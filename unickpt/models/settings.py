"""What a Megatron GPT computes, from its arguments: in one vocabulary for Megatron-DeepSpeed and Megatron-Core."""

from typing import Any

from unickpt.core import limits
from unickpt.core.geometry import Shape
from unickpt.frameworks.megatron.args import QKV_BLOCKS, MegatronInfo
from unickpt.models.schemes import CORE, EMBEDDING, HEAD, POSITIONS, Naming

Settings = dict[str, Any]  # a setting that the arguments do not tell is left out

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
        """apply_residual_connection_post_layernorm apply_layernorm_1p layernorm_zero_centered_gamma add_qkv_bias
        rotary_interleaved qk_layernorm qk_l2_norm multi_latent_attention attention_output_gate quick_geglu use_mup
        retro_add_retriever num_experts_switch no_rope_freq window_attn_skip_freq softmax_scale glu_linear_offset
        attn_logit_softcapping activation_func_clamp_value activation_func_tanh_clamp_scale mtp_num_layers
        experimental_attention_variant moe_shared_expert_intermediate_size moe_router_enable_expert_bias
        moe_router_topk_scaling_factor moe_router_group_topk moe_apply_probs_on_input moe_latent_size sinkhorn_routing
        some_layers_are_dense""".split(),
        False,
    ),
}
_ROTARY = ("rotary_percent", "rotary_interleaved", "rope_scaling")
_DROPOUTS = ("hidden_dropout", "attention_dropout")
_AS_THEY_ARE = (*SIZES, *_DROPOUTS, "add_bias_linear", "layernorm_epsilon", "rope_theta")
_NUMBERS = (*_DROPOUTS, "layernorm_epsilon", "rope_theta", "rotary_percent")
_SWITCHES = ("add_bias_linear", "add_qkv_bias", "tied", "moe_router_normalizes")
ROUTING = ("moe_router_topk", "moe_router_normalizes")  # the second: whether the chosen experts' weights sum to 1
KNOWN = frozenset(
    [*_AS_THEY_ARE, *PLAIN_VALUES, *ROUTING, "vocab_size", "tied", "activation", "normalization", "positions"]
)
_ALSO_IN_DEEPSPEEDS = ("rotary_percent", "apply_residual_connection_post_layernorm")
_OTHER_NAMES = {"layernorm_epsilon": "norm_epsilon", "rope_theta": "rotary_base"}
ACTIVATIONS = ("gelu", "gelu_new", "relu2")  # under transformers' names; "swiglu" is the only gated one
_POSITIONS = {"learned_absolute": "learned", "rope": "rotary"}
_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}  # fixed in Core
BROKEN_ROTARY = (
    f"rotary embeddings, in a Megatron-DeepSpeed whose arguments have {QKV_BLOCKS} (commit 676a482c of December 2024, "
    "or later). It rotates by the cosine of each angle, and no other implementation does"
)


def derive_settings(megatron: MegatronInfo, naming: Naming) -> Settings:
    args = {key: value for key, value in megatron.args.items() if value is not None}
    found = {key: args[key] for key in _AS_THEY_ARE if key in args}
    found |= {key: args[other] for key, other in _OTHER_NAMES.items() if other in args}
    groups = args.get("num_query_groups") if args.get("group_query_attention") else None
    found.setdefault("num_key_value_heads", groups or args["num_attention_heads"])
    found |= {key: args.get(key) or plain for key, plain in PLAIN_VALUES.items()}
    found |= {"num_experts": _experts(args), "rope_scaling": _rope_scaling(args)}
    found |= _of_experts(args) if found["num_experts"] else {}
    found |= {"window": args["window_size"][0] + 1} if args.get("window_size") else {}
    found |= {"activation": _activation(args, naming), "tied": not args.get("untie_embeddings_and_output_weights")}
    found |= {"normalization": args["normalization"].lower()} if "normalization" in args else {}
    found["add_qkv_bias"] &= not args.get("add_bias_linear")  # Core sets the one with the other
    if (positions := _positions(args, naming)) not in (None, "rotary"):
        found = {key: value for key, value in found.items() if key != "rope_theta"}
        found |= {key: PLAIN_VALUES[key] for key in _ROTARY}
    return found | ({"positions": positions} if positions else {})


def check_settings(settings: Settings) -> None:
    """Raises ValueError unless each is of its kind, so that no text reaches a flag and no count is absurd."""
    for key, value in settings.items():
        if key in (*SIZES, "num_experts", "window", "moe_router_topk"):
            most = limits.LAYERS if key in ("num_layers", "num_experts") else 2**31
            is_sound, kind = value is None or (type(value) is int and 0 < value <= most), f"a count up to {most:,}"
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
    if settings.get("num_layers", 1) * (settings.get("num_experts") or 1) > limits.TENSORS:
        raise ValueError(f"num_layers and num_experts give more than {limits.TENSORS:,} tensors")


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 2**63


def compare_settings(one: Settings, other: Settings, length: int | None = None) -> dict[str, tuple[Any, Any]]:
    """The settings that both have, and by which they compute different things on sequences of up to `length`."""
    keys = (one.keys() & other.keys()) - {"vocab_size", *_DROPOUTS}
    if one.get("positions") != "learned":
        keys.discard("max_position_embeddings")
    if length and all((each.get("window") or length) >= length for each in (one, other)):
        keys.discard("window")
    return {key: (one[key], other[key]) for key in one if key in keys and one[key] != other[key]}


def list_core_only(settings: Settings) -> list[str]:
    """Those that Megatron-DeepSpeed has no flag for."""
    keys = [key for key, plain in PLAIN_VALUES.items() if settings[key] != plain and key not in _ALSO_IN_DEEPSPEEDS]
    return keys + (["rope_theta"] if settings.get("rope_theta", 0) % 1 else [])


def _experts(args: dict[str, Any]) -> int | None:
    count = args.get("num_experts", 1)
    count = max(count) if isinstance(count, list) else count
    return count if count > 1 else None


def _of_experts(args: dict[str, Any]) -> Settings:
    """Their width is the only one, since no family has dense layers between them."""
    frequency = args.get("moe_layer_freq", 1)
    found = {
        "ffn_hidden_size": args.get("moe_ffn_hidden_size"),
        "moe_router_topk": args.get("moe_router_topk"),
        "moe_router_normalizes": not args["moe_router_pre_softmax"] if "moe_router_pre_softmax" in args else None,
        "sinkhorn_routing": "sinkhorn" in str(args.get("moe_router_load_balancing_type")),
        "some_layers_are_dense": not all(frequency) if isinstance(frequency, list) else frequency != 1,
    }
    return {key: value for key, value in found.items() if value is not None}


def _rope_scaling(args: dict[str, Any]) -> dict[str, Any] | None:
    """As transformers writes it."""
    llama3 = {"rope_type": "llama3", "factor": args.get("rope_scaling_factor", 8.0)} | _LLAMA3
    if factor := args.get("rotary_seq_len_interpolation_factor"):
        return {"rope_type": "linear and llama3" if args.get("use_rope_scaling") else "linear", "factor": factor}
    return llama3 if args.get("use_rope_scaling") else None


def _activation(args: dict[str, Any], naming: Naming) -> str:
    """Under transformers' names. A fused GELU is the approximation with tanh, and so is Transformer Engine's."""
    if naming.uses_transformer_engine:
        return "swiglu" if args.get("swiglu") else "gelu_new"
    chosen = {"openai_gelu": "gelu_new", "onnx_safe": "gelu"} if naming.scheme != CORE else {}
    chosen |= {"swiglu": "swiglu", "squared_relu": "relu2", "bias_gelu_fusion": "gelu_new"}
    return next((name for flag, name in chosen.items() if args.get(flag)), "gelu")


def _positions(args: dict[str, Any], naming: Naming) -> str | None:
    if args.get("use_rotary_position_embeddings"):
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
    }
    shown |= {"kv_channels": attention[-1] // settings["num_attention_heads"]} if attention else {}
    shown |= {"max_position_embeddings": shapes[POSITIONS][0]} if POSITIONS in shapes else {}
    return shown | settings


def compute_shapes(settings: Settings) -> dict[str, Shape]:
    """By common name, without the vocabulary's padding."""
    width, inner, head = settings["hidden_size"], settings["ffn_hidden_size"], settings["kv_channels"]
    heads, has_bias = settings["num_attention_heads"], settings["add_bias_linear"]

    def linear(name: str, rows: int, columns: int, has_bias: bool = has_bias) -> dict[str, Shape]:
        return {f"{name}.weight": (rows, columns)} | ({f"{name}.bias": (rows,)} if has_bias else {})

    def norm(name: str, size: int = width) -> dict[str, Shape]:
        kinds = ("weight", "bias") if settings["normalization"] == "layernorm" else ("weight",)
        return {f"{name}.{kind}": (size,) for kind in kinds}

    qkv = (heads + 2 * settings["num_key_value_heads"]) * head
    layer = norm("input_layernorm") | norm("post_attention_layernorm")
    layer |= linear("self_attention.query_key_value", qkv, width, has_bias or settings["add_qkv_bias"])
    layer |= linear("self_attention.dense", width, heads * head)
    for name in ("q", "k") if settings["qk_layernorm"] else ():
        layer |= norm(f"self_attention.{name}_layernorm", head)
    experts = settings["num_experts"]
    layer |= linear("mlp.router", experts, width) if experts else {}
    for mlp in [f"mlp.experts.{number}" for number in range(experts)] if experts else ["mlp"]:
        layer |= linear(f"{mlp}.dense_h_to_4h", inner * (2 if settings["activation"] == "swiglu" else 1), width)
        layer |= linear(f"{mlp}.dense_4h_to_h", width, inner)
    shapes = dict.fromkeys([EMBEDDING] if settings["tied"] else [EMBEDDING, HEAD], (settings["vocab_size"], width))
    learned = {POSITIONS: (settings["max_position_embeddings"], width)} if settings["positions"] == "learned" else {}
    layers = {f"layers.{at}.{name}": shape for at in range(settings["num_layers"]) for name, shape in layer.items()}
    return {**shapes, **learned, **layers, **norm("final_layernorm")}


def make_args(settings: Settings) -> dict[str, Any]:
    """The arguments from which `derive_settings` gets these again."""
    activation, scaling, window = settings["activation"], settings["rope_scaling"] or {}, settings["window"]
    args = {key: settings[key] for key in (*_AS_THEY_ARE, "normalization") if key in settings}
    args |= {key: settings[key] for key, plain in PLAIN_VALUES.items() if settings[key] != plain}
    args |= {"window_size": (window - 1, 0)} if args.pop("window", None) else {}
    if args.pop("rope_scaling", None):
        is_llama3 = scaling["rope_type"] == "llama3"
        factor = "rope_scaling_factor" if is_llama3 else "rotary_seq_len_interpolation_factor"
        args |= {"use_rope_scaling": is_llama3, factor: scaling.get("factor")}
    if settings["num_experts"]:
        args |= {"moe_ffn_hidden_size": settings["ffn_hidden_size"], "moe_router_topk": settings.get("moe_router_topk")}
        if "moe_router_normalizes" in settings:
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
