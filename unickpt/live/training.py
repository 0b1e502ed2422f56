"""The training state beside the optimizer: counters, schedulers, the loss scale and the client's own."""

from typing import Any

from unickpt.core.index import Group, Index, RankState
from unickpt.core.objects import fingerprint, number
from unickpt.core.scheduler import for_groups
from unickpt.errors import listed
from unickpt.live.deepspeed.engine import Engine
from unickpt.live.objects import ObjectBuilder
from unickpt.live.request import Request
from unickpt.live.scheduler import load_scheduler

_CONSUMED = ("skipped_steps", "global_steps", "dp_world_size", "mp_world_size", "data_sampler", "random_ltd")
_SCALER_FIELDS = (
    "cur_scale cur_iter last_overflow_iter cur_hysteresis scale_factor scale_window min_scale delayed_shift "
    "consecutive_hysteresis"
).split()


class TrainingState:
    """Everything is rebuilt at once, so that a refusal comes before the engine is touched."""

    def __init__(
        self,
        index: Index,
        engine: Engine,
        request: Request,
        groups: list[Group],
        builder: ObjectBuilder,
        notes: list[str],
    ) -> None:
        self._index, self._engine, self._request, self._notes = index, engine, request, notes
        self.mp = mp = index.nearest_rank(engine.layout, engine.stage, engine.tp_rank)
        self._saved = index.ranks[mp] if index.ranks else RankState({}, {})
        self.client: dict[Any, Any] = self._left_for_client(builder) | self._build_client(builder)
        known = {name for group in index.groups for name in group.names}
        self._has_new_groups = bool(known) and any(
            known.isdisjoint(group.names) and any(member.role == "trained" for member in members)
            for group, members in zip(groups, engine.group_members, strict=True)
        )
        self._schedules: list[tuple[Any, Any]] = []
        self._optimizer_fields: list[tuple[Any, str, Any]] = []
        if request.scheduler and not request.module_only and engine.scheduler is not None:
            self._add_schedule(engine.scheduler, for_groups(index, groups, mp), "learning rate scheduler", builder)
        for key, schedule in () if request.module_only else engine.data_schedules().items():
            self._add_schedule(schedule, self._saved.engine.get(key), key, builder)
        if request.optimizer:
            self._plan_loss_scale()
            self._plan_clipping()
        if not request.module_only:
            self._compare_batch_size()

    def _add_schedule(self, schedule: Any, state: Any, what: str, builder: ObjectBuilder) -> None:
        if state is None:
            self._notes.append(f"The checkpoint has no {what}, so the job's starts from its beginning.")
        else:
            self._schedules.append((schedule, builder.build(state, what)))

    def _left_for_client(self, builder: ObjectBuilder) -> dict[str, Any]:
        """DeepSpeed returns whatever it did not use itself."""
        request = self._request
        used = (*(() if request.module_only else _CONSUMED), *(["lr_scheduler"] if request.scheduler else ()))
        return self._what_may_be_built({k: v for k, v in self._saved.engine.items() if k not in used}, builder)

    def _build_client(self, builder: ObjectBuilder) -> dict[Any, Any]:
        """It does not stand in the way of the weights alone."""
        if self._request.module_only:
            return self._what_may_be_built(self._own_client(), builder)
        return dict(builder.build(self._own_client(), "client state"))

    def _what_may_be_built(self, entries: dict[Any, Any], builder: ObjectBuilder) -> dict[Any, Any]:
        built = builder.build_what_may_be(entries)
        if lost := [key for key in entries if key not in built]:
            self._notes.append(
                f"The returned client state lacks {listed(lost)}, which is not trusted or cannot be built."
            )
        return built

    def _own_client(self) -> dict[Any, Any]:
        index, source, target = self._index, self._index.layout, self._engine.layout
        client = self._saved.client
        others = [rank.client for rank in index.ranks] if (source.tp, source.pp) != (target.tp, target.pp) else []
        is_leader = (self._engine.stage, self._engine.tp_rank, self._engine.dp_rank) == (0, 0, 0)
        if source.dp == target.dp and (read := index.dp_clients.get((self.mp, self._engine.dp_rank))):
            client = read()
        elif source.dp != target.dp and is_leader and index.dp_clients:
            others.append(next(iter(index.dp_clients.values()))())
        if is_leader and others:
            own = {key: fingerprint(value) for key, value in client.items()}
            if keys := [key for key in own if any(fingerprint(other.get(key)) != own[key] for other in others)]:
                self._notes.append(
                    f"Per-rank client state ({listed(keys)}), such as random state, does not carry over to another "
                    "layout: each rank gets the nearest old rank's."
                )
        return client

    def _plan_loss_scale(self) -> None:
        engine, saved = self._engine, {key: number(value) for key, value in self._index.loss_scaler.items()}
        was_dynamic = bool(saved.get("dynamic", self._index.optimizer_state.get("dynamic_loss_scale")))
        was_scaled = was_dynamic or saved.get("cur_scale", 1) != 1
        if engine.is_fp16 and was_scaled and was_dynamic == engine.scales_dynamically:
            scaler = engine.loss_scaler
            fields = [
                key for key in _SCALER_FIELDS if isinstance(saved.get(key), (int, float)) and hasattr(scaler, key)
            ]
            self._optimizer_fields += [(scaler, key, saved[key]) for key in fields]
        elif was_scaled or engine.scales_dynamically:
            self._notes.append("The loss scale is the job's own: the checkpoint used another precision or scaler.")

    def _plan_clipping(self) -> None:
        wrapper, saved = self._engine.optimized.wrapper, number(self._index.optimizer_state.get("clip_grad"))
        if self._engine.restores_clipping and isinstance(saved, (int, float)) and saved != wrapper.clip_grad:
            self._optimizer_fields.append((wrapper, "clip_grad", saved))
            self._notes.append(
                f"Gradients are clipped at the checkpoint's {saved:g}, not the job's {wrapper.clip_grad:g}, as after "
                "DeepSpeed's own load."
            )

    def _counter(self, key: str) -> int | None:
        value = number(self._saved.engine.get(key))
        return value if isinstance(value, int) else None

    def _compare_batch_size(self) -> None:
        if (before := self._index.batch_size) and before != self._engine.batch_size:
            self._notes.append(
                f"The global batch size changes from {before} to {self._engine.batch_size}. To keep it, make "
                f"micro-batch size x gradient accumulation steps x {self._engine.layout.dp} DP ranks equal {before}."
            )

    @property
    def steps(self) -> int:
        steps = self._counter("global_steps")
        return self._index.optimizer_step or 0 if steps is None else steps

    def apply(self) -> None:
        engine = self._engine
        engine.set_origin(self._index.layout)
        if not self._request.module_only:
            samples = self._counter("global_samples")
            samples = self.steps * engine.batch_size if samples is None else samples
            engine.set_counters(self.steps, self._counter("skipped_steps") or 0, samples)
        for schedule, state in self._schedules:
            if schedule is engine.scheduler:
                load_scheduler(schedule, state, self._has_new_groups)
            else:
                schedule.load_state_dict(state)
        for owner, key, value in self._optimizer_fields:
            setattr(owner, key, value)
