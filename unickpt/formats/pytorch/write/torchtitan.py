"""An index under the keys of torchtitan's checkpoints."""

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
        if "betas" in group and options["fused"] is None and options["foreach"] is None:
            options["fused"] = True  # the saved choice replaces the job's, and this is torchtitan's default
        for name in names:
            yield from (((OPTIMIZER, f"param_groups.{name}.{key}"), value) for key, value in options.items())
    yield (SCHEDULER, "last_epoch"), index.progress.step
    for key in (TRAIN_STATE, DATA_LOADER):
        yield from (((key, name), value) for name, value in fields(index.training.client_state.get(key)).items())


def advise(index: Index, path: str) -> str:
    """Each release has its own section for these settings."""
    settings = f"initial_load_path={path!r}"
    if not index.state_names:
        return f"To start torchtitan from it, give its checkpointer {settings}"
    settings += ", initial_load_model_only=False"
    if DATA_LOADER not in index.training.client_state:
        settings += f", exclude_from_loading=[{DATA_LOADER!r}]. Its data loader then begins anew"
    return f"To resume torchtitan, give its checkpointer {settings}"
