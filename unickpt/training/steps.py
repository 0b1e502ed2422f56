"""Puts the optimizer's true step where every consumer looks for it."""

from dataclasses import replace
from typing import Any

import numpy as np

from unickpt.core.index import Index
from unickpt.core.objects import StoredTensor, as_count, copy_value
from unickpt.core.optimizer_state import STEP
from unickpt.core.tensor import Tensor


def settle_steps(index: Index) -> Index:
    changed: dict[str, Tensor] = {}
    for group in (group for groups in index.training.stage_groups for group in groups):
        group_step, may_count_in_last = as_count(group.options.get(STEP)), _counts_in_last_parameter(group.options)
        if group_step is None and not may_count_in_last:
            continue
        tensors = [changed.get(name, index.tensors[name]) for name in group.names if name in index.tensors]
        counted = [tensor for tensor in tensors if as_count(tensor.scalars.get(STEP)) is not None]
        if group_step is None:
            changed |= _with_largest_step(counted) if all(type(t.scalars[STEP]) is int for t in counted) else {}
        elif may_count_in_last and any(_step_of(tensor) > group_step for tensor in counted):
            # DeepSpeed's FusedAdam has a step in the group too, which only starts new states and never advances.
            changed |= _with_largest_step(counted)
        else:
            # apex advances only its group's step, so one that a loader has put in the state stays behind.
            changed |= {t.name: without_step(t) for t in counted if _step_of(t) < group_step}
    return index.with_model(tensors={**index.tensors, **changed}) if changed else index


def count_in_states(index: Index) -> Index:
    """For torch's and DeepSpeed's Adam, after one that counted in its groups. torch's steps only from a tensor."""
    steps = {name: StoredTensor.of(np.float32(step)) for name, step in index.steps.items()}
    uncounted = [t for t in index.model.with_role("trained") if t.name in steps and STEP not in t.scalars]
    changed = {t.name: replace(t, scalars=t.scalars | {STEP: steps[t.name]}) for t in uncounted if len(t.states) > 1}
    return index.with_model(tensors={**index.tensors, **changed})


def without_step(tensor: Tensor) -> Tensor:
    return replace(tensor, scalars={key: value for key, value in tensor.scalars.items() if key != STEP})


def _counts_in_last_parameter(options: dict[str, Any]) -> bool:
    """DeepSpeed's fused Adam does, for the whole group. Its CPU Adam and its Lamb have these further settings."""
    return "bias_correction" in options and options.keys().isdisjoint(("amsgrad", "max_grad_norm"))


def _step_of(tensor: Tensor) -> int:
    return as_count(tensor.scalars[STEP]) or 0


def _with_largest_step(tensors: list[Tensor]) -> dict[str, Tensor]:
    if not tensors:
        return {}
    latest = max(tensors, key=_step_of)
    behind = [tensor for tensor in tensors if _step_of(tensor) < _step_of(latest)]
    return {t.name: replace(t, scalars=t.scalars | {STEP: copy_value(latest.scalars[STEP])}) for t in behind}
