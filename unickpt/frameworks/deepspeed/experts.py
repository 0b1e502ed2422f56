"""Mixture-of-experts layers: native MoE names each expert, AutoEP stacks them in one tensor."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from unickpt.core.geometry import Box, Shape, with_dim
from unickpt.core.view import Tile, Tiling
from unickpt.errors import Malformed

EXPERTS = "deepspeed_moe.experts."
_NATIVE = re.compile(r"(.*deepspeed_moe\.experts\.deepspeed_experts\.)([0-9]{1,9})(\..*)")
_GROUP_NAME = re.compile(r"ep_size_([0-9]{1,9})")


def parse_expert_name(name: str) -> tuple[str, int, str] | None:
    """A native expert's parameter as (its layer's prefix, the expert's number, the rest)."""
    match = _NATIVE.fullmatch(name) if "deepspeed_experts" in name else None
    return (match[1], int(match[2]), match[3]) if match else None


def to_global_name(name: str, ep_rank: int, local_experts: int) -> str:
    parsed = parse_expert_name(name)
    return f"{parsed[0]}{ep_rank * local_experts + parsed[1]}{parsed[2]}" if parsed else name


def get_group_ep_size(options: dict[str, Any]) -> int | None:
    name = options.get("name")
    match = _GROUP_NAME.fullmatch(name) if isinstance(name, str) else None
    return int(match[1]) if match else None


def count_experts(names: list[str]) -> dict[str, int]:
    """The number of experts, by their layer's prefix."""
    counts: dict[str, int] = defaultdict(int)
    for prefix, expert, _ in filter(None, map(parse_expert_name, names)):
        counts[prefix] = max(counts[prefix], expert + 1)
    return dict(counts)


@dataclass(frozen=True)
class AutoEPLayer:
    """Which experts each EP rank stacks in one tensor."""

    experts_by_rank: list[list[int]]
    count: int

    def tiling(self, shard_shapes: list[Shape]) -> Tiling:
        """The shards' places. Several rounds of them, one for each TP rank, are copies of each other."""
        whole = Box.whole(with_dim(shard_shapes[0], 0, self.count))
        ranks = self.experts_by_rank * (len(shard_shapes) // len(self.experts_by_rank))
        if shard_shapes != [with_dim(whole.shape, 0, len(experts)) for experts in ranks]:
            raise Malformed("the experts' shards do not fit their recorded placement")
        tiles = [
            [Tile(whole.along(0, expert, 1), with_dim(whole.origin, 0, at)) for at, expert in enumerate(experts)]
            for experts in ranks
        ]
        return Tiling(whole.shape, shard_shapes, tiles)
