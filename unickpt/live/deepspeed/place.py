"""Where a rank of a live engine is in its layout."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import deepspeed
from deepspeed.utils import bwc, groups

from unickpt.core.geometry import Shape
from unickpt.core.layout import Layout
from unickpt.errors import UnsupportedEngineError
from unickpt.live.adapter import RankCoordinates


@contextmanager
def understanding(engine: Any) -> Iterator[None]:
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
        self._engine = engine
        with understanding(engine):
            mpu = engine.mpu if engine.mp_world_size > 1 else None
            if hasattr(mpu, "initialize_sequence_parallel"):  # Ulysses gives its ranks as model-parallel ones
                mpu = None
            tp, pp = bwc.bwc_tensor_model_parallel_world_size(mpu), bwc.bwc_pipeline_parallel_world_size(mpu)
            sizes = {groups._get_expert_parallel_world_size(name): name for name in engine.expert_parallel_group or ()}
            ep = max(sizes, default=1)
            self.layout = Layout(tp, pp, engine.seq_dp_world_size, ep, int(engine.zero_optimization_stage()))
            stage = mpu.get_model_parallel_rank() // tp if mpu and pp > 1 else 0
            tp_rank, dp_rank = (
                bwc.bwc_tensor_model_parallel_rank(mpu),
                deepspeed.comm.get_rank(engine.seq_data_parallel_group),
            )
            ep_rank = groups._get_expert_parallel_rank(sizes[ep]) if ep > 1 else 0
            replica = groups._get_expert_data_parallel_rank(sizes[ep]) if ep > 1 else dp_rank + tp_rank
            self.rank = RankCoordinates(stage, tp_rank, dp_rank, ep_rank, replica == 0)

    @property
    def config(self) -> dict[str, Any]:
        """The settings that decide which rank has what."""
        data_first = getattr(self._engine._config, "use_data_before_expert_parallel_", False)
        return {"use_data_before_expert_parallelism": data_first}

    def flat_shapes(self) -> list[list[tuple[str, Shape]]] | None:
        """The parameters of each of ZeRO's flat buffers, as a save would list them."""
        with understanding(self._engine):
            if not self.layout.zero_stage or self._engine.optimizer is None:
                return None
            flats = self._engine._get_zero_param_shapes()
            return [[(name, tuple(shape)) for name, shape in flat.items()] for flat in flats]
