"""Plain `torch.save` files: the model's state dict, and the optimizer's."""

import os
from collections import OrderedDict
from collections.abc import Set
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from unickpt.containers import torch_load
from unickpt.containers.output_file import OutputFile
from unickpt.containers.torch_save import NewTensor, TorchSave
from unickpt.core.edits import without_wrappers
from unickpt.core.index import Index
from unickpt.core.report import SMALL_ITEMS, Item, Report
from unickpt.core.view import View
from unickpt.errors import UnickptError, UnsupportedCheckpointError
from unickpt.formats.pytorch.names import INNER_NAME, TRAINING_STATE, get_optimizer_path
from unickpt.formats.pytorch.write import state_dicts
from unickpt.formats.pytorch.write.state_dicts import ExportOptions
from unickpt.storage import source
from unickpt.training.scheduler import adapt_to_groups
from unickpt.transfer.plan import Plan
from unickpt.transfer.rendering import render


@dataclass(frozen=True)
class Options(ExportOptions):
    """The flags of --to torch."""

    with_optimizer: bool = False

    @property
    def needs_optimizer(self) -> bool:
        return self.with_optimizer

    def destination(self, path: str, index: Index) -> str:
        return os.path.join(path, "model.pt") if source.is_folder(path) else path


def plan(index: Index, options: Options, path: str) -> Plan:
    index, dtype, with_optimizer = without_wrappers(index), options.weight_dtype, options.with_optimizer
    report, beside = Report(), get_optimizer_path(path)
    name, second = os.path.basename(path), os.path.basename(beside)
    roots = {name: plan_model_state(index, dtype, options.exclude_frozen, report)}
    holds: Set[Item] = state_dicts.list_shown_items(index) | {"extra state"}
    if with_optimizer:
        roots[second] = plan_optimizer_state(index) | {TRAINING_STATE: _training_state(index, dtype)}
        holds = SMALL_ITEMS - {"client state"}
        client = [str(key) for key in index.training.client_state]
        report.omit("client state", "no place", "torch's state dicts hold none", client)
    elif is_stale := is_output(path) and is_output(beside):
        report.note(f"{second} is removed with the weights that it belonged to. --with-optimizer writes it again.")
    files: dict[str, OutputFile] = {file: TorchSave(root, INNER_NAME) for file, root in roots.items()}
    loads = [f"model.load_state_dict(torch.load({path!r}))", f"optimizer.load_state_dict(torch.load({beside!r}))"]
    advice, companions = (
        [f"To load it: {'; '.join(loads[: len(files)])}"],
        ([second] if with_optimizer or is_stale else []),
    )
    return Plan(
        files,
        single_file=name,
        companions=companions,
        advice=advice,
        notes=report.notes,
        holds=holds,
        omissions=report.omissions,
    )


def plan_model_state(index: Index, dtype: str | None, exclude_frozen: bool, report: Report) -> dict[str, Any]:
    tensors = state_dicts.select_weights(index, exclude_frozen, report)
    dtypes = state_dicts.choose_weight_dtypes(index, dtype)
    made = {t.name: NewTensor.of(t.unpadded(t.weight_state), dtypes[t.name]) for t in tensors.values()}
    entries = {name: made[tensor.name] for name, tensor in tensors.items()} | state_dicts.join_extra_state(index)
    return OrderedDict(entries)


def plan_optimizer_state(index: Index, only: range | None = None) -> dict[str, Any]:
    """Of all groups, or of `only` these."""
    state_dicts.require_settings(index)
    groups, states = state_dicts.collect_param_groups(index), state_dicts.collect_optimizer_states(index)
    if only is not None:
        groups = groups[only.start : only.stop]
        states = {name: states[name] for group in groups for name in group["params"] if name in states}
    numbers = {name: at for at, name in enumerate(name for group in groups for name in group["params"])}
    if not numbers or not states.keys() <= numbers.keys():
        raise UnsupportedCheckpointError(
            f"{index.path}: has no optimizer, or does not say which group each parameter is in. Leave out "
            "--with-optimizer."
        )
    return {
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


def _training_state(index: Index, dtype: str | None) -> bytes:
    """As a file within the file, so that `torch.load` with weights_only=True meets no class in it."""
    state: dict[str, Any] = state_dicts.collect_training_state(index, dtype) | {"client": {}}
    if index.training.ranks:
        state["engine"]["lr_scheduler"] = adapt_to_groups(index, index.training.groups)
    return render(TorchSave(state))


def is_output(path: str) -> bool:
    with suppress(UnickptError):
        return not source.is_folder(path) and torch_load.load(path).inner_name == INNER_NAME
    return False
