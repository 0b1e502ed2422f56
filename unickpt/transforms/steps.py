"""Puts the optimizer's true step where every consumer looks for it."""

from typing import Any

from unickpt.core.index import Index, Tensor
from unickpt.core.objects import as_count, number
from unickpt.core.optimizer_state import STEP


def settle_steps(index: Index) -> None:
    for group in (group for groups in index.stage_groups for group in groups):
        tensors = [index.tensors[name] for name in group.names if name in index.tensors]
        counted = [tensor for tensor in tensors if as_count(tensor.scalars.get(STEP)) is not None]
        if (group_step := as_count(group.options.get(STEP))) is not None:
            _drop_stale_steps(counted, group_step)
        elif _is_deepspeeds_fused_adam(group.options):
            _share_largest_step(counted)


def _drop_stale_steps(tensors: list[Tensor], group_step: int) -> None:
    """apex advances only its group's step, so one that a loader has put in the state stays behind."""
    for tensor in tensors:
        if number(tensor.scalars[STEP]) < group_step:
            tensor.scalars = {key: value for key, value in tensor.scalars.items() if key != STEP}


def _is_deepspeeds_fused_adam(options: dict[str, Any]) -> bool:
    """Its CPU Adam and its Lamb have these further settings."""
    return "bias_correction" in options and options.keys().isdisjoint(("amsgrad", "max_grad_norm"))


def _share_largest_step(tensors: list[Tensor]) -> None:
    """It counts in the state of a group's last parameter, for all of them."""
    steps = [tensor.scalars[STEP] for tensor in tensors]
    if steps and all(type(step) is int for step in steps) and min(steps) < (largest := max(steps)):
        for tensor in tensors:
            tensor.scalars = tensor.scalars | {STEP: largest}
