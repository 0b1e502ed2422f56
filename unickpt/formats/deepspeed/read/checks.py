"""Checks that files belong together. Each opens one file, so they can be spread over threads or ranks."""

import os
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

from unickpt.core.checks import FileCheck
from unickpt.core.objects import StoredTensor, fingerprint
from unickpt.core.optimizer_state import list_differing_keys, report_differing_ranks
from unickpt.core.report import Issue
from unickpt.core.view import Shard
from unickpt.errors import RESTORE, interpreting
from unickpt.formats.deepspeed.read import zero_shard
from unickpt.formats.deepspeed.read.flats import FlatBuffer
from unickpt.formats.deepspeed.read.model_file import RankModelFile
from unickpt.formats.deepspeed.read.rank_files import RankFiles
from unickpt.formats.deepspeed.read.zero_shard import ShardHeader, ZeroShard
from unickpt.storage.ahead import map_ahead
from unickpt.transfer.compare import count_mismatches
from unickpt.transfer.reader import ViewReader

Weights = dict[str, dict[int, Any]]  # the module's values by name, then TP rank

_SAMPLED_PARAMETERS = 3
_TOLERATED_SHARE = 0.05  # a job may clamp a few weights after the step
_TOLERATED_COUNT = 3


def list_disagreements(path: str, facts: dict[str, Any], other_path: str, other_facts: dict[str, Any]) -> Iterator[str]:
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


def describe_mismatch(path: str, name: str, weights_path: str) -> str:
    return (
        f"{path}: its fp32 masters of {name} do not round to the weights in {weights_path}. One of the files is from "
        "another step or run, or is corrupt, or the job changed its weights after the step or in a state_dict hook. "
        f"{RESTORE}"
    )


def _check_shard(
    shard: ZeroShard, first: ZeroShard, places: list[tuple[list[FlatBuffer], int]], weights: Weights
) -> Iterator[Issue]:
    yield from Issue.each("suspect", shard.header.suspects)
    with interpreting(shard.path, zero_shard.WHAT):
        yield from Issue.each(
            "suspect", list_disagreements(shard.path, shard.header.facts, first.path, first.header.facts)
        )
        if keys := list(_own_values(shard.header, first.header)):
            yield report_differing_ranks(first.path, keys)
        for buffer, rank in ((buffer, rank) for buffers, rank in places for buffer in buffers):
            for state in buffer.dtypes:
                if state != buffer.whole_state or buffer.least(state, rank):
                    buffer.span(state, rank)
            if weights and (doubt := _compare_with_weights(buffer, rank, weights)):
                yield Issue("suspect", (doubt,))
                return


def _own_values(own: ShardHeader, first: ShardHeader) -> Iterator[str]:
    """Such as Prodigy's step size, which each rank estimates from its partition."""
    pairs = [*zip(own.group_options, first.group_options, strict=False)]
    pairs += [(one.scalars, other.scalars) for one, other in zip(own.partitions, first.partitions, strict=False)]
    return (key for pair in pairs for key in list_differing_keys(*pair))


def _compare_with_weights(buffer: FlatBuffer, rank: int, weights: Weights) -> str | None:
    by_file: dict[str, list[tuple[range, str, Shard, StoredTensor]]] = defaultdict(list)
    for at in buffer.flat.parameters_of(rank):
        name, tp, master = buffer.parameters[at]
        if isinstance(weight := weights.get(name, {}).get(tp), StoredTensor):
            by_file[weight.record.path].append((buffer.flat.fragment(at, rank)[0], name, master, weight))

    def compare(path: str) -> str | None:
        found = sorted(by_file[path], key=lambda entry: -len(entry[0]))[:_SAMPLED_PARAMETERS]
        with ViewReader(checksums=False) as reader:
            counts = [count_mismatches(reader, master, value.shard, part) for part, _, master, value in found]
        name = found[counts.index(max(counts))][1]
        return describe_mismatch(buffer.shards[rank].path, name, path) if is_mismatch(counts) else None

    return next(filter(None, map_ahead(compare, by_file)), None)


def compare_tp_ranks(save: RankFiles) -> Iterator[Issue]:
    for mp, shards in enumerate(save.shards):
        first = save.shards[mp - mp % save.layout.tp][0]
        pairs = zip(shards[0].header.group_options, first.header.group_options, strict=False)
        if keys := [key for pair in pairs for key in list_differing_keys(*pair)]:
            yield report_differing_ranks(first.path, keys)


def _check_model(model: RankModelFile, path: str, counters: dict[str, Any], values: dict[str, bytes]) -> list[Issue]:
    """`values` are the fingerprints of DP rank 0's buffers and extra state."""
    header = model.get()
    issues = Issue.each("suspect", [*header.suspects, *list_disagreements(model.path, header.counters, path, counters)])
    if values and any(fingerprint(value) != values.get(key) for key, value in model.read_rank_values().items()):
        warning = (
            f"{os.path.dirname(path)}: its DP ranks saved different buffers or extra state. Only ZeRO-3 on the "
            "same ranks has a place for each rank's own; otherwise all get DP rank 0's."
        )
        issues.append(Issue("warning", (warning,)))
    return issues


def plan_checks(save: RankFiles, buffers: list[FlatBuffer], weights: Weights) -> dict[str, FileCheck]:
    by_owners: dict[int, list[FlatBuffer]] = defaultdict(list)
    for buffer in buffers:
        by_owners[id(buffer.shards)].append(buffer)
    places: dict[str, list[tuple[list[FlatBuffer], int]]] = defaultdict(list)
    for shared in by_owners.values():
        for rank, shard in enumerate(shared[0].shards):
            places[shard.path].append((shared, rank))
    checks: dict[str, FileCheck] = {}
    for shards in save.shards:
        for shard in shards:
            run = partial(_check_shard, shard, shards[0], places[shard.path], weights)
            checks[shard.path] = FileCheck(run, [shard])
    first = save.models[0]
    for leader, models in zip(save.models, save.rank_models, strict=False):
        values = {key: fingerprint(value) for key, value in leader.rank_values.items()}
        for model in models[1:]:
            checks[model.path] = FileCheck(partial(_check_model, model, first.path, first.counters, values), [model])
    return checks
