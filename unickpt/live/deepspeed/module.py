"""What DeepSpeed, and the frameworks that run on it, call a module's tensors and note on them."""

from functools import partial
from typing import Any

import torch
from deepspeed.moe.layer import MoE
from deepspeed.pipe import PipelineModule, TiedLayerSpec
from deepspeed.utils import groups

from unickpt.core.placement import Placement
from unickpt.frameworks.deepspeed import affine
from unickpt.frameworks.deepspeed.experts import EXPERTS, AutoEPLayer, global_name, parse_expert_name
from unickpt.frameworks.deepspeed.names import TIED
from unickpt.frameworks.megatron.layers import is_never_saved
from unickpt.frameworks.megatron.preset import declared_placement
from unickpt.frameworks.transformer_engine.modules import is_not_parallel
from unickpt.live.module import LiveModule, LiveTensor, survey

_PLAIN_AUTOTP_LAYERS = {"LinearLayer": 0, "LinearAllreduce": 1}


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
            name = global_name(name, *self._moe_layers[prefix])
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
    elif declared := declared_placement(tensor):
        live.declared = Placement("replicated") if is_not_parallel(owner) else declared
        live.may_be_fused, live.may_be_whole = declared.blocks == (1,), type(owner) is torch.nn.Linear
    live.may_be_whole |= EXPERTS in live.local_name  # Megatron marks its experts as cut even where they are whole


def _describe_autotp(live: LiveTensor, meta: dict[str, Any]) -> None:
    conversion = meta.get("conversion", meta)
    if affine_map := conversion.get("affine_map"):
        live.tiling = partial(affine.tiling_of, affine_map)
    if reason := conversion.get("unsupported_reason"):
        live.why_not_placed = f"AutoTP cannot describe how it cuts it ({reason})"
    if meta.get("replicated"):
        live.declared = Placement("replicated")
    elif meta.get("partition_dim") is not None and not meta.get("sub_param_shape"):
        live.declared = Placement("split", meta["partition_dim"])
