"""What one rank is going to load. Nothing here changes the job."""

from collections.abc import Iterator
from functools import partial

from unickpt.core.dtypes import itemsize
from unickpt.core.geometry import Shape
from unickpt.core.index import Index
from unickpt.core.payload import Payload
from unickpt.core.tensor import Tensor
from unickpt.core.training import Group
from unickpt.errors import UsageError
from unickpt.frameworks.megatron.vocabulary import live_padding_note
from unickpt.live.adapter import Adapter
from unickpt.live.cutting import Longer, Misshapen, Unplaced, cut_for, has_grown
from unickpt.live.filling import Destination, dtype_name, records_of
from unickpt.live.hooks import HookEffects
from unickpt.live.match_report import MatchReport
from unickpt.live.matching import match
from unickpt.live.module import LiveTensor
from unickpt.live.module_state import ModuleState
from unickpt.live.objects import ObjectBuilder
from unickpt.live.optimizer_plan import OptimizerPlan
from unickpt.live.partitions import Partition
from unickpt.live.request import Request
from unickpt.live.sharded import local
from unickpt.live.ties import find_lost_ties
from unickpt.live.training import TrainingState
from unickpt.sharding.rules import Rules
from unickpt.sharding.slots import Cut, payload, slots_of
from unickpt.transfer.reader import ViewReader

Shapes = dict[str, list[Shape]]  # by local name, on each TP rank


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
        self._cuts: dict[LiveTensor, Cut] = {}
        self._grown: list[Cut] = []
        if request.optimizer and adapter.optimizer.groups:  # the weights alone are right either way
            self.report.lost_ties = find_lost_ties(self._matches)
        preset = adapter.preset(index)
        for live, tensor in self._matches.tensors.items():
            shapes = tp_shapes.get(live.local_name, [live.shape])
            try:
                self._cuts[live] = cut = cut_for(live, tensor, shapes, adapter.rank.tp, rules, preset, request.grow)
            except Longer as error:
                self.report.longer.append(str(error))
            except Misshapen as error:
                self.report.misshapen.append(str(error))
            except Unplaced as error:
                self.report.unplaced[live.name] = f"{live.name} is cut over TP{len(shapes)}, but {error}"
            else:
                if request.grow and has_grown(cut):
                    self._grown.append(cut)
                    self.report.grown.append(f"{live.name} (from {list(tensor.shape)} to {list(cut.tiling.shape)})")
                elif tensor.placement.vocab_size or cut.placement.vocab_size:
                    self.notes += filter(None, [live_padding_note(index, tensor, cut.tiling.shape[0], len(shapes))])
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
        self.module = ModuleState(index, adapter, request, self._matches, self._cuts, self.hooks, builder, self.notes)

        optimized = adapter.optimizer.partitions
        held = {member for partition in optimized for member in partition.members}
        loose = [adapter.partition_of(live) for live in self._cuts if live not in held and self.module.leaves(live)]
        self.loads_masters = request.custom_load_fn is None or not request.module_only or adapter.is_sliced
        partitions = [*optimized, *loose] if self.loads_masters else loose
        overlays = {id(cut.view()) for cut in self._grown}
        self.weights = [
            Destination(
                local(each.values), self._payload(each, None, dtype_name(each.values)), self._kept(each), overlays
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
        slots = partial(slots_of, partition.flat, partition.rank, lambda at: self._cuts.get(partition.members[at]))
        return payload(slots, state, dtype, partition.flat.width)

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
        return (record.path for each in payloads for record in records_of(each))


def _rounding_notes(partitions: list[Partition], saved: dict[LiveTensor, Tensor]) -> Iterator[str]:
    for partition in (each for each in partitions if each.values.element_size() == 2):
        if any(itemsize(saved[member].weight.dtype) > 2 for member in partition.members if member in saved):
            yield (
                f"The job steps {dtype_name(partition.values)} parameters and keeps no fp32 masters, so the saved ones "
                "are rounded. To go on exactly, keep the parameters in fp32, under autocast or mixed precision."
            )
            return
