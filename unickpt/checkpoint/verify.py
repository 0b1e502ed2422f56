"""Checks everything about a checkpoint that can be checked, and continues past each problem."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from unickpt.checkpoint.find import Located, locate
from unickpt.checkpoint.saves import find_trainers_folder
from unickpt.checkpoint.session import with_true_names
from unickpt.containers import torch_load, trust
from unickpt.containers.rebuild import LowBitStateError
from unickpt.containers.torch_load import TORCH_SUFFIXES
from unickpt.core.dtypes import FLOATS, to_numeric
from unickpt.core.geometry import Box, by_shape
from unickpt.core.index import Framework, Index
from unickpt.core.objects import StoredTensor, walk
from unickpt.core.records import Record
from unickpt.core.report import Issue
from unickpt.core.tensor import Tensor
from unickpt.errors import (
    DamagedCheckpointError,
    StorageFailure,
    UnickptError,
    UnsafeCheckpointError,
    UnsupportedCheckpointError,
)
from unickpt.formats.notices import check_carried_data, list_carried_data, without_checksums
from unickpt.formats.options import ReadOptions
from unickpt.formats.registry import DEEPSPEED
from unickpt.frameworks.deepspeed.names import check_inner_name
from unickpt.frameworks.huggingface import trainer_save
from unickpt.sharding.rules import load_rules
from unickpt.storage import source
from unickpt.storage.source import PathLike
from unickpt.transfer.checking import run_checks
from unickpt.transfer.plan import TASK_BYTES
from unickpt.transfer.pool import Pool
from unickpt.transfer.reader import ViewReader, list_spans_in_order
from unickpt.transfer.sharing import share_of

_FINDINGS = (DamagedCheckpointError, UnsafeCheckpointError, UnsupportedCheckpointError)


@dataclass(frozen=True)
class Verification:
    """What `verify` found. It is true if there are no problems."""

    path: str
    problems: list[str]
    warnings: list[str]
    files: int
    bytes_read: int

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok


def verify_all(
    path: PathLike,
    tag: str | None,
    rules: PathLike | None,
    strict: bool,
    new_pool: Callable[[], Pool],
    damage_only: bool = False,
) -> Verification:
    """Every engine's checkpoint under a path. All the pool's workers call it.

    With `damage_only`, NaN is no problem, and what is intact but cannot be read is raised.
    """
    comm = new_pool().comm
    engines: list[Located] = []  # on worker 0
    found = []
    for at in range(comm.on_rank0(lambda: _find_engines(path, tag, engines))):
        pool = new_pool()
        survey = comm.on_rank0(partial(_survey, engines, at, rules, pool, damage_only))
        found.append(_finish(survey, pool, strict))
    return Verification(
        os.path.dirname(found[0].path) if found[1:] else found[0].path,
        with_true_names([problem for each in found for problem in each.problems]),
        [warning for each in found for warning in each.warnings],
        sum(each.files for each in found),
        sum(each.bytes_read for each in found),
    )


def _find_engines(path: PathLike, tag: str | None, engines: list[Located]) -> int:
    first = locate(path, tag)
    engines += [first._replace(others=()), *map(locate, first.others)]
    return len(engines)


def _survey(engines: list[Located], at: int, rules: PathLike | None, pool: Pool, damage_only: bool) -> "_Survey":
    return _Survey(engines[at], ReadOptions(load_rules(rules)), pool, damage_only)


def _finish(survey: "_Survey", pool: Pool, strict: bool) -> Verification:
    comm, problems = pool.comm, survey.problems
    if survey.index is not None and not problems:
        found = comm.on_all_ranks(lambda: _scan_tensors(survey.index, pool, not survey.damage_only))
        problems += sorted({problem for part in comm.gather(found) for problem in part})
    problems = pool.checksum_problems() + problems + comm.on_rank0(survey.changes)
    suspects = sorted({*survey.suspects, *pool.suspects.values()})
    warnings = survey.warnings + without_checksums(comm.on_rank0(pool.tracker.unchecked_files))
    (problems if strict else warnings).extend(suspects)
    return Verification(
        survey.path, list(dict.fromkeys(problems)), warnings, survey.files, sum(comm.gather(pool.bytes_read))
    )


class _Survey:
    """Everything that can be told without reading tensor data. It continues past each problem."""

    def __init__(self, located: Located, options: ReadOptions, pool: Pool, damage_only: bool) -> None:
        self.path, self.damage_only = located.path, damage_only
        findings = (DamagedCheckpointError,) if damage_only else _FINDINGS
        self.problems: list[str] = []
        self.suspects: list[str] = []
        self.warnings: list[str] = []
        self.index: Index | None = None
        paths = []
        try:
            paths = located.format.torch_files(located.path)
            index, issues = self._read(located, options, pool)
            paths = [] if located.format is DEEPSPEED else paths  # the others are an earlier job's
            paths = [path for path in dict.fromkeys([*index.origin.files, *paths]) if path.endswith(TORCH_SUFFIXES)]
            self.index = index = index.with_issues(issues)
            self.suspects = index.messages("suspect")
            for record in () if self.problems else _records_beside_tensors(index):
                pool.tracker.require(record)
            self.warnings = index.messages("warning")
            self.warnings += [f"It cannot be converted as it is: {error.problems[0]}" for error in index.refusals]
        except findings as error:
            if damage_only and isinstance(error, StorageFailure):
                raise
            self.problems += error.problems
        if around := find_trainers_folder(located):
            paths = list(dict.fromkeys([*paths, *trainer_save.list_torch_files(around.path)]))
            self.problems += around.check(self.index)
        self.files = len({*paths, *(self.index.origin.files if self.index else ())})
        opened: dict[str, torch_load.TorchFile | UnickptError] = {}
        unknown: set[str] = set()

        def open_file(path: str, _: ViewReader) -> None:
            try:
                opened[path] = file = torch_load.load(path)
                unknown.update(trust.list_unknown_names(file.root))
                file.root = None
            except findings as error:
                opened[path] = error

        Pool(pool.workers).run(paths, open_file, light=True)
        for _, file in sorted(opened.items()):
            if isinstance(file, UnickptError):
                self.problems += file.problems
                continue
            self.suspects += check_inner_name(file)
            for record in file.records.values():
                if record.data is None:
                    pool.tracker.require(record)
        try:
            if self.index:  # PyTorch's own files name the classes of their shards, which the reader has consumed
                is_deepspeed = self.index.origin.framework is Framework.DEEPSPEED
                self.warnings += check_carried_data(self.index, elsewhere=unknown if is_deepspeed else ())
        except findings as error:
            self.problems += error.problems

    def _read(self, located: Located, options: ReadOptions, pool: Pool) -> tuple[Index, list[Issue]]:
        try:
            self.index = index = located.read(options)
            issues, self.problems = run_checks(index.origin.checks.values(), pool.workers)
            self.index = index = index.with_origin(checks={})
            return index, issues
        except LowBitStateError as error:
            index, issues = self._read(located, replace(options, weights_only=True), pool)
            return index, [*issues, Issue("warning", (f"Only the weights are checked in full: {error.problems[0]}",))]

    def changes(self) -> list[str]:
        try:
            source.require_unchanged(self.index.origin.stamps if self.index else {})
        except DamagedCheckpointError as error:
            return list(error.problems)
        return []


def _records_beside_tensors(index: Index) -> list[Record]:
    records = [value.record for value, _ in walk(list_carried_data(index)) if isinstance(value, StoredTensor)]
    records += [
        span.record for view in index.origin.spare_copies for piece in view.pieces for span in piece.copies[0].runs()
    ]
    return [record for record in records if record.data is None]


@by_shape
def _list_elements(start: int, numel: int) -> range:
    return range(start, min(start + TASK_BYTES // 4, numel))


def _scan_tensors(index: Index | None, pool: Pool, reports_nan: bool) -> list[str]:
    """Reading each tensor compares its replicas, and leaves little for the checksums to read."""
    assert index is not None
    jobs = [
        (tensor, state, _list_elements(start, view.numel))
        for tensor in index.tensors.values()
        for state, view in tensor.states.items()
        for start in range(0, view.numel, TASK_BYTES // 4)
    ]
    sizes = [
        len(elements) * tensor.states[state].nbytes // tensor.states[state].numel for tensor, state, elements in jobs
    ]
    problems = []

    def scan(job: tuple[Tensor, str, range], reader: ViewReader) -> None:
        tensor, state, elements = job
        view, position, is_reported = tensor.states[state], elements.start, False
        for chunk in reader.chunks(view, elements):
            pool.advance(chunk.nbytes)
            # A buffer may be a mask, which is minus infinity by design.
            if reports_nan and view.dtype in FLOATS and not is_reported:
                wrong = np.isnan(to_numeric(chunk)) if tensor.role == "buffer" else ~np.isfinite(to_numeric(chunk))
                if is_reported := bool(wrong.any()):
                    where = np.unravel_index(position + int(np.argmax(wrong)), view.shape)
                    piece = next(view.within(Box(tuple(map(int, where)), (1,) * len(where))))
                    problems.append(
                        f"{next(piece.copies[0].runs()).record.path}: {state} of {tensor.name} holds NaN or infinity. "
                        "The run had diverged, unless the file is corrupt; resume from an earlier checkpoint."
                    )
            position += chunk.size

    comm = pool.comm
    mine = share_of(sizes, comm.rank, comm.size, lambda at: jobs[at][0].states[jobs[at][1]].end_spans(jobs[at][2]))
    pool.run(
        [jobs[at] for at in mine],
        scan,
        sum(sizes),
        shared=True,
        spans_of=lambda job: list_spans_in_order(job[0].states[job[1]], job[2]),
    )
    return problems
