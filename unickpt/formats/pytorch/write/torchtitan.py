"""An index under the keys of torchtitan's checkpoints."""

import shlex
from collections.abc import Iterator
from typing import Any

from unickpt.core.index import Index
from unickpt.core.objects import fields
from unickpt.core.view import View
from unickpt.formats.pytorch.tree import Path
from unickpt.formats.pytorch.write import state_dicts
from unickpt.frameworks.torchtitan.state import DATA_LOADER, OPTIMIZER, SCHEDULER, TRAIN_STATE, TitanKeys
from unickpt.models.torchtitan import forms

# Its loader wants every option of torch's Adam, and other optimizers' groups lack these. AdamW sets the last itself.
_FLAGS = ("amsgrad", "maximize", "capturable", "differentiable", "decoupled_weight_decay")
_ADAM_OPTIONS: dict[str, Any] = {"foreach": None, "fused": None, **dict.fromkeys(_FLAGS, False)}


def list_weights(name: str, view: View, keys: TitanKeys) -> dict[str, View]:
    """The keys of one tensor's weight."""
    found = forms.find_form(name) if keys.heads else None
    if not (keys.heads and found and found[0].needs_heads):
        return {name: view}
    parts = found[0].take_apart(view, forms.Heads(*keys.heads))
    return {name.replace(".wqkv.", f".w{letter}."): part for letter, part in zip("qkv", parts, strict=True)}


def list_training_entries(index: Index) -> Iterator[tuple[Path, Any]]:
    """None without an optimizer, as in torchtitan's own save of the model alone."""
    if not index.state_names:
        return
    for name, states in state_dicts.collect_optimizer_states(index).items():
        yield from (((OPTIMIZER, f"state.{name}.{state}"), value) for state, value in states.items())
    for group in state_dicts.collect_param_groups(index):
        names = group.pop("params")
        options = (_ADAM_OPTIONS | {"initial_lr": group.get("lr")} if "betas" in group else {}) | group
        for name in names:
            yield from (((OPTIMIZER, f"param_groups.{name}.{key}"), value) for key, value in options.items())
    yield (SCHEDULER, "last_epoch"), index.progress.step
    for key in (TRAIN_STATE, DATA_LOADER):
        yield from (((key, name), value) for name, value in fields(index.training.client_state.get(key)).items())


def advise(index: Index, path: str) -> str:
    flags = f"--checkpoint.initial_load_path {shlex.quote(path)}"
    if not index.state_names:
        return f"To start torchtitan from it: {flags}"
    flags += " --checkpoint.no_initial_load_model_only"
    if DATA_LOADER not in index.training.client_state:
        flags += f" --checkpoint.exclude_from_loading {DATA_LOADER}. It has no place in the data"
    return f"To resume torchtitan: {flags}"
