"""What Megatron's implementations call a GPT's tensors, as tables to and from one set of common names."""

import re
from collections.abc import Collection
from typing import NamedTuple

from unickpt.core.index import Index
from unickpt.frameworks.megatron.args import get_megatron
from unickpt.frameworks.megatron.dist_checkpoint import CoreInfo
from unickpt.models.core_layers import Layers, detect_layers
from unickpt.models.tables import Row

PIPELINE, PLAIN, CORE = "megatron-pipeline", "megatron", "megatron-core"
EMBEDDING, POSITIONS = "embedding.word_embeddings.weight", "embedding.position_embeddings.weight"
HEAD = "output_layer.weight"
QKV = "layers.{layer}.self_attention.query_key_value.{kind}"
NEVER_LEARNED = ("{path}.inv_freq",)

_IN_LAYER, _FINAL_NORM = "layers.{layer}.", "final_layernorm.{kind}"
# The modules of a layer in Megatron-DeepSpeed, in its order, and their keys in Transformer Engine's whole layer.
_MODULES = {
    "input_layernorm": "self_attention.layernorm_qkv.layer_norm_",
    "self_attention.query_key_value": "self_attention.layernorm_qkv.",
    "self_attention.dense": "self_attention.proj.",
    "post_attention_layernorm": "layernorm_mlp.layer_norm_",
    "mlp.dense_h_to_4h": "layernorm_mlp.fc1_",
    "mlp.dense_4h_to_h": "layernorm_mlp.fc2_",
}
DEEPSPEED_NAMES = (EMBEDDING, POSITIONS, *(f"{_IN_LAYER}{name}.{{kind}}" for name in _MODULES), _FINAL_NORM, HEAD)
_TIED = "tied_modules.embed."
_FIRST_LAYER = 2  # of a pipeline, after the cast to 16 bits and the embedding
_PIPELINE_LAYER = re.compile(r"([0-9]{1,6})\.self_attention\.")


class Naming(NamedTuple):
    """A scheme, and whether the layers are Transformer Engine's, which has names of its own inside a layer."""

    scheme: str
    uses_transformer_engine: bool = False
    layers: Layers | None = None  # how Megatron-Core holds them. A target may leave that to the model


def detect_naming(names: Collection[str]) -> Naming | None:
    """None unless they are the names of a Megatron language model, or of its first pipeline stage."""
    uses_transformer_engine = any(".self_attention.layernorm_qkv." in name for name in names)
    if f"language_model.{EMBEDDING}" in names:
        return Naming(PLAIN, uses_transformer_engine)
    if any(f"{owner}word_embeddings.weight" in names for owner in (_TIED, "1.")) and any(
        name.startswith(f"{_FIRST_LAYER}.self_attention.") for name in names
    ):
        return Naming(PIPELINE, uses_transformer_engine)
    if EMBEDDING in names and any(name.startswith("decoder.layers.") for name in names):
        return Naming(CORE, layers=detect_layers(names))
    return None


def count_pipeline_layers(names: Collection[str]) -> int:
    return len({match[1] for match in map(_PIPELINE_LAYER.match, names) if match})


def is_tied_pipeline(names: Collection[str]) -> bool:
    return any(name.startswith(_TIED) for name in names)


def make_table(naming: Naming, layers: int, is_tied: bool) -> list[Row]:
    """From Megatron-DeepSpeed's names to the common ones. Only a pipeline's depend on the model."""
    if naming.scheme == PLAIN:
        owners = {f"language_model.encoder.{_IN_LAYER}": _IN_LAYER}
        ends = ("language_model.embedding.", "language_model.encoder.final_layernorm.", "language_model.output_layer.")
    else:
        owners = {f"{_FIRST_LAYER + layer}.": f"layers.{layer}." for layer in range(layers)}
        ends = (_TIED if is_tied else "1.", f"{_FIRST_LAYER + layers}.", f"{_FIRST_LAYER + layers + 1}.lm_head.")
    inner = [(f"{own}{{kind}}", f"{name}.{{kind}}") for name, own in _MODULES.items() if naming.uses_transformer_engine]
    rows = [Row(own + a, (common + b,)) for own, common in owners.items() for a, b in (*inner, ("{rest}", "{rest}"))]
    commons = ("embedding.{rest}", _FINAL_NORM, "output_layer.{kind}")
    return rows + [Row(own + name.partition(".")[2], (name,)) for own, name in zip(ends, commons, strict=True)]


def list_tied_aliases(names: Collection[str]) -> dict[str, str]:
    """A pipeline saves its tied embedding under the number of its first layer."""
    return {f"1.{name.removeprefix(_TIED)}": name for name in names if name.startswith(_TIED)}


def is_from_megatron(index: Index) -> bool:
    """Whether the files or the names show that its tensors are Megatron's."""
    return CoreInfo in index.details or bool(get_megatron(index) or detect_naming(set(index.model.names)))
