"""Puts the optimizer's true step where every consumer looks for it."""

from dataclasses import replace
from typing import Any

from unickpt.core.index import Index
from unickpt.core.objects import as_count, number
from unickpt.core.optimizer_state import STEP
from unickpt.core.tensor import Tensor


def settle_steps(index: Index) -> Index:
    changed: dict[str, Tensor] = {}
    for group in (group for groups in index.training.stage_groups for group in groups):
        if (group_step := as_count(group.options.get(STEP))) is None and not _counts_in_last_parameter(group.options):
            continue
        tensors = [changed.get(name, index.tensors[name]) for name in group.names if name in index.tensors]
        counted = [tensor for tensor in tensors if as_count(tensor.scalars.get(STEP)) is not None]
        if group_step is not None:
            # apex advances only its group's step, so one that a loader has put in the state stays behind.
            changed |= {t.name: without_step(t) for t in counted if number(t.scalars[STEP]) < group_step}
        else:
            changed |= _with_largest_step(counted)
    return index.with_model(tensors={**index.tensors, **changed}) if changed else index


def counted_in_states(index: Index) -> Index:
    """For torch's and DeepSpeed's Adam, after one that counted in its groups."""
    steps = index.steps
    uncounted = [t for t in index.model.with_role("trained") if t.name in steps and STEP not in t.scalars]
    changed = {t.name: replace(t, scalars=t.scalars | {STEP: steps[t.name]}) for t in uncounted if len(t.states) > 1}
    return index.with_model(tensors={**index.tensors, **changed})


def without_step(tensor: Tensor) -> Tensor:
    return replace(tensor, scalars={key: value for key, value in tensor.scalars.items() if key != STEP})


def _counts_in_last_parameter(options: dict[str, Any]) -> bool:
    """DeepSpeed's fused Adam does, for the whole group. Its CPU Adam and its Lamb have these further settings."""
    return "bias_correction" in options and options.keys().isdisjoint(("amsgrad", "max_grad_norm"))


def _with_largest_step(tensors: list[Tensor]) -> dict[str, Tensor]:
    steps = [tensor.scalars[STEP] for tensor in tensors]
    if not steps or not all(type(step) is int for step in steps) or min(steps) == (largest := max(steps)):
        return {}
    return {tensor.name: replace(tensor, scalars=tensor.scalars | {STEP: largest}) for tensor in tensors}
