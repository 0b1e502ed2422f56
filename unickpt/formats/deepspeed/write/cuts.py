"""Each tensor's shards for the target's TP."""

import os
from contextlib import suppress
from dataclasses import replace
from itertools import filterfalse
from typing import Any

from unickpt.core import limits
from unickpt.core.geometry import Shape, with_dim
from unickpt.core.index import Index
from unickpt.core.objects import fields
from unickpt.core.placement import Placement
from unickpt.core.tensor import Tensor
from unickpt.core.view import Tiling, View
from unickpt.errors import PlacementError, UsageError, cannot_reshape, listed
from unickpt.formats.deepspeed.write.target import ZeroTarget
from unickpt.frameworks.deepspeed.recorded import INFO_KEY, Recorded, find_simplest_placement
from unickpt.frameworks.megatron.args import get_megatron
from unickpt.models.neox import get_neox
from unickpt.models.tp_rules import make_preset_rules
from unickpt.models.vocabulary import count_padded_rows, describe_lacking_padding, describe_padding_change, with_rows
from unickpt.sharding.rules import Rules, make_rule_examples
from unickpt.sharding.slots import LocalShard
from unickpt.storage import source

_HEAD_KEYS = ("num_attention_heads", "num_key_value_heads", "num_kv_heads")
_NOT_BY_HEADS = ("mlp", "lm_head")
_LARGEST_LISTED_DEGREE = 256
_WITHOUT_VOCABULARY = (Placement(), Placement("split"))


class Cuts:
    """Every tensor's cuts for the target's TP. Making it raises if there are none."""

    def __init__(self, index: Index, target: ZeroTarget) -> None:
        self._index, self._target, self._tp = index, target, target.layout.tp
        self._tilings: dict[str, Tiling] = {}
        self._cuts: dict[tuple[str, int], LocalShard] = {}
        self.padded_vocab_size: int | None = None
        self._is_autotp = "affine_map" in fields(index.training.value(INFO_KEY))
        recorded = Recorded(fields(index.training.value(INFO_KEY)), index.path)
        if self._tp == index.layout.tp > 1:  # its shards may be uneven
            maps = ((tensor, recorded.find_map(name)) for name, tensor in index.tensors.items())
            # A rule may have overruled the map.
            self._tilings = {
                t.name: tiling for t, tiling in maps if tiling and find_simplest_placement(tiling) == t.placement
            }
        self._tensors = {**index.tensors, **_exported_vocabularies(index, recorded.vocab_size)}
        rest = [tensor for name, tensor in self._tensors.items() if name not in self._tilings]
        if self._tp > 1:
            self._check_placements(rest)
            self._check_divisibility(rest)
        self._tilings |= {tensor.name: self._tiling(tensor) for tensor in rest}
        self._note_padding()
        self._tensors |= {tensor.name: self._pad(tensor) for tensor in rest if tensor.placement.vocab_size}

    def shape(self, name: str, rank: int) -> Shape:
        return self._tilings[name].shard_shapes[rank]

    def cut(self, name: str, rank: int) -> LocalShard:
        tensor, tiling = self._tensors[name], self._tilings[name]
        cut = self._cuts.get((name, rank)) or LocalShard(tensor, tensor.placement, tiling, rank)
        if self._tp > 1 or tensor.placement.kind != "unknown":  # else its views are the tensor's own
            self._cuts[name, rank] = cut
        return cut

    def weight(self, name: str, dtype: str, rank: int) -> View:
        """The model's own copy where the source has it in this type, which saves reading the master twice."""
        tensor = self._tensors[name]
        if tensor.working is None or tensor.working.dtype != dtype or tensor.placement.kind == "sum":
            return self.cut(name, rank).view()
        return tensor.working.cut(self._tilings[name], rank)

    def is_master(self, name: str, view: View, rank: int) -> bool:
        """Whether this result of `weight` is what the optimizer's shards hold too."""
        tensor = self._tensors[name]
        return tensor.role == "trained" and view is not tensor.working and view is self.cut(name, rank).view()

    def _pad(self, tensor: Tensor) -> Tensor:
        """Rows past those that the saving job had are new, even where a universal folder stores zeros for them."""
        rows, before = self._tilings[tensor.name].shape[0], count_padded_rows(self._index, tensor)
        if tensor.shape[0] <= before < min(tensor.weight.shape[0], rows):
            tensor = with_rows(tensor, before)
        return with_rows(tensor, rows) if rows > tensor.weight.shape[0] else tensor

    def _whole_shape(self, tensor: Tensor, tp: int) -> Shape:
        placement, shape = tensor.placement, tensor.weight.shape
        if placement.vocab_size is None:
            return shape
        if (megatron := get_megatron(self._index)) and megatron.has_chosen_padding and tp == self._index.layout.tp:
            natural = megatron.padded_vocab_size
            limits.check(self._index.path, "its vocabulary's padding", natural - shape[0], limits.VOCABULARY_MULTIPLE)
        else:
            natural = placement.padded_vocab(tp) if placement.vocab_multiple else shape[0]
        rows = self._target.wanted.padded_vocab_size or natural
        if rows < placement.vocab_size:
            raise UsageError(f"--padded-vocab-size {rows} is smaller than the vocabulary of {placement.vocab_size}.")
        return with_dim(shape, 0, rows)

    def _tiling(self, tensor: Tensor) -> Tiling:
        placement, whole = tensor.placement, self._whole_shape(tensor, self._tp)
        if placement.kind != "split" or self._tp == 1:
            return Tiling.replicated(whole, self._tp)
        size, rest = divmod(whole[placement.dim], self._tp)
        return placement.tiling([with_dim(whole, placement.dim, size + (rank < rest)) for rank in range(self._tp)])

    def _may_be_uneven(self, tensor: Tensor) -> bool:
        """Outside attention, AutoTP gives what is left over to the first ranks."""
        is_unconstrained = tensor.placement.vocab_size is not None or any(word in tensor.name for word in _NOT_BY_HEADS)
        return self._is_autotp and is_unconstrained and tensor.placement.blocks == (1,)

    def _check_placements(self, tensors: list[Tensor]) -> None:
        index = self._index
        if mapped := [tensor.name for tensor in tensors if tensor.placement.kind == "mapped"]:
            raise cannot_reshape(
                index.path, f"AutoTP shards {listed(mapped, 3)} in a way that holds only for TP{index.layout.tp}"
            )
        unknown = [t.name for t in tensors if t.placement == Placement() and t.role != "buffer" and t.shape]
        if unknown:
            problems = {name: f"{index.path}: nothing says how TP{self._tp} cuts {name}" for name in unknown}
            raise PlacementError(*make_rule_examples(problems))

    def _check_divisibility(self, tensors: list[Tensor]) -> None:
        split = [tensor for tensor in tensors if tensor.placement.kind == "split"]
        heads = _head_counts(self._index) if split else {}

        def errors(tp: int) -> list[str]:
            found = [f"{key} ({count})" for key, count in heads.items() if count % tp]
            for tensor in filterfalse(self._may_be_uneven, split):
                size = self._whole_shape(tensor, tp)[tensor.placement.dim]
                if size % (tp * sum(tensor.placement.blocks)):
                    hint = "; --padded-vocab-size can pad it" if tensor.placement.vocab_size else ""
                    found.append(f"{tensor.name} ({size} on dim {tensor.placement.dim}{hint})")
            return found

        if found := errors(self._tp):
            degrees = [tp for tp in range(1, _LARGEST_LISTED_DEGREE + 1) if not errors(tp)]
            raise UsageError(
                f"{self._index.path}: TP{self._tp} does not divide {listed(found, 3)}. TP can be "
                f"{listed(degrees, 20)}. For uneven shards, resume with the plugin (`python -m unickpt.run SCRIPT`)."
            )
        if split and not heads and self._tp != self._index.layout.tp:
            self._target.notes.append(f"Assumed that the heads and KV heads divide by {self._tp}: no file counts them.")

    def _note_padding(self) -> None:
        index, target = self._index, self._target
        vocabularies = [tensor for tensor in self._tensors.values() if tensor.placement.vocab_size]
        if not vocabularies:
            if target.wanted.padded_vocab_size:
                raise UsageError(f"{index.path}: no tensor is known as a vocabulary. Give it a rule with vocab_size.")
            return
        tensor = vocabularies[0]
        self.padded_vocab_size = rows = self._tilings[tensor.name].shape[0]
        if rows != (before := count_padded_rows(index, tensor)):
            remedy = f"--padded-vocab-size {before} keeps it." if before % self._tp == 0 else ""
            target.notes.append(describe_padding_change(tensor.name, before, rows, remedy))
        elif rows > tensor.weight.shape[0]:
            target.notes.append(describe_lacking_padding(tensor.name))


def _exported_vocabularies(index: Index, size: int | None) -> dict[str, Tensor]:
    """An export of a Megatron run has lost its padding and its placements, but the job still pads."""
    if not size or not (megatron := get_megatron(index)):
        return {}
    plain = [t for t in index.tensors.values() if t.placement in _WITHOUT_VOCABULARY and t.shape[:1] == (size,)]
    preset = make_preset_rules(megatron, size) if plain else Rules()
    return {t.name: replace(t, placement=found) for t in plain if (found := preset.find(t.name)) and found.vocab_size}


def _head_counts(index: Index) -> dict[str, int]:
    """From the run's arguments, or the config.json that a Trainer saves above the tag."""
    settings: Any = (recorded := get_megatron(index) or get_neox(index)) and recorded.args
    path = os.path.join(os.path.dirname(index.path), "config.json")
    if settings is None and source.exists(path):
        with suppress(ValueError, RecursionError):
            settings = source.read_json(path)
    return {key: count for key in _HEAD_KEYS if type(count := fields(settings).get(key)) is int}
