"""A tensor as the ranks of one pipeline stage hold it, before its placement is known."""

from dataclasses import dataclass, field
from typing import Any

from unickpt.core.tensor import Role
from unickpt.core.view import Shard, Tiling


@dataclass(slots=True)
class StageShards:
    """One tensor's shards on one stage."""

    role: Role
    stage: int
    shards: dict[int, dict[str, Shard]] = field(default_factory=dict)  # by TP rank, then by state
    scalars: dict[str, Any] = field(default_factory=dict)
    is_whole: bool = False  # an expert that TP does not cut
    expert_tiling: Tiling | None = None  # for AutoEP's stacked experts; `shards` is then by EP rank
