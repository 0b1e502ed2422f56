"""The engine's own training state: counters, data schedules, the loss scale and clipping."""

from typing import Any

from unickpt.core.index import Index
from unickpt.core.objects import number
from unickpt.core.training import RankState
from unickpt.frameworks.deepspeed import loss_scaler
from unickpt.frameworks.deepspeed.config import compute_global_batch_size, describe_batch_change
from unickpt.live.objects import ObjectBuilder
from unickpt.live.training import build_schedule, count_steps


class EngineState:
    """Changes to an engine: each `plan` method notes some, and `apply` makes them."""

    def __init__(self, engine: Any, index: Index, notes: list[str]) -> None:
        self._engine, self._index, self._notes = engine, index, notes
        self._schedules: list[tuple[Any, Any]] = []
        self._attributes: list[tuple[Any, str, Any]] = [
            (engine, "loaded_checkpoint_dp_world_size", index.layout.dp),
            (engine, "loaded_checkpoint_mp_world_size", index.layout.tp * index.layout.pp),
        ]

    def plan_schedules(self, saved: RankState, builder: ObjectBuilder) -> None:
        loader = self._engine.training_dataloader
        sampler = loader.data_sampler if getattr(loader, "curriculum_learning_enabled", False) else None
        schedules = {"random_ltd": getattr(self._engine, "random_ltd_scheduler", None), "data_sampler": sampler}
        for key, schedule in schedules.items():
            if schedule is not None:
                self._schedules.append((schedule, build_schedule(saved.engine.get(key), key, builder, self._notes)))

    def plan_loss_scale(self) -> None:
        engine, training, wrapper = self._engine, self._index.training, self._engine.optimizer
        saved = {key: number(value) for key, value in training.loss_scaler.items()}
        was_dynamic = bool(saved.get("dynamic", training.optimizer_state.get("dynamic_loss_scale")))
        was_scaled = was_dynamic or saved.get("cur_scale", 1) != 1
        is_dynamic = bool(engine.fp16_enabled() and engine.dynamic_loss_scale())
        if engine.fp16_enabled() and was_scaled and was_dynamic == is_dynamic:
            scaler = getattr(wrapper, "loss_scaler", None) or getattr(wrapper, "loss_scale_config", wrapper)
            keys = [key for key in loss_scaler.FIELDS if isinstance(saved.get(key), (int, float))]
            self._attributes += [(scaler, key, saved[key]) for key in keys if hasattr(scaler, key)]
        elif was_scaled or is_dynamic:
            self._notes.append("The loss scale is the job's own: the checkpoint used another precision or scaler.")

    def plan_clipping(self) -> None:
        """Restores the clipping where DeepSpeed's own load does."""
        wrapper, saved = self._engine.optimizer, number(self._index.training.optimizer_state.get("clip_grad"))
        has_flats = any(hasattr(wrapper, name) for name in ("real_dp_process_group", "fp32_groups_flat"))
        is_restored = has_flats and hasattr(wrapper, "clip_grad") and getattr(wrapper, "compute_grad_norm", True)
        if is_restored and isinstance(saved, (int, float)) and saved != wrapper.clip_grad:
            self._attributes.append((wrapper, "clip_grad", saved))
            self._notes.append(
                f"Gradients are clipped at the checkpoint's {saved:g}, not the job's {wrapper.clip_grad:g}, as after "
                "DeepSpeed's own load."
            )

    def plan_counters(self, saved: RankState, dp: int) -> None:
        engine, steps, samples = self._engine, count_steps(self._index, saved), saved.counter("global_samples")
        batch_size = engine.train_batch_size()
        self._attributes += [
            (engine, "global_steps", steps),
            (engine, "skipped_steps", saved.counter("skipped_steps") or 0),
            (engine, "global_samples", steps * batch_size if samples is None else samples),
        ]
        if (before := compute_global_batch_size(self._index)) and before != batch_size:
            remedy = describe_batch_change(before, engine.train_micro_batch_size_per_gpu(), dp)
            self._notes.append(f"The global batch size changes from {before} to {batch_size}. {remedy}")

    def apply(self) -> None:
        for schedule, state in self._schedules:
            if state is not None:
                schedule.load_state_dict(state)
        for owner, key, value in self._attributes:
            setattr(owner, key, value)
