"""What Megatron's implementations call a GPT's tensors, as tables to and from one set of common names."""

import re
from collections.abc import Collection
from typing import NamedTuple

from unickpt.core.index import Index
from unickpt.frameworks.megatron.args import get_megatron
from unickpt.frameworks.megatron.dist_checkpoint import CoreInfo
from unickpt.models.modules import MLP_NORM, TRANSLATED
from unickpt.models.tables import Row

PIPELINE, PLAIN, CORE = "megatron-pipeline", "megatron", "megatron-core"
EMBEDDING, POSITIONS = "embedding.word_embeddings.weight", "embedding.position_embeddings.weight"
HEAD = "output_layer.weight"
QKV = "layers.{layer}.self_attention.query_key_value.{kind}"
NEVER_LEARNED = ("{path}.inv_freq",)

_IN_LAYER, _FINAL_NORM = "layers.{layer}.", "final_layernorm.{kind}"
_ONE_EXPERT = [f"{_IN_LAYER}{each.canonical}.{{kind}}".replace("experts.", "experts.{expert}.") for each in TRANSLATED]
COMMON_NAMES = (EMBEDDING, POSITIONS, *_ONE_EXPERT, _FINAL_NORM, HEAD)
EXPERT_ROWS = [Row(name.replace("{expert}.", ""), (name,)) for name in _ONE_EXPERT if "{expert}" in name]
_TIED = "tied_modules.embed."
_FIRST_LAYER = 2  # of a pipeline, after the cast to 16 bits and the embedding
_PIPELINE_LAYER = re.compile(r"([0-9]{1,6})\.self_attention\.")


class Naming(NamedTuple):
    """A scheme, and whether the layers are Transformer Engine's, which has names of its own inside a layer."""

    scheme: str
    uses_transformer_engine: bool = False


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
        return Naming(CORE)
    return None


def count_pipeline_layers(names: Collection[str]) -> int:
    return len({match[1] for match in map(_PIPELINE_LAYER.match, names) if match})


def is_tied_pipeline(names: Collection[str]) -> bool:
    return any(name.startswith(_TIED) for name in names)


def make_table(naming: Naming, layers: int, is_tied: bool) -> list[Row]:
    """Its wholes have the scheme's names, and its parts the common ones. Only a pipeline's depend on the model."""
    if naming.scheme == CORE:
        names = [(each.canonical, each.saved_prefix) for each in TRANSLATED]
        names.append((MLP_NORM.canonical, f"{MLP_NORM.core}."))  # before experts it is a module of its own
        stacked = [Row(f"decoder.layers.{core}{{kind}}", (f"{_IN_LAYER}{own}.{{kind}}",)) for own, core in names]
        return [*stacked, Row(f"decoder.{_FINAL_NORM}", (_FINAL_NORM,))]
    if naming.scheme == PLAIN:
        owners = {f"language_model.encoder.{_IN_LAYER}": _IN_LAYER}
        ends = ("language_model.embedding.", "language_model.encoder.final_layernorm.", "language_model.output_layer.")
    else:
        owners = {f"{_FIRST_LAYER + layer}.": f"layers.{layer}." for layer in range(layers)}
        ends = (_TIED if is_tied else "1.", f"{_FIRST_LAYER + layers}.", f"{_FIRST_LAYER + layers + 1}.lm_head.")
    renamed = [each for each in TRANSLATED if each.engine and naming.uses_transformer_engine]
    inner = [(f"{each.engine}{{kind}}", f"{each.canonical}.{{kind}}") for each in renamed]
    rows = [Row(own + a, (common + b,)) for own, common in owners.items() for a, b in (*inner, ("{rest}", "{rest}"))]
    commons = ("embedding.{rest}", _FINAL_NORM, "output_layer.{kind}")
    return rows + [Row(own + name.partition(".")[2], (name,)) for own, name in zip(ends, commons, strict=True)]


def list_tied_aliases(names: Collection[str]) -> dict[str, str]:
    """A pipeline saves its tied embedding under the number of its first layer."""
    return {f"1.{name.removeprefix(_TIED)}": name for name in names if name.startswith(_TIED)}


def is_from_megatron(index: Index) -> bool:
    """Whether the files or the names show that its tensors are Megatron's."""
    return CoreInfo in index.details or bool(get_megatron(index) or detect_naming(set(index.model.names)))
