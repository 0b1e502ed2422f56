"""The way of a checkpoint through `convert` and `reshape`: open it, plan, copy, commit."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from unickpt.checkpoint.open import read_step
from unickpt.checkpoint.session import Also, storage_session
from unickpt.core.account import AccountEntry, Delivery, close_account
from unickpt.core.index import Index
from unickpt.core.layout import Layout
from unickpt.core.report import ITEMS, Omission, Reason
from unickpt.distributed.launch import open_communicator
from unickpt.errors import raise_all
from unickpt.formats.notices import Notices, check_carried_data, without_checksums
from unickpt.models.canonical import Translated
from unickpt.storage.source import PathLike
from unickpt.storage.stores import get_own_store
from unickpt.transfer.destination import WriteRequest
from unickpt.transfer.output import Output
from unickpt.transfer.plan import Plan
from unickpt.transfer.pool import Pool

_IN_A_BUCKET = "Most other loaders take no URL: download it for them, or resume through unickpt, which does."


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
    advice: Sequence[str] = ()  # how to load it
    names: tuple[str, str] | None = None  # the source's scheme and the output's, if it was translated
    account: Sequence[AccountEntry] = ()  # what became of each kind of item in the source

    @property
    def bytes_written(self) -> int:
        return 0 if self.dry_run else sum(self.files.values()) - self.bytes_reused

    def __fspath__(self) -> str:
        return self.destination


class Planned(NamedTuple):
    """An output that has yet to be written."""

    path: str
    plan: Plan
    is_earlier: Callable[[str], bool]  # whether a path holds an output of this kind, which --force may replace
    layout: Layout | None = None
    format: str | None = None  # if it depends on the source
    omissions: Sequence[Omission] = ()  # what a flag, or the kind of output, allows the plan to leave out

    def close_account(self, index: Index) -> list[AccountEntry]:
        plan = self.plan
        return close_account(index, Delivery(plan.list_anchors(), plan.holds, [*self.omissions, *plan.omissions]))


def omit_training_state(reason: Reason, cause: str) -> list[Omission]:
    """For an output that has to hold only the weights."""
    return [Omission(item, reason, cause) for item in ITEMS if item != "weights"]


@dataclass(frozen=True)
class Writing:
    """The options that say how to write, and not what."""

    force: bool
    strict: bool
    dry_run: bool
    workers: int | None
    progress: str | None  # the bar's label
    distributed: bool
    source: PathLike
    also: Also
    beside: Sequence[PathLike | None]  # the destination, and any other place that is read

    def run(
        self, format_name: str, open_source: Callable[[str], Index], plan: Callable[[Index], Planned], options: object
    ) -> Result:
        """Opens, plans, copies and commits. `options` are whatever decides the bytes, beside the source."""
        started, reused = time.monotonic(), 0
        with (
            open_communicator(self.distributed) as comm,
            storage_session(self.source, self.also, comm, self.beside) as path,
        ):
            pool = Pool(self.workers, self.progress, comm)
            index, notices = comm.on_rank0(lambda: self._usable(open_source(path)))
            planned = comm.on_all_ranks(lambda: plan(index))
            account = comm.on_rank0(lambda: planned.close_account(index))
            placed = [
                (name, each.placement) for name, each in index.tensors.items() if each.placement.kind != "unknown"
            ]
            recipe = repr((options, placed))
            request = WriteRequest(
                destination=planned.path,
                origin=index.origin,
                recipe=recipe,
                force=self.force,
                is_earlier_output=planned.is_earlier,
                tensors=len(index.tensors),
                step=index.progress.recorded_step,
                read_step=read_step,
            )
            if self.dry_run:
                comm.on_rank0(lambda: request.check(planned.plan))
            else:
                with Output(planned.plan, request, pool) as output:
                    reused = output.copy()
                    notices.check(pool.suspects.values())
                    output.commit()
                notices.warn(without_checksums(pool.tracker.unchecked_files()))
            counts = comm.gather((pool.bytes_read, pool.files_read))
        translation = index.detail(Translated) or Translated("", "", index.saved_layout, [])
        return Result(
            source=index.path,
            destination=planned.path,
            format=planned.format or format_name,
            producer=index.origin.producer,
            layout=translation.layout,
            tensors=len(index.tensors),
            files={os.path.normpath(path): file.size for path, file in planned.plan.files.items()},
            bytes_read=sum(bytes_read for bytes_read, _ in counts),
            bytes_reused=reused,
            files_read=len(set().union(*(paths for _, paths in counts))),
            seconds=time.monotonic() - started,
            dry_run=self.dry_run,
            rules_used=list(index.origin.rules_used),
            warnings=notices.warnings,
            notes=[*translation.notes, *planned.plan.notes],
            new_layout=planned.layout,
            advice=[
                *translation.advice,
                *planned.plan.advice,
                *([_IN_A_BUCKET] if get_own_store(planned.path).is_remote else []),
            ],
            names=(translation.source, translation.target) if translation.source else None,
            account=account,
        )

    def _usable(self, index: Index) -> tuple[Index, Notices]:
        raise_all(index.refusals)
        notices = Notices(self.strict, index.messages("warning"))
        notices.warn(check_carried_data(index))
        return index, notices
