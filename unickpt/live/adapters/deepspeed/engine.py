"""A live DeepSpeed engine, as an adapter."""

from collections.abc import Callable
from typing import Any

import deepspeed

from unickpt.core.index import Index
from unickpt.core.training import RankState
from unickpt.errors import UsageError
from unickpt.live.adapters import neox
from unickpt.live.adapters.base import Adapter
from unickpt.live.adapters.deepspeed.module import Place, survey_module, understanding
from unickpt.live.adapters.deepspeed.own_load import find_model_file, load_by_deepspeed
from unickpt.live.adapters.deepspeed.partitions import find_partitions, make_unoptimized_partition
from unickpt.live.adapters.deepspeed.training import EngineState
from unickpt.live.adapters.megatron import extend_random_states, make_live_preset
from unickpt.live.model.tensors import LiveTensor
from unickpt.live.objects import ObjectBuilder
from unickpt.live.optim.partitions import Partition
from unickpt.live.request import Loaded, Request
from unickpt.models.neox import make_preset_rules
from unickpt.sharding.rules import Rules

_CONSUMED = ("skipped_steps", "global_steps", "dp_world_size", "mp_world_size", "data_sampler", "random_ltd")


class DeepSpeedAdapter(Adapter):
    """Any engine that `deepspeed.initialize` returns, also inside Megatron-DeepSpeed or GPT-NeoX."""

    load_by_trainer = staticmethod(load_by_deepspeed)

    def __init__(self, engine: Any, request: Request) -> None:
        self._engine, place = engine, Place(engine)
        scheduler = engine.lr_scheduler if request.job_scheduler is None else request.job_scheduler
        with understanding(engine):
            live = survey_module(engine.module)
            optimizer = find_partitions(engine.optimizer, live)
            super().__init__(place.layout, place.rank, live, optimizer, scheduler)
        self.config, self._neox = place.config, neox.find_job(engine.module)

    @classmethod
    def of(cls, job: Any, request: Request) -> Adapter:
        own = (None, job.optimizer, getattr(job, "basic_optimizer", None), job.client_optimizer)
        if not any(request.job_optimizer is each for each in own):
            raise UsageError("An engine loads its own optimizer, and optimizer= is another. Leave it out.")
        if request.job_scaler is not None:
            raise UsageError("An engine scales its loss itself, and gets the saved scale. Leave scaler= out.")
        return cls(job, request)

    def preset(self, index: Index) -> Rules:
        return make_preset_rules(self._neox) if self._neox else make_live_preset(index)

    def adapt_index(self, index: Index) -> Index:
        return neox.adapt_index(index, self._neox) if self._neox else index

    def partition_of(self, tensor: LiveTensor) -> Partition:
        with understanding(self._engine):
            return make_unoptimized_partition(tensor)

    def synchronize(self) -> None:
        deepspeed.get_accelerator().synchronize()

    def unused_state(self, index: Index, saved: RankState, request: Request) -> dict[str, Any]:
        used = (*(() if request.module_only else _CONSUMED), *(["lr_scheduler"] if request.scheduler else ()))
        return {key: value for key, value in saved.engine.items() if key not in used}

    def plan_training(
        self, index: Index, saved: RankState, request: Request, builder: ObjectBuilder, notes: list[str]
    ) -> Callable[[], None]:
        state = EngineState(self._engine, index, notes)
        if not request.module_only:
            state.plan_schedules(saved, builder)
        if request.optimizer:
            state.plan_loss_scale()
            state.plan_clipping()
        if not request.module_only:
            state.plan_counters(saved, self.layout.dp)
        return state.apply

    def finish(self, index: Index, mp: int, client: dict[Any, Any]) -> Loaded:
        extend_random_states(index, client, self.layout.dp)
        return find_model_file(index, mp), neox.adapt_client_state(client, self._neox) if self._neox else client
