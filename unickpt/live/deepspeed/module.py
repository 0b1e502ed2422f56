"""The live module's tensors: their names in a checkpoint, and what they say about how they are cut."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from deepspeed.moe.layer import MoE
from deepspeed.pipe import PipelineModule, TiedLayerSpec
from deepspeed.utils import groups

from unickpt.core.geometry import Shape
from unickpt.core.index import EXTRA_STATE, Role
from unickpt.core.placement import Placement
from unickpt.formats.deepspeed.read.experts import AutoEPLayer, global_name, parse_expert_name
from unickpt.formats.deepspeed.read.module_values import TIED

_PLAIN_AUTOTP_LAYERS = {"LinearLayer": 0, "LinearAllreduce": 1}


@dataclass(eq=False)
class LiveTensor:
    tensor: Any
    role: Role
    local_name: str  # the same on every EP rank
    names: list[str] = field(default_factory=list)  # all that it may have in a checkpoint
    declared: Placement | None = None
    may_be_fused: bool = False  # `declared` gives the dimension, but cannot tell one block from several
    may_be_whole: bool = False  # `declared` comes from attributes that its module does not bear out
    affine_map: dict[str, Any] | None = None
    why_not_placed: str | None = None
    experts: AutoEPLayer | None = None  # those that this rank stacks in it

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def shape(self) -> Shape:
        return tuple(getattr(self.tensor, "ds_shape", self.tensor.shape))

    @property
    def is_declared_split(self) -> bool:
        return self.declared is not None and self.declared.kind == "split" and not self.may_be_whole


@dataclass
class LiveModule:
    tensors: dict[int, LiveTensor] = field(default_factory=dict)  # by the id of the torch tensor
    stateful: list[tuple[list[str], Any]] = field(default_factory=list)  # the keys of each module with extra state
    custom_keys: list[str] = field(default_factory=list)  # what else the module puts in its state dict
    tied_names: dict[str, str] = field(default_factory=dict)  # a pipeline's layer names for its tied tensors
    slots: dict[tuple[int, str], LiveTensor] = field(default_factory=dict)  # by the id of a module and its key
    local_key: Callable[[str], str | None] = str  # what this rank calls a saved key; None for other ranks' experts


def survey(module: Any) -> LiveModule:
    namer = _Namer(module)
    live = LiveModule(local_key=namer.local_key)
    stateful: dict[int, tuple[list[str], Any]] = {}
    known_keys = set()
    for path, owner in module.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        buffers = {key: value for key, value in owner._buffers.items() if key not in owner._non_persistent_buffers_set}
        for key, tensor in (*owner._parameters.items(), *buffers.items()):
            if tensor is not None:
                if id(tensor) not in live.tensors:
                    role: Role = "buffer" if key in buffers else "trained" if tensor.requires_grad else "frozen"
                    live.tensors[id(tensor)] = _describe(LiveTensor(tensor, role, prefix + key), owner)
                live.tensors[id(tensor)].names += namer.names(prefix + key)
                live.slots[id(owner), key] = live.tensors[id(tensor)]
                known_keys.add(prefix + key)
        if type(owner).set_extra_state is not torch.nn.Module.set_extra_state:
            stateful.setdefault(id(owner), ([], owner))[0].extend(namer.names(prefix + EXTRA_STATE))
    live.stateful = list(stateful.values())
    # Hooks can rename keys or add their own.
    for key, value in module.state_dict(keep_vars=True).items():
        if key in known_keys or key.endswith(EXTRA_STATE):
            continue
        if id(value) in live.tensors:
            live.tensors[id(value)].names += namer.names(key)
        else:
            live.custom_keys.append(key)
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
        parsed, layer = parse_expert_name(name), self._moe_layers.get(name.partition("deepspeed_moe.experts.")[0])
        if not parsed or not layer:
            return name
        rank, number = divmod(parsed[1], layer[1])
        return f"{parsed[0]}{number}{parsed[2]}" if rank == layer[0] else None

    def names(self, name: str) -> list[str]:
        prefix, is_expert, _ = name.partition("deepspeed_moe.experts.")
        if is_expert and prefix in self._moe_layers:
            name = global_name(name, *self._moe_layers[prefix])
        return [name, *(f"{at}.{name.removeprefix(tied)}" for tied, at in self._tied if name.startswith(tied))]


def _describe(live: LiveTensor, owner: Any) -> LiveTensor:
    tensor = live.tensor
    if meta := getattr(tensor, "ds_autoep_uc_meta", None):
        live.experts = AutoEPLayer([list(meta["local_experts"])], meta["logical_shape"][0])
    elif meta := getattr(tensor, "ds_autotp_universal_checkpoint_meta", None):
        conversion = meta.get("conversion", meta)
        live.affine_map, live.why_not_placed = conversion.get("affine_map"), conversion.get("unsupported_reason")
        if meta.get("replicated"):
            live.declared = Placement("replicated")
        elif meta.get("partition_dim") is not None and not meta.get("sub_param_shape"):
            live.declared = Placement("split", meta["partition_dim"])
    elif getattr(tensor, "ds_is_replaced_module", False):  # AutoTP before it had metadata
        dim = _PLAIN_AUTOTP_LAYERS.get(type(owner).__name__)
        live.declared = None if dim is None or dim >= len(live.shape) else Placement("split", dim)
    elif getattr(tensor, "tensor_model_parallel", False) and getattr(tensor, "partition_dim", -1) >= 0:
        live.declared = Placement("split", tensor.partition_dim, (1,) * getattr(tensor, "partition_stride", 1))
        live.may_be_fused = live.declared == Placement("split", 0)
        live.may_be_whole = type(owner) is torch.nn.Linear
        # Transformer Engine marks the weights of a layer that is not parallel too.
        if getattr(owner, "parallel_mode", "") is None or getattr(owner, "set_parallel_mode", True) is False:
            live.declared, live.may_be_fused = Placement("replicated"), False
    return live
