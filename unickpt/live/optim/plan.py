"""What one rank's optimizer is going to get. Nothing here changes the job."""

from collections.abc import Callable
from typing import Any

import torch

from unickpt.core.index import Index
from unickpt.core.optimizer_state import RankOptimizer, UnshardedStates
from unickpt.core.payload import Payload
from unickpt.core.report import Issue
from unickpt.core.tensor import Tensor
from unickpt.core.training import Group
from unickpt.live.adapters.base import Adapter
from unickpt.live.fill import Destination
from unickpt.live.model.tensors import LiveTensor
from unickpt.live.objects import ObjectBuilder
from unickpt.live.optim import factored, same_layout
from unickpt.live.optim.bnb_8bit import BlockMover
from unickpt.live.optim.partitions import Partition
from unickpt.live.optim.probe import is_bitsandbytes
from unickpt.live.optim.state import PartitionState, StatePlanner, choose_state_dtype, plan_group_options
from unickpt.live.request import Request
from unickpt.sharding.slots import LocalShard

PayloadOf = Callable[[Partition, str | None, str], Payload]  # for a state, in a type


class OptimizerPlan:
    """The state and the settings for this rank. It is empty until `make` is called."""

    def __init__(
        self, index: Index, adapter: Adapter, cuts: dict[LiveTensor, LocalShard], builder: ObjectBuilder
    ) -> None:
        self._index, self._adapter, self._cuts, self._builder = index, adapter, cuts, builder
        self._saved = {member: cut.tensor for member, cut in cuts.items()}
        self._own: RankOptimizer | None = None  # if this rank holds just what one rank saved
        self._is_made = False
        self.options: list[dict[str, Any]] = []
        self.states: list[tuple[PartitionState, dict[str, Payload]]] = []
        self.state_dict: Any = None  # for the optimizer's own load_state_dict, in place of `states` and `options`
        self.targets: list[Destination] = []  # tensors in either that are made already, and still to be filled

    def make(self, groups: list[Group], payload_of: PayloadOf, request: Request, notes: list[str]) -> None:
        index, adapter, builder = self._index, self._adapter, self._builder
        self._planner, self._is_made = StatePlanner(index, builder, notes), True
        self._own = own = same_layout.find_own_optimizer(index, adapter, self._saved)
        self._blocks = None if own else self._block_mover()
        self._whole = (None if own else index.detail(UnshardedStates)) or UnshardedStates({}, ())
        self.require_reshardable(
            [] if self._blocks else [each for each in index.not_reshardable if each not in self._whole.issues]
        )
        if own and same_layout.needs_own_code(index, adapter, own, self._planner):
            self.state_dict, self.targets = same_layout.build_state(own, builder)
            if index.not_reshardable or builder.untrusted or same_layout.can_step_from(self.state_dict, adapter):
                return
            self.state_dict, self.targets = None, []  # another optimizer saved it
        live = [Group(own, group.names) for own, group in zip(adapter.optimizer.groups, groups, strict=True)]
        self.options = plan_group_options(index, live, builder, request, notes)
        by_group = dict(zip(map(id, adapter.optimizer.groups), self.options, strict=True))
        for partition in adapter.optimizer.partitions:
            if isinstance(partition.optimizer, torch.optim.AdamW):  # its own load does not turn that off either
                by_group[id(partition.group)].pop("decoupled_weight_decay", None)
            tensors = [self._saved[member] for member in partition.members if member in self._saved]
            if builder.untrusted:
                builder.build([tensor.scalars for tensor in tensors], "optimizer state")
            else:
                self._add(partition, tensors, by_group[id(partition.group)], payload_of)

    def _block_mover(self) -> BlockMover | None:
        layouts, partitions = (self._index.layout, self._adapter.layout), self._adapter.optimizer.partitions
        if not self._index.not_reshardable or any(layout.tp * layout.ep > 1 for layout in layouts):
            return None
        if not all(is_bitsandbytes(each.optimizer) and not each.members[0].window for each in partitions):
            return None
        return mover if (mover := BlockMover(self._index, self._builder)).knows_all() else None

    def _add(self, partition: Partition, tensors: list[Tensor], options: dict[str, Any], payload_of: PayloadOf) -> None:
        targets: list[Destination] = []
        if self._blocks and self._blocks.is_quantised(tensors):
            state, targets = self._blocks.plan(partition, [self._saved.get(each) for each in partition.members])
        elif name := next((tensor.name for tensor in tensors if tensor.name in self._whole.by_name), None):
            expected, saved = self._planner.expected_of(partition, options), self._whole.by_name[name]
            cut = self._cuts.get(partition.members[0])
            if cut is None or not factored.can_move(partition, cut, saved):
                raise factored.make_resharding_error(self._index, name, saved)
            state, targets = factored.plan_whole(self._index, partition, cut, saved, expected, self._builder)
        else:
            state = self._planner.plan(partition, tensors, options)
        matrices = self._adapter.optimizer.whole_matrices(partition, partition.group | options)
        laid_out = partition if matrices is None else Partition.whole(partition.values, matrices)
        views = {name: view for tensor in tensors for name, view in tensor.states.items()}
        dtypes = {name: choose_state_dtype(partition, views.get(name)) for name in state.names}
        self.states.append((state, {name: payload_of(laid_out, name, dtype) for name, dtype in dtypes.items()}))
        self.targets += targets

    def require_reshardable(self, not_reshardable: list[Issue]) -> None:
        if not_reshardable and self._is_made and not self._own:
            raise self._index.refusal_of(not_reshardable[0])
