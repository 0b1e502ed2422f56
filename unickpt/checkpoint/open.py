"""Open a checkpoint: from its path to an index that can be trusted."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from unickpt.checkpoint.find import Located
from unickpt.core.index import Index
from unickpt.core.report import Issue
from unickpt.errors import DamagedCheckpointError, StorageFailure, UnickptError, as_problem, raise_all
from unickpt.formats.notices import Notices
from unickpt.formats.options import ReadOptions
from unickpt.formats.registry import recognise
from unickpt.frameworks.deepspeed.names import is_shard_file
from unickpt.sharding.rules import load_rules
from unickpt.storage.source import PathLike
from unickpt.transfer.checking import run_checks

Result = TypeVar("Result")


def make_read_options(
    rules: PathLike | None, weights_only: bool = False, family: PathLike | None = None, **more: Any
) -> ReadOptions:
    """A command's options. Only the user's `weights_only` lets lost shards pass for a save of the 16-bit weights."""
    if family is not None:
        from unickpt.models.family_loading import load_families

        more["catalog"] = load_families(family)[0].catalog
    return ReadOptions(load_rules(rules), weights_only, salvage=weights_only, **more)


def open_index(located: Located, options: ReadOptions, strict: bool, workers: int | None = None) -> Index:
    """Opens and checks every file, and reads no more than samples of tensor data. It logs the index's warnings."""

    def attempt(without_shards: bool) -> Index:
        return _read_and_check(
            located, replace(options, without_shards=without_shards or options.without_shards), workers
        )

    index, notices = retry_without_damaged_shards(attempt, options.salvage), Notices(strict)
    notices.warn(index.messages("warning"))
    notices.check(index.messages("suspect"))
    return index.with_issues(Issue.each("warning", dict.fromkeys(index.messages("suspect"))))


def _read_and_check(located: Located, options: ReadOptions, workers: int | None) -> Index:
    index = located.read(options)
    raise_all(index.refusals)
    report = run_checks(index.origin.checks.values(), workers)
    if report.damage:
        raise DamagedCheckpointError(*report.damage)
    return index.with_origin(checks={}).with_issues(
        each for each in report.issues if each.severity != "not_reshardable" or not options.weights_only
    )


def retry_without_damaged_shards(attempt: Callable[[bool], Result], may_salvage: bool) -> Result:
    """Runs `attempt`, and again without the optimizer shards if only they are damaged and the weights will do."""
    try:
        return attempt(False)
    except DamagedCheckpointError as error:
        if not may_salvage or isinstance(error, StorageFailure) or not all(map(_is_of_a_shard, error.problems)):
            raise
        with suppress(DamagedCheckpointError):
            return attempt(True)
        raise


def _is_of_a_shard(problem: str) -> bool:
    """Where a shard and a model file merely disagree, either may be the wrong one."""
    return is_shard_file(os.path.basename(as_problem(problem).path))


def read_step(folder: str) -> int | None:
    """0 for weights that have no step. None if the folder cannot be read as a checkpoint."""
    if (found := recognise(folder)) is None:
        return None
    for weights_only in (True, False):  # the quick way first; only the optimizer may have a count
        try:
            index = Located(folder, found).read(ReadOptions(weights_only=weights_only, salvage=weights_only))
        except StorageFailure:
            raise
        except UnickptError:
            return None
        if (step := index.progress.recorded_step) is not None:
            return step
    return None if index.errors else 0
