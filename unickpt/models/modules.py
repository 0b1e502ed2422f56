"""The modules in a layer of Megatron's GPT: their names in each implementation, their order, and how TP shards them."""

from typing import Literal, NamedTuple

# "gated" is by rows, in two blocks if the activation has a gate. The bias of a "columns" module is replicated.
Sharding = Literal["rows", "gated", "columns", "replicated"]


class Module(NamedTuple):
    """One of them. A name is that within the layer."""

    core: str  # in Megatron-Core's local layers
    sharding: Sharding | None  # None where it depends on the job's spec
    canonical: str = ""  # Megatron-DeepSpeed's, which translations go by. Without it no family can have the module
    fused: str = ""  # the prefix of its keys in Megatron-Core's files, if it is saved as a part of the next module
    engine: str = ""  # the prefix of its keys in Transformer Engine's whole layer

    @property
    def saved_prefix(self) -> str:
        return self.fused or f"{self.core}."


def _in_attention(name: str, sharding: Sharding | None) -> Module:
    return Module(f"self_attention.{name}", sharding)


INPUT_NORM = Module(
    "input_layernorm",
    "replicated",
    canonical="input_layernorm",
    fused="self_attention.linear_qkv.layer_norm_",
    engine="self_attention.layernorm_qkv.layer_norm_",
)
MLP_NORM = Module(
    "pre_mlp_layernorm",
    "replicated",
    canonical="post_attention_layernorm",
    fused="mlp.linear_fc1.layer_norm_",
    engine="layernorm_mlp.layer_norm_",
)
_QKV = Module(
    "self_attention.linear_qkv", "rows", "self_attention.query_key_value", engine="self_attention.layernorm_qkv."
)
_OUTPUT = Module("self_attention.linear_proj", "columns", "self_attention.dense", engine="self_attention.proj.")
_UP = Module("mlp.linear_fc1", "gated", "mlp.dense_h_to_4h", engine="layernorm_mlp.fc1_")
_DOWN = Module("mlp.linear_fc2", "columns", "mlp.dense_4h_to_h", engine="layernorm_mlp.fc2_")

# In the order of Megatron-Core's `named_parameters()`, which is that of the optimizer's buckets.
MODULES = (
    INPUT_NORM,
    _in_attention("core_attention", "rows"),
    _OUTPUT,
    _QKV,
    _in_attention("linear_q_proj", "rows"),
    _in_attention("linear_q_down_proj", None),
    _in_attention("linear_q_up_proj", "rows"),
    _in_attention("linear_kv_down_proj", None),
    _in_attention("linear_kv_up_proj", "rows"),
    Module("self_attention.q_layernorm", "replicated", "self_attention.q_layernorm"),
    Module("self_attention.k_layernorm", "replicated", "self_attention.k_layernorm"),
    _in_attention("kv_layernorm", "replicated"),
    MLP_NORM,
    _UP,
    _DOWN,
    Module("mlp.router", "replicated", "mlp.router"),
    Module("mlp.fc1_latent_proj", None),
    Module("mlp.fc2_latent_proj", None),
    Module("mlp.experts.experts.linear_fc1", "gated", "mlp.experts.dense_h_to_4h"),
    Module("mlp.experts.experts.linear_fc2", "columns", "mlp.experts.dense_4h_to_h"),
    Module("mlp.shared_experts", "replicated"),
    Module("mlp.shared_experts.linear_fc1", "gated"),
    Module("mlp.shared_experts.linear_fc2", "columns"),
)
_OF_MEGATRON_DEEPSPEED = (INPUT_NORM, _QKV, _OUTPUT, MLP_NORM, _UP, _DOWN)  # it has only these, and in this order
TRANSLATED = (
    *_OF_MEGATRON_DEEPSPEED,
    *(each for each in MODULES if each.canonical and each not in _OF_MEGATRON_DEEPSPEED),
)


def find_sharding(key: str) -> Sharding | None:
    """How TP shards one of Megatron-Core's tensors, in a layer or not. A job's own modules go by their last name."""
    path, _, kind = key.rpartition(".")
    name = path.rpartition(".")[2]
    if (
        f"{name}.{kind}".endswith(("norm.weight", "norm.bias", "norm_weight", "norm_bias"))
        or name == "position_embeddings"
    ):
        return "replicated"
    if name in ("word_embeddings", "output_layer"):
        return "rows"
    sharding = next((each.sharding for each in MODULES if each.core.rpartition(".")[2] == name), None)
    return "replicated" if sharding == "columns" and kind == "bias" else sharding
