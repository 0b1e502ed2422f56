"""The layers for multi-token prediction in a class's files. The class itself builds none of them."""

from collections.abc import Iterator
from itertools import count

from unickpt.core.edits import rename_tensors, without
from unickpt.core.index import Index
from unickpt.core.report import Report
from unickpt.errors import UnsupportedCheckpointError, listed
from unickpt.models.canonical import make_translation_error
from unickpt.models.family import Family
from unickpt.models.tables import find_first_match
from unickpt.transfer.compare import are_equal


def _list_pairs(family: Family, table: str, depth: int, layers: int) -> Iterator[tuple[str, str]]:
    for pair in family.mtp.get(table, {}).items():
        for number in range(layers):
            first, second = (each.format(layer=depth + number, mtp=number) for each in pair)
            yield first, second


def _with_prefixes(index: Index, pairs: list[tuple[str, str]]) -> Index:
    def rename(name: str) -> str:
        return next((new + name[len(old) :] for old, new in pairs if name.startswith(f"{old}.")), name)

    return rename_tensors(index, rename) if pairs else index


def list_layer_numbers(index: Index, family: Family) -> dict[str, int]:
    """Of the tensors that are in a layer."""
    prefixes = tuple({name.partition("{layer}")[0] + "{layer}.{rest}" for name in family.names if "{layer}" in name})
    return {name: int(found[1]["layer"]) for name in index.tensors if (found := find_first_match(prefixes, name))}


def from_files(index: Index, family: Family, depth: int, report: Report) -> tuple[Index, int]:
    """With the MTP layers as further layers of the model, and their number."""
    if not family.mtp:
        return index, 0
    index = _with_prefixes(index, [(new, old) for old, new in _list_pairs(family, "names", depth, 1)])
    numbers = set(list_layer_numbers(index, family).values())
    layers = next(number for number in count() if depth + number not in numbers)
    copies = {name: other for name, other in _list_pairs(family, "copies", depth, layers) if name in index.model.names}
    own = {name: index.tensors[name] for name in copies if name in index.tensors}
    originals = {name: index.model.find(copies[name]) or index.model.find(family.embedding) for name in own}
    if differing := [
        name for name, each in originals.items() if not (each and are_equal(own[name].weight, each.weight))
    ]:
        problem = f"{index.path}: has {listed(differing, 2)} apart from the model's own, and Megatron shares them."
        report.refuse_if_strict(UnsupportedCheckpointError, problem, "its MTP layers may use the model's")
    report.omit_tensors([own[name] for name in differing], "no place", "Megatron's MTP layers use the model's")
    report.omit_tensors([own[name] for name in own if name not in differing], "redundant", "it copies the model's")
    return without(index, copies), layers


def to_files(index: Index, family: Family, depth: int, layers: int) -> Index:
    if layers > 1 and family.mtp.get("names"):
        raise make_translation_error(index, f"it has {layers} MTP layers, and a {family.architecture}'s files have one")
    copies = {
        name: index.model.aliases.get(other, other) for name, other in _list_pairs(family, "copies", depth, layers)
    }
    index = _with_prefixes(index, list(_list_pairs(family, "names", depth, layers)))
    return index.with_model(aliases={**index.model.aliases, **copies})


def select_in_files(index: Index, family: Family, depth: int) -> list[str]:
    """The names of the MTP layers' tensors in a class's files."""
    prefixes = tuple(f"{new}." for _, new in _list_pairs(family, "names", depth, 1))
    numbered = [name for name, layer in list_layer_numbers(index, family).items() if layer >= depth]
    return [*numbered, *(name for name in index.tensors if name.startswith(prefixes))] if family.mtp else []
