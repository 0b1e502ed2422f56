"""Read a save for its structure alone, to write another like it."""

from collections import defaultdict

from unickpt.core.geometry import Box
from unickpt.core.objects import fields
from unickpt.core.placement import MASTER
from unickpt.core.view import View
from unickpt.errors import UsageError, interpreting
from unickpt.formats.megatron_core.read import dist
from unickpt.formats.megatron_core.read.states import Matcher
from unickpt.formats.megatron_core.template import Bucket, Template, Weight, is_of_the_old_job
from unickpt.formats.options import ReadOptions
from unickpt.formats.pytorch.read import dcp
from unickpt.frameworks.megatron import dist_checkpoint as core
from unickpt.frameworks.megatron.args import parse_megatron
from unickpt.models.catalog import get_built_in


def read_template(path: str) -> Template:
    with interpreting(path, "a checkpoint of Megatron-Core"):
        return _read(path)


def _read(path: str) -> Template:
    saved, options = dcp.read(path), ReadOptions()
    common = dist.read_common_state(path, saved)
    common |= {} if "args" in common else dist.read_settings_file(f"{path}/{core.RUN_CONFIG}", saved, options)
    items, optimizer = dict(saved.tree), dist.take_optimizer(saved, dict(common))
    if optimizer.sharding != "dp_reshardable":
        raise UsageError(f"{path}: has no optimizer in Megatron's default format, so it cannot serve as --like.")
    weights = {key: view for key, view in saved.tree.items() if isinstance(view, View)}
    job = parse_megatron(common)
    matcher = Matcher(path, weights, optimizer, job.args if job else fields(common.get("args")), True, get_built_in())
    matcher.states()
    buckets: dict[str, Bucket] = {}
    entries: dict[str, list[tuple[int, str, Box]]] = defaultdict(list)
    for key, box, states, start in matcher.slots:
        for state, view in states.items():
            entries[view.name].append((start, key, box))
            buckets[view.name] = Bucket(
                MASTER if state == "param" else state, view.dtype, view.numel, entries[view.name]
            )
    objects = {key: value if "optimizer." in key else [None] for key, value in items.items() if "/shard_" in key}
    return Template(
        path,
        common,
        {key: value for key, value in objects.items() if not is_of_the_old_job(key) and not key.startswith("unickpt/")},
        {key: Weight(view.shape, view.dtype, [box for box, _ in view.pieces]) for key, view in weights.items()},
        buckets,
    )
