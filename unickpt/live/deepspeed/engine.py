"""A live engine: its place in the layout, its tensors, and its counters."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import deepspeed
from deepspeed.utils import bwc, groups

from unickpt.core.geometry import Shape
from unickpt.core.index import Layout
from unickpt.errors import UnsupportedEngineError, UsageError
from unickpt.live.deepspeed.module import LiveTensor, survey
from unickpt.live.deepspeed.partitions import Partition, find_partitions, unoptimized


def current_device() -> str:
    return str(deepspeed.get_accelerator().current_device_name())


@contextmanager
def _understanding(engine: Any) -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UnsupportedEngineError(
            f"unickpt cannot load into this engine (DeepSpeed {deepspeed.__version__}, "
            f"{type(engine.optimizer).__name__}): {error}. Nothing was changed. Resume once without that feature, on a "
            "release from 0.16 to 0.20, and save. This engine then loads that checkpoint, on the same layout."
        ) from error


class Place:
    """This rank in the engine's layout. It can be told of any engine, whatever its optimizer."""

    def __init__(self, engine: Any) -> None:
        if not isinstance(engine, deepspeed.DeepSpeedEngine):
            raise UsageError(f"Expected the engine that deepspeed.initialize returns, not a {type(engine).__name__}.")
        self._engine = engine
        with _understanding(engine):
            mpu = engine.mpu if engine.mp_world_size > 1 else None
            if hasattr(mpu, "initialize_sequence_parallel"):  # Ulysses gives its ranks as model-parallel ones
                mpu = None
            tp, pp = bwc.bwc_tensor_model_parallel_world_size(mpu), bwc.bwc_pipeline_parallel_world_size(mpu)
            sizes = {groups._get_expert_parallel_world_size(name): name for name in engine.expert_parallel_group or ()}
            ep = max(sizes, default=1)
            self.layout = Layout(tp, pp, engine.seq_dp_world_size, ep, int(engine.zero_optimization_stage()))
            self.tp_rank: int = bwc.bwc_tensor_model_parallel_rank(mpu)
            self.stage: int = mpu.get_model_parallel_rank() // tp if mpu and pp > 1 else 0
            self.dp_rank: int = deepspeed.comm.get_rank(engine.seq_data_parallel_group)
            self.ep_rank: int = groups._get_expert_parallel_rank(sizes[ep]) if ep > 1 else 0
            replica = groups._get_expert_data_parallel_rank(sizes[ep]) if ep > 1 else self.dp_rank + self.tp_rank
            self.is_first_replica: bool = replica == 0  # of its stage and EP rank

    @property
    def mp_rank(self) -> int:
        return self.stage * self.layout.tp + self.tp_rank

    @property
    def config(self) -> dict[str, Any]:
        """The settings that decide which rank has what."""
        data_first = getattr(self._engine._config, "use_data_before_expert_parallel_", False)
        return {"use_data_before_expert_parallelism": data_first}

    def flat_shapes(self) -> list[list[tuple[str, Shape]]] | None:
        """The parameters of each of ZeRO's flat buffers, as a save would list them."""
        with _understanding(self._engine):
            if not self.layout.zero_stage or self._engine.optimizer is None:
                return None
            flats = self._engine._get_zero_param_shapes()
            return [[(name, tuple(shape)) for name, shape in flat.items()] for flat in flats]


class Engine(Place):
    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        self.module = engine.module
        self.scheduler = engine.lr_scheduler
        with _understanding(engine):
            self.live = survey(engine.module)
            self.optimized = find_partitions(engine.optimizer, self.live)
            self.group_members = self.optimized.group_members()
            self._freeze_what_is_not_stepped()
            self.is_fp16: bool = engine.fp16_enabled()
            self.batch_size: int = engine.train_batch_size()

    def _freeze_what_is_not_stepped(self) -> None:
        """Leaving a parameter out of the optimizer freezes it too, and ZeRO-3 then does not save it."""
        if stepped := {member for partition in self.optimized.partitions for member in partition.members}:
            for tensor in self.live.tensors.values():
                if tensor.role == "trained" and tensor not in stepped:
                    tensor.role = "frozen"

    def partition_of(self, tensor: LiveTensor) -> Partition:
        """For a tensor that no optimizer holds."""
        with _understanding(self._engine):
            return unoptimized(tensor)

    def synchronize(self) -> None:
        deepspeed.get_accelerator().synchronize()

    @property
    def loss_scaler(self) -> Any:
        """The object that has `cur_scale`."""
        wrapper = self.optimized.wrapper
        return getattr(wrapper, "loss_scaler", None) or getattr(wrapper, "loss_scale_config", wrapper)

    @property
    def scales_dynamically(self) -> bool:
        return bool(self.is_fp16 and self._engine.dynamic_loss_scale())

    @property
    def restores_clipping(self) -> bool:
        """Whether DeepSpeed's own load takes `clip_grad` from the checkpoint."""
        wrapper = self.optimized.wrapper
        has_flats = any(hasattr(wrapper, name) for name in ("real_dp_process_group", "fp32_groups_flat"))
        return has_flats and hasattr(wrapper, "clip_grad") and getattr(wrapper, "compute_grad_norm", True)

    def data_schedules(self) -> dict[str, Any]:
        """By their keys in a checkpoint."""
        engine, schedules = self._engine, {}
        if getattr(engine, "random_ltd_scheduler", None) is not None:
            schedules["random_ltd"] = engine.random_ltd_scheduler
        if getattr(engine.training_dataloader, "curriculum_learning_enabled", False):
            schedules["data_sampler"] = engine.training_dataloader.data_sampler
        return schedules

    def set_counters(self, steps: int, skipped_steps: int, samples: int) -> None:
        self._engine.global_steps, self._engine.skipped_steps = steps, skipped_steps
        self._engine.global_samples = samples

    def set_origin(self, layout: Layout) -> None:
        self._engine.loaded_checkpoint_dp_world_size = layout.dp
        self._engine.loaded_checkpoint_mp_world_size = layout.tp * layout.pp
