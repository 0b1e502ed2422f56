"""DeepSpeed's optimizer wrappers. They raise AttributeError, LookupError or ValueError if one is not as expected."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch.distributed as dist

from unickpt.core.flat import Flat
from unickpt.errors import UnsupportedEngineError
from unickpt.frameworks.deepspeed.config import is_whole_matrix_group
from unickpt.live.model.tensors import LiveModule, LiveTensor
from unickpt.live.optim.partitions import OptimizerAdapter, Partition, list_numels


class _Wrapper(OptimizerAdapter):
    def before_load(self) -> None:
        _call(self.wrapper, "partition_all_parameters")  # ZeRO-3 for inference

    def adopt(self) -> None:
        _call(self.wrapper, "refresh_fp32_params")


def _call(owner: Any, method: str) -> None:
    if hasattr(owner, method):
        getattr(owner, method)()


class _MasterForEach(_Wrapper):
    """FP16_UnfusedOptimizer."""

    def _partitions(self) -> list[Partition]:
        return [
            Partition.whole(master, [member], self.base, group)
            for group, members, masters in zip(self.groups, self.group_members(), self.wrapper.fp32_groups, strict=True)
            for member, master in zip(members, masters, strict=True)
        ]

    def group_members(self) -> list[list[LiveTensor]]:
        return [self._members(parameters) for parameters in self.wrapper.fp16_groups]

    def publish(self) -> None:
        for partition in self.partitions:
            for at, member in enumerate(partition.members):
                part = partition.values.detach().reshape(-1)[
                    partition.flat.offsets[at] : partition.flat.offsets[at + 1]
                ]
                member.tensor.data.copy_(part.view(member.shape))


class _MasterForGroup(_MasterForEach):
    """FP16_Optimizer."""

    def _partitions(self) -> list[Partition]:
        parts = zip(self.groups, self.group_members(), self.wrapper.fp32_groups_flat, strict=True)
        return [Partition.whole(master, members, self.base, group) for group, members, master in parts]


class _Stage2(_Wrapper):
    """ZeRO-1, ZeRO-2 and BF16_Optimizer."""

    def _either(self, *names: str) -> Any:
        return getattr(self.wrapper, names[0] if hasattr(self.wrapper, names[0]) else names[1])

    def _partitions(self) -> list[Partition]:
        orders = self._either("round_robin_bit16_groups", "bf16_groups")
        masters = self._either("single_partition_of_fp32_groups", "fp32_groups_flat_partition")
        working = self._either("bit16_groups_flat", "bf16_groups_flat")
        paddings = getattr(self.wrapper, "round_robin_bit16_padding", None) or [None] * len(masters)
        partitions = []
        for number, master in enumerate(masters):
            members, ranks = self._members(orders[number]), self.wrapper.real_dp_process_group[number]
            flat = Flat.stage2(list_numels(members), dist.get_world_size(ranks), paddings[number])
            for member, offset in zip(members, flat.offsets, strict=False):
                address = working[number].data_ptr() + offset * member.tensor.element_size()
                if member.tensor.numel() and member.tensor.data_ptr() != address:
                    raise ValueError(f"{member.name} is not in the optimizer's flat buffer where it should")
            partitions.append(Partition(master, members, flat, dist.get_rank(ranks), self.base, self._group_of(master)))
        return partitions

    def whole_matrices(self, partition: Partition, options: dict[str, Any]) -> list[LiveTensor] | None:
        keeps_whole = is_whole_matrix_group(options) and not getattr(self.wrapper, "cpu_offload", True)
        return [partition.members[at] for at in partition.flat.touched_by(partition.rank)] if keeps_whole else None

    def _group_of(self, master: Any) -> dict[str, Any]:
        """Older releases rebuild Adagrad with one group for all."""
        (group,) = (group for group in self.groups if any(member is master for member in group["params"]))
        return group

    def group_members(self) -> list[list[LiveTensor]]:
        listed = list(zip(self._either("bit16_groups", "bf16_groups"), self.partitions, strict=True))
        return [
            [member for parameters, part in listed if part.group is group for member in self._members(parameters)]
            for group in self.groups
        ]

    def before_load(self) -> None:
        _call(self.wrapper, "_wait_for_offload_copies")

    def publish(self) -> None:
        if not self.partitions:  # a bf16 engine without an optimizer still has the wrapper
            return
        groups = self.wrapper.real_dp_process_group
        if all(dist.get_backend(ranks) == "gloo" for ranks in groups):
            working = self._either("bit16_groups_flat", "bf16_groups_flat")
            for partition, flat, ranks in zip(self.partitions, working, groups, strict=False):
                _share_in_place(partition, flat.detach().view(partition.flat.ranks, -1), ranks)
        else:
            self.wrapper.update_lp_params()
        self._link_state()

    def load_state(self, state_dict: Any) -> None:
        super().load_state(state_dict)
        self._link_state()

    def _link_state(self) -> None:
        """For DeepSpeed's functions that get a parameter's optimizer state."""
        self.wrapper._hp_optimizer_states_linked = False
        if all(self.base.state.get(partition.values) for partition in self.partitions):
            _call(self.wrapper, "_lazy_init_hp_params_optimizer_state")


def _share_in_place(partition: Partition, parts: Any, ranks: Any) -> None:
    """gloo's all-gather would go through a second copy of all the weights."""
    parts[partition.rank].copy_(partition.values.detach())
    for rank, part in enumerate(parts):
        dist.broadcast(part.view(torch.uint8), dist.get_global_rank(ranks, rank), group=ranks)


class _Stage3(_Wrapper):
    def _partitions(self) -> list[Partition]:
        wrapper, partitions = self.wrapper, []
        for number, master in enumerate(self._list_masters()):
            partition = _slice_partition(master, self._members(wrapper.fp16_groups[number]))
            partition.group = self.groups[wrapper.sub_group_to_group_id[number]]
            stays_on_device = wrapper.offload_optimizer and wrapper.subgroup_to_device[number] != "cpu"
            partition.optimizer = (stays_on_device and getattr(wrapper, "backup_optimizer", None)) or self.base
            partitions.append(partition)
        return partitions

    def _list_masters(self) -> list[Any]:
        return list(self.wrapper.fp32_partitioned_groups_flat)

    def group_members(self) -> list[list[LiveTensor]]:
        return [[m for part in self.partitions if part.group is group for m in part.members] for group in self.groups]

    def before_load(self) -> None:
        self.wrapper.checkpoint_event_prologue()

    def load_state(self, state_dict: Any) -> None:
        self.wrapper._set_fp32_optimizer_param_groups()
        try:
            super().load_state(state_dict)
        finally:
            self.wrapper._clear_fp32_optimizer_param_groups()
        _call(self.wrapper, "_move_state_to_backup_optimizer")
        # Muon can step from a buffer that is outside the state.
        for number, buffer in getattr(self.wrapper, "muon_momentum_buffer_partitioned_groups_flat", {}).items():
            if (saved := self.base.state[self.partitions[number].values].get("momentum_buffer")) is not None:
                buffer.copy_(saved)

    def publish(self) -> None:
        for number, partition in enumerate(self.partitions):
            if self.is_in_memory(partition.values):
                self.wrapper._reassign_or_swap_out_partitioned_parameters(number)
        for member in self._live.tensors.values():
            if getattr(member.tensor, "ds_secondary_tensor", None) is not None:  # hpZ's copy of the old weights
                member.tensor.ds_secondary_tensor = None
        self.wrapper.checkpoint_event_epilogue()


class _OnNvme(_Stage3):
    """Its buffers hold one swapped sub-group at a time. Until its turn, a tensor without memory stands in for each."""

    def _list_masters(self) -> list[Any]:
        wrapper = self.wrapper
        self._stand_ins = {
            number: master.new_zeros(1).expand(wrapper.fp16_partitioned_groups_flat_numel[number])
            for number, master in enumerate(wrapper.fp32_partitioned_groups_flat)
            if wrapper._swappable_optimizer_subgroup(number)
        }
        return [self._stand_ins.get(number, master) for number, master in enumerate(super()._list_masters())]

    def is_in_memory(self, values: Any) -> bool:
        return all(values is not each for each in self._stand_ins.values())

    def list_turns(self) -> Iterator[AbstractContextManager[tuple[Any, Any]]]:
        return map(self._swap_in, self._stand_ins)

    @contextmanager
    def _swap_in(self, number: int) -> Iterator[tuple[Any, Any]]:
        wrapper = self.wrapper
        wrapper._optimizer_states_and_gradient_swap_in(number)
        try:
            yield self._stand_ins[number], wrapper.fp32_partitioned_groups_flat[number]
            wrapper._reassign_or_swap_out_partitioned_parameters(number)
        finally:
            wrapper._writeback_swap_state(number, write_opt_state=True, write_gradients=False)

    def settle(self, foreign: dict[Any, Any]) -> None:
        """An optimizer's own loader would replace the tensors that the swapper knows."""

    def load_state(self, state_dict: Any) -> None:
        raise UnsupportedEngineError("With NVMe offload, only an optimizer with element-wise state can be loaded.")


def _slice_partition(values: Any, members: list[LiveTensor]) -> Partition:
    ranks = members[0].tensor.ds_process_group
    return Partition(
        values, members, Flat.stage3(list_numels(members), dist.get_world_size(ranks)), dist.get_rank(ranks)
    )


def make_unoptimized_partition(member: LiveTensor) -> Partition:
    """The partition of a tensor outside the optimizer. Raises ValueError if it is quantised or on NVMe."""
    if not hasattr(member.tensor, "ds_id"):
        return Partition.whole(member.tensor, [member])
    partition = _slice_partition(member.tensor.ds_tensor, [member])
    if partition.values.numel() != partition.flat.width or hasattr(partition.values, "ds_quant_scale"):
        raise ValueError(f"ZeRO-3 keeps {member.name} quantised or on NVMe")
    return partition


_BY_ATTRIBUTE: dict[str, Callable[[Any, LiveModule], OptimizerAdapter]] = {
    "fp32_partitioned_groups_flat": _Stage3,
    "single_partition_of_fp32_groups": _Stage2,
    "fp32_groups_flat_partition": _Stage2,
    "fp32_groups_flat": _MasterForGroup,
    "fp32_groups": _MasterForEach,
    "partition_all_parameters": _Wrapper,
}


def uses_zenflow(wrapper: Any) -> bool:
    """Under ZeRO-3 it has no class of its own."""
    return "zenflow" in type(wrapper).__name__.lower() or bool(getattr(wrapper, "zenflow", False))


def find_partitions(wrapper: Any, live: LiveModule) -> OptimizerAdapter:
    # These keep further copies of the masters, or state in other processes.
    if uses_zenflow(wrapper) or any(word in type(wrapper).__name__.lower() for word in ("superoffload", "reflow")):
        raise ValueError("it keeps state outside its partitions")
    if getattr(wrapper, "swap_optimizer", False):
        if not hasattr(wrapper, "_writeback_swap_state"):
            raise ValueError("it offloads its state to NVMe, in a release that cannot write that back")
        return _OnNvme(wrapper, live)
    for attribute, kind in _BY_ATTRIBUTE.items():
        if hasattr(wrapper, attribute):
            return kind(wrapper, live)
    if wrapper is not None and (hasattr(wrapper, "optimizer") or not isinstance(wrapper, torch.optim.Optimizer)):
        raise ValueError("it is none of ZeRO-1, 2, 3, BF16_Optimizer, the fp16 wrappers or a plain optimizer")
    return _Wrapper(wrapper, live)
