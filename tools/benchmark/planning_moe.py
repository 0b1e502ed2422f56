"""Plans the export of DeepSeek-V3 from Megatron-Core's default format at EP64 x PP16, from an index without data."""

import json
import resource
import time
from itertools import pairwise, product
from math import prod

from unickpt.api.names import Names
from unickpt.core.geometry import Box, Shape, ceil_div, round_up
from unickpt.core.objects import Global, Inert
from unickpt.core.records import Record, Span, StripedBytes
from unickpt.core.view import Piece, Shard, View
from unickpt.formats.megatron_core.read.assemble import assemble
from unickpt.formats.megatron_core.read.saved_optimizer import Buffer, DistributedOptimizerState
from unickpt.formats.options import ReadOptions
from unickpt.formats.pytorch.read.state_dict import StateDict
from unickpt.formats.pytorch.write import hub_folder, safetensors
from unickpt.models.core_keys import is_expert
from unickpt.models.core_names import find_member
from unickpt.models.family_loading import load_families
from unickpt.models.flags import make_core_args
from unickpt.models.module_order import Parameter, Spec, list_modules
from unickpt.transfer.plan import measure_batch, plan_batches
from unickpt.transfer.sharing import share_of

EP, PP, WORKERS = 64, 16, 64
CONFIG = {"model_type": "deepseek_v3", "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432}
CONFIG |= {"num_hidden_layers": 61, "num_attention_heads": 128, "n_routed_experts": 256, "moe_intermediate_size": 2048}
CONFIG |= {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}


def stored(name: str, shape: Shape, dtype: str, boxes: list[Box]) -> View:
    """Each box is a chunk of its own, as in a DCP."""
    size = 2 if dtype == "bfloat16" else 4
    spans = (Span(Record(name, str(at), 0, size * box.numel), 0, size * box.numel) for at, box in enumerate(boxes))
    shards = (Shard.dense(StripedBytes.of(span), dtype, box.shape) for span, box in zip(spans, boxes, strict=True))
    return View(name, shape, dtype, tuple(Piece(box, (shard,)) for box, shard in zip(boxes, shards, strict=True)))


def make_weights(shapes: dict[str, Shape]) -> dict[str, View]:
    weights = {}
    for key, shape in shapes.items():
        halves, experts = 1 + ("linear_fc1.w" in key), shape[: is_expert(key)]
        rows, *columns = shape[len(experts) :]
        size = (*[1] * len(experts), rows // halves, *columns)
        places = product(*map(range, experts), range(0, rows, rows // halves), *([0] for _ in columns))
        weights[key] = stored(key, shape, "float32" if "bias" in key else "bfloat16", [Box(at, size) for at in places])
    return weights


def make_buffer(name: str, parameters: list[Parameter], shapes: dict[str, Shape], ranks: int) -> dict[int, Buffer]:
    """One bucket, whose chunks end at each parameter and at each DP rank."""
    ends = [0]
    for each in reversed(parameters):
        ends.append(round_up(ends[-1], 64) + prod(shapes[each.key][len(each.at) :]))
    edges = sorted({*ends, *range(0, ends[-1], ceil_div(ends[-1], ranks))})
    boxes = [Box((start,), (stop - start,)) for start, stop in pairwise(edges)]
    states = {
        state: stored(f"{name}.{state}", (ends[-1],), "float32", boxes) for state in ("param", "exp_avg", "exp_avg_sq")
    }
    return {0: Buffer("bfloat16", {0: states})}


def make_save() -> tuple[StateDict, DistributedOptimizerState]:
    family = next(each for each in load_families() if each.model_type == CONFIG["model_type"])
    settings, catalog, shapes = family.settings_in(CONFIG), family.catalog, dict[str, Shape]()
    for name, shape in catalog.compute_shapes(settings).items():
        member, layer, expert = find_member(name, catalog)
        assert member
        shapes[member.key if layer is None else f"decoder.layers.{layer}.{member.key}"] = (256,) * (
            expert is not None
        ) + shape
    first, layers, norm, _, last = list_modules(shapes, Spec(False, "grouped"), catalog)
    optimizer = DistributedOptimizerState("dp_reshardable", [{"wd_mult": 1.0, "step": 1}])
    optimizer.chain["1"].is_for_experts = True
    for stage in range(PP):
        held = [each for layer in layers[4 * stage : 4 * stage + 4] for each in layer]
        dense = [
            *first * (stage == 0),
            *(each for each in held if each.expert is None),
            *(norm + last) * (stage == PP - 1),
        ]
        optimizer.chain["0"].ranks[stage] = make_buffer(f"{stage}", dense, shapes, EP)
        experts = [(each.expert, each) for each in held]
        for rank in range(EP):
            own = [each for expert, each in experts if expert is not None and expert // 4 == rank]
            optimizer.chain["1"].ranks[stage * EP + rank] = make_buffer(f"{stage}-{rank}", own, shapes, 1)
    args = make_core_args(settings, "separate", catalog) | {"padded_vocab_size": 129280, "moe_grouped_gemm": True}
    args |= {"tensor_model_parallel_size": 1, "pipeline_model_parallel_size": PP, "expert_model_parallel_size": EP}
    tree = make_weights(shapes) | {"args": Inert(Global("argparse", "Namespace"), new=True, state=args)}
    return StateDict("dcp", "synthetic", tree, ranks=EP * PP), optimizer


def main() -> None:
    start = time.perf_counter()
    index = assemble("/synthetic", *make_save(), ReadOptions(weights_only=True, peek=False))
    assert not index.issues, index.issues
    plan = hub_folder.plan_model(Names("hf").apply(index, strict=True), safetensors.Options("bf16"), "model")
    share_of(list(map(measure_batch, plan_batches(plan.files, plan.families))), 0, WORKERS)
    facts = {"parameters": sum(tensor.weight.numel for tensor in index.tensors.values()), "tensors": len(index.tensors)}
    facts |= {"ranks": EP * PP, "files": len(plan.files), "written": plan.size}
    cost = {
        "seconds": time.perf_counter() - start,
        "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }
    print(json.dumps(facts | cost))


if __name__ == "__main__":
    main()
