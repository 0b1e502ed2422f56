"""What the commands that write have in common."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from unickpt.api import opening
from unickpt.api.destination import check_destination
from unickpt.model.index import Index, Layout
from unickpt.transfer.output import Order, Plan, write_output
from unickpt.transfer.pool import Pool


@dataclass(frozen=True)
class Result:
    """What was written, or would be in a dry run. It can be used as the path of the output."""

    source: str
    destination: str
    format: str
    producer: str
    layout: Layout  # of the source
    tensors: int
    files: dict[str, int]  # the size of each
    bytes_read: int
    bytes_reused: int  # from a run that was interrupted
    files_read: int
    seconds: float
    dry_run: bool
    rules_used: list[str]
    warnings: list[str]
    notes: list[str]
    new_layout: Layout | None = None  # of a reshaped checkpoint

    @property
    def bytes_written(self) -> int:
        return 0 if self.dry_run else sum(self.files.values()) - self.bytes_reused

    def __fspath__(self) -> str:
        return self.destination


class Output(NamedTuple):
    path: str
    plan: Plan
    is_earlier: Callable[[str], bool]  # whether a path holds an output of this kind, which --force may replace


class Writing:
    """Made when a command starts, so that the source's files are watched from before they are planned."""

    def __init__(self, pool: Pool, open_index: Callable[[], Index], force: bool, strict: bool, dry_run: bool) -> None:
        self._started = time.monotonic()
        self._pool, self._force, self._strict, self._dry_run = pool, force, strict, dry_run

        def open_and_stamp() -> tuple[Index, dict[str, tuple[int, int]]]:
            index = open_index()
            opening.warn(index, opening.carried_warnings(index))
            return index, index.stamps

        self.index, self._stamps = pool.team.lead(open_and_stamp)

    def run(self, format_name: str, outputs: list[Output], options: object) -> Result:
        """The first output is the main one. It is written last, so that it stands for all."""
        index, pool = self.index, self._pool
        checks = [partial(check_destination, each.path, index, self._force, each.is_earlier) for each in outputs]
        if self._dry_run or len(outputs) > 1:
            pool.team.lead(lambda: [check() for check in checks])
        reused = 0
        if not self._dry_run:
            recipe = repr((options, [(name, tensor.placement) for name, tensor in index.tensors.items()]))
            judge = partial(opening.judge_doubts, index, strict=self._strict)
            for output, check in reversed(list(zip(outputs, checks, strict=True))):
                reused += write_output(output.plan, Order(output.path, self._stamps, recipe, check, judge), pool)
            unchecked = set(pool.ledger.unchecked_files()).intersection(index.files).difference(index.side_files)
            opening.warn(index, opening.without_checksums(sorted(unchecked)))
        counts = pool.team.gather((pool.bytes_read, pool.files_read))
        return Result(
            index.path,
            outputs[0].path,
            format_name,
            index.producer,
            index.layout,
            len(index.tensors),
            {os.path.normpath(path): file.size for output in outputs for path, file in output.plan.files.items()},
            sum(bytes_read for bytes_read, _ in counts),
            reused,
            len(set().union(*(paths for _, paths in counts))),
            time.monotonic() - self._started,
            self._dry_run,
            list(index.rules_used),
            list(index.warnings),
            [note for output in outputs for note in output.plan.notes],
        )
