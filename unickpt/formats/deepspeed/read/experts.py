"""Mixture-of-experts layers: native MoE names each expert, AutoEP stacks them in one tensor."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from unickpt.core.geometry import Box, Shape, with_dim
from unickpt.core.view import Tile, Tiling
from unickpt.errors import Malformed, UnsupportedCheckpointError
from unickpt.formats.deepspeed.read.rank_files import RankFiles

_NATIVE = re.compile(r"(.*deepspeed_moe\.experts\.deepspeed_experts\.)([0-9]{1,9})(\..*)")
_GROUP_NAME = re.compile(r"ep_size_([0-9]{1,9})")


def parse_expert_name(name: str) -> tuple[str, int, str] | None:
    """A native expert's parameter as (its layer's prefix, the expert's number, the rest)."""
    match = _NATIVE.fullmatch(name) if "deepspeed_experts" in name else None
    return (match[1], int(match[2]), match[3]) if match else None


def global_name(name: str, ep_rank: int, local_experts: int) -> str:
    parsed = parse_expert_name(name)
    return f"{parsed[0]}{ep_rank * local_experts + parsed[1]}{parsed[2]}" if parsed else name


def group_ep_size(options: dict[str, Any]) -> int | None:
    name = options.get("name")
    match = _GROUP_NAME.fullmatch(name) if isinstance(name, str) else None
    return int(match[1]) if match else None


def count_experts(names: list[str]) -> dict[str, int]:
    """For each layer's prefix."""
    counts: dict[str, int] = defaultdict(int)
    for prefix, expert, _ in filter(None, map(parse_expert_name, names)):
        counts[prefix] = max(counts[prefix], expert + 1)
    return dict(counts)


@dataclass(frozen=True)
class AutoEPLayer:
    experts_by_rank: list[list[int]]
    count: int

    def tiling(self, shard_shapes: list[Shape]) -> Tiling:
        """Several rounds of shards, one for each TP rank, are copies of each other."""
        whole = Box.whole(with_dim(shard_shapes[0], 0, self.count))
        ranks = self.experts_by_rank * (len(shard_shapes) // len(self.experts_by_rank))
        if shard_shapes != [with_dim(whole.shape, 0, len(experts)) for experts in ranks]:
            raise Malformed("the experts' shards do not fit their recorded placement")
        tiles = [
            [Tile(whole.along(0, expert, 1), with_dim(whole.origin, 0, at)) for at, expert in enumerate(experts)]
            for experts in ranks
        ]
        return Tiling(whole.shape, shard_shapes, tiles)


def autoep_layers(save: RankFiles) -> dict[str, AutoEPLayer]:
    """By the name of each stacked parameter."""
    layers: dict[str, AutoEPLayer] = {}
    for model in save.models:
        engine = model.state.engine
        for entry in engine.get("ds_autoep_layers") or engine.get("autoep_layers") or ():
            count, local = int(entry["num_experts"]), int(entry["num_local_experts"])
            if placement := entry.get("expert_placement"):
                ranks = [list(rank["experts"]) for rank in sorted(placement["ranks"], key=lambda rank: rank["rank"])]
            else:
                ranks = [list(range(start, start + local)) for start in range(0, min(count, 1 << 16), local)]
            if not all(0 <= expert < count for experts in ranks for expert in experts):
                raise Malformed("an expert's number is out of range")
            layers |= {f"{entry['expert_key_prefix']}.{w}": AutoEPLayer(ranks, count) for w in ("w1", "w2", "w3")}
    return layers


def expert_holders(
    save: RankFiles, config: dict[str, Any], ep: int, replicas: int
) -> list[tuple[int | None, int, list[tuple[int, int]]]]:
    """For each copy of an expert group in a stage: its TP rank (None if not cut), its EP rank, its (tp, dp) ranks."""
    tp, dp = save.layout.tp, save.layout.dp
    pools: dict[int | None, list[tuple[int, int]]]
    if ep * replicas == dp:
        pools = {tp_rank: [(tp_rank, dp_rank) for dp_rank in range(dp)] for tp_rank in range(tp)}
    elif ep * replicas == dp * tp:
        pools = {None: [(tp_rank, dp_rank) for dp_rank in range(dp) for tp_rank in range(tp)]}
    else:
        raise UnsupportedCheckpointError(
            f"{save.folder.path}: {ep} expert ranks with {replicas} replicas each do not fill TP{tp} x DP{dp}. "
            "Resume it with DeepSpeed on the layout that saved it."
        )
    model = save.models[0]
    if ep > 1 and replicas > 1 and not config:
        raise UnsupportedCheckpointError(
            f"{model.path}: records the path of its DeepSpeed configuration and not its contents, and the experts' "
            "ranks depend on use_data_before_expert_parallelism. Resume through the plugin, which asks the job."
        )
    data_first = config.get("use_data_before_expert_parallelism")
    return [
        (tp_rank, rank, pool[rank * replicas : (rank + 1) * replicas] if data_first else pool[rank::ep])
        for tp_rank, pool in pools.items()
        for rank in range(ep)
    ]
