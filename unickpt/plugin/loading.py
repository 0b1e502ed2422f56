"""The steps of a load. Every rank takes each of them, and if one fails on any rank, all raise the same error."""

import logging
import os
import time
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import Any

from unickpt.api import opening
from unickpt.errors import DamagedCheckpointError, PlacementError, UnickptError
from unickpt.files import source
from unickpt.model.geometry import Shape
from unickpt.model.index import Index
from unickpt.placement.rules import Rules, load_rules
from unickpt.plugin import megatron
from unickpt.plugin.adapter.engine import Engine, current_device
from unickpt.plugin.choosing import choose
from unickpt.plugin.cutting import keeping_shards
from unickpt.plugin.filling import fill
from unickpt.plugin.findings import Findings
from unickpt.plugin.optimizer import set_options
from unickpt.plugin.planning import RankPlan, Shapes
from unickpt.plugin.request import Request
from unickpt.readers.options import GroupNames, ReadOptions
from unickpt.terminal import printable, printable_lines, size
from unickpt.transfer.auditing import run_audits
from unickpt.transfer.pool import Pool
from unickpt.transfer.reader import Reader
from unickpt.transfer.team import Team
from unickpt.transfer.torch_team import beside_default_group

_HALF_LOADED = "The engine is partly loaded: do not train with it before a load succeeds."


def load_into(live_engine: Any, request: Request) -> tuple[str, dict[Any, Any]] | tuple[None, None]:
    with beside_default_group(current_device()) as team:
        return _Load(live_engine, request, team).run()


class _Load:
    def __init__(self, live_engine: Any, request: Request, team: Team) -> None:
        self._started = time.monotonic()
        self._request = request
        self._team = team
        self._pool = Pool(team=self._team, checksums=request.verify)
        self._engine, self._rules = self._team.together(lambda: (Engine(live_engine), load_rules(request.rules)))

    def run(self) -> tuple[str, dict[Any, Any]] | tuple[None, None]:
        team, request = self._team, self._request
        tp_shapes, options = self._survey(self._rules)
        index, rules, stamps = team.lead(lambda: self._open(options, tp_shapes))
        if index is None:
            self._log(logging.WARNING, [f"{request.load_dir} holds no checkpoint yet, so nothing was loaded."])
            return None, None
        plan, notes = self._plan(index, rules, tp_shapes[self._engine.stage])
        notes += self._audit(index, plan)
        try:
            notes += self._restore(index, plan, stamps)
        except UnickptError as error:
            raise type(error)(*error.problems, _HALF_LOADED) from error
        megatron.extend_random_states(index, plan.training.client, self._engine.layout.dp)
        self._report(index, plan, notes)
        return _model_file(index, plan.training.mp), plan.training.client

    def _survey(self, rules: Rules) -> tuple[list[Shapes], ReadOptions]:
        """The shapes on each stage's TP ranks, and the names that an optimizer saved by position needs."""
        engine, live = self._engine, self._engine.live
        shapes = {tensor.local_name: tensor.shape for tensor in live.tensors.values() if engine.layout.tp > 1}
        groups: list[GroupNames] = [
            [(m.name, m.role == "trained") for m in members] for members in engine.group_members
        ]
        own = (engine.stage, engine.tp_rank), (shapes, groups if engine.tp_rank == 0 else None, live.tied_names)
        places = dict(filter(None, self._team.gather(own if engine.dp_rank == 0 else None)))
        options = ReadOptions(
            rules,
            weights_only=not (self._request.optimizer and engine.optimized.partitions),
            live_groups=[places[stage, 0][1] for stage in range(engine.layout.pp)],
            live_aliases={alias: name for _, _, tied in places.values() for alias, name in tied.items()},
        )
        stages = [[places[stage, tp][0] for tp in range(engine.layout.tp)] for stage in range(engine.layout.pp)]
        return [_by_name(ranks) for ranks in stages], options

    def _open(
        self, options: ReadOptions, tp_shapes: list[Shapes]
    ) -> tuple[Index | None, Rules, dict[str, tuple[int, int]]]:
        rules, index = options.rules, choose(self._request.load_dir, self._request.tag, options)
        if index is None:
            return None, rules, {}
        is_unplaced = any(isinstance(obstacle, PlacementError) for obstacle in index.obstacles)
        if is_unplaced and index.layout.tp == self._engine.layout.tp > 1:
            rules = keeping_shards(rules, {name: shapes for stage in tp_shapes for name, shapes in stage.items()})
            index = choose(index.path, None, replace(options, rules=rules)) or index
        index.require_usable()
        return index, rules, index.stamps

    def _plan(self, index: Index, rules: Rules, tp_shapes: Shapes) -> tuple[RankPlan, list[str]]:
        team, request = self._team, self._request
        with Reader(request.verify) as reader:
            plan = team.together(lambda: RankPlan(index, self._engine, request, rules, tp_shapes, reader))
            findings = Findings.joined(team.collect(plan.findings))
            notes = team.lead(lambda: findings.judge(index, request.match_strictly, request.custom_load_fn is not None))
            team.together(plan.complete)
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

        def judge() -> list[str]:
            if damage := sorted({problem for _, problems in results for problem in problems}):
                raise DamagedCheckpointError(*damage)
            return self._doubted([*index.doubts, *sorted({doubt for doubts, _ in results for doubt in doubts})])

        return team.lead(judge)

    def _doubted(self, doubts: list[str]) -> list[str]:
        if self._request.strict:
            opening.refuse_doubts(doubts)
        return doubts

    def _restore(self, index: Index, plan: RankPlan, stamps: dict[str, tuple[int, int]]) -> list[str]:
        team, engine, pool = self._team, self._engine, self._pool
        engine.optimized.before_load()

        def read() -> None:
            targets = list(plan.weights)
            for state, contents in plan.states:
                targets += [(tensor, contents[name]) for name, tensor in state.install().items()]
            engine.synchronize()
            fill(targets, pool)
            engine.synchronize()

        team.together(read)
        pool.check()
        team.lead(lambda: source.require_unchanged(stamps))
        notes = self._doubted(sorted(pool.doubts.values())) + opening.without_checksums(pool.ledger.unchecked_files())

        def apply() -> None:
            plan.module.apply()
            plan.training.apply()
            for group, options in zip(engine.optimized.groups, plan.options, strict=False):
                set_options(group, options)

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
        self._log(logging.WARNING if notes else logging.INFO, [summary, *notes])

    def _log(self, level: int, lines: list[str]) -> None:
        if self._team.rank == 0:
            log = opening.log
            if log.level == logging.NOTSET:  # a resume is worth one line in any job's output
                log.setLevel(logging.INFO)
            text = "\n- ".join([f"unickpt: {printable(lines[0])}", *map(printable_lines, lines[1:])])
            log.log(level if log.hasHandlers() else logging.WARNING, "%s", text)


def _by_name(ranks: list[dict[str, Shape]]) -> Shapes:
    return {name: [rank.get(name, shape) for rank in ranks] for own in ranks for name, shape in own.items()}


def _model_file(index: Index, mp: int) -> str:
    """DeepSpeed returns this file's path."""
    names = (f"{prefix}mp_rank_{mp:02d}_model_states.pt" for prefix in ("", "zero_pp_rank_0_"))
    return next((path for name in names if (path := os.path.join(index.path, name)) in index.files), index.path)
