"""Optimizer state that cannot be resharded, such as factored state, moves with a parameter that stays unsharded."""

from collections.abc import Mapping
from typing import Any

import torch

from unickpt.core.geometry import Box, Shape
from unickpt.core.index import Index
from unickpt.core.objects import StoredTensor, as_count
from unickpt.core.optimizer_state import STEP
from unickpt.core.payload import Payload
from unickpt.core.view import Tile, Tiling, View
from unickpt.errors import SALVAGE, UnsupportedCheckpointError, listed
from unickpt.live.fill import Destination
from unickpt.live.model.tensors import find_window, to_local
from unickpt.live.objects import ObjectBuilder
from unickpt.live.optim import probe
from unickpt.live.optim.partitions import Partition
from unickpt.live.optim.probe import Expected
from unickpt.live.optim.state import PartitionState, as_expected, make_other_optimizer_error, move_to_partition
from unickpt.sharding.slots import LocalShard
from unickpt.training.positional import fits, list_shapes


def can_move(partition: Partition, cut: LocalShard, saved: Mapping[Any, Any]) -> bool:
    """Factored state reduces the last two dimensions, so a stack of matrices may be cut between them."""
    whole, own, member = cut.tensor.weight.shape, cut.tiling.tiles[cut.rank], partition.members[0]
    is_one = (
        len(partition.members) == partition.flat.ranks == 1 and tuple(to_local(partition.values).shape) == member.shape
    )
    if not is_one or cut.tiling.shape != whole or cut.placement.kind in ("sum", "average"):
        return False
    if member.window and not type(partition.optimizer).__module__.startswith("torch.optim"):  # others want plain ones
        return False
    if member.window:
        return _is_factored(saved, whole) and all(
            each.is_replicate() or each.dim < len(whole) - 2 for each in partition.values.placements
        )
    return member.shape == whole or (
        _is_factored(saved, whole) and all(tile.box.shape[-2:] == whole[-2:] for tile in own)
    )


def _is_factored(saved: Mapping[Any, Any], whole: Shape) -> bool:
    shapes = list_shapes(saved) - {whole}
    return bool(shapes) and fits(shapes, whole)


def plan_whole(
    index: Index,
    partition: Partition,
    cut: LocalShard,
    saved: Mapping[Any, Any],
    expected: Expected | None,
    builder: ObjectBuilder,
) -> tuple[PartitionState, list[Destination]]:
    """The state, and those of its tensors that are still to be filled."""
    optimizer, like = partition.optimizer, partition.values
    wanted = expected.keys if expected else set(probe.probe_kept_keys(optimizer, partition.group, like))
    if lacking := sorted(wanted - saved.keys() - {STEP}):
        raise make_other_optimizer_error(index, partition, [str(key) for key in saved if key != STEP], lacking)
    views = {key: view for key, value in saved.items() if (view := _view_of(value)) and view.shape}
    state = builder.build({key: value for key, value in saved.items() if key not in views}, "optimizer state")
    state, targets = as_expected(state, expected) if expected else move_to_partition(partition, state), []
    for key, view in views.items():
        own = view if tuple(like.shape) == cut.tiling.shape else _between_matrices(view, cut)
        tensor = state[key] = like.detach().new_zeros(own.shape, dtype=getattr(torch, view.dtype))
        own = own.cut(window, 0) if (window := find_window(tensor, str(key))) else own
        targets.append(Destination(to_local(tensor), Payload.of(own)))
    return PartitionState(partition, [], state, as_count(saved.get(STEP)) or 0), targets


def _between_matrices(state: View, cut: LocalShard) -> View:
    """The state of those matrices of a stack that this rank has."""
    depth = len(cut.tiling.shape) - 2
    rest = Box.whole(state.shape[depth:])
    tiles = [
        Tile(Box((*box.origin[:depth], *rest.origin), (*box.shape[:depth], *rest.shape)), (*at[:depth], *rest.origin))
        for box, at in cut.tiling.tiles[cut.rank]
    ]
    return state.cut(Tiling(state.shape, [(*cut.tiling.shard_shapes[cut.rank][:depth], *rest.shape)], [tiles]), 0)


def _view_of(value: Any) -> View | None:
    return View.of("", value.shard) if isinstance(value, StoredTensor) else value if isinstance(value, View) else None


def make_resharding_error(index: Index, name: str, saved: Mapping[Any, Any]) -> UnsupportedCheckpointError:
    return UnsupportedCheckpointError(
        f"{index.path}: the optimizer state of {name} ({listed([key for key in saved if key != STEP])}) is not one "
        "float for each element, and this job cuts across what it was computed over, or has another shape. It resumes "
        "on any number of ranks in a job that steps whole parameters: plain torch, DDP or ZeRO-0. To keep the weights "
        f"and reset the optimizer, use {SALVAGE}, or load_optimizer_states=False in the job."
    )
