"""Brings two checkpoints under one set of names, for `diff`."""

from collections.abc import Sequence
from contextlib import suppress

from unickpt.core.edits import rename_tensors, without
from unickpt.core.index import Index
from unickpt.core.report import Report
from unickpt.frameworks.huggingface.config import get_architecture
from unickpt.frameworks.megatron.args import get_megatron
from unickpt.models import expert_stacks, huggingface, megatron, tables
from unickpt.models.autoep import from_autoep
from unickpt.models.canonical import HF, Target
from unickpt.models.catalog import Catalog
from unickpt.models.class_names import ClassNames, is_saved_pretrained
from unickpt.models.class_probe import Unanswered
from unickpt.models.core_keys import list_spellings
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
    if detect_saved_naming(first).scheme == detect_saved_naming(second).scheme == CORE:
        return _spell_alike(first, second, families[0].catalog)
    if (
        detect_saved_naming(first).scheme == detect_saved_naming(second).scheme == HF
        and first.tensors.keys() != second.tensors.keys()
    ):
        first, second = _as_in_memory(first, second, families), _as_in_memory(second, first, families)
        return _by_their_class(first, second) if first.tensors.keys() != second.tensors.keys() else (first, second)
    return first, second


def _spell_alike(first: Index, second: Index, catalog: Catalog) -> tuple[Index, Index]:
    """A norm's key depends on the spec of the layers, and what we write has it under several."""
    if set(first.model.names) == set(second.model.names):
        return first, second
    keys = {list_spellings(key, catalog)[0]: key for key in first.tensors}
    one, other = (
        rename_tensors(index, lambda key: keys.get(list_spellings(key, catalog)[0], key)) for index in (first, second)
    )
    return one, other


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


def _as_in_memory(index: Index, other: Index, families: Sequence[Family]) -> Index:
    """Of two transformers models, the one with the names of the files takes the other's."""
    index = from_autoep(index)
    for family in families:
        if family.embedding in other.model.names and family.is_in(index.model.names):
            index = huggingface.with_prefix(index, family)
        if family.is_in(index.model.names):  # a mask that only one side saved
            index = without(index, set(tables.select_matching(family.ignored, index.tensors)).difference(other.tensors))
            if expert_stacks.has_stacks(from_autoep(other).model.names, family):
                index = expert_stacks.stack_experts(index, family)
    return index


def _by_their_class(first: Index, second: Index) -> tuple[Index, Index]:
    """If just one has the layout of `save_pretrained`. Only transformers knows how that differs."""
    saved = [index for index in (first, second) if is_saved_pretrained(index)]
    config = find_saved_config(saved[0]) if len(saved) == 1 else None
    if not config or not (architecture := get_architecture(config.values)):
        return first, second
    with suppress(Unanswered):
        moved = ClassNames.of(config.values, architecture).to_memory(saved[0], Report(), keep=saved[0].model.names)
        return (moved, second) if saved[0] is first else (first, moved)
    return first, second
