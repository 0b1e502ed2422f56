"""Optimizer state that cannot be cut, such as factored state, moves with a parameter that is still stepped whole."""

from collections.abc import Mapping
from typing import Any

import torch

from unickpt.core.index import Index
from unickpt.core.objects import StoredTensor, as_count
from unickpt.core.optimizer_state import STEP
from unickpt.core.payload import Payload
from unickpt.core.tensor import Tensor
from unickpt.core.view import View
from unickpt.errors import SALVAGE, UnsupportedCheckpointError, listed
from unickpt.live import probing
from unickpt.live.filling import Destination
from unickpt.live.objects import ObjectBuilder
from unickpt.live.optimizer import PartitionState, as_expected, beside, other_optimizer
from unickpt.live.partitions import Partition
from unickpt.live.probing import Expected
from unickpt.live.sharded import local, window_of


def is_stepped_whole(partition: Partition, tensors: list[Tensor], expected: Expected | None) -> bool:
    """On a DTensor, torch's own optimizers compute as they do on the whole."""
    is_one = len(partition.members) == len(tensors) == partition.flat.ranks == 1
    is_whole = is_one and tuple(partition.values.shape) == tensors[0].weight.shape
    return is_whole and (expected is not None or partition.members[0].window is None)


def plan_whole(
    index: Index, partition: Partition, saved: Mapping[Any, Any], expected: Expected | None, builder: ObjectBuilder
) -> tuple[PartitionState, list[Destination]]:
    """The state, and those of its tensors that are still to be filled."""
    optimizer, like = partition.optimizer, partition.values
    wanted = expected.keys if expected else set(probing.kept_keys(optimizer, partition.group, like))
    if lacking := sorted(wanted - saved.keys() - {STEP}):
        raise other_optimizer(index, partition, [str(key) for key in saved if key != STEP], lacking)
    views = {key: view for key, value in saved.items() if (view := _view_of(value)) and view.shape}
    state = builder.build({key: value for key, value in saved.items() if key not in views}, "optimizer state")
    state, targets = as_expected(state, expected) if expected else beside(partition, state), []
    for key, view in views.items():
        dtype = like.dtype if expected else getattr(torch, view.dtype)
        tensor = state[key] = like.detach().new_zeros(view.shape, dtype=dtype)
        own = view.cut(window, 0) if (window := window_of(tensor, str(key))) else view
        targets.append(Destination(local(tensor), Payload.of(own)))
    return PartitionState(partition, [], state, as_count(saved.get(STEP)) or 0), targets


def _view_of(value: Any) -> View | None:
    return View.of("", value.shard) if isinstance(value, StoredTensor) else value if isinstance(value, View) else None


def would_be_cut(index: Index, name: str, saved: Mapping[Any, Any]) -> UnsupportedCheckpointError:
    return UnsupportedCheckpointError(
        f"{index.path}: the optimizer state of {name} ({listed([key for key in saved if key != STEP])}) is not one "
        "float for each element, and holds only for the parameter as it was. This job steps a part of it, a flat "
        "buffer or another shape. It resumes on any number of ranks in a job that steps whole parameters: plain torch, "
        "DDP, ZeRO-0, or FSDP2 with one of torch's optimizers. To keep the weights and start the optimizer afresh, use "
        f"{SALVAGE}, or load_optimizer_states=False in the job."
    )
