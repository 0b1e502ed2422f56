"""What one rank is going to load. Nothing here changes the engine."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from unickpt.core.geometry import Shape
from unickpt.core.index import Index
from unickpt.core.issues import Issue
from unickpt.core.optimizer_state import RankOptimizer
from unickpt.core.payload import Payload
from unickpt.core.training import Group
from unickpt.frameworks.megatron.vocabulary import live_padding_note
from unickpt.live import as_saved, optimizer
from unickpt.live.adapter import Adapter
from unickpt.live.cutting import Misshapen, Unplaced, cut_for
from unickpt.live.filling import Destination, dtype_name, files_of
from unickpt.live.hooks import HookEffects
from unickpt.live.match_report import MatchReport
from unickpt.live.matching import match
from unickpt.live.module import LiveTensor
from unickpt.live.module_state import ModuleState
from unickpt.live.objects import ObjectBuilder
from unickpt.live.partitions import Partition
from unickpt.live.request import Request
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
        self._matches = match(index, adapter.live, request.rename, hooks, reader)
        self.report = MatchReport.of_matches(index, adapter.live, self._matches, hooks)
        self.notes = list(hooks.notes)
        self._cuts: dict[LiveTensor, Cut] = {}
        preset = adapter.preset(index)
        for live, tensor in self._matches.tensors.items():
            shapes = tp_shapes.get(live.local_name, [live.shape])
            try:
                self._cuts[live] = cut = cut_for(live, tensor, shapes, adapter.rank.tp, rules, preset)
            except Misshapen as error:
                self.report.misshapen.append(str(error))
            except Unplaced as error:
                self.report.unplaced[live.name] = f"{live.name} is cut over TP{len(shapes)}, but {error}"
            else:
                is_described = tensor.placement.kind == "split" or rules.find(live.name) or preset.find(live.name)
                if cut.placement.kind == "split" and len(shapes) > 1 and live.may_be_fused and not is_described:
                    self.report.unfused.append(live.name)
                if tensor.placement.vocab_size or cut.placement.vocab_size:
                    self.notes += filter(None, [live_padding_note(index, tensor, cut.tiling.shape[0], len(shapes))])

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
        self.weights = [
            Destination(partition.values, self._payload(partition, None), self._kept(partition))
            for partition in partitions
        ]

        self.options: list[dict[str, Any]] = []
        self.states: list[tuple[optimizer.PartitionState, dict[str, Payload]]] = []
        self.own_optimizer: RankOptimizer | None = None  # if this rank holds just what one rank saved
        self.state_dict: Any = None  # for the optimizer's own load_state_dict, in place of `states` and `options`
        self.state_dict_targets: list[Destination] = []
        if request.optimizer and optimized:
            self._plan_optimizer(groups)
        return builder.untrusted

    def _plan_optimizer(self, groups: list[Group]) -> None:
        index, adapter, builder, saved = self._index, self._adapter, self._builder, self._matches.tensors
        planner = optimizer.StatePlanner(index, adapter.optimizer, builder, self.notes)
        self.own_optimizer = own = as_saved.find_own_optimizer(index, adapter, saved)
        self.require_cuttable(index.uncuttable)
        if own and as_saved.needs_own_code(index, adapter, own, planner):
            self.state_dict, self.state_dict_targets = as_saved.build_state(own, builder)
            if index.uncuttable or builder.untrusted or as_saved.can_step_from(self.state_dict, adapter):
                return
            self.state_dict, self.state_dict_targets = None, []  # another optimizer saved it
        self.options = optimizer.group_options(index, groups, builder, self.notes)
        for options in self.options if isinstance(adapter.optimizer.base, torch.optim.AdamW) else ():
            options.pop("decoupled_weight_decay", None)  # its own load does not turn that off either
        by_group = dict(zip(map(id, adapter.optimizer.groups), self.options, strict=True))
        for partition in adapter.optimizer.partitions:
            tensors = [saved[member] for member in partition.members if member in saved]
            if builder.untrusted:
                builder.build([tensor.scalars for tensor in tensors], "optimizer state")
            else:
                state = planner.plan(partition, tensors, by_group[id(partition.group)])
                self.states.append((state, {name: self._payload(partition, name) for name in state.names}))

    def require_cuttable(self, uncuttable: list[Issue]) -> None:
        if uncuttable and self._request.optimizer and self._adapter.optimizer.partitions and not self.own_optimizer:
            raise self._index.refusal_of(uncuttable[0])

    def _payload(self, partition: Partition, state: str | None) -> Payload:
        slots = partial(slots_of, partition.flat, partition.rank, lambda at: self._cuts.get(partition.members[at]))
        return payload(slots, state, dtype_name(partition.values), partition.values.numel())

    def _kept(self, partition: Partition) -> list[range]:
        """A parameter that the checkpoint lacks keeps its weight, and its moments start at zero."""
        flat, rank = partition.flat, partition.rank
        lacking = [
            flat.fragment(at, rank) for at in flat.parameters_of(rank) if partition.members[at] not in self._cuts
        ]
        return [range(position, position + len(elements)) for elements, position in lacking if elements]

    def files(self) -> Iterator[str]:
        payloads = [*(each.payload for each in self.weights), *(p for _, by in self.states for p in by.values())]
        return (path for each in payloads for path in files_of(each))
