"""Plain `torch.save` files: the model's state dict, and the optimizer's."""

import os
from collections import OrderedDict
from contextlib import suppress
from typing import Any

from unickpt.errors import UnickptError, UnsupportedCheckpointError
from unickpt.files import source, torch_load
from unickpt.files.torch_save import NewTensor, TorchSave
from unickpt.model.index import Index
from unickpt.model.view import View
from unickpt.transfer.output import Plan
from unickpt.writers import state_dicts

_INNER_NAME = "unickpt"  # of the zip's folder; it marks the file as one that --force may replace


def optimizer_path(model_path: str) -> str:
    stem, suffix = os.path.splitext(model_path)
    return f"{stem}_optimizer{suffix}"


def _plan(root: Any, path: str, notes: list[str]) -> Plan:
    name = os.path.basename(path)
    return Plan({name: TorchSave(root, _INNER_NAME)}, single_file=name, notes=notes)


def plan_model(index: Index, path: str, dtype: str | None, exclude_frozen: bool) -> Plan:
    tensors, notes = state_dicts.weights(index, exclude_frozen), state_dicts.omissions(index)
    made = {
        t.name: NewTensor.of(t.unpadded(t.weight_state), state_dicts.weight_dtype(t, dtype)) for t in tensors.values()
    }
    entries = {name: made[tensor.name] for name, tensor in tensors.items()} | state_dicts.extra_state(index, notes)
    return _plan(OrderedDict(entries), path, notes)


def plan_optimizer(index: Index, path: str) -> Plan:
    groups, states = state_dicts.param_groups(index), state_dicts.optimizer_states(index)
    numbers = {name: at for at, name in enumerate(name for group in groups for name in group["params"])}
    if not numbers or not states.keys() <= numbers.keys():
        raise UnsupportedCheckpointError(
            f"{index.path}: has no optimizer, or does not say which group each parameter is in. Leave out "
            "--with-optimizer."
        )
    root = {
        "state": {
            numbers[name]: {
                key: NewTensor.of(value) if isinstance(value, View) else value for key, value in state.items()
            }
            for name, state in states.items()
        },
        "param_groups": [
            group | {"params": [numbers[name] for name in group["params"]], "param_names": group["params"]}
            for group in groups
        ],
    }
    return _plan(root, path, [])


def is_output(path: str) -> bool:
    with suppress(UnickptError):
        return not source.is_folder(path) and torch_load.load(path).inner_name == _INNER_NAME
    return False
