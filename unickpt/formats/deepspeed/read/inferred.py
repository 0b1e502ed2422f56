"""The options that shaped the shards, for a job whose configuration was saved only as a path."""

from typing import Any

from unickpt.core.index import Index
from unickpt.formats.deepspeed.read.flats import FlatBuffer


def infer_options(index: Index, buffers: list[FlatBuffer]) -> dict[str, Any]:
    """ZeRO's options that the shards show to be on. One that matters, and that they leave open, is None."""
    if index.layout.zero_stage == 3:
        is_split = len(buffers) > index.layout.tp * sum(map(len, index.training.stage_groups))
        return {"sub_group_size": None} if is_split else {}
    options = {
        "parameter_alignment": any(buffer.flat.offsets[-1] != sum(buffer.flat.numels) for buffer in buffers),
        "round_robin_gradients": _is_shuffled(buffers),
        "elastic_checkpoint": not any("lr" in group.options for group in index.training.groups),
    }
    return {key: is_on for key, is_on in options.items() if is_on is not False}


def _is_shuffled(buffers: list[FlatBuffer]) -> bool | None:
    """The slice mappings describe the order before the shuffle, which moves the second parameter and not the first."""
    for buffer in buffers:
        flat = buffer.flat
        if 1 < flat.ranks < len(flat.numels) and flat.numels[1] and "deepspeed_experts" not in buffer.parameters[1][0]:
            if mappings := buffer.shards[flat.offsets[1] // flat.width].mapped_sizes():
                others = [name for name in mappings[buffer.number] if name != buffer.parameters[0][0]]
                return others[:1] != [buffer.parameters[1][0]]
    return None
