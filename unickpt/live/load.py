"""The steps of a load. Every rank takes each of them, and if one fails on any rank, all raise the same error."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial, reduce
from operator import or_
from typing import Any

from unickpt.checkpoint.open import retry_without_damaged_shards
from unickpt.checkpoint.session import storage_session
from unickpt.core.account import describe_omissions, list_omissions
from unickpt.core.index import Index
from unickpt.core.payload import Payload
from unickpt.core.report import Issue
from unickpt.distributed.communicator import Communicator
from unickpt.distributed.torch_group import beside_default_group
from unickpt.errors import (
    DamagedCheckpointError,
    UnickptError,
    UnsupportedCheckpointError,
    UnsupportedEngineError,
    counted,
    raise_all,
)
from unickpt.formats.notices import refuse_suspects, without_checksums
from unickpt.live import restart
from unickpt.live.adapters.base import Adapter
from unickpt.live.adapters.registry import choose_adapter
from unickpt.live.fill import Destination, fill
from unickpt.live.megatron_core.load import Other, load_into_core
from unickpt.live.megatron_core.model import list_chunks
from unickpt.live.model.match import find_unequal_pairs
from unickpt.live.model.match_report import MatchReport
from unickpt.live.model.tensors import to_local
from unickpt.live.moving_average import allocate_like, as_module
from unickpt.live.objects import untrusted_error
from unickpt.live.open import Opened, open_for_job
from unickpt.live.optim.state import PartitionState, set_group_steps, set_options
from unickpt.live.plan import RankPlan
from unickpt.live.request import Loaded, Request
from unickpt.live.summary import marking_half_loaded, tell
from unickpt.models.canonical import Translated
from unickpt.sharding.rules import load_rules
from unickpt.storage import source
from unickpt.terminal import size
from unickpt.training.moving_average import MovingAverage
from unickpt.transfer.checking import run_checks
from unickpt.transfer.pool import Pool
from unickpt.transfer.reader import ViewReader


def load_into(job: Any, request: Request) -> Loaded:
    if chunks := list_chunks(job):
        loaded = _load_chunks(chunks, request, has_own_loader=False)
        if loaded is not Other.PLAIN_MODULE:
            return (None, None) if isinstance(loaded, Other) else loaded
    kind = choose_adapter(job)
    if request.job_average is not None:
        as_module(request.job_average)  # a mistake shows before anything is loaded
    with _choosing_save(request, kind.device(job)) as (chosen, comm):
        if chosen is None:
            return _nothing_yet(request, comm)
        return retry_without_damaged_shards(partial(_attempt, kind, job, chosen, comm), request.module_only)


def load_into_megatron(job: Any, request: Request) -> Loaded | Other:
    """In place of Megatron-LM's own loader, which may get the checkpoint after all."""
    return _load_chunks(chunks, request, has_own_loader=True) if (chunks := list_chunks(job)) else Other.OWN_LOADER


def _load_chunks(chunks: list[Any], request: Request, has_own_loader: bool) -> Loaded | Other:
    with _choosing_save(request, None) as (chosen, comm):
        loaded: Loaded | Other = Other.NO_CHECKPOINT
        if chosen:
            # Megatron's loader follows the tracker, and so knows nothing of another save that was chosen.
            is_default = has_own_loader and chosen.load_dir == source.absolute(request.load_dir)
            loaded = retry_without_damaged_shards(
                lambda skip: load_into_core(chunks, replace(chosen, without_shards=skip), comm, is_default),
                request.module_only,
            )
        if loaded is Other.NO_CHECKPOINT:
            _nothing_yet(request, comm)
        return loaded


@contextmanager
def _choosing_save(request: Request, device: Any) -> Iterator[tuple[Request | None, Communicator]]:
    """The request for the save to load, with its storage open; None if there is no save yet."""
    given = request.load_dir
    with beside_default_group(device) as comm, ExitStack() as sessions:
        folder = sessions.enter_context(storage_session(given, comm=comm))
        request = replace(request, load_dir=folder)
        save = None if request.is_chosen else restart.choose_save(request, given, comm)
        if save and not save.is_default:
            if not save.path.startswith(f"{folder}/"):  # it is in the mirror
                sessions.close()
                sessions.enter_context(storage_session(save.path, comm=comm))
            request = replace(request, load_dir=save.path, tag=None)
        yield (request if save or request.is_chosen else None), comm


def _attempt(kind: type[Adapter], job: Any, request: Request, comm: Communicator, without_shards: bool) -> Loaded:
    request = replace(request, without_shards=without_shards)
    try:
        load = _Load(kind, job, request, comm)
        plan = load.prepare()
    except UnsupportedEngineError as refusal:
        return _handed_over(kind.load_by_trainer(job, request, comm, refusal), request, comm)
    if isinstance(plan, UnickptError):
        return _handed_over(kind.load_by_trainer(job, request, comm, plan), request, comm)
    if plan is None:
        return _nothing_yet(request, comm)
    loaded, saved = load.run(plan), load.index.detail(MovingAverage)
    if (target := request.job_average) is None and saved and loaded[1] is not None and not request.module_only:
        target = loaded[1].setdefault(saved.key, {})
        target |= (tensors := allocate_like(load.module, saved))
        target = tensors
    if target is not None:
        own = Request(
            request.load_dir, request.tag, optimizer=False, scheduler=False, module_only=True, is_of_average=True
        )
        module = as_module(target)
        _attempt(
            choose_adapter(module), module, replace(own, verify=request.verify, strict=request.strict), comm, False
        )
    return loaded


def _handed_over(loaded: Loaded, request: Request, comm: Communicator) -> Loaded:
    if loaded[0] is None:
        return _nothing_yet(request, comm)
    tell(
        comm,
        logging.INFO,
        [f"checked {os.path.dirname(loaded[0])}. It has this job's layout, and its trainer loaded it."],
    )
    return loaded


def _nothing_yet(request: Request, comm: Communicator) -> tuple[None, None]:
    tell(comm, logging.WARNING, [f"{request.load_dir} holds no checkpoint yet, so nothing was loaded."])
    return None, None


class _Load:
    def __init__(self, kind: type[Adapter], job: Any, request: Request, comm: Communicator) -> None:
        self._started = time.monotonic()
        self._request = request
        self._comm = comm
        self._pool = Pool(comm=self._comm, checksums=request.verify)
        self._adapter, self._rules = self._comm.on_all_ranks(lambda: (kind.of(job, request), load_rules(request.rules)))
        self.module = self._adapter.live.root

    def prepare(self) -> RankPlan | UnsupportedCheckpointError | None:
        """Changes no values. It gives None if there is no checkpoint, and the cause if we cannot read it."""
        if (opened := open_for_job(self._adapter, self._request, self._rules, self._comm)) is None:
            return None
        self.index = index = opened.index
        if index.errors and all(isinstance(error, UnsupportedCheckpointError) for error in index.errors):
            return UnsupportedCheckpointError(*dict.fromkeys(p for error in index.errors for p in error.problems))
        raise_all(index.errors)
        with ExitStack() as memory:
            plan, self._notes = self._plan(opened, memory)
            self._notes += self._check_files(index, plan)
        return plan

    def run(self, plan: RankPlan) -> Loaded:
        index = self.index
        with marking_half_loaded():
            self._notes += self._restore(index, plan)
        loaded = self._adapter.finish(index, plan.training.mp, plan.training.client)
        restart.job.step = plan.training.steps
        self._report(index, plan, self._notes)
        return loaded

    def _plan(self, opened: Opened, memory: ExitStack) -> tuple[RankPlan, list[str]]:
        comm, request, index = self._comm, self._request, opened.index
        with ViewReader(request.verify) as reader:
            plan = comm.on_all_ranks(
                lambda: RankPlan(
                    index=index,
                    adapter=self._adapter,
                    request=request,
                    rules=opened.rules,
                    tp_shapes=opened.tp_shapes,
                    hooks=opened.hooks,
                    reader=reader,
                )
            )
            report = MatchReport.joined(comm.collect(plan.report))
            unequal = find_unequal_pairs(index, comm.broadcast(report.joined_pairs), comm)
            notes = comm.on_rank0(lambda: report.check(index, request, unequal))
            comm.on_all_ranks(lambda: memory.enter_context(self._adapter.allocate(request)))
            untrusted = {
                name: place for part in comm.gather(comm.on_all_ranks(plan.complete)) for name, place in part.items()
            }
        if untrusted:
            raise untrusted_error(index.path, untrusted)
        self._pool.absorb(reader)
        return plan, notes

    def _check_files(self, index: Index, plan: RankPlan) -> list[str]:
        """A rank checks the files that it is going to read, and its share of those that nobody reads."""
        comm, paths = self._comm, list(index.origin.checks)
        needed = comm.on_all_ranks(lambda: set(plan.files()))
        covered = reduce(or_, comm.collect(sum(1 << at for at, path in enumerate(paths) if path in needed)), 0)
        covered = comm.broadcast(covered)
        spare = [path for at, path in enumerate(paths) if not covered >> at & 1][comm.rank :: comm.size]
        mine = [index.origin.checks[path] for path in [*(path for path in paths if path in needed), *spare]]
        results = comm.collect(comm.on_all_ranks(lambda: run_checks(mine)))

        def check_results() -> tuple[list[str], list[Issue]]:
            if damage := sorted({problem for report in results for problem in report.damage}):
                raise DamagedCheckpointError(*damage)
            issues = tuple(sorted({issue for report in results for issue in report.issues}))
            found, is_moved = replace(index, issues=issues), not self._adapter.has_ranks_of(index.layout)
            suspects = self._doubted([*index.messages("suspect"), *found.messages("suspect")])
            return suspects + (found.messages("warning") if is_moved else []), found.not_reshardable[:1]

        notes, not_reshardable = comm.on_rank0(check_results)
        if not_reshardable:
            comm.on_all_ranks(lambda: plan.optimizer.require_reshardable(not_reshardable))
        return notes

    def _doubted(self, suspects: list[str]) -> list[str]:
        if self._request.strict:
            refuse_suspects(suspects)
        return suspects

    def _restore(self, index: Index, plan: RankPlan) -> list[str]:
        comm, adapter, pool = self._comm, self._adapter, self._pool
        adapter.optimizer.before_load()

        def read_into(weights: list[Destination], states: list[tuple[PartitionState, dict[str, Payload]]]) -> None:
            for state, payloads in states:
                installed = state.install(payloads)
                weights += [Destination(to_local(tensor), payloads[name]) for name, tensor in installed.items()]
            adapter.synchronize()
            fill(weights, pool)
            adapter.synchronize()

        def read() -> None:
            is_in_memory, states = adapter.optimizer.is_in_memory, plan.optimizer.states
            read_into(
                [*(each for each in plan.weights if is_in_memory(each.tensor)), *plan.optimizer.targets],
                [pair for pair in states if is_in_memory(pair[0].partition.values)],
            )
            for turn in adapter.optimizer.list_turns():
                with turn as (stand_in, values):
                    own = [(state, payloads) for state, payloads in states if state.partition.values is stand_in]
                    read_into(
                        [each._replace(tensor=values.detach()) for each in plan.weights if each.tensor is stand_in],
                        [
                            (replace(state, partition=replace(state.partition, values=values)), data)
                            for state, data in own
                        ],
                    )

        comm.on_all_ranks(read)
        pool.check()
        comm.on_rank0(lambda: source.require_unchanged(index.origin.stamps))
        notes = self._doubted(sorted(pool.suspects.values())) + without_checksums(pool.tracker.unchecked_files())

        def apply() -> None:
            plan.module.apply()
            plan.training.apply()
            for group, options in zip(adapter.optimizer.groups, plan.optimizer.options, strict=False):
                set_options(group, options)
            set_group_steps([state for state, _ in plan.optimizer.states])
            if plan.optimizer.states:
                adapter.optimizer.settle(plan.training.foreign_state)
            if plan.optimizer.state_dict is not None:
                adapter.optimizer.load_state(plan.optimizer.state_dict)
            plan.module.finish()

        if plan.loads_masters:
            adapter.optimizer.publish()
        comm.on_all_ranks(apply)
        if not plan.loads_masters:
            adapter.optimizer.adopt()
        return notes

    def _report(self, index: Index, plan: RankPlan, notes: list[str]) -> None:
        results = self._comm.collect((plan.notes, self._pool.bytes_read, len(self._pool.files_read)))
        if not results:
            return
        translation = index.detail(Translated) or Translated("", "", index.saved_layout, [])
        names = f", translated from {translation.source} to {translation.target} names" if translation.source else ""
        notes = list(
            dict.fromkeys(
                [
                    *index.messages("warning"),
                    *translation.notes,
                    *(f"Left out: {line}." for line in describe_omissions(list_omissions(index))),
                    *notes,
                    *(note for own, _, _ in results for note in own),
                ]
            )
        )
        request = self._request
        has_optimizer = request.optimizer and self._adapter.optimizer.groups
        what = (
            f"step {plan.training.steps} from" if plan.training.steps and not request.module_only else "the weights of"
        )
        amount, files = sum(amount for _, amount, _ in results), max(files for _, _, files in results)
        summary = (
            f"loaded {what} {index.path} ({translation.layout}) into {self._adapter}{names}"
            f"{'' if has_optimizer or request.module_only else ', without the optimizer'}. "
            f"Read {size(amount)}, from at most {counted(files, 'file')} a rank, "
            f"in {time.monotonic() - self._started:.1f} s{'' if request.verify else ', without checksums'}."
        )
        tell(self._comm, logging.WARNING if notes else logging.INFO, [summary, *notes])
