"""Checks that the model-parallel ranks, the engine's counters and the optimizer are all at one step."""

import re
from collections import Counter
from collections.abc import Iterator

from unickpt.core.index import Index
from unickpt.core.objects import as_count
from unickpt.core.optimizer_state import STEP
from unickpt.errors import RESTORE
from unickpt.formats import progress
from unickpt.formats.deepspeed.read.checks import disagreements
from unickpt.formats.deepspeed.read.model_file import ModelFile
from unickpt.formats.deepspeed.read.rank_files import RankFiles
from unickpt.formats.deepspeed.read.zero_shard import ZeroShard
from unickpt.formats.progress import Progress

_COUNTED_TAG = re.compile(r"global_step([0-9]{1,18})")


def progress_of(shard: ZeroShard) -> Progress:
    contents = shard.contents
    steps = [step for step in map(as_count, contents.facts["optimizer step"]) if step is not None]
    is_unstepped_adam = any("betas" in options for options in contents.group_options) and not any(
        len(partition.states) > 1 or partition.unusable for partition in contents.partitions
    )
    return Progress(shard.path, max(steps, default=0 if is_unstepped_adam else None), contents.learning_rates)


def check_steps(index: Index, save: RankFiles, optimizers: list[Progress]) -> None:
    """`optimizers` are those that lie in other files than the model's."""
    first = save.models[0]
    for model in save.models:
        index.doubts += [*model.doubts, *disagreements(model.path, model.counters, first.path, first.counters)]
    for other in optimizers[1:]:
        own, expected = ({"optimizer step": each.step} for each in (other, optimizers[0]))
        index.doubts += disagreements(other.path, own, optimizers[0].path, expected)
    if (steps := as_count(index.engine_value("global_steps"))) is not None:
        by_tag = list(_compare_with_tag(index, first, steps, optimizers))
        index.doubts += by_tag
        if optimizers and not by_tag:
            _compare_with_optimizer(index, save, steps, optimizers[0])


def _tag_step(index: Index) -> int | None:
    match = _COUNTED_TAG.fullmatch(index.path.rpartition("/")[2])
    return int(match[1]) if match else None


def _counters(index: Index, steps: int) -> set[int]:
    """Megatron can reset the engine's count, and keeps its own."""
    iteration = as_count(index.client_state.get("iteration"))
    return {steps} if iteration is None else {steps, iteration}


def _compare_with_tag(index: Index, model: ModelFile, steps: int, optimizers: list[Progress]) -> Iterator[str]:
    """Neither a tag nor an optimizer has to count as the engine does, but two against one is telling."""
    tag, skipped = _tag_step(index), as_count(index.engine_value("skipped_steps")) or 0
    step = optimizers[0].step if optimizers else index.optimizer_step
    if tag is not None and step == tag - skipped and tag not in _counters(index, steps):
        yield (
            f"{model.path}: is at step {steps}, but the folder's name and the optimizer shards are at step {tag}. "
            f"It is from another step. {RESTORE}"
        )


def _compare_with_optimizer(index: Index, save: RankFiles, steps: int, optimizer: Progress) -> None:
    skipped, counters = as_count(index.engine_value("skipped_steps")) or 0, _counters(index, steps)
    counts = {counter - skipped + extra for counter in counters for extra in _extra_steps(index)} | counters
    if save.rank_models:  # apex counts a step for each sub-group
        partitions = save.shards[0][0].contents.partitions
        if not any(STEP in partition.scalars for partition in partitions):
            counts |= {count * size for count in counts for size in Counter(p.group for p in partitions).values()}
    verdict = progress.judge(optimizer, counts, index.engine_value("lr_scheduler"))
    # Where the model file has weights, the audits hold them against the masters, which is the surer test.
    has_weights = bool(save.shards and save.models[0].values and not save.rank_models)
    if not has_weights or (verdict == "other step" and optimizer.step is not None):
        facts = progress.describe(optimizer, save.models[0].path, steps)
        progress.report(index, verdict, facts, may_be_torn=_tag_step(index) not in counters)


def _extra_steps(index: Index) -> tuple[int, ...]:
    """Before 0.14, ZeRO made the optimizer's state with a step of its own."""
    release = tuple(int(part) for part in (index.deepspeed_version or "").split(".")[:2] if part.isdecimal())
    return (0, 1) if release < (0, 14) else (0,)
