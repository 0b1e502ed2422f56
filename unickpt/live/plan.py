"""Plan what one rank is going to load, from its shard of each tensor. Nothing here changes the job."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import prod
from operator import ge

from unickpt.core.dtypes import FLOATS, itemsize
from unickpt.core.geometry import Box, Shape, with_dim
from unickpt.core.index import Index
from unickpt.core.payload import Payload
from unickpt.core.placement import Placement
from unickpt.core.tensor import Tensor
from unickpt.core.training import Group
from unickpt.core.view import Tiling
from unickpt.core.view_ops import stack, transpose, unstack
from unickpt.errors import UsageError
from unickpt.live.adapters.base import Adapter
from unickpt.live.fill import Destination, get_dtype_name, list_records
from unickpt.live.model.extra_state import ModuleState
from unickpt.live.model.hooks import HookEffects
from unickpt.live.model.match import find_lost_ties, match
from unickpt.live.model.match_report import MatchReport
from unickpt.live.model.tensors import LiveTensor, to_local
from unickpt.live.objects import ObjectBuilder
from unickpt.live.optim.partitions import Partition
from unickpt.live.optim.plan import OptimizerPlan
from unickpt.live.request import Request
from unickpt.live.training import TrainingState
from unickpt.models.vocabulary import describe_live_padding, with_rows
from unickpt.sharding.patterns import Pattern
from unickpt.sharding.rules import Rule, Rules
from unickpt.sharding.slots import LocalShard, list_slots, make_payload
from unickpt.transfer.reader import ViewReader

Shapes = dict[str, list[Shape]]  # by local name, on each TP rank


class Misshapen(ValueError):
    """The live tensor is not a cut of the saved one."""


class Longer(Misshapen):
    """The live tensor has all of the saved one, and more."""


class Unplaced(ValueError):
    """Nothing says which cut it is."""


def add_same_tp_rules(rules: Rules, shapes: dict[str, list[Shape]]) -> Rules:
    """Rules for an unchanged TP, where any join that the cut undoes gives each rank its own shard back."""
    origin = rules.origin or "the unchanged TP"
    placements = {}
    for name, shards in shapes.items():
        uneven = [dim for dim, sizes in enumerate(zip(*shards, strict=False)) if len(set(sizes)) > 1]
        if not shards[0]:
            placements[re.escape(name)] = Placement("replicated")
        elif uneven and uneven[0]:
            placements[re.escape(name)] = Placement("split", uneven[0])
    placements[".*"] = Placement("split")
    return Rules(origin, (*rules.rules, *(Rule(Pattern(text, origin), how) for text, how in placements.items())))


def shard_for(
    live: LiveTensor, tensor: Tensor, shapes: list[Shape], tp_rank: int, rules: Rules, preset: Rules, grow: bool
) -> LocalShard:
    """This rank's cut, given the tensor's `shapes` on every TP rank.

    The result leaves unfilled only what the tensor has grown by, and the optimizer's state for new padding rows.
    """
    try:
        cut = _choose(live, tensor, shapes, tp_rank, rules.find(live.name), preset.find(live.name))
    except Unplaced:
        raise
    except ValueError as error:
        raise Misshapen(f"{live.name} ({error})") from None
    if live.role != "buffer" and tensor.weight.dtype in FLOATS and not live.tensor.is_floating_point():
        if not live.tensor.is_complex():  # a cast would drop the fractions, where quantising scales them
            raise Misshapen(f"{live.name} (saved as {tensor.weight.dtype}; the model has {live.tensor.dtype})")
    whole, saved = cut.tiling.shape, tensor.weight.shape
    rows = cut.placement.vocab_size or tensor.placement.vocab_size
    is_repadded = rows and len(whole) == len(saved) and whole[1:] == saved[1:] and min(whole[0], saved[0]) >= rows
    misfit = f"{live.name} (saved as {list(saved)}; the model has {list(whole)})"
    if cut.tiling.shard_shapes[cut.rank] != live.shape:
        raise Misshapen(misfit)
    if whole != saved and not (is_repadded and not (grow and has_grown(cut))):
        if not has_grown(cut) or len(cut.placement.blocks) > 1:
            raise Misshapen(misfit)
        if not grow:
            raise Longer(misfit)
        states = {state: tensor.unpadded(state) for state in tensor.states}  # new tokens do not begin as old padding
        tensor, saved, is_repadded = replace(tensor, states=states), tensor.shape, False
        cut = LocalShard(tensor, cut.placement, cut.tiling, cut.rank)
    real = Box.whole(with_dim(saved, 0, min(whole[0], saved[0])) if is_repadded else saved)
    wanted = sum(part.numel for tile in cut.tiling.tiles[cut.rank] if (part := tile.box.overlap(real)))
    covered = sum(tile.box.numel for tile in cut.tiling.tiles[cut.rank]) == prod(live.shape)
    for state, view in tensor.states.items():
        held = sum(piece.box.numel for piece in cut.view(state).pieces)
        if not covered or held != wanted or view.shape != saved:
            raise Misshapen(f"{live.name} (the checkpoint has only {held:,} of this rank's {wanted:,} elements)")
    if rows and is_repadded and wanted < prod(live.shape):  # this rank has rows that the checkpoint lacks
        return LocalShard(_pad_with_mean(tensor, min(rows, saved[0]), whole[0]), cut.placement, cut.tiling, cut.rank)
    return cut


def _pad_with_mean(tensor: Tensor, tokens: int, rows: int) -> Tensor:
    """The tensor with so many rows. A bias is padded as a matrix of one column."""
    tensor = replace(tensor, placement=replace(tensor.placement, vocab_size=tensor.placement.vocab_size or tokens))
    if len(tensor.weight.shape) > 1:
        return with_rows(tensor, rows)
    columns = {state: transpose(stack([view])) for state, view in tensor.states.items()}
    padded = with_rows(replace(tensor, states=columns), rows)
    return replace(padded, states={state: unstack(transpose(view))[0] for state, view in padded.states.items()})


def has_grown(cut: LocalShard) -> bool:
    whole, saved = cut.tiling.shape, cut.tensor.weight.shape
    return whole != saved and len(whole) == len(saved) and all(map(ge, whole, saved))


def _choose(
    live: LiveTensor, tensor: Tensor, shapes: list[Shape], rank: int, rule: Placement | None, preset: Placement | None
) -> LocalShard:
    if live.tiling and live.declared == Placement("experts"):
        return LocalShard(tensor, live.declared, live.tiling(), 0)
    if len(shapes) == 1:
        return LocalShard(tensor, rule or tensor.placement, live.window or Tiling.replicated(live.shape), 0)
    if live.tiling and not rule:
        return LocalShard(tensor, Placement("mapped"), live.tiling(), rank)
    placement = rule or _placement(live, tensor, shapes, preset)
    may_be_whole = not (placement.vocab_size or live.is_declared_split)  # else a shard of the saved size is chance
    if placement.kind == "split" and not rule and may_be_whole and all(s == tensor.weight.shape for s in shapes):
        placement = Placement("replicated")
    described = [each.dim for each in (tensor.placement, preset) if each and each.kind == "split"]
    if placement.kind == "split" and not rule and live.may_be_fused and placement.dim not in described:
        raise Unplaced(
            f"its partition_dim={placement.dim} does not say whether it is fused. A fused weight's rule also needs "
            "`blocks`: 3 for [Q|K|V], 2 for gate and up"
        )
    return LocalShard(
        tensor, placement, placement.tiling(shapes), rank, is_repeat=rank > 0 and placement.kind != "split"
    )


def _placement(live: LiveTensor, tensor: Tensor, shapes: list[Shape], preset: Placement | None) -> Placement:
    """A parameter's attributes give the dimension, but know nothing of blocks and padding."""
    declared, saved = live.declared, tensor.placement
    if live.why_not_placed:
        raise Unplaced(live.why_not_placed)
    known = saved if saved.kind not in ("unknown", "mapped", "experts") else preset
    if declared and declared.kind == "split":
        for described in filter(None, (saved, preset)):
            if described.kind == "split" and described.dim == declared.dim and declared.blocks == (1,):
                return described
        return replace(declared, vocab_size=saved.vocab_size if declared.dim == 0 else None)
    if known and known.kind != "split":
        return known
    if declared or all(shape == tensor.weight.shape for shape in shapes):
        return Placement("replicated")
    if known:
        return known
    if any(
        sum(shape[dim] for shape in shapes) == size for dim, size in enumerate(tensor.weight.shape[: len(live.shape)])
    ):
        raise Unplaced("nothing says how")
    return Placement("replicated")


class RankPlan:
    """One rank's part of a load. Making it pairs the tensors, and `complete` does the rest once all ranks fit."""

    def __init__(
        self,
        index: Index,
        adapter: Adapter,
        request: Request,
        rules: Rules,
        tp_shapes: Shapes,
        hooks: HookEffects,
        reader: ViewReader,
    ) -> None:
        self._index, self._adapter, self._request = index, adapter, request
        self._builder = ObjectBuilder(index.path, request.trust, reader)
        self.hooks = hooks
        self._matches = match(index, adapter.live, request.rename, hooks)
        self.report = MatchReport.of_matches(index, adapter.live, self._matches, hooks)
        self.notes: list[str] = []
        self._cuts: dict[LiveTensor, LocalShard] = {}
        self._grown: list[LocalShard] = []
        if request.optimizer and adapter.optimizer.groups:  # the weights alone are right either way
            self.report.lost_ties = find_lost_ties(self._matches)
        preset = adapter.preset(index)
        for live, tensor in self._matches.tensors.items():
            shapes = tp_shapes.get(live.local_name, [live.shape])
            try:
                self._cuts[live] = cut = shard_for(
                    live=live,
                    tensor=tensor,
                    shapes=shapes,
                    tp_rank=adapter.rank.tp,
                    rules=rules,
                    preset=preset,
                    grow=request.grow,
                )
            except Longer as error:
                self.report.longer.append(str(error))
            except Misshapen as error:
                self.report.misshapen.append(str(error))
            except Unplaced as error:
                self.report.unplaced[live.name] = f"{live.name} is sharded over TP{len(shapes)}, but {error}"
            else:
                if request.grow and has_grown(cut):
                    self._grown.append(cut)
                    self.report.grown.append(f"{live.name} (from {list(tensor.shape)} to {list(cut.tiling.shape)})")
                elif tensor.placement.vocab_size or cut.placement.vocab_size:
                    self.notes += filter(None, [describe_live_padding(index, tensor, cut.tiling.shape[0], len(shapes))])
        self.report.unfilled = [live.name for live in adapter.live.tensors.values() if self._stays_empty(live)]

    def _stays_empty(self, live: LiveTensor) -> bool:
        """Whether it is on the meta device, and the load would leave any of its elements as they are."""
        if not live.tensor.is_meta or not live.tensor.numel() or live in self.hooks.supplied:
            return False
        is_grown = any(cut is self._cuts.get(live) for cut in self._grown)
        return live not in self._matches.tensors or is_grown or self._request.custom_load_fn is not None

    def complete(self) -> dict[str, str]:
        """Returns what has to be trusted first, with the part of the checkpoint that refers to each."""
        index, adapter, request, builder = self._index, self._adapter, self._request, self._builder
        saved = self._matches.tensors
        groups = [Group({}, [saved[m].name for m in members if m in saved]) for members in adapter.group_members]
        self.training = TrainingState(index, adapter, request, groups, builder, self.notes)
        self.module = ModuleState(
            index=index,
            adapter=adapter,
            request=request,
            matches=self._matches,
            cuts=self._cuts,
            hooks=self.hooks,
            builder=builder,
            notes=self.notes,
        )

        optimized = adapter.optimizer.partitions
        held = {member for partition in optimized for member in partition.members}
        loose = [adapter.partition_of(live) for live in self._cuts if live not in held and self.module.leaves(live)]
        self.loads_masters = request.custom_load_fn is None or not request.module_only or adapter.is_sliced
        partitions = [*optimized, *loose] if self.loads_masters else loose
        overlays = {id(cut.view()) for cut in self._grown}
        self.weights = [
            Destination(
                to_local(each.values),
                self._payload(each, None, get_dtype_name(each.values)),
                self._kept(each),
                overlays,
            )
            for each in partitions
        ]

        self.optimizer = OptimizerPlan(index, adapter, self._cuts, builder)
        if request.optimizer and optimized:
            self.optimizer.make(groups, self._payload, request, self.notes)
            self.notes += _rounding_notes(optimized, saved)
        if any(each.tensor.is_meta and each.payload.numel for each in self.weights):  # a copy into it does nothing
            raise UsageError("This kind of job cannot be loaded on the meta device. Build it on a real one.")
        return builder.untrusted

    def _payload(self, partition: Partition, state: str | None, dtype: str) -> Payload:
        slots = partial(list_slots, partition.flat, partition.rank, lambda at: self._cuts.get(partition.members[at]))
        return make_payload(slots, state, dtype, partition.flat.width)

    def _kept(self, partition: Partition) -> list[range]:
        """A parameter that the checkpoint lacks keeps its weight, and its moments start at zero."""
        flat, rank = partition.flat, partition.rank
        lacking = [
            flat.fragment(at, rank) for at in flat.parameters_of(rank) if partition.members[at] not in self._cuts
        ]
        return [range(position, position + len(elements)) for elements, position in lacking if elements]

    def files(self) -> Iterator[str]:
        payloads = [each.payload for each in (*self.weights, *self.optimizer.targets)]
        payloads += [each for _, by_name in self.optimizer.states for each in by_name.values()]
        return (record.path for each in payloads for record in list_records(each))


def _rounding_notes(partitions: list[Partition], saved: dict[LiveTensor, Tensor]) -> Iterator[str]:
    for partition in (each for each in partitions if each.values.element_size() == 2):
        if any(itemsize(saved[member].weight.dtype) > 2 for member in partition.members if member in saved):
            yield (
                f"The job steps {get_dtype_name(partition.values)} parameters and keeps no fp32 masters, so the "
                "saved ones are rounded. To resume exactly, keep them in fp32, under autocast or mixed precision."
            )
            return
