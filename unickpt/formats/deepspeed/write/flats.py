"""The flat buffers of one model-parallel rank, and each DP rank's part of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from math import prod
from typing import Any

from unickpt.core.dtypes import itemsize
from unickpt.core.flat import Flat, compute_alignment_paddings, split_into_sub_groups
from unickpt.core.geometry import Shape
from unickpt.core.index import Index
from unickpt.core.objects import fields
from unickpt.core.optimizer_state import check_shared_counter, merge_scalars, report_differing_parameters
from unickpt.core.payload import Payload
from unickpt.core.tensor import Tensor
from unickpt.core.training import Group
from unickpt.formats.deepspeed.write.cuts import Cuts
from unickpt.formats.deepspeed.write.groups import is_expert_group
from unickpt.formats.deepspeed.write.target import ZeroTarget
from unickpt.frameworks.deepspeed.config import is_offloaded, is_whole_matrix_group
from unickpt.frameworks.deepspeed.experts import count_experts, get_group_ep_size, parse_expert_name, to_global_name
from unickpt.frameworks.deepspeed.group_order import round_robin
from unickpt.frameworks.deepspeed.names import is_quantisation_state
from unickpt.sharding.slots import Slot, list_slots, make_payload


def is_parameter(tensor: Tensor) -> bool:
    return tensor.role == "trained" or (tensor.role == "frozen" and not is_quantisation_state(tensor.name))


def choose_model_dtype(index: Index, target: ZeroTarget, tensor: Tensor) -> str:
    """A tensor's type in the target. A buffer keeps its own: if the job casts it, so does its loader."""
    return target.precision if tensor.dtype == index.origin.precision and is_parameter(tensor) else tensor.dtype


@dataclass
class Buffer:
    """One flat buffer on one TP rank."""

    cuts: Cuts
    tp_rank: int
    group: int
    shapes: dict[str, Shape]  # by local name
    flat: Flat
    paddings: list[int]
    members: list[list[Tensor]]  # for each EP rank
    data_first: bool = False
    keeps_whole_matrices: bool = False  # a rank has their state for all that its partition touches

    def place(self, dp_rank: int) -> tuple[int, int]:
        """A DP rank's EP rank, and its rank among those that share this buffer."""
        if self.data_first:
            return divmod(dp_rank, self.flat.ranks)
        return dp_rank % len(self.members), dp_rank // len(self.members)

    @cached_property
    def names(self) -> list[str]:
        return list(self.shapes)

    @cached_property
    def states(self) -> dict[str, str]:
        """The optimizer's element-wise states, with their types."""
        views = {state: view for t in self.members[0] for state, view in t.states.items() if state != t.weight_state}
        return {state: "float64" if view.dtype == "float64" else "float32" for state, view in views.items()}

    @cached_property
    def scalars(self) -> dict[str, Any]:
        return merge_scalars([tensor.scalars for tensor in self.members[0]])[0]

    def payload(self, state: str | None, dp_rank: int, dtype: str, padded: bool = True) -> Payload:
        """A DP rank's partition of one state, or of the weights if `state` is None."""
        if state is not None and self.keeps_whole_matrices:
            return self._whole_matrices(state, dp_rank, dtype)
        numel = self.flat.width if padded else self.flat.unpadded_width(self.place(dp_rank)[1])
        return make_payload(_Slots(self, dp_rank), state, dtype, numel)

    def _whole_matrices(self, state: str, dp_rank: int, dtype: str) -> Payload:
        ep_rank, rank = self.place(dp_rank)
        touched = self.flat.touched_by(rank)
        cuts = [self.cuts.cut(self.members[ep_rank][at].name, self.tp_rank) for at in touched]
        joined = Flat.stage3([self.flat.numels[at] for at in touched], 1)
        return make_payload(partial(list_slots, joined, 0, cuts.__getitem__), state, dtype, joined.width)


@dataclass(slots=True)
class _Slots:
    """A large reshape has millions of these, and a closure takes several times the memory."""

    buffer: Buffer
    dp_rank: int

    def __call__(self) -> Iterator[Slot]:
        buffer, (ep_rank, rank) = self.buffer, self.buffer.place(self.dp_rank)
        return list_slots(
            buffer.flat, rank, lambda at: buffer.cuts.cut(buffer.members[ep_rank][at].name, buffer.tp_rank)
        )


class FlatPlanner:
    """Lays the groups out as the target's ZeRO stage does."""

    def __init__(self, index: Index, target: ZeroTarget, cuts: Cuts) -> None:
        self._index, self._target, self._cuts = index, target, cuts
        self._steps = index.steps
        self._experts = count_experts(list(index.tensors))

    def buffers(self, groups: list[Group], tp_rank: int) -> list[Buffer]:
        target, buffers = self._target, []
        for at, group in enumerate(groups):
            ep = (get_group_ep_size(group.options) or target.layout.ep) if is_expert_group(group) else 1
            # A rank whose shard has no elements leaves it out of its optimizer.
            names = [name for name in group.names if prod(self._cuts.shape(name, tp_rank))]
            if target.is_stage3:
                buffers += [self.sliced(part, tp_rank, at) for part in self._sub_groups(names, tp_rank)]
            else:
                ranks = target.layout.dp // ep
                buffers.append(
                    self._joined(round_robin(names, ranks) if target.round_robin else names, tp_rank, at, ep)
                )
        is_sliced = target.is_stage3 or target.is_bf16_optimizer or is_offloaded(fields(target.config))
        for buffer in buffers:
            buffer.keeps_whole_matrices = is_whole_matrix_group(groups[buffer.group].options) and not is_sliced
            if disputed := merge_scalars([tensor.scalars for tensor in buffer.members[0]])[1]:
                raise self._index.refusal_of(report_differing_parameters(self._index.path, disputed))
            target.notes += check_shared_counter(self._steps.get(tensor.name) for tensor in buffer.members[0])
        return buffers

    def _shapes(self, names: list[str], tp_rank: int) -> tuple[dict[str, Shape], list[int]]:
        shapes = {name: self._cuts.shape(name, tp_rank) for name in names}
        return shapes, list(map(prod, shapes.values()))

    def _sub_groups(self, names: list[str], tp_rank: int) -> Iterator[list[str]]:
        dtypes = {name: choose_model_dtype(self._index, self._target, self._index.tensors[name]) for name in names}
        for dtype in sorted(set(dtypes.values())):
            alike = [name for name in names if dtypes[name] == dtype]
            for part in split_into_sub_groups(
                self._shapes(alike, tp_rank)[1], self._target.layout.dp, self._target.sub_group_size
            ):
                yield alike[part.start : part.stop]

    def sliced(self, names: list[str], tp_rank: int, group: int = 0) -> Buffer:
        shapes, numels = self._shapes(names, tp_rank)
        members = [[self._index.tensors[name] for name in names]]
        return Buffer(
            cuts=self._cuts,
            tp_rank=tp_rank,
            group=group,
            shapes=shapes,
            flat=Flat.stage3(numels, self._target.layout.dp),
            paddings=[],
            members=members,
        )

    def _joined(self, names: list[str], tp_rank: int, group: int, ep: int) -> Buffer:
        target, (shapes, numels) = self._target, self._shapes(names, tp_rank)
        paddings = (
            compute_alignment_paddings(numels, itemsize(target.precision)) if target.aligned else [0] * len(numels)
        )
        flat = Flat.stage2(numels, target.layout.dp // ep, paddings)
        members = [[self._member(name, ep_rank, ep) for name in names] for ep_rank in range(ep)]
        return Buffer(
            cuts=self._cuts,
            tp_rank=tp_rank,
            group=group,
            shapes=shapes,
            flat=flat,
            paddings=paddings,
            members=members,
            data_first=target.experts_data_first,
        )

    def _member(self, name: str, ep_rank: int, ep: int) -> Tensor:
        parsed = parse_expert_name(name)
        return self._index.tensors[to_global_name(name, ep_rank, self._experts[parsed[0]] // ep) if parsed else name]
