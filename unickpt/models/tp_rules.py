"""Megatron-DeepSpeed's placements, from the `args` that it saves. Its own patterns leave too much out."""

from typing import Any

from unickpt.core import limits
from unickpt.core.placement import Placement
from unickpt.errors import Malformed
from unickpt.frameworks.megatron.args import OWN_MULTIPLE, MegatronInfo
from unickpt.sharding.patterns import Pattern
from unickpt.sharding.rules import Rule, Rules, reduce_ratios

_MLP_INPUT = ("fc1_weight", "fc1_bias", "dense_h_to_4h.weight", "dense_h_to_4h.bias")
_ATTENTION = r"(self_|inter_)?attention"
# Transformer Engine fuses each norm into the layer after it: `layernorm_qkv.weight` is the QKV weight.
_REPLICATED = (
    r"(?!layernorm_(qkv|query|mlp|linear)\.)\w*norm\w*\.(weight|bias)|layer_norm_(weight|bias)"
    rf"|(position|tokentype)_embeddings\.weight|({_ATTENTION}\.(dense|proj)|dense_4h_to_h)\.bias|fc2_bias"
    r"|deepspeed_moe\.gate\.wg\.weight|(mlp\.(coefficient|router)|(pooler|lm_head)\.dense|binary_head)\.(weight|bias)"
    r"|inv_freq"
)


def has_gate(name: str, rows: int, megatron: MegatronInfo) -> bool:
    """Whether an MLP's first layer is gated. The forks have different flags for that, so its size tells."""
    return name.endswith(_MLP_INPUT) and rows == 2 * (megatron.args.get("ffn_hidden_size") or -1)


def make_preset_rules(megatron: MegatronInfo, vocab_size: int | None) -> Rules:
    """The placement of every layer that it has."""
    args = megatron.args
    heads = args["num_attention_heads"]
    kv_heads = args.get("num_key_value_heads") or heads
    qkv = reduce_ratios([heads, kv_heads, kv_heads]) if megatron.has_qkv_blocks else (1,)
    multiple = (args.get(OWN_MULTIPLE) or args.get("make_vocab_size_divisible_by")) if vocab_size else None
    size, multiple = int(vocab_size or args["padded_vocab_size"]), int(multiple or 0)
    if size < 1 or not 0 <= multiple <= limits.VOCABULARY_MULTIPLE:
        raise Malformed("the vocabulary's size or padding is out of range")
    is_gated = args.get("swiglu") or args.get("glu_activation")  # the second is BigScience's
    by_suffix = {
        r"(word_embeddings|lm_head|output_layer)\.weight|lm_head\.bias": Placement(
            "split", vocab_size=size, vocab_multiple=multiple or None
        ),
        r"query_key_value\.(weight|bias)": Placement("split", blocks=qkv),
        rf"{_ATTENTION}\.(query|key_value)\.(weight|bias)": Placement("split"),
        r"dense_h_to_4h\.(weight|bias)": Placement("split", blocks=(1, 1) if is_gated else (1,)),
        # Transformer Engine interleaves by head, whichever order Megatron's own layer has.
        rf"{_ATTENTION}\.(layernorm_)?(qkv|query)\.((query|key|value)_)?(weight|bias)": Placement("split"),
        r"fc1_(weight|bias)": Placement("split"),
        rf"({_ATTENTION}\.(dense|proj)|dense_4h_to_h)\.weight|fc2_weight": Placement("split", dim=1),
        _REPLICATED: Placement("replicated"),
    }
    layout = "[Q|K|V] on each rank" if megatron.has_qkv_blocks else "QKV interleaved by head"
    origin = f"the Megatron-DeepSpeed preset ({layout})"
    rules = [Rule(Pattern(rf"(.*\.)?({suffix})", origin), placement) for suffix, placement in by_suffix.items()]
    final_norm = Rule(Pattern(r"\d+\.(weight|bias)", origin), Placement("replicated"))
    return Rules(origin, (*rules, final_norm))


def read_declared_placement(parameter: Any) -> Placement | None:
    """The placement in the attributes that Megatron, and layers written for it, set on a live parameter."""
    if getattr(parameter, "tensor_model_parallel", False) and getattr(parameter, "partition_dim", -1) >= 0:
        return Placement("split", parameter.partition_dim, (1,) * getattr(parameter, "partition_stride", 1))
    return None
