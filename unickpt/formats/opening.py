"""From a path to an index that can be trusted."""

import logging
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from unickpt.containers import trust
from unickpt.core.index import Index
from unickpt.errors import DamagedCheckpointError, StorageFailure, listed
from unickpt.formats.deepspeed.read.folder import is_shard_file
from unickpt.formats.locate import Located, locate
from unickpt.formats.options import ReadOptions
from unickpt.frameworks.transformer_engine import survey
from unickpt.sharding.rules import load_rules
from unickpt.terminal import printable_lines
from unickpt.transfer.checking import run_checks

PathLike = str | os.PathLike[str]

Result = TypeVar("Result")
log = logging.getLogger("unickpt")


def read_index(
    path: PathLike, tag: str | None, rules: PathLike | None, weights_only: bool = False, peek: bool = True
) -> Index:
    return locate(path, tag).read(ReadOptions(load_rules(rules), weights_only, salvage=weights_only, peek=peek))


def open_index(
    path: PathLike,
    tag: str | None,
    rules: PathLike | None,
    strict: bool,
    weights_only: bool,
    workers: int | None = None,
    needs_optimizer: bool = True,
) -> Index:
    """Opens every file, and reads no more than samples of tensor data.

    `weights_only` is the user's word. Without it, lost shards must not pass for a save of the 16-bit weights.
    """
    options = ReadOptions(load_rules(rules), weights_only or not needs_optimizer, salvage=weights_only)
    index, doubts = around_damaged_shards(partial(_checked, locate(path, tag), workers=workers), options)
    for warning in index.warnings:
        log.warning(printable_lines(warning))
    judge_doubts(index, [*index.doubts, *doubts], strict)
    return index


def _checked(located: Located, options: ReadOptions, workers: int | None) -> tuple[Index, list[str]]:
    index = located.read(options)
    index.require_usable()
    report = run_checks(index.checks.values(), workers)
    if report.damage:
        raise DamagedCheckpointError(*report.damage)
    index.uncuttable += [] if options.weights_only else report.uncuttable
    return index, report.doubts


def around_damaged_shards(read: Callable[[ReadOptions], Result], options: ReadOptions) -> Result:
    """If only the weights are wanted, and only optimizer shards are damaged, it reads again without them."""
    try:
        return read(options)
    except DamagedCheckpointError as error:
        names = [os.path.basename(problem.partition(".pt: ")[0]) + ".pt" for problem in error.problems]
        if not options.salvage or isinstance(error, StorageFailure) or not all(map(is_shard_file, names)):
            raise
        with suppress(DamagedCheckpointError):
            return read(replace(options, without_shards=True))
        raise


def judge_doubts(index: Index, doubts: Sequence[str], strict: bool) -> None:
    if strict:
        refuse_doubts(doubts)
    warn(index, dict.fromkeys(doubts))


def refuse_doubts(doubts: Sequence[str]) -> None:
    if doubts := list(dict.fromkeys(doubts)):
        raise DamagedCheckpointError(
            *doubts[:-1], f"{doubts[-1]}\nIf you know that the files are right, --no-strict (strict=False) goes on."
        )


def warn(index: Index, warnings: Iterable[str]) -> None:
    for warning in warnings:
        index.warnings.append(warning)
        log.warning(printable_lines(warning))


def carried(index: Index) -> tuple[object, ...]:
    """All the inert data beside the model's tensors."""
    return (
        [(rank.engine, rank.client) for rank in index.ranks],
        [[group.options for group in groups] for groups in index.stage_groups],
        [tensor.scalars for tensor in index.tensors.values()],
        index.optimizer_state,
        index.extra_state,
    )


def carried_warnings(
    index: Index, summaries: dict[str, survey.Summary] | None = None, elsewhere: Iterable[str] = ()
) -> list[str]:
    """Raises if a pickle nested in the extra state is dangerous."""
    summaries = survey.summarise(index, thoroughly=True) if summaries is None else summaries
    warnings = survey.growth_warnings(index.path, summaries)
    nested = (name for summary in summaries.values() for name in summary.unknown_names)
    if names := sorted({*trust.unknown_names(carried(index)), *nested, *elsewhere}):
        warnings.append(
            f"{index.path}: refers to {listed(names, 20)}. unickpt carries these as inert data and runs nothing, but "
            "torch.load and DeepSpeed's own loader will import and run them."
        )
    return warnings


def without_checksums(paths: Sequence[str]) -> list[str]:
    if not paths:
        return []
    return [f"No checksums in {listed(paths, 3)}, so corruption of the tensor data there cannot be detected."]
