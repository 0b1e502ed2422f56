"""A live engine's whole state, gathered with no help from unickpt."""

import re
from dataclasses import dataclass, field

import numpy as np

from tools import gpt
from tools.ranks import deepspeed, torch

dist = torch.distributed


@dataclass
class Snapshot:
    tensors: dict = field(default_factory=dict)  # by (name, state)
    working: dict = field(default_factory=dict)  # the weights that the model computes with
    options: dict = field(default_factory=dict)  # by name
    state: dict = field(default_factory=dict)

    def merge(self, other):
        for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True):
            for key, value in theirs.items():
                if key in mine and isinstance(value, np.ndarray):
                    np.testing.assert_allclose(mine[key], value, atol=1e-6, err_msg=f"ranks disagree on {key}")
                mine.setdefault(key, value)
        return self


def _numpy(tensor):
    return (tensor.detach().float() if tensor.is_floating_point() else tensor).numpy().copy()


def _gather(value, group):
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group=group)
    return values


def _states(optimizer, master):
    state = optimizer.state.get(master, {})
    tensors = {
        key: value for key, value in state.items() if key != "step" and getattr(value, "shape", None) == master.shape
    }
    return {"fp32": master} | tensors, state.get("step")


def _local_states(engine):
    """Yields (parameter, group, state, values, step) with ZeRO undone."""
    wrapper = engine.optimizer
    base = getattr(wrapper, "optimizer", wrapper)
    if hasattr(wrapper, "fp32_partitioned_groups_flat"):
        for number, (parameters, flat) in enumerate(
            zip(wrapper.fp16_groups, wrapper.fp32_partitioned_groups_flat, strict=True)
        ):
            states, step = _states(base, flat)
            for state, values in states.items():
                parts = _gather(
                    _numpy(values), getattr(parameters[0], "ds_process_group", None) or wrapper.dp_process_group
                )
                start = 0
                for parameter in parameters:
                    stop = start + parameter.ds_tensor.ds_numel
                    whole = np.concatenate([part[start:stop] for part in parts])[: parameter.ds_numel]
                    yield (
                        parameter,
                        base.param_groups[wrapper.sub_group_to_group_id[number]],
                        state,
                        whole.reshape(parameter.ds_shape),
                        step,
                    )
                    start = stop
        return
    groups = getattr(wrapper, "bit16_groups", None) or getattr(wrapper, "bf16_groups", None)
    working = getattr(wrapper, "bit16_groups_flat", None) or getattr(wrapper, "bf16_groups_flat", None)
    for number, group in enumerate(base.param_groups):
        if groups is None and not hasattr(wrapper, "fp16_groups_flat"):
            parameters = wrapper.fp16_groups[number] if wrapper is not base else group["params"]
            for parameter, master in zip(parameters, group["params"], strict=True):
                states, step = _states(base, master)
                if parameter.requires_grad:
                    yield from ((parameter, group, state, _numpy(values), step) for state, values in states.items())
            continue
        states, step = _states(base, group["params"][0])
        for state, values in states.items():
            flat = (
                _numpy(values)
                if groups is None
                else np.concatenate(_gather(_numpy(values), wrapper.real_dp_process_group[number]))
            )
            for parameter in (groups or wrapper.fp16_groups)[number]:
                # A parameter is a view of the 16-bit flat buffer, so its address says where it lies.
                start = (
                    parameter.data_ptr() - (working or wrapper.fp16_groups_flat)[number].data_ptr()
                ) // parameter.element_size()
                yield parameter, group, state, flat[start : start + parameter.numel()].reshape(parameter.shape), step


def _whole(engine, job, name, tensor, values):
    """With TP and EP undone."""
    if job.model == "moe":
        first = dist.get_rank() % job.ep * (4 // job.ep)
        if job.config.get("use_data_before_expert_parallelism"):
            first = dist.get_rank() // (job.dp // job.ep) * (4 // job.ep)
        return re.sub(r"(?<=deepspeed_experts\.)\d+", lambda match: str(first + int(match[0])), name), values
    if re.search(r"experts\.w\d$", name):
        return name, np.concatenate(
            _gather(values, deepspeed.utils.groups._get_expert_parallel_group(f"ep_size_{job.ep}"))
        )
    if job.model == "gpt" and getattr(tensor, "tensor_model_parallel", False):
        dim, blocks = tensor.partition_dim, 3 if ".qkv." in name else 1
        parts = [np.split(part, blocks, dim) for part in _gather(values, engine.mpu.get_slice_parallel_group())]
        values = np.concatenate([part[block] for block in range(blocks) for part in parts], dim)
        return name, values[: gpt.Sizes().vocabulary] if "vocabulary" in name else values
    if job.model in ("llama", "mixtral") and job.tp > 1:
        parts = _gather(values, deepspeed.utils.groups.get_tensor_model_parallel_group())
        is_cut_head = name == "lm_head.weight" and values.shape[0] < engine.module.config.vocab_size
        if "_proj." in name or is_cut_head:
            return name, np.concatenate(parts, 1 if re.search(r"(o|down)_proj", name) else 0)
    return name, values


def take(engine, job):
    snapshot, names = Snapshot(), {parameter: name for name, parameter in engine.module.named_parameters()}
    steps = set()
    for parameter, group, state, values, step in _local_states(engine):
        name, snapshot.tensors[name, state] = _whole(engine, job, names[parameter], parameter, values)
        snapshot.options[name] = {key: group[key] for key in ("lr", "weight_decay", "initial_lr") if key in group}
        steps.add(None if step is None else int(step))
    for name, tensor in engine.module.state_dict(keep_vars=True).items():
        if not torch.is_tensor(tensor):
            snapshot.state[name] = tensor["calls"]
        elif names.get(tensor, name) == name:
            with deepspeed.zero.GatheredParameters([tensor], enabled=hasattr(tensor, "ds_id")):
                name, values = _whole(engine, job, name, tensor, _numpy(tensor))
            snapshot.working[name] = values
            if not tensor.requires_grad:
                snapshot.tensors[name, "value"] = values
    scaler = getattr(engine.optimizer, "loss_scaler", None) or getattr(
        engine.optimizer, "loss_scale_config", engine.optimizer
    )
    snapshot.state |= {
        "steps": sorted(steps, key=str),
        "counters": (engine.global_steps, engine.skipped_steps),
        "scheduler": engine.lr_scheduler.last_epoch,
        "loss scale": (scaler.cur_scale, scaler.cur_scale > 1 and scaler.cur_iter) if job.dtype == "fp16" else None,
    }
    return snapshot
