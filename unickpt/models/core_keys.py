"""What the keys in Megatron-Core's files mean."""

import re
from typing import Literal, NamedTuple

from unickpt.models.catalog import MTP, Catalog, Member, Sharding
from unickpt.models.core_layers import HYBRID_NORM

LAYERS, EXPERTS, FINAL_NORM = "decoder.layers.", "mlp.experts.experts.", "decoder.final_layernorm."
# The local layers save these norms as if they were a part of the next module, as they are in Transformer Engine's.
LOCAL_NORMS = {"input_layernorm": "self_attention.linear_qkv", "pre_mlp_layernorm": "mlp.linear_fc1"}
_NUMBER = r"([0-9]{1,6})\."
_IN_LAYER = re.compile(rf"{re.escape(LAYERS)}(?:{_NUMBER})?(.+)")
_IN_MTP = re.compile(rf"mtp\.layers\.{_NUMBER}((?:transformer|mtp_model)_layer\.(?:layers\.{_NUMBER})?)?(.+)")
_BUFFERS = (".expert_bias", ".inv_freq", ".local_tokens_per_expert")


class Key(NamedTuple):
    """A key in parts. `name` is what follows the layer; for an MTP layer's own modules it begins with `mtp.`."""

    block: Literal["model", "decoder", "mtp"]
    layer: int | None  # None if the tensor stacks the layers, or is in none
    name: str
    half: int = 0  # of an MTP layer in a hybrid model

    def find(self, catalog: Catalog) -> Member | None:
        return catalog.find(self.name, is_in_layer=self.block != "model")


def parse_key(key: str) -> Key:
    if match := _IN_LAYER.fullmatch(key):
        return Key("decoder", None if match[1] is None else int(match[1]), match[2])
    if match := _IN_MTP.fullmatch(key):
        return Key("mtp", int(match[1]), match[4] if match[2] else MTP + match[4], int(match[3] or 0))
    return Key("model", None, key.replace(HYBRID_NORM, FINAL_NORM))


def list_spellings(key: str, catalog: Catalog) -> list[str]:
    """The keys that its tensor has in any spec of the layers. The first is the one under its own module."""
    parts = parse_key(key)
    if not (member := parts.find(catalog)) or not member.module.fused_into:
        return [key]
    prefix = key.removesuffix(parts.name)
    return [prefix + member._replace(host=host).key for host in (None, *member.module.fused_into)]


def is_expert(key: str) -> bool:
    return f".{EXPERTS}" in key


def is_linear_weight(key: str) -> bool:
    return bool(re.search(r"\.(linear_\w+|\w+_proj)\.weight(\.\w+)?$", key))


def is_buffer(key: str, catalog: Catalog) -> bool:
    member = parse_key(key).find(catalog)
    return member.kind in member.module.buffers if member else key.endswith(_BUFFERS)


def count_stacked_dims(key: str) -> int:
    """How many of a saved tensor's dimensions count layers and experts."""
    return (parse_key(key)[:2] == ("decoder", None)) + is_expert(key)


def find_sharding(key: str, catalog: Catalog) -> Sharding | None:
    """How TP shards a tensor, in a layer or not. A job's own modules go by their last name."""
    path, _, kind = (key := parse_key(key).name).rpartition(".")
    if key.endswith(("norm.weight", "norm.bias", "norm_weight", "norm_bias")):
        return "replicated"
    member = catalog.find(key, is_in_layer=True) or catalog.find(key, is_in_layer=False)
    name = path.rpartition(".")[2]
    alike = (each for each in catalog.modules if each.core.rpartition(".")[2] == name and kind in each.kinds)
    module = member.module if member else next(alike, None)
    sharding = module.sharding if module else None
    return "replicated" if sharding == "columns" and kind == "bias" else sharding
