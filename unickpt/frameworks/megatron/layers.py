"""How Megatron-DeepSpeed arranges and saves its layers."""

from typing import Any

from unickpt.errors import UsageError, listed


def is_trained_on_first_stage_only(name: str) -> bool:
    return name.endswith(("position_embeddings.weight", "tokentype_embeddings.weight"))


def is_never_saved(name: str) -> bool:
    """Whether it is the buffer, made from `args`, that Megatron leaves out of a save without a pipeline."""
    return name.endswith("language_model.rotary_pos_emb.inv_freq")


def is_in_transformer_layer(name: str) -> bool:
    return ".self_attention." in name


def list_stage_starts(layers: list[int], pp: int) -> list[int]:
    """The first layer of each later stage. All get as many transformer layers, and the ends get what is left."""
    if len(layers) % pp:
        degrees = [degree for degree in range(1, len(layers) + 1) if len(layers) % degree == 0]
        raise UsageError(f"{len(layers)} layers do not divide into PP{pp}. PP can be {listed(degrees, 20)}.")
    return layers[len(layers) // pp :: len(layers) // pp]


def nest_module(module: dict[str, Any]) -> dict[str, Any]:
    """A state dict as it is saved without a pipeline: nested by the language model's and the embedding's parts."""
    root: dict[str, Any] = {}
    for name, value in module.items():
        depth = 3 if name.startswith("language_model.embedding.") else 2 if name.startswith("language_model.") else 1
        *owners, key = name.split(".", depth)
        node = root
        for owner in owners:
            node = node.setdefault(owner, {})
        node[key] = value
    return root
