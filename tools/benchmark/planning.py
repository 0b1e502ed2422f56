"""Plans a reshape from an index without data: `python -m tools.benchmark.planning LAYERS WIDTH TP PP DP`."""

import json
import resource
import sys
import time
from math import prod

from unickpt.core.builder import IndexBuilder
from unickpt.core.flat import Flat
from unickpt.core.geometry import Shape, with_dim
from unickpt.core.index import Framework, Index
from unickpt.core.layout import Layout
from unickpt.core.placement import MASTER, Placement
from unickpt.core.records import Record, Span
from unickpt.core.tensor import Tensor
from unickpt.core.training import Group, RankState
from unickpt.core.view import Shard
from unickpt.formats.deepspeed.write import tag_folder
from unickpt.formats.deepspeed.write.target import ReshapeOptions, resolve
from unickpt.frameworks.deepspeed.info import DeepSpeedInfo
from unickpt.transfer.plan import measure_batch, plan_batches
from unickpt.transfer.sharing import share_of

STATES = (MASTER, "exp_avg", "exp_avg_sq")
WORKERS = 64


def layer_tensors(width: int) -> dict[str, tuple[Shape, Placement]]:
    tensors: dict[str, tuple[Shape, Placement]] = {}
    for column, row, factor, inner, blocks in (("qkv", "out", 3, 1, 3), ("up", "down", 4, 4, 1)):
        by_column = Placement("split", blocks=(1,) * blocks)
        tensors |= {
            f"{column}.weight": ((factor * width, width), by_column),
            f"{column}.bias": ((factor * width,), by_column),
        }
        tensors[f"{row}.weight"] = (width, inner * width), Placement("split", dim=1)
        tensors |= dict.fromkeys((f"{row}.bias", f"{row}.gain", f"{row}.shift"), ((width,), Placement("replicated")))
    return tensors


def synthetic_index(layers: int, width: int, layout: Layout) -> Index:
    """As the reader builds it: a tensor's shards share their lists of the ranks' records."""
    index = IndexBuilder(
        "synthetic", "deepspeed", Framework.DEEPSPEED, layout=layout, precision="bfloat16", optimizer="ZeRO-1"
    )
    index.ranks = [RankState({"global_steps": 1}, {})] * (layout.tp * layout.pp)
    layer_files = {layer: layer * layout.pp // layers for layer in range(layers)}
    for stage in range(layout.pp):
        own = [layer for layer, at in layer_files.items() if at == stage]
        tensors = {f"{layer}.{key}": entry for layer in own for key, entry in layer_tensors(width).items()}
        shapes = [
            with_dim(shape, how.dim, shape[how.dim] // layout.tp) if how.kind == "split" else shape
            for shape, how in tensors.values()
        ]
        flat = Flat.stage2(list(map(prod, shapes)), layout.dp)
        spans = {
            (tp, state): [
                Span(Record(f"{stage}-{tp}-{dp}", state, 0, 4 * flat.width), 0, 4 * flat.width)
                for dp in range(layout.dp)
            ]
            for tp in range(layout.tp)
            for state in STATES
        }
        for at, (name, (_, how)) in enumerate(tensors.items()):
            states = {
                state: how.join(
                    name,
                    state,
                    [
                        Shard.dense(flat.stream(at, spans[tp, state], 4), "float32", shapes[at])
                        for tp in range(layout.tp)
                    ],
                )
                for state in STATES
            }
            index.tensors[name] = Tensor(name, "trained", states, how, "bfloat16", {"step": 1}, (stage,))
        index.stage_groups.append([Group({"lr": 1e-4}, list(tensors))])
    return index.freeze(DeepSpeedInfo(layer_files=layer_files))


def main(layers: int, width: int, tp: int, pp: int, dp: int) -> None:
    start = time.perf_counter()
    index = synthetic_index(layers, width, Layout(tp, pp, dp, zero_stage=1))
    cuts = list(range(0, layers, layers // (2 * pp)))
    plan = tag_folder.plan(index, resolve(index, ReshapeOptions(dp=dp, tp=tp // 2, pp=2 * pp, pp_cuts=cuts)), "step")
    share_of(list(map(measure_batch, plan_batches(plan.files, plan.families))), 0, WORKERS)
    facts = {
        "parameters": sum(tensor.weight.numel for tensor in index.tensors.values()),
        "tensors": len(index.tensors),
        "ranks": tp * pp * dp,
        "files": len(plan.files),
        "written": plan.size,
        "seconds": time.perf_counter() - start,
        "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }
    print(json.dumps(facts))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
