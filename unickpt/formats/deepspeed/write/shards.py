"""What one rank's optimizer shard holds."""

from collections import OrderedDict
from typing import Any

from unickpt.containers.pickler import Later
from unickpt.containers.torch_save import NewTensor
from unickpt.core.index import Index
from unickpt.core.objects import Global, Inert, copy_value, fields
from unickpt.core.payload import Payload
from unickpt.core.training import Group
from unickpt.formats.deepspeed.write.flats import Buffer
from unickpt.formats.deepspeed.write.target import ZeroTarget
from unickpt.frameworks.deepspeed import loss_scaler
from unickpt.frameworks.deepspeed.info import FALLBACK_VERSION, get_deepspeed_info

_ADDRESS = Global("deepspeed.utils.tensor_fragment", "fragment_address")


def _address(numel: int, start: int) -> Inert:
    return Inert(_ADDRESS, new=True, state={"numel": numel, "start": start})


def _flat(payload: Payload) -> NewTensor:
    return NewTensor(payload, (payload.numel,))


class ShardWriter:
    """Makes the contents of the optimizer shards."""

    def __init__(self, index: Index, target: ZeroTarget) -> None:
        self._target = target
        self._step = index.optimizer_step
        self._version = get_deepspeed_info(index).version or FALLBACK_VERSION
        self._master_dtype = "float64" if target.precision == "float64" else "float32"
        self._common = (
            {} if target.is_bf16_optimizer else loss_scaler.plan_scaler(index, target.precision, target.config)
        )
        given = fields(target.wanted.config).get("gradient_clipping")
        clipping = index.training.optimizer_state.get("clip_grad", fields(target.config).get("gradient_clipping"))
        clipping = given if isinstance(given, (int, float)) else clipping
        if clipping is not None and not target.is_stage3:  # without the key the job keeps its own
            self._common["clip_grad"] = clipping
        if not target.is_bf16_optimizer:
            stage = Global("deepspeed.runtime.zero.config", "ZeroStageEnum")
            self._common["zero_stage"] = Inert(stage, (target.layout.zero_stage,))

    def shard(self, groups: list[Group], buffers: list[Buffer], dp_rank: int) -> dict[str, Any]:
        target = self._target
        is_padded = target.is_stage3 or target.is_bf16_optimizer
        masters = [_flat(buffer.payload(None, dp_rank, self._master_dtype, is_padded)) for buffer in buffers]
        base = self._base_state(groups, buffers, dp_rank)
        if target.is_stage3:
            own = {"partition_count": target.layout.dp, "optimizer_state_dict": base, "fp32_flat_groups": masters}
        else:
            own = {"base_optimizer_state": base, "single_partition_of_fp32_groups": masters}
            own |= self._geometry(buffers, dp_rank)
            if isinstance(base, list):
                own["base_optimizer_state_step"] = self._step
        return {"optimizer_state_dict": self._common | own, "ds_config": target.config, "ds_version": self._version}

    def _base_state(self, groups: list[Group], buffers: list[Buffer], dp_rank: int) -> Any:
        """An elastic job loads the ordinary form too, which is the safer one, but that needs the groups' settings."""
        is_elastic = "lr" not in groups[0].options
        states = [
            {key: copy_value(value) for key, value in buffer.scalars.items()}
            | {
                state: _flat(buffer.payload(state, dp_rank, dtype, not is_elastic))
                for state, dtype in buffer.states.items()
            }
            for buffer in buffers
        ]
        if is_elastic:
            return states
        listed: list[dict[str, Any]] = [group.options | {"params": []} for group in groups]
        for at, buffer in enumerate(buffers):
            listed[buffer.group]["params"].append(at)
        return {"state": {at: state for at, state in enumerate(states) if state}, "param_groups": listed}

    def _geometry(self, buffers: list[Buffer], dp_rank: int) -> dict[str, Any]:
        """DeepSpeed's loader checks some of it, and its converters need the rest."""
        paddings, mappings = [], []
        for buffer in buffers:
            flat, rank = buffer.flat, buffer.place(dp_rank)[1]
            if self._target.is_bf16_optimizer:
                paddings.append(flat.width * flat.ranks - flat.offsets[-1] if rank == flat.ranks - 1 else 0)
            else:
                paddings.append(flat.width - flat.unpadded_width(rank))
            fragments = ((buffer.names[at], *flat.fragment(at, rank)) for at in flat.parameters_of(rank))
            mappings.append(
                OrderedDict(
                    (name, Later(_address, (len(elements), start))) for name, elements, start in fragments if elements
                )
            )
        geometry = {
            "group_paddings": paddings,
            "partition_count": [buffer.flat.ranks for buffer in buffers],
            "ds_version": self._version,
            "param_slice_mappings": mappings,
        }
        # Without the key, a job that aligns its parameters takes the layout for an unaligned one, as it then is.
        return (
            geometry | {"param_alignment_paddings": [b.paddings for b in buffers]} if self._target.aligned else geometry
        )
