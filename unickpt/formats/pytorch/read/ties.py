"""A state dict lists a tied parameter under each of its names."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from unickpt.core.builder import IndexBuilder
from unickpt.core.names import first_holders
from unickpt.core.tensor import Tensor
from unickpt.core.view import Deferred
from unickpt.transfer.samples import are_equal


def join_ties(index: IndexBuilder, recorded: dict[str, str], has_optimizer: bool, peek: bool) -> None:
    """Keeps one tensor for all the names of a parameter. `recorded` are the aliases that an export wrote down.

    Without `peek` no tensor data is read, and checksums alone decide.
    """
    _join(index, {alias: name for alias, name in recorded.items() if name in index.tensors and name not in recorded})
    _join(index, _sharing_storage(index))
    if has_optimizer:
        _join(index, _equal_to_a_trained_one(index, peek))


def _join(index: IndexBuilder, aliases: dict[str, str]) -> None:
    index.aliases = {alias: aliases.get(name, name) for alias, name in index.aliases.items()} | aliases
    index.spare_copies += [index.tensors.pop(alias).weight for alias in aliases if alias in index.tensors]


def _sharing_storage(index: IndexBuilder) -> dict[str, str]:
    tensors = sorted(index.tensors.values(), key=lambda tensor: (-len(tensor.states), tensor.role != "trained"))
    places = {t.name: tuple(_addresses(t)) for t in tensors if t.weight.numel and t.role != "buffer"}
    return {alias: name for alias, name in first_holders(places) if len(index.tensors[alias].states) == 1}


def _equal_to_a_trained_one(index: IndexBuilder, peek: bool) -> dict[str, str]:
    """FSDP saves each name apart. A matrix that the optimizer does not update follows a trained one by being it."""
    trained: dict[Any, list[Tensor]] = defaultdict(list)
    for tensor in index.with_role("trained"):
        trained[tensor.shape, tensor.dtype].append(tensor)
    aliases = {}
    for tensor in index.with_role("frozen"):
        if len(tensor.shape) > 1 and tensor.weight.numel:
            same = [other for other in trained[tensor.shape, tensor.dtype] if _have_same_checksums(tensor, other)]
            if len(same) == 1 and (not peek or are_equal(tensor.weight, same[0].weight)):
                aliases[tensor.name] = same[0].name
    return aliases


def _addresses(tensor: Tensor) -> Iterator[Any]:
    for box, (copy, *_) in tensor.weight.pieces:
        if isinstance(copy, Deferred):
            yield box, id(copy.chunk)
        else:
            record, start, _ = next(copy.runs())
            yield box, id(record), start, copy.resolve().strides, copy.dtype


def _have_same_checksums(one: Tensor, other: Tensor) -> bool:
    """It stops at the first that differs, so it opens few chunks."""
    if [piece.box for piece in one.weight.pieces] != [piece.box for piece in other.weight.pieces]:
        return False
    for pieces in zip(one.weight.pieces, other.weight.pieces, strict=True):
        shards = [piece.copies[0].resolve() for piece in pieces]
        first, second = (next(shard.runs()) for shard in shards)
        if first.record.crc is None or shards[0].strides != shards[1].strides:
            return False
        if (first.record.crc, *first[1:]) != (second.record.crc, *second[1:]):
            return False
    return True
