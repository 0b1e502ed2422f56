"""torchtitan 0.3 saves a fused parameter's weight in parts, and its optimizer state whole."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from unickpt.core.edits import replace_tensors
from unickpt.core.index import Index
from unickpt.core.placement import MASTER
from unickpt.core.report import Issue
from unickpt.core.tensor import Tensor
from unickpt.core.training import Group
from unickpt.core.view import View
from unickpt.core.view_ops import concat
from unickpt.models.torchtitan import forms
from unickpt.models.torchtitan.forms import Form, Heads

GIVE_BASE = "Give --base, a folder with the model's config.json, and --names hf or torchtitan"


class Fused(NamedTuple):
    """A parameter of the job, and the names under which its weight is saved."""

    form: Form
    parts: list[str]


@dataclass(frozen=True)
class FusedOptimizer:
    """A detail: the state that waits for the size of a head. Until then the parts have none."""

    tensors: Mapping[str, Tensor]  # their weights are stand-ins, which must not be read
    fused: Mapping[str, Fused]
    issue: Issue


def find_fused(optimized: Collection[str], saved: Collection[str]) -> dict[str, Fused]:
    """Of the names that an optimizer has, those whose weights are there in parts."""
    lacking = [name for name in optimized if name not in saved and name.startswith("layers.")]
    if not (found := {name: each for name in lacking if (each := forms.find_form(name)) and len(each[1]) > 1}):
        return {}
    plain = {each[1][0]: name for name in saved if (each := forms.find_form(name)) and len(each[1]) == 1}
    fused = {name: Fused(form, [plain.get(part, part) for part in parts]) for name, (form, parts) in found.items()}
    return {name: each for name, each in sorted(fused.items()) if all(part in saved for part in each.parts)}


def make_stand_in(fused: Fused, parts: list[View]) -> View:
    """It has the parameter's shape, by which a reader tells its states. `set_aside` removes it again."""
    return concat(parts, 0) if fused.form.needs_heads else fused.form.put_together(parts, None)


def set_aside(index: Index, fused: Mapping[str, Fused]) -> Index:
    """Gives the parts their state where the checkpoint shows how."""
    if not (fused := {name: each for name, each in fused.items() if name in index.tensors}):
        return index
    tensors = dict(index.tensors)
    wholes = {name: tensors.pop(name) for name in fused}
    for name, whole in wholes.items():
        for part in (tensors[part] for part in fused[name].parts):
            states = {whole.weight_state: part.weight}
            tensors[part.name] = replace(part, role=whole.role, states=states, scalars=whole.scalars)
    groups = [Group(group.options, list(_list_parts(group.names, fused))) for group in index.training.groups]
    index = index.with_model(tensors=tensors).with_training(stage_groups=[groups])
    waiting = {name: whole for name, whole in wholes.items() if len(whole.states) > 1}
    if not waiting:
        return index
    problem = (
        f"{index.path}: its optimizer is saved for a fused wqkv, whose rows go head by head, and no file of "
        f"torchtitan's tells the size of a head. {GIVE_BASE}. --weights-only leaves the optimizer out."
    )
    issue = Issue("unread", (problem,))
    index = index.with_detail(FusedOptimizer(waiting, fused, issue)).with_issues([issue])
    heads = find_heads(index)
    return settle(index, heads) if heads or not any(fused[name].form.needs_heads for name in waiting) else index


def _list_parts(names: list[str], fused: Mapping[str, Fused]) -> Iterator[str]:
    return (part for name in names for part in (fused[name].parts if name in fused else [name]))


def find_heads(index: Index) -> Heads | None:
    """Qwen3 normalises each head, so its shapes tell."""
    for name, norm in index.tensors.items():
        if name.endswith(".attention.k_norm.weight") and len(norm.shape) == 1:
            owner = name.removesuffix("k_norm.weight")
            queries, keys = (index.tensors.get(f"{owner}qkv_linear.{part}.weight") for part in ("wq", "wk"))
            if queries and keys and 0 < norm.shape[0] <= keys.shape[0] and len(queries.shape) == 2:
                return Heads(norm.shape[0], queries.shape[0] // keys.shape[0])
    return None


def settle(index: Index, heads: Heads | None) -> Index:
    """The index with each part's state."""
    if not (waiting := index.detail(FusedOptimizer)):
        return index
    parts = {}
    for name, whole in waiting.tensors.items():
        form, names = waiting.fused[name]
        try:
            split = forms.split_tensor(whole, form, names, heads)
            for own, part in zip((index.tensors[each] for each in names), split, strict=True):
                if any(view.shape != own.weight.shape for view in part.states.values()):
                    raise ValueError(f"{own.name} has other heads")
                parts[own.name] = [replace(own, states={**part.states, MASTER: own.weight})]
        except ValueError as error:
            raise forms.make_misfit_error(index, error) from None
    issues = tuple(issue for issue in index.issues if issue != waiting.issue)
    return replace(replace_tensors(index, parts).without_detail(FusedOptimizer), issues=issues)
