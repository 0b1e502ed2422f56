"""Which ranks saved which experts."""

from typing import Any

from unickpt.core import limits
from unickpt.errors import Malformed, UnsupportedCheckpointError
from unickpt.formats.deepspeed.read.rank_files import RankFiles
from unickpt.frameworks.deepspeed.experts import AutoEPLayer


def read_autoep_layers(save: RankFiles) -> dict[str, AutoEPLayer]:
    """AutoEP's layers, by the name of each stacked parameter."""
    layers: dict[str, AutoEPLayer] = {}
    for model in save.models:
        engine = model.state.engine
        total = 0
        for entry in engine.get("ds_autoep_layers") or engine.get("autoep_layers") or ():
            count, local = int(entry["num_experts"]), int(entry["num_local_experts"])
            total += max(count, local, 0)
            limits.check(model.path, "its number of experts", total, limits.TENSORS)
            if placement := entry.get("expert_placement"):
                ranks = [list(rank["experts"]) for rank in sorted(placement["ranks"], key=lambda rank: rank["rank"])]
            else:
                ranks = [list(range(start, start + local)) for start in range(0, count, local)]
            if not all(0 <= expert < count for experts in ranks for expert in experts):
                raise Malformed("an expert's number is out of range")
            layers |= {f"{entry['expert_key_prefix']}.{w}": AutoEPLayer(ranks, count) for w in ("w1", "w2", "w3")}
    return layers


def list_expert_holders(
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
