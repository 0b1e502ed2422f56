"""Writes ZeRO checkpoints of more ranks, or more bytes, than one machine can train. A test has DeepSpeed load one."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from math import prod
from pathlib import Path
from typing import Any

from tools.ranks import deepspeed, torch  # isort: skip

from deepspeed.runtime.fp16.loss_scaler import LossScaler
from deepspeed.runtime.zero.config import ZeroStageEnum
from deepspeed.utils.tensor_fragment import fragment_address

STATES = ("fp32", "exp_avg", "exp_avg_sq")
STEP = 5
Shapes = dict[str, tuple[int, ...]]
Values = Callable[[str, str, int], torch.Tensor]  # a TP rank's shard, by name, state and TP rank


def write(folder: Path, shapes: Shapes, values: Values, dp: int, tp: int = 1, stage: int = 1, **client: Any) -> Path:
    """`shapes` are those of one TP rank's shards. Returns the tag folder."""
    tag = folder / f"global_step{STEP}"
    tag.mkdir(parents=True)
    for rank in range(tp):
        flats = {state: _partitions([values(name, state, rank) for name in shapes], dp, stage) for state in STATES}
        module = {name: torch.empty(0) if stage == 3 else values(name, "fp32", rank) for name in shapes}
        model = (
            _model_file({name: weight.bfloat16() for name, weight in module.items()}, shapes, dp, tp, stage) | client
        )
        for dp_rank in range(dp):
            ranks = f"zero_pp_rank_{dp_rank}_mp_rank_{rank:02d}"
            states = {state: next(partitions) for state, partitions in flats.items()}
            torch.save(_shard(states, shapes, dp_rank, dp, stage), tag / f"bf16_{ranks}_optim_states.pt")
            if stage == 3:
                torch.save(model, tag / f"{ranks}_model_states.pt")
        if stage != 3:
            torch.save(model, tag / f"mp_rank_{rank:02d}_model_states.pt")
    (folder / "latest").write_text(tag.name)
    return tag


def _partitions(tensors: list[torch.Tensor], dp: int, stage: int) -> Iterator[torch.Tensor]:
    def padded(flat: torch.Tensor, multiple: int) -> torch.Tensor:
        return torch.nn.functional.pad(flat, (0, -len(flat) % multiple)) if len(flat) % multiple else flat

    if stage == 3:
        table = torch.cat([padded(tensor.flatten(), dp).view(dp, -1) for tensor in tensors], dim=1)
    else:
        table = padded(torch.cat([tensor.flatten() for tensor in tensors]), 2 * dp).view(dp, -1)
    return (row.clone() for row in table)


def _model_file(module: dict[str, torch.Tensor], shapes: Shapes, dp: int, tp: int, stage: int) -> dict[str, Any]:
    return {
        "module": module,
        "buffer_names": [],
        "optimizer": None,
        "param_shapes": [OrderedDict((name, torch.Size(shape)) for name, shape in shapes.items())],
        "frozen_param_shapes": {} if stage > 1 else None,
        "shared_params": {},
        "lr_scheduler": None,
        "skipped_steps": 0,
        "global_steps": STEP,
        "global_samples": STEP * dp,
        "dp_world_size": dp,
        "mp_world_size": tp,
        "checkpoint_parallel_dimensions": {"pp_degree": 1, "tp_degree": tp},
        "ds_config": {"bf16": {"enabled": True}, "zero_optimization": {"stage": stage}},
        "ds_version": deepspeed.__version__,
    }


def _shard(states: dict[str, torch.Tensor], shapes: Shapes, rank: int, dp: int, stage: int) -> dict[str, Any]:
    master = states.pop("fp32")
    base = {
        "state": {0: {"step": torch.tensor(float(STEP))} | states},
        "param_groups": torch.optim.AdamW([torch.zeros(1)]).state_dict()["param_groups"],
    }
    saved = {
        "zero_stage": ZeroStageEnum(stage),
        "loss_scaler": LossScaler(1.0),
        "dynamic_loss_scale": False,
        "overflow": False,
    }
    if stage == 3:
        saved |= {"partition_count": dp, "optimizer_state_dict": base, "fp32_flat_groups": [master]}
    else:
        mappings, start, width = OrderedDict(), -rank * len(master), len(master)
        for name, shape in shapes.items():
            if (count := min(start + prod(shape), width) - max(start, 0)) > 0:
                mappings[name] = fragment_address(numel=count, start=max(start, 0))
            start += prod(shape)
        used = max(0, min(start, width))
        saved |= {
            "clip_grad": 0.0,
            "base_optimizer_state": base,
            "single_partition_of_fp32_groups": [master[:used]],
            "group_paddings": [width - used],
            "partition_count": [dp],
            "ds_version": deepspeed.__version__,
            "param_slice_mappings": [mappings],
        }
    return {"optimizer_state_dict": saved, "ds_version": deepspeed.__version__}


def random_values(shapes: Shapes, is_replicated: Callable[[str], bool] = lambda name: False) -> Values:
    numbers = {name: number for number, name in enumerate(shapes)}

    def values(name: str, state: str, rank: int) -> torch.Tensor:
        seed = (numbers[name] * len(STATES) + STATES.index(state)) * 1000 + (0 if is_replicated(name) else rank)
        return torch.rand(shapes[name], generator=torch.Generator().manual_seed(seed))

    return values
