"""The training state beside the optimizer: the scheduler, the trainer's own, and the client's."""

from typing import Any

from unickpt.core.index import Index
from unickpt.core.objects import number
from unickpt.core.training import Group, RankState, describe_per_rank_client_state
from unickpt.errors import ModelMismatchError, UsageError, listed
from unickpt.formats.pytorch.details import OptimizerInfo
from unickpt.live.adapters.base import Adapter
from unickpt.live.objects import ObjectBuilder
from unickpt.live.optim.scheduler import (
    adapt_scheduler_state,
    apply_last_rates,
    extract_position,
    load_scheduler,
    pair_schedulers,
)
from unickpt.live.request import Request
from unickpt.storage.source import PathLike
from unickpt.training.scheduler import adapt_to_groups, is_scheduler_state


def count_steps(index: Index, saved: RankState) -> int:
    return (index.optimizer_step or 0) if (steps := saved.counter("global_steps")) is None else steps


def lost_state_error(folder: PathLike, what: str) -> ModelMismatchError:
    return ModelMismatchError(
        f"{folder}: holds no {what}, and the job has one. Nothing was loaded. If the folder is a copy, see that it is "
        "whole. To continue without, load it with unickpt.load."
    )


def build_schedule(state: Any, what: str, builder: ObjectBuilder, notes: list[str]) -> Any:
    if state is None:
        notes.append(f"The checkpoint has no {what}, so the job's starts from its beginning.")
    return builder.build(state, what)


class TrainingState:
    """This rank's training state. It is rebuilt at once, so that a refusal comes before the job is touched."""

    def __init__(
        self,
        index: Index,
        adapter: Adapter,
        request: Request,
        groups: list[Group],
        builder: ObjectBuilder,
        notes: list[str],
    ) -> None:
        self._index, self._adapter, self._notes = index, adapter, notes
        self.mp = index.nearest_rank(adapter.layout, adapter.rank.stage, adapter.rank.tp)
        self._saved = index.training.rank(self.mp)
        self.steps = count_steps(index, self._saved)
        self.client = self._what_may_be_built(adapter.unused_state(index, self._saved, request), builder)
        if request.module_only:  # the client state does not stand in the way of the weights alone
            self.client |= self._what_may_be_built(self._own_client(), builder)
        else:
            self.client |= builder.build(self._own_client(), "client state")
        known = {name for group in index.training.groups for name in group.names}
        self._has_new_groups = bool(known) and any(
            known.isdisjoint(group.names) and any(member.role == "trained" for member in members)
            for group, members in zip(groups, adapter.group_members, strict=True)
        )
        wants_schedule = request.scheduler and not request.module_only and adapter.scheduler is not None
        self._schedules = self._plan_schedules(groups, builder, request) if wants_schedule else []
        # An engine is left as DeepSpeed's own load leaves it.
        self._sets_rates = adapter.layout.zero_stage is None and not (request.optimizer and adapter.optimizer.groups)
        named = [each for each in index.detail(OptimizerInfo) or () if not each.is_unnamed]
        is_only = request.optimizer and len(named) == 1 and len(adapter.optimizer.group_counts()) == 1
        self.foreign_state = builder.build(named[0].foreign, "optimizer state") if is_only else {}
        self._apply_trainers_own = adapter.plan_training(index, self._saved, request, builder, notes)

    def _plan_schedules(self, groups: list[Group], builder: ObjectBuilder, request: Request) -> list[tuple[Any, Any]]:
        """Each of the job's schedulers, with its state. Several go by their rates, or else by their order."""
        live, index = self._adapter.scheduler, self._index
        schedulers = list(live) if isinstance(live, (list, tuple)) else [live]
        if strangers := [each for each in schedulers if not hasattr(each, "load_state_dict")]:
            raise UsageError(f"lr_scheduler= takes a scheduler or a list of them, not a {type(strangers[0]).__name__}.")
        is_single = len(schedulers) == 1
        saved = (
            adapt_to_groups(index, groups, self.mp, schedulers[0].state_dict())
            if is_single
            else index.training.scheduler
        )
        if saved is None and request.needs_schedule:
            raise lost_state_error(request.load_dir, "learning rate scheduler")
        if saved is None and self.steps:
            raise ModelMismatchError(
                f"{index.path}: is at step {self.steps}, but has no learning rate scheduler, so the job's would start "
                "from its beginning. Nothing was loaded. If you mean that, or restore it yourself, pass "
                "load_lr_scheduler_states=False."
            )
        saved = build_schedule(saved, "learning rate scheduler", builder, self._notes)
        if saved is None or builder.untrusted:
            return []
        states = saved if isinstance(saved, list) and all(map(is_scheduler_state, saved)) else [saved]
        if len(states) != len(schedulers):
            if not states or not is_scheduler_state(states[0]):
                raise ModelMismatchError(
                    f"{index.path}: has one scheduler, and the job has {len(schedulers)}. Nothing was loaded. Pass "
                    "load_lr_scheduler_states=False to reset them."
                )
            states = [extract_position(states[0], self._notes)] * len(schedulers)
        elif not is_single:
            rates = {name: number(group.options.get("lr")) for group in index.training.groups for name in group.names}
            pairs = zip(self._adapter.optimizer.groups, groups, strict=True)
            states = pair_schedulers(
                schedulers, states, {id(own): rates.get(min(g.names, default="")) for own, g in pairs}
            )
        return [
            (each, adapt_scheduler_state(each, state, self._notes))
            for each, state in zip(schedulers, states, strict=True)
        ]

    def _what_may_be_built(self, entries: dict[Any, Any], builder: ObjectBuilder) -> dict[Any, Any]:
        built = builder.build_what_may_be(entries)
        if lost := [key for key in entries if key not in built]:
            self._notes.append(
                f"The returned client state lacks {listed(lost)}, which is not trusted or cannot be built."
            )
        return built

    def _own_client(self) -> dict[Any, Any]:
        index, source, target = self._index, self._index.layout, self._adapter.layout
        client = self._saved.client
        others = (
            [rank.client for rank in index.training.ranks] if (source.tp, source.pp) != (target.tp, target.pp) else []
        )
        is_leader = (self._adapter.rank.stage, self._adapter.rank.tp, self._adapter.rank.dp) == (0, 0, 0)
        if source.dp == target.dp and (read := index.training.dp_clients.get((self.mp, self._adapter.rank.dp))):
            client = read()
        elif source.dp != target.dp and is_leader and index.training.dp_clients:
            others.append(next(iter(index.training.dp_clients.values()))())
        if is_leader:
            self._notes += describe_per_rank_client_state(client, others)
        return client

    def apply(self) -> None:
        self._apply_trainers_own()
        for scheduler, state in self._schedules:
            load_scheduler(scheduler, state, self._has_new_groups)
            if self._sets_rates:
                apply_last_rates(scheduler)
