"""The steps of a load. Every rank takes each of them, and if one fails on any rank, all raise the same error."""

import logging
import os
import time
from functools import reduce
from operator import or_
from typing import Any

from unickpt.api import opening
from unickpt.errors import (
    DamagedCheckpointError,
    UnickptError,
    UnsupportedCheckpointError,
    UnsupportedEngineError,
    raise_all,
)
from unickpt.files import source
from unickpt.model.index import Index
from unickpt.model.optimizer_state import Uncuttable
from unickpt.placement.rules import load_rules
from unickpt.plugin import megatron
from unickpt.plugin.adapter.engine import Engine, current_device
from unickpt.plugin.filling import fill
from unickpt.plugin.findings import Findings
from unickpt.plugin.objects import untrusted_error
from unickpt.plugin.opening import Opened, open_for
from unickpt.plugin.optimizer import set_group_steps, set_options
from unickpt.plugin.own_load import load_by_deepspeed, model_file_of
from unickpt.plugin.planning import RankPlan
from unickpt.plugin.request import Request
from unickpt.terminal import printable, printable_lines, size
from unickpt.transfer.auditing import run_audits
from unickpt.transfer.pool import Pool
from unickpt.transfer.reader import Reader
from unickpt.transfer.team import Team
from unickpt.transfer.torch_team import beside_default_group

_HALF_LOADED = "The engine is partly loaded: do not train with it before a load succeeds."


def load_into(live_engine: Any, request: Request) -> tuple[str, dict[Any, Any]] | tuple[None, None]:
    with beside_default_group(current_device()) as team:
        try:
            load = _Load(live_engine, request, team)
            plan = load.prepare()
        except UnsupportedEngineError as refusal:
            return _hand_over(live_engine, request, team, refusal)
        if isinstance(plan, UnickptError):
            return _hand_over(live_engine, request, team, plan)
        return load.run(plan) if plan else _nothing_yet(request, team)


def _hand_over(live_engine: Any, request: Request, team: Team, refusal: UnickptError) -> tuple[Any, Any]:
    path, client_state = load_by_deepspeed(live_engine, request, team, refusal)
    if path is None:
        return _nothing_yet(request, team)
    _log(team, logging.INFO, [f"checked {os.path.dirname(path)}. It has this job's layout, and DeepSpeed loaded it."])
    return path, client_state


def _nothing_yet(request: Request, team: Team) -> tuple[None, None]:
    _log(team, logging.WARNING, [f"{request.load_dir} holds no checkpoint yet, so nothing was loaded."])
    return None, None


class _Load:
    def __init__(self, live_engine: Any, request: Request, team: Team) -> None:
        self._started = time.monotonic()
        self._request = request
        self._team = team
        self._pool = Pool(team=self._team, checksums=request.verify)
        self._engine, self._rules = self._team.together(lambda: (Engine(live_engine), load_rules(request.rules)))

    def prepare(self) -> RankPlan | UnsupportedCheckpointError | None:
        """Changes nothing. It gives None if there is no checkpoint, and the cause if it is one that we cannot read."""
        if (opened := open_for(self._engine, self._request, self._rules, self._team)) is None:
            return None
        self._index = index = opened.index
        if index.obstacles and all(isinstance(error, UnsupportedCheckpointError) for error in index.obstacles):
            return UnsupportedCheckpointError(*dict.fromkeys(p for error in index.obstacles for p in error.problems))
        raise_all(index.obstacles)
        plan, self._notes = self._plan(opened)
        self._notes += self._audit(index, plan)
        return plan

    def run(self, plan: RankPlan) -> tuple[str, dict[Any, Any]]:
        index = self._index
        try:
            self._notes += self._restore(index, plan)
        except UnickptError as error:
            raise type(error)(*error.problems, _HALF_LOADED) from error
        megatron.extend_random_states(index, plan.training.client, self._engine.layout.dp)
        self._report(index, plan, self._notes)
        return model_file_of(index, plan.training.mp), plan.training.client

    def _plan(self, opened: Opened) -> tuple[RankPlan, list[str]]:
        team, request, index = self._team, self._request, opened.index
        with Reader(request.verify) as reader:
            plan = team.together(
                lambda: RankPlan(index, self._engine, request, opened.rules, opened.tp_shapes, opened.hooks, reader)
            )
            findings = Findings.joined(team.collect(plan.findings))
            notes = team.lead(lambda: findings.judge(index, request.match_strictly, request.custom_load_fn is not None))
            untrusted = {
                name: place for part in team.gather(team.together(plan.complete)) for name, place in part.items()
            }
        if untrusted:
            raise untrusted_error(index.path, untrusted)
        self._pool.absorb(reader)
        return plan, notes

    def _audit(self, index: Index, plan: RankPlan) -> list[str]:
        """A rank checks the files that it is going to read, and its share of those that nobody reads."""
        team, paths = self._team, list(index.audits)
        needed = team.together(lambda: set(plan.files()))
        covered = reduce(or_, team.collect(sum(1 << at for at, path in enumerate(paths) if path in needed)), 0)
        covered = team.broadcast(covered)
        spare = [path for at, path in enumerate(paths) if not covered >> at & 1][team.rank :: team.size]
        mine = [index.audits[path] for path in [*(path for path in paths if path in needed), *spare]]
        results = team.collect(team.together(lambda: run_audits(mine)))

        def judge() -> tuple[list[str], list[Uncuttable]]:
            if damage := sorted({problem for report in results for problem in report.damage}):
                raise DamagedCheckpointError(*damage)
            doubts = sorted({doubt for report in results for doubt in report.doubts})
            return self._doubted([*index.doubts, *doubts]), [each for report in results for each in report.uncuttable][
                :1
            ]

        notes, uncuttable = team.lead(judge)
        if uncuttable:
            team.together(lambda: plan.require_cuttable(uncuttable))
        return notes

    def _doubted(self, doubts: list[str]) -> list[str]:
        if self._request.strict:
            opening.refuse_doubts(doubts)
        return doubts

    def _restore(self, index: Index, plan: RankPlan) -> list[str]:
        team, engine, pool = self._team, self._engine, self._pool
        engine.optimized.before_load()

        def read() -> None:
            targets = [*plan.weights, *plan.state_dict_targets]
            for state, contents in plan.states:
                targets += [(tensor, contents[name]) for name, tensor in state.install().items()]
            engine.synchronize()
            fill(targets, pool)
            engine.synchronize()

        team.together(read)
        pool.check()
        team.lead(lambda: source.require_unchanged(index.stamps))
        notes = self._doubted(sorted(pool.doubts.values())) + opening.without_checksums(pool.ledger.unchecked_files())

        def apply() -> None:
            plan.module.apply()
            plan.training.apply()
            for group, options in zip(engine.optimized.groups, plan.options, strict=False):
                set_options(group, options)
            set_group_steps([state for state, _ in plan.states])
            if plan.state_dict is not None:
                engine.optimized.load_state(plan.state_dict)
            plan.module.finish()

        if plan.loads_masters:
            engine.optimized.publish()
        team.together(apply)
        if not plan.loads_masters:
            engine.optimized.adopt()
        return notes

    def _report(self, index: Index, plan: RankPlan, notes: list[str]) -> None:
        results = self._team.collect((plan.notes, self._pool.bytes_read, len(self._pool.files_read)))
        if not results:
            return
        notes = list(dict.fromkeys([*index.warnings, *notes, *(note for own, _, _ in results for note in own)]))
        request = self._request
        what = "the weights of" if request.module_only else f"step {plan.training.steps} from"
        amount, files = sum(amount for _, amount, _ in results), max(files for _, _, files in results)
        summary = (
            f"loaded {what} {index.path} ({index.layout}) into {self._engine.layout}"
            f"{'' if request.optimizer or request.module_only else ', without the optimizer'}. "
            f"Read {size(amount)}, from at most {files} files a rank, in {time.monotonic() - self._started:.1f} s"
            f"{'' if request.verify else ', without checksums'}."
        )
        _log(self._team, logging.WARNING if notes else logging.INFO, [summary, *notes])


def _log(team: Team, level: int, lines: list[str]) -> None:
    if team.rank == 0:
        log = opening.log
        if log.level == logging.NOTSET:  # a resume is worth one line in any job's output
            log.setLevel(logging.INFO)
        text = "\n- ".join([f"unickpt: {printable(lines[0])}", *map(printable_lines, lines[1:])])
        log.log(level if log.hasHandlers() else logging.WARNING, "%s", text)
