"""bitsandbytes' 8-bit state has one scale for every 256 elements. It moves wherever each block stays as it was."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from unickpt.core.flat import Flat
from unickpt.core.geometry import ceil_div
from unickpt.core.index import Index
from unickpt.core.objects import StoredTensor, as_count, fingerprint
from unickpt.core.optimizer_state import STEP, UnshardedStates, is_torch_form, list_foreign_entries, open_state
from unickpt.core.payload import Fragment, Payload
from unickpt.core.tensor import Tensor
from unickpt.core.view import View
from unickpt.errors import SALVAGE, UnsupportedCheckpointError
from unickpt.live.fill import Destination, get_dtype_name
from unickpt.live.objects import ObjectBuilder
from unickpt.live.optim.partitions import Partition
from unickpt.live.optim.state import PartitionState, move_to_partition

_BLOCK = 256
_KEYS = {STEP, *(f"{kind}{number}" for kind in ("state", "absmax", "qmap") for number in (1, 2))}


class _Holder(NamedTuple):
    """One tensor that the saving job's optimizer stepped."""

    mp: int
    number: int  # of its flat buffer
    rank: int


@dataclass
class _Run:
    """Elements that keep their distances from each other. Padding may be between them."""

    holder: _Holder
    start: int  # in the holder
    position: int  # in the live partition
    length: int
    real: int


class BlockMover:
    """Gives live partitions their quantised state, from a job without TP or EP to another."""

    def __init__(self, index: Index, builder: ObjectBuilder) -> None:
        self._index, self._builder = index, builder
        self._flats: dict[tuple[int, int], Flat] = {}
        self._places: dict[str, tuple[int, int, int]] = {}  # the MP rank, the buffer, and the place in it
        self._whole: list[Mapping[Any, Any]] = []
        if whole := index.detail(UnshardedStates):
            for number, (name, state) in enumerate(whole.by_name.items()):
                self._flats[0, number] = Flat.stage3([index.tensors[name].weight.numel], 1)
                self._places[name] = 0, number, 0
                self._whole.append(state)
        elif index.training.rank_optimizer and index.layout.zero_stage:
            self._find_buffers(index.training.rank_optimizer)

    def _find_buffers(self, rank_optimizer: Any) -> None:
        for mp in range(self._index.layout.pp):
            first = rank_optimizer(mp, 0, 0)
            is_plain = first and is_torch_form(first.state_dict) and not list_foreign_entries(first.state_dict)
            for number, share in enumerate(first.shares if is_plain else ()):
                numels = [self._index.tensors[name].weight.numel for name in share.names]
                self._flats[mp, number] = Flat(numels, share.ranks, share.per_parameter, share.offsets)
                self._places |= {name: (mp, number, at) for at, name in enumerate(share.names)}

    def knows_all(self) -> bool:
        """Whether all the state that cannot be cut is of this kind."""
        states = [self._state(_Holder(*buffer, 0)) for buffer in self._flats]
        return bool(states) and all(state.keys() <= _KEYS for state in states)

    def _state(self, holder: _Holder) -> Mapping[Any, Any]:
        if self._whole:
            return self._whole[holder.number]
        assert self._index.training.rank_optimizer
        saved: Any = self._index.training.rank_optimizer(holder.mp, holder.rank, 0)
        members = [member for group in saved.state_dict["param_groups"] for member in group["params"]]
        return open_state(saved.state_dict["state"].get(members[holder.number], {}))

    def is_quantised(self, tensors: list[Tensor]) -> bool:
        """A small tensor's state is in fp32, and is cut like any other."""
        places = [self._places[tensor.name] for tensor in tensors if tensor.name in self._places]
        return any("absmax1" in self._state(_Holder(mp, number, 0)) for mp, number, _ in places)

    def plan(self, partition: Partition, saved: list[Tensor | None]) -> tuple[PartitionState, list[Destination]]:
        """The state, and those of its tensors that are still to be filled. `saved` goes with the members."""
        runs = self._runs(partition, saved)
        states = [self._state(run.holder) for run in runs]
        first = states[0] if states else self._state(_Holder(*self._places[next(filter(None, saved)).name][:2], 0))
        small = {key: value for key, value in first.items() if not key.startswith(("state", "absmax"))}
        for run, other in zip(runs, states, strict=True):
            if other.keys() != first.keys() or any(fingerprint(other[key]) != fingerprint(small[key]) for key in small):
                raise self._refusal("it would join state with different steps, tables or widths")
            if not self._keeps_blocks(run):
                raise self._refusal(f"the new partitions cut its blocks of {_BLOCK} elements")
        state, targets, like = (
            move_to_partition(partition, self._builder.build(small, "optimizer state")),
            [],
            partition.values,
        )
        for number in (number for number in "12" if f"state{number}" in first):
            zero = int(state[f"qmap{number}"].abs().argmin())
            codes = state[f"state{number}"] = torch.full_like(like.detach(), zero, dtype=torch.uint8)
            scales = state[f"absmax{number}"] = like.new_zeros(ceil_div(like.numel(), _BLOCK), dtype=torch.float32)
            targets.append(_destination(codes, runs, [each[f"state{number}"] for each in states], 1))
            targets.append(_destination(scales, runs, [each[f"absmax{number}"] for each in states], _BLOCK))
        return PartitionState(partition, [], state, as_count(first.get(STEP)) or 0), targets

    def _runs(self, partition: Partition, saved: list[Tensor | None]) -> list[_Run]:
        runs: list[_Run] = []
        for at in partition.flat.touched_by(partition.rank):
            if (tensor := saved[at]) is None or tensor.role != "trained":
                continue
            if tensor.name not in self._places or tensor.weight.numel != partition.flat.numels[at]:
                raise self._refusal(f"{tensor.name} has another size, or state of another width than its neighbours")
            for run in self._sources(tensor.name, *partition.flat.fragment(at, partition.rank)):
                last = runs[-1] if runs else None
                if last and last.holder == run.holder and last.start - last.position == run.start - run.position:
                    last.length, last.real = run.start + run.length - last.start, last.real + run.real
                else:
                    runs.append(run)
        return runs

    def _sources(self, name: str, elements: range, position: int) -> Iterator[_Run]:
        mp, number, at = self._places[name]
        flat = self._flats[mp, number]
        for rank in range(flat.ranks):
            held, start = flat.fragment(at, rank)
            if both := range(max(held.start, elements.start), min(held.stop, elements.stop)):
                source, target = start + both.start - held.start, position + both.start - elements.start
                yield _Run(_Holder(mp, number, rank), source, target, len(both), len(both))

    def _keeps_blocks(self, run: _Run) -> bool:
        """Whether it begins a block on both sides, and its blocks held nothing else."""
        flat, stop = self._flats[run.holder[:2]], run.start + ceil_div(run.length, _BLOCK) * _BLOCK
        held = (flat.fragment(at, run.holder.rank) for at in flat.touched_by(run.holder.rank))
        inside = sum(len(range(max(start, run.start), min(start + len(each), stop))) for each, start in held)
        return not run.start % _BLOCK and not run.position % _BLOCK and inside == run.real

    def _refusal(self, cause: str) -> UnsupportedCheckpointError:
        index = self._index
        return UnsupportedCheckpointError(
            f"{index.path}: its 8-bit optimizer state cannot move exactly, since {cause}. It resumes on the layout "
            f"that saved it ({index.layout}), and on any that keeps every block whole, as all without ZeRO do among "
            f"themselves. To keep the weights and reset the optimizer, use {SALVAGE}, or "
            "load_optimizer_states=False in the job."
        )


def _destination(tensor: Any, runs: list[_Run], saved: list[StoredTensor | View], unit: int) -> Destination:
    views = [View.of("", each.shard) if isinstance(each, StoredTensor) else each for each in saved]
    fragments = [
        Fragment(view, range(run.start // unit, ceil_div(run.start + run.length, unit)), run.position // unit)
        for run, view in zip(runs, views, strict=True)
    ]
    payload = Payload(get_dtype_name(tensor), tensor.numel(), lambda: fragments)
    whole = Destination(tensor, payload)
    return whole._replace(kept=[range(gap.start, gap.stop) for gap in whole.gaps()])
