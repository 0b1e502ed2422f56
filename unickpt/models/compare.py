"""Brings two checkpoints under one set of names, for `diff`."""

from collections.abc import Sequence

from unickpt.core.edits import without
from unickpt.core.index import Index
from unickpt.frameworks.megatron.args import get_megatron
from unickpt.models import hub_names, huggingface, megatron, tables
from unickpt.models.canonical import HF, Target
from unickpt.models.family import Family
from unickpt.models.schemes import CORE
from unickpt.models.translate import detect_saved_naming, find_saved_config, translate_index


def bring_to_one_scheme(first: Index, second: Index, families: Sequence[Family]) -> tuple[Index, Index]:
    """It changes the one that tells the most about itself: Megatron's args, where a config.json may be lacking."""
    if (
        detect_saved_naming(second).scheme == HF
        or detect_saved_naming(first).scheme == CORE != detect_saved_naming(second).scheme
    ):
        first = _named_like(first, second, families)
    elif not (
        detect_saved_naming(first).scheme == HF and not any(family.is_in(first.model.names) for family in families)
    ):
        second = _named_like(second, first, families)
    if (
        detect_saved_naming(first).scheme == detect_saved_naming(second).scheme == HF
        and first.tensors.keys() != second.tensors.keys()
    ):
        return _as_on_the_hub(first, second, families), _as_on_the_hub(second, first, families)
    return first, second


def _named_like(index: Index, other: Index, families: Sequence[Family]) -> Index:
    naming = detect_saved_naming(other)
    if naming.scheme != HF:
        order = megatron.get_qkv_order(naming, get_megatron(other))
        rows = next((t.weight.shape[0] for t in other.tensors.values() if t.placement.vocab_size), None)
        return translate_index(index, Target(naming, order, rows, is_live=True), families)
    if not (fitting := [family for family in families if family.is_in(other.model.names)]):
        return index
    embedding = huggingface.with_prefix(other, fitting[0]).model.find(fitting[0].embedding)
    config = find_saved_config(other) if _lacks_settings(index) else None
    return translate_index(
        index, Target(naming, rows=embedding.shape[0] if embedding else None, config=config), fitting
    )


def _lacks_settings(index: Index) -> bool:
    info = get_megatron(index)
    return bool(info and info.args.keys().isdisjoint(("layernorm_epsilon", "norm_epsilon")))


def _as_on_the_hub(index: Index, other: Index, families: Sequence[Family]) -> Index:
    """Of two transformers models, the one with the names in memory takes the other's."""
    for family in families:
        if family.embedding in other.model.names and family.is_in(index.model.names):
            index = huggingface.with_prefix(index, family)
        if family.is_in(index.model.names):  # a mask that only one side saved
            index = without(index, set(tables.select_matching(family.ignored, index.tensors)).difference(other.tensors))
    lacking = set(other.model.names).difference(index.model.names)
    rows = [row for table in hub_names.TABLES.values() for row in table]
    return tables.split(index, [row for row in dict.fromkeys(rows) if tables.select_matching(row.parts, lacking)])
