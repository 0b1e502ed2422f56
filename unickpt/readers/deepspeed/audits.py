"""Checks that files belong together. Each opens one file, so they can be spread over threads or ranks."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

from unickpt.errors import RESTORE, expecting
from unickpt.model.index import Audit, Index
from unickpt.model.objects import StoredTensor, fingerprint, number
from unickpt.readers.deepspeed import samples, zero_shard
from unickpt.readers.deepspeed.census import Save
from unickpt.readers.deepspeed.flats import FlatBuffer
from unickpt.readers.deepspeed.model_file import ModelFile, RankModelFile
from unickpt.readers.deepspeed.zero_shard import ZeroShard
from unickpt.transfer.reader import Reader

Weights = dict[str, dict[int, Any]]  # the module's values by name, then TP rank

_SAMPLED_PARAMETERS = 3
_TOLERATED_SHARE = 0.05  # a job may clamp a few weights after the step
_TOLERATED_COUNT = 3


def disagreements(path: str, facts: dict[str, Any], other_path: str, other_facts: dict[str, Any]) -> Iterator[str]:
    for what, value in facts.items():
        if not _are_equal(value, other_facts[what]):
            yield (
                f"{path}: has {what} {_brief(value)}, but {other_path} has {_brief(other_facts[what])}. One of them "
                f"is from another step or another run. {RESTORE}"
            )
            return


def _are_equal(value: Any, other: Any) -> bool:
    """Most facts are a few numbers, which need no fingerprint."""
    is_plain = all(type(item) in (int, float, str) for item in (value if type(value) is list else [value]))
    return (is_plain and value == other) or fingerprint(value) == fingerprint(other)


def _brief(value: Any) -> str:
    values = value if isinstance(value, list) else [value]
    plain = [item if isinstance(item, (float, str, type(None))) or _is_small_int(item) else "?" for item in values]
    return "/".join(dict.fromkeys(f"{item:g}" if isinstance(item, float) else str(item)[:40] for item in plain))


def _is_small_int(value: Any) -> bool:
    return isinstance(value, int) and abs(value) < 2**63


def is_mismatch(counts: list[tuple[int, int]]) -> bool:
    wrong, total = sum(wrong for wrong, _ in counts), sum(total for _, total in counts)
    return wrong > max(_TOLERATED_COUNT, _TOLERATED_SHARE * total)


def mismatch(path: str, name: str, weights_path: str) -> str:
    return (
        f"{path}: its fp32 masters of {name} do not round to the 16-bit weights in {weights_path}. One of the files "
        f"is from another step or run, or is corrupt, or the job changed its weights outside the optimizer. {RESTORE}"
    )


def _audit_shard(
    shard: ZeroShard, first: ZeroShard, places: list[tuple[list[FlatBuffer], int]], weights: Weights
) -> Iterator[str]:
    yield from shard.contents.doubts
    with expecting(shard.path, zero_shard.WHAT), Reader(checksums=False) as reader:
        yield from disagreements(shard.path, shard.contents.facts, first.path, first.contents.facts)
        for buffer, rank in ((buffer, rank) for buffers, rank in places for buffer in buffers):
            for state in buffer.dtypes:
                buffer.span(state, rank)
            if weights and (doubt := _compare_with_weights(reader, buffer, rank, weights)):
                yield doubt
                return


def _compare_with_weights(reader: Reader, buffer: FlatBuffer, rank: int, weights: Weights) -> str | None:
    found = []
    for at in buffer.flat.parameters_of(rank):
        name, tp, master = buffer.parameters[at]
        if isinstance(weight := weights.get(name, {}).get(tp), StoredTensor):
            found.append((buffer.flat.fragment(at, rank)[0], name, master, weight))
    found = sorted(found, key=lambda entry: -len(entry[0]))[:_SAMPLED_PARAMETERS]
    counts = [samples.count_mismatches(reader, master, weight.shard, elements) for elements, _, master, weight in found]
    if not is_mismatch(counts):
        return None
    _, name, _, weight = found[counts.index(max(counts))]
    return mismatch(buffer.shards[rank].path, name, weight.record.path)


def _audit_model(model: RankModelFile, path: str, counters: dict[str, Any]) -> Iterator[str]:
    yield from model.doubts
    yield from disagreements(model.path, model.counters, path, counters)


def plan_audits(save: Save, buffers: list[FlatBuffer], weights: Weights) -> dict[str, Audit]:
    by_owners: dict[int, list[FlatBuffer]] = defaultdict(list)
    for buffer in buffers:
        by_owners[id(buffer.shards)].append(buffer)
    places: dict[str, list[tuple[list[FlatBuffer], int]]] = defaultdict(list)
    for shared in by_owners.values():
        for rank, shard in enumerate(shared[0].shards):
            places[shard.path].append((shared, rank))
    audits: dict[str, Audit] = {}
    for shards in save.shards:
        for shard in shards:
            run = partial(_audit_shard, shard, shards[0], places[shard.path], weights)
            audits[shard.path] = Audit(run, [shard], "contents")
    first = save.models[0]
    for models in save.rank_models:
        for model in models[1:]:
            audits[model.path] = Audit(partial(_audit_model, model, first.path, first.counters), [model], "_kept")
    return audits


def compare_model_parallel_ranks(save: Save) -> Iterator[str]:
    for model in save.models:
        yield from model.doubts
        yield from disagreements(model.path, model.counters, save.models[0].path, save.models[0].counters)
    steps = [{"optimizer step": _latest_step(shards[0])} for shards in save.shards]
    for shards, step in zip(save.shards, steps, strict=True):
        yield from disagreements(shards[0].path, step, save.shards[0][0].path, steps[0])


def _latest_step(shard: ZeroShard) -> Any:
    return max(
        (step for step in shard.contents.facts["optimizer step"] if isinstance(step, (int, float))), default=None
    )


def compare_step_with_tag(index: Index, model: ModelFile) -> Iterator[str]:
    """Neither a tag nor an optimizer has to count as the engine does, but two against one is telling."""
    tag = re.fullmatch(r"global_step([0-9]{1,18})", index.path.rpartition("/")[2])
    steps, skipped = (number(index.engine_value(key)) for key in ("global_steps", "skipped_steps"))
    if tag and _is_small_int(steps) and _is_small_int(skipped) and index.optimizer_step == int(tag[1]) - skipped:
        # Megatron can reset the engine's count, and keeps its own.
        if steps != int(tag[1]) and model.state.client.get("iteration") != int(tag[1]):
            yield (
                f"{model.path}: is at step {steps}, but the folder's name and the optimizer shards are at step "
                f"{tag[1]}. It is from another step. {RESTORE}"
            )
