"""Checks that the model-parallel ranks, the engine's counters and the optimizer are all at one step."""

import os
from collections import Counter
from collections.abc import Iterator

from unickpt.core.index import Index
from unickpt.core.objects import as_count
from unickpt.core.optimizer_state import STEP
from unickpt.core.report import Issue
from unickpt.errors import RESTORE
from unickpt.formats.deepspeed.read.checks import list_disagreements
from unickpt.formats.deepspeed.read.model_file import ModelFile
from unickpt.formats.deepspeed.read.rank_files import RankFiles
from unickpt.formats.deepspeed.read.zero_shard import ZeroShard
from unickpt.frameworks.deepspeed.info import get_deepspeed_info
from unickpt.frameworks.deepspeed.names import parse_step
from unickpt.frameworks.megatron.args import get_iteration
from unickpt.training import step_checks
from unickpt.training.step_checks import SavedStep


def read_saved_step(shard: ZeroShard) -> SavedStep:
    header = shard.header
    steps = [step for step in map(as_count, header.facts["optimizer step"]) if step is not None]
    is_unstepped_adam = any("betas" in options for options in header.group_options) and not any(
        len(partition.states) > 1 or partition.unusable for partition in header.partitions
    )
    return SavedStep(shard.path, max(steps, default=0 if is_unstepped_adam else None), header.learning_rates)


def check_steps(index: Index, save: RankFiles, optimizers: list[SavedStep], salvage: bool) -> list[Issue]:
    """The signs of different steps. `optimizers` are those that are in other files than the model's."""
    first, suspects, issues = save.models[0], [], []
    for model in save.models:
        suspects += [*model.suspects, *list_disagreements(model.path, model.counters, first.path, first.counters)]
    for other in optimizers[1:]:
        own, expected = ({"optimizer step": each.step} for each in (other, optimizers[0]))
        suspects += list_disagreements(other.path, own, optimizers[0].path, expected)
    if optimizers and (steps := as_count(index.training.value("global_steps"))) is not None:
        issues = Issue.each("suspect", _compare_with_tag(index, first, steps, optimizers))
        # Where the model file has weights, the checks hold them against the masters, which is the surer test.
        has_weights = bool(save.shards and first.values and not save.rank_models)
        issues = issues or _compare_with_optimizer(index, save, steps, optimizers[0], has_weights)
    # The client state can overwrite the engine's count, and never stands in the way of the weights.
    return Issue.each("suspect", suspects) + [each._replace(severity="warning") if salvage else each for each in issues]


def _tag_step(index: Index) -> int | None:
    return parse_step(os.path.basename(index.path))


def _counters(index: Index, steps: int) -> set[int]:
    return {steps} if (iteration := get_iteration(index)) is None else {steps, iteration}


def _compare_with_tag(index: Index, model: ModelFile, steps: int, optimizers: list[SavedStep]) -> Iterator[str]:
    """Neither a tag nor an optimizer has to count as the engine does, but two against one is telling."""
    tag, skipped = _tag_step(index), as_count(index.training.value("skipped_steps")) or 0
    step = optimizers[0].step
    if tag is not None and step == tag - skipped and tag not in _counters(index, steps):
        yield (
            f"{model.path}: is at step {steps}, but the folder's name and the optimizer shards are at step {tag}. "
            f"It is from another step, unless the job saved a global_steps of its own in the client state. {RESTORE}"
        )


def _compare_with_optimizer(
    index: Index, save: RankFiles, steps: int, optimizer: SavedStep, has_weights: bool
) -> list[Issue]:
    skipped, counters = as_count(index.training.value("skipped_steps")) or 0, _counters(index, steps)
    counts = {counter - skipped + extra for counter in counters for extra in _extra_steps(index)} | counters
    if save.rank_models:  # apex counts a step for each sub-group
        partitions = save.shards[0][0].header.partitions
        if not any(STEP in partition.scalars for partition in partitions):
            counts |= {count * size for count in counts for size in Counter(p.group for p in partitions).values()}
    verdict = step_checks.compare_steps(optimizer, counts, index.training.scheduler)
    if not has_weights or (verdict == "other step" and optimizer.step is not None):
        facts = step_checks.describe(optimizer, save.models[0].path, steps)
        return step_checks.list_issues(verdict, facts, may_be_torn=_tag_step(index) not in counters)
    return []


def _extra_steps(index: Index) -> tuple[int, ...]:
    """Before 0.14, ZeRO made the optimizer's state with a step of its own."""
    return (0, 1) if get_deepspeed_info(index).release < (0, 14) else (0,)
