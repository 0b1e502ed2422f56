"""What the commands that write have in common."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from unickpt.api.cluster import check_visible, communicator_for
from unickpt.core.index import Index, Layout
from unickpt.formats import opening
from unickpt.transfer.destination import check_destination
from unickpt.transfer.output import Plan, WriteRequest, write_output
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
    layout: Layout | None = None


@dataclass(frozen=True)
class Writing:
    """The options that say how to write, and not what."""

    force: bool
    strict: bool
    dry_run: bool
    workers: int | None
    progress: str | None  # the bar's label
    distributed: bool

    def run(
        self, format_name: str, open_source: Callable[[], Index], plan: Callable[[Index], Output], options: object
    ) -> Result:
        """`options` are whatever decides the bytes, beside the source."""
        started = time.monotonic()

        def open_once() -> Index:
            index = open_source()
            index.require_usable()
            opening.warn(index, opening.carried_warnings(index))
            return index

        with communicator_for(self.distributed) as comm:
            pool = Pool(self.workers, self.progress, comm)
            index = comm.on_rank0(open_once)
            comm.on_all_ranks(lambda: check_visible(index.stamps, comm))
            output = comm.on_all_ranks(lambda: plan(index))
            reused = self._write(index, output, options, pool)
            counts = comm.gather((pool.bytes_read, pool.files_read))
        return Result(
            index.path,
            output.path,
            format_name,
            index.producer,
            index.layout,
            len(index.tensors),
            {os.path.normpath(path): file.size for path, file in output.plan.files.items()},
            sum(bytes_read for bytes_read, _ in counts),
            reused,
            len(set().union(*(paths for _, paths in counts))),
            time.monotonic() - started,
            self.dry_run,
            list(index.rules_used),
            list(index.warnings),
            list(output.plan.notes),
            output.layout,
        )

    def _write(self, index: Index, output: Output, options: object, pool: Pool) -> int:
        """Returns the bytes kept from an interrupted run."""
        paths = [output.path, *(os.path.join(os.path.dirname(output.path), name) for name in output.plan.companions)]

        def check() -> bool:
            replaces = [check_destination(path, index, self.force, output.is_earlier) for path in paths]
            return any(replaces)

        if self.dry_run:
            pool.comm.on_rank0(check)
            return 0
        recipe = repr((options, [(name, tensor.placement) for name, tensor in index.tensors.items()]))
        judge = partial(opening.judge_doubts, index, strict=self.strict)
        reused = write_output(output.plan, WriteRequest(output.path, index.stamps, recipe, check, judge), pool)
        unchecked = set(pool.tracker.unchecked_files()).intersection(index.files).difference(index.side_files)
        opening.warn(index, opening.without_checksums(sorted(unchecked)))
        return reused
