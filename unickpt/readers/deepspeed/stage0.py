"""Without ZeRO the optimizer lies in the model file, by position and without names. Only a live engine can name it."""

from dataclasses import replace
from itertools import accumulate
from math import prod
from typing import Any

from unickpt.errors import UnsupportedCheckpointError
from unickpt.model.geometry import Shape, row_major
from unickpt.model.index import Group, Index
from unickpt.model.objects import Global, Inert, StoredTensor
from unickpt.model.placement import MASTER
from unickpt.readers.deepspeed.census import Save
from unickpt.readers.deepspeed.flats import unusable_states
from unickpt.readers.deepspeed.held import Held
from unickpt.readers.deepspeed.model_file import ModelFile
from unickpt.readers.deepspeed.zero_shard import split_state, without_params
from unickpt.readers.options import GroupNames

_SCALER_KEYS = ("cur_scale", "cur_iter", "last_overflow_iter", "scale_factor", "scale_window", "cur_hysteresis")


def unnamed_optimizer(save: Save) -> UnsupportedCheckpointError:
    return UnsupportedCheckpointError(
        f"{save.models[0].path}: was saved without ZeRO (stage 0), so its optimizer state is listed by position, and "
        "no file names the parameters. It loads on any DP size as it is, and unickpt.load() can name it from a live "
        "engine with the same groups and pipeline stages. Or pass --weights-only to go without the optimizer."
    )


def optimizer_state(saved: dict[str, Any]) -> dict[str, Any]:
    """The fp16 wrapper's own fields, in the form that ZeRO gives them."""
    state: dict[str, Any] = {key: saved[key] for key in ("clip_grad", "dynamic_loss_scale") if key in saved}
    if "cur_scale" in saved:
        is_dynamic = bool(saved.get("dynamic_loss_scale"))
        scaler = Global("deepspeed.runtime.fp16.loss_scaler", "DynamicLossScaler" if is_dynamic else "LossScaler")
        values = {key: saved[key] for key in _SCALER_KEYS if key in saved} | {"dynamic": is_dynamic}
        state["loss_scaler"] = Inert(scaler, new=True, state=values)
    return state


def read_stage(
    index: Index, save: Save, stage: int, live: list[GroupNames], weights: dict[str, dict[int, Any]]
) -> tuple[dict[str, Held], list[Group]]:
    held: dict[str, Held] = {}
    groups: list[Group] = []
    for tp, mp in enumerate(save.mp_ranks(stage)):
        model = save.models[mp]
        base = model.optimizer.get("optimizer_state_dict", model.optimizer)
        if len(base["param_groups"]) != len(live):
            raise _misfit(model, f"it has {len(base['param_groups'])} groups and the engine has {len(live)}")
        groups = []
        for number, (saved_group, members) in enumerate(zip(base["param_groups"], live, strict=True)):
            values = {name: weights[name][tp] for name, _ in members if name in weights}
            states = [base["state"].get(member, {}) for member in saved_group["params"]]
            named = _name_states(model, number, states, [member for member in members if member[0] in values], values)
            for name, (master, state) in named.items():
                tensors, scalars, unusable = split_state(state, master.shape)
                if master.shape != values[name].shape:
                    raise _misfit(model, f"the state at the position of {name} has shape {master.shape}")
                if wrong := unusable + [key for key, tensor in tensors.items() if tensor.shape != master.shape]:
                    index.obstacles.append(unusable_states(model.path, wrong))
                shards = {key: tensor.shard for key, tensor in ({MASTER: master} | tensors).items() if key not in wrong}
                held.setdefault(name, Held("trained", stage, scalars=scalars)).shards[tp] = shards
            groups.append(Group(without_params(saved_group), list(named)))
    return held, groups


def _misfit(model: ModelFile, cause: str) -> UnsupportedCheckpointError:
    return UnsupportedCheckpointError(
        f"{model.path}: its optimizer (stage 0) is saved by position, and does not fit the engine's: {cause}. Build "
        "the same parameter groups as the job that saved it, or load with load_optimizer_states=False."
    )


def _name_states(
    model: ModelFile, number: int, states: list[dict[str, Any]], members: GroupNames, values: dict[str, StoredTensor]
) -> dict[str, tuple[StoredTensor, dict[str, Any]]]:
    """Each trainable parameter's master and state. The saved group may or may not list the frozen ones."""
    trainable = [name for name, is_trainable in members if is_trainable]
    orders = [[name for name, _ in members], trainable]
    if "fp32_groups_flat" in model.optimizer:
        flat = model.optimizer["fp32_groups_flat"][number]
        for names in orders:
            starts = list(accumulate((prod(values[name].shape) for name in names), initial=0))
            if (starts[-1],) == flat.shape:
                return {
                    name: (
                        _slice(flat, start, values[name].shape),
                        {
                            key: _slice(value, start, values[name].shape) if _is_like(value, flat) else value
                            for key, value in states[0].items()
                        },
                    )
                    for name, start in zip(names, starts, strict=False)
                    if name in trainable
                }
        raise _misfit(model, f"group {number} has {flat.shape[0]} elements")
    masters = model.optimizer["fp32_groups"][number] if "fp32_groups" in model.optimizer else None
    positions = list(range(len(states)))
    names = next((names for names in orders if len(names) == len(states)), trainable)
    if len(names) != len(states):
        positions = [at for at in positions if states[at]]
    if len(names) != len(positions):
        raise _misfit(model, f"group {number} has {len(states)} parameters and the engine's has {len(members)}")
    named = {
        name: (masters[at] if masters else values[name], states[at]) for name, at in zip(names, positions, strict=True)
    }
    for name, (master, state) in named.items():
        shapes = [value.shape for value in state.values() if isinstance(value, StoredTensor) and value.shape]
        if shapes and master.shape not in shapes and not any(_is_factor(shape, master.shape) for shape in shapes):
            raise _misfit(model, f"the state at the position of {name} has shape {shapes[0]}")
    return {name: entry for name, entry in named.items() if name in trainable}


def _is_factor(shape: Shape, whole: Shape) -> bool:
    """Adafactor keeps a row and a column, with or without the reduced dimension. Quantised states are flat."""
    return len(shape) != len(whole) or all(size in (1, full) for size, full in zip(shape, whole, strict=True))


def _is_like(value: Any, flat: StoredTensor) -> bool:
    return isinstance(value, StoredTensor) and value.shape == flat.shape


def _slice(flat: StoredTensor, start: int, shape: Shape) -> StoredTensor:
    return replace(flat, shape=shape, strides=row_major(shape), offset=flat.offset + start)
