"""Where a rank of a live engine is in its layout, and what DeepSpeed calls its module's tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import deepspeed
import torch
from deepspeed.moe.layer import MoE
from deepspeed.pipe import PipelineModule, TiedLayerSpec
from deepspeed.utils import bwc, groups

from unickpt.core.geometry import Shape
from unickpt.core.layout import Layout
from unickpt.core.placement import Placement
from unickpt.errors import UnsupportedEngineError
from unickpt.frameworks.deepspeed import recorded
from unickpt.frameworks.deepspeed.experts import EXPERTS, AutoEPLayer, parse_expert_name, to_global_name
from unickpt.frameworks.deepspeed.names import TIED
from unickpt.frameworks.megatron.layers import is_never_saved
from unickpt.frameworks.transformer_engine.modules import is_not_parallel
from unickpt.live.adapters.base import RankCoordinates
from unickpt.live.model.tensors import LiveModule, LiveTensor, survey
from unickpt.models.tp_rules import read_declared_placement

_PLAIN_AUTOTP_LAYERS = {"LinearLayer": 0, "LinearAllreduce": 1}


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


def survey_module(module: Any) -> LiveModule:
    namer = _Namer(module)
    live = survey(module, namer.names, _describe)
    live.local_key = namer.local_key
    for tensor in live.tensors.values():
        if tensor.name.startswith(TIED):
            live.tied_names |= dict.fromkeys(tensor.names[1:], tensor.name)
    return live


class _Namer:
    """Checkpoints number experts globally, and save a tied module under the numbers of its layers."""

    def __init__(self, module: Any) -> None:
        self._moe_layers = {
            f"{path}." if path else "": (groups._get_expert_parallel_rank(moe.expert_group_name), moe.num_local_experts)
            for path, moe in module.named_modules(remove_duplicate=False)
            if isinstance(moe, MoE)
        }
        specs = module._layer_specs if isinstance(module, PipelineModule) else ()
        self._tied = [(f"{TIED}{spec.key}.", at) for at, spec in enumerate(specs) if isinstance(spec, TiedLayerSpec)]

    def local_key(self, name: str) -> str | None:
        parsed, layer = parse_expert_name(name), self._moe_layers.get(name.partition(EXPERTS)[0])
        if not parsed or not layer:
            return name
        rank, number = divmod(parsed[1], layer[1])
        return f"{parsed[0]}{number}{parsed[2]}" if rank == layer[0] else None

    def names(self, name: str) -> list[str]:
        prefix, is_expert, _ = name.partition(EXPERTS)
        if is_expert and prefix in self._moe_layers:
            name = to_global_name(name, *self._moe_layers[prefix])
        return [name, *(f"{at}.{name.removeprefix(tied)}" for tied, at in self._tied if name.startswith(tied))]


def _describe(live: LiveTensor, owner: Any) -> None:
    tensor = live.tensor
    live.unsliced_shape, live.is_never_saved = getattr(tensor, "ds_shape", None), is_never_saved(live.local_name)
    if meta := getattr(tensor, "ds_autoep_uc_meta", None):
        layer = AutoEPLayer([list(meta["local_experts"])], meta["logical_shape"][0])
        live.declared, live.tiling = Placement("experts"), partial(layer.tiling, [live.shape])
    elif meta := getattr(tensor, "ds_autotp_universal_checkpoint_meta", None):
        _describe_autotp(live, meta)
    elif getattr(tensor, "ds_is_replaced_module", False):  # AutoTP before it had metadata
        dim = _PLAIN_AUTOTP_LAYERS.get(type(owner).__name__)
        live.declared = None if dim is None or dim >= len(live.shape) else Placement("split", dim)
    elif declared := read_declared_placement(tensor):
        live.declared = Placement("replicated") if is_not_parallel(owner) else declared
        live.may_be_fused, live.may_be_whole = declared.blocks == (1,), type(owner) is torch.nn.Linear
    live.may_be_whole |= EXPERTS in live.local_name  # Megatron marks its experts as cut even where they are whole


def _describe_autotp(live: LiveTensor, meta: dict[str, Any]) -> None:
    conversion = meta.get("conversion", meta)
    if affine_map := conversion.get("affine_map"):
        live.tiling = partial(recorded.parse_affine_map, affine_map)
    if reason := conversion.get("unsupported_reason"):
        live.why_not_placed = f"AutoTP cannot describe how it shards it ({reason})"
    if meta.get("replicated"):
        live.declared = Placement("replicated")
    elif meta.get("partition_dim") is not None and not meta.get("sub_param_shape"):
        live.declared = Placement("split", meta["partition_dim"])
