"""What one rank is going to load. Nothing here changes the engine."""

from collections.abc import Iterator
from typing import Any

from unickpt.core.geometry import Shape
from unickpt.core.index import Group, Index
from unickpt.core.optimizer_state import RankOptimizer, Uncuttable
from unickpt.core.payload import Fragment
from unickpt.frameworks.megatron import job as megatron
from unickpt.live import as_saved, optimizer
from unickpt.live.cutting import Cut, Misshapen, Unplaced, cut_for
from unickpt.live.deepspeed.engine import Engine
from unickpt.live.deepspeed.module import LiveTensor
from unickpt.live.deepspeed.partitions import Partition
from unickpt.live.filling import Contents
from unickpt.live.hooks import HookEffects
from unickpt.live.match_report import MatchReport
from unickpt.live.matching import match
from unickpt.live.module_state import ModuleState
from unickpt.live.objects import ObjectBuilder
from unickpt.live.request import Request
from unickpt.live.training import TrainingState
from unickpt.sharding.rules import Rules
from unickpt.transfer.reader import ViewReader

Shapes = dict[str, list[Shape]]  # by local name, on each TP rank


class RankPlan:
    """Making it pairs the tensors. `complete` does the rest, once the ranks know that these fit."""

    def __init__(
        self,
        index: Index,
        engine: Engine,
        request: Request,
        rules: Rules,
        tp_shapes: Shapes,
        hooks: HookEffects,
        reader: ViewReader,
    ) -> None:
        self._index, self._engine, self._request = index, engine, request
        self._builder = ObjectBuilder(index.path, request.trust, reader)
        self._hooks = hooks
        self._matches = match(index, engine.live, request.rename, hooks, reader)
        self.report = MatchReport.of_matches(index, engine.live, self._matches, hooks)
        self.notes = list(hooks.notes)
        self._cuts: dict[LiveTensor, Cut] = {}
        preset = megatron.live_preset(index)
        for live, tensor in self._matches.tensors.items():
            shapes = tp_shapes.get(live.local_name, [live.shape])
            try:
                self._cuts[live] = cut = cut_for(live, tensor, shapes, engine.tp_rank, rules, preset)
            except Misshapen as error:
                self.report.misshapen.append(str(error))
            except Unplaced as error:
                self.report.unplaced[live.name] = f"{live.name} is cut over TP{len(shapes)}, but {error}"
            else:
                is_described = tensor.placement.kind == "split" or rules.find(live.name) or preset.find(live.name)
                if cut.placement.kind == "split" and len(shapes) > 1 and live.may_be_fused and not is_described:
                    self.report.unfused.append(live.name)
                if tensor.placement.vocab_size or cut.placement.vocab_size:
                    rows = tensor.weight.shape[0], cut.tiling.shape[0]
                    self.notes += filter(None, [megatron.padding_note(index, tensor.name, *rows, engine.layout.tp)])

    def complete(self) -> dict[str, str]:
        """Returns what has to be trusted first, with the part of the checkpoint that refers to each."""
        index, engine, request, builder = self._index, self._engine, self._request, self._builder
        saved = self._matches.tensors
        groups = [Group({}, [saved[m].name for m in members if m in saved]) for members in engine.group_members]
        self.training = TrainingState(index, engine, request, groups, builder, self.notes)
        self.module = ModuleState(index, engine, request, self._matches, self._cuts, self._hooks, builder, self.notes)

        optimized = engine.optimized.partitions
        held = {member for partition in optimized for member in partition.members}
        loose = [engine.partition_of(live) for live in self._cuts if live not in held and self.module.leaves(live)]
        self.loads_masters = request.custom_load_fn is None or not request.module_only or engine.layout.zero_stage == 3
        partitions = [*optimized, *loose] if self.loads_masters else loose
        self.weights = [(partition.values, self._contents(partition, None)) for partition in partitions]

        self.options: list[dict[str, Any]] = []
        self.states: list[tuple[optimizer.PartitionState, dict[str, Contents]]] = []
        self.own_optimizer: RankOptimizer | None = None  # if this rank holds just what one rank saved
        self.state_dict: Any = None  # for the optimizer's own load_state_dict, in place of `states` and `options`
        self.state_dict_targets: list[tuple[Any, Contents]] = []
        if request.optimizer and optimized:
            self._plan_optimizer(groups)
        return builder.untrusted

    def _plan_optimizer(self, groups: list[Group]) -> None:
        index, engine, builder, saved = self._index, self._engine, self._builder, self._matches.tensors
        planner = optimizer.StatePlanner(index, builder, self.notes)
        self.own_optimizer = own = as_saved.find_own_optimizer(index, engine, saved)
        self.require_cuttable(index.uncuttable)
        if own and as_saved.needs_own_code(index, engine, own, planner):
            self.state_dict, self.state_dict_targets = as_saved.build_state(own, builder)
            if index.uncuttable or builder.untrusted or as_saved.can_step_from(self.state_dict, engine):
                return
            self.state_dict, self.state_dict_targets = None, []  # another optimizer saved it
        self.options = optimizer.group_options(index, groups, builder, self.notes)
        by_group = dict(zip(map(id, engine.optimized.groups), self.options, strict=True))
        for partition in engine.optimized.partitions:
            tensors = [saved[member] for member in partition.members if member in saved]
            if builder.untrusted:
                builder.build([tensor.scalars for tensor in tensors], "optimizer state")
            else:
                state = planner.plan(partition, tensors, by_group[id(partition.group)])
                self.states.append((state, {name: self._contents(partition, name) for name in state.names}))

    def require_cuttable(self, uncuttable: list[Uncuttable]) -> None:
        if uncuttable and self._request.optimizer and self._engine.optimized.partitions and not self.own_optimizer:
            raise self._index.refusal_of(uncuttable[0])

    def _contents(self, partition: Partition, state: str | None) -> Contents:
        """A parameter that the checkpoint lacks keeps its weight, and its moments start at zero."""
        contents = Contents()
        for at in partition.flat.parameters_of(partition.rank):
            elements, position = partition.flat.fragment(at, partition.rank)
            cut = self._cuts.get(partition.members[at])
            if elements and cut and (state is None or state in cut.tensor.states):
                contents.fragments.append(Fragment(cut.view(state or cut.tensor.weight_state), elements, position))
            elif elements and state is None:
                contents.kept.append(range(position, position + len(elements)))
        return contents

    def files(self) -> Iterator[str]:
        for _, contents in self.weights:
            yield from contents.files()
        for _, by_name in self.states:
            for contents in by_name.values():
                yield from contents.files()
