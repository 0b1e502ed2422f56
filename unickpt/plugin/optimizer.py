"""The optimizer's state and hyperparameters, for this rank's partitions."""

import re
from dataclasses import dataclass
from typing import Any

import torch

from unickpt.errors import ModelMismatchError, listed
from unickpt.model.index import STEP, Group, Index, Tensor
from unickpt.model.objects import fingerprint, number
from unickpt.plugin.adapter.partitions import Partition
from unickpt.plugin.objects import Builder

# These belong to the live job: its process groups, its optimizer's class and its kernels.
_NOT_RESTORED = frozenset(
    "params param_names name moe step foreach fused capturable differentiable decoupled_weight_decay".split()
)
_FUSED_PACKAGES = ("deepspeed.ops.", "apex.", "transformer_engine.")
_FUSED_STATES = {"Adam|Lamb": ("exp_avg", "exp_avg_sq"), "Lion": ("exp_avg",), "Adagrad": ("exp_avg_sq",)}


def group_options(index: Index, groups: list[Group], builder: Builder, notes: list[str]) -> list[dict[str, Any]]:
    """For each live group, the settings that its parameters had. `groups` has the checkpoint's names."""
    saved = index.groups
    group_of = {name: at for at, group in enumerate(saved) for name in group.names}
    result = []
    for group in groups:
        origins = [saved[at].options for at in dict.fromkeys(group_of[n] for n in group.names if n in group_of)]
        keys = [key for key in dict.fromkeys(key for options in origins for key in options) if key not in _NOT_RESTORED]
        agreed = {key: origins[0].get(key) for key in keys if len({fingerprint(o.get(key)) for o in origins}) == 1}
        if disputed := [key for key in keys if key not in agreed]:
            notes.append(
                f"One group has parameters that were saved with different {listed(disputed)} "
                f"({listed(group.names, 3)}). It keeps the job's own values for these."
            )
        result.append(builder.build(agreed, "optimizer's hyperparameters"))
    return result


def set_options(group: dict[str, Any], options: dict[str, Any]) -> None:
    for key, value in options.items():
        if torch.is_tensor(group.get(key)):  # a compiled step holds on to it
            group[key].copy_(torch.as_tensor(value))
        else:
            group[key] = value


def _expected_state(optimizer: Any, options: dict[str, Any], device: Any) -> dict[str, Any] | None:
    """What the optimizer keeps for a parameter of two elements. None if that cannot be found out safely."""
    kind = type(optimizer)
    if kind.__module__.startswith(_FUSED_PACKAGES):
        names = next((names for words, names in _FUSED_STATES.items() if re.search(words, kind.__name__)), None)
        return names and {STEP: 0} | dict.fromkeys(names, torch.zeros(2))  # type: ignore[return-value]
    if not kind.__module__.startswith("torch.optim."):
        return None
    parameter = torch.nn.Parameter(torch.zeros(2, device=device))
    parameter.grad = torch.zeros_like(parameter)
    try:
        probe = kind([options | {"params": [parameter]}])
        probe.step()
    except (TypeError, ValueError, RuntimeError):  # it needs more arguments, or other shapes
        return None
    return dict(probe.state[parameter])


@dataclass
class PartitionState:
    partition: Partition
    names: list[str]  # of the element-wise states
    scalars: dict[str, Any]

    def install(self) -> dict[str, Any]:
        """Returns the element-wise states, still to be filled."""
        master, optimizer = self.partition.values, self.partition.optimizer
        old = optimizer.state.pop(master, None) or {}
        dtype = torch.float32 if getattr(optimizer, "fp32_optimizer_states", False) else master.dtype
        tensors = {
            name: old[name] if _is_like(old.get(name), master) else torch.empty_like(master.detach(), dtype=dtype)
            for name in self.names
        }
        if tensors or self.scalars:
            optimizer.state[master] = self.scalars | tensors
        if STEP in self.scalars and (
            STEP in self.partition.group or type(optimizer).__module__.startswith(_FUSED_PACKAGES[1:])
        ):
            self.partition.group[STEP] = int(self.scalars[STEP])
        return tensors


def _is_like(value: Any, master: Any) -> bool:
    return bool(torch.is_tensor(value) and value.shape == master.shape)


class StatePlanner:
    def __init__(self, index: Index, builder: Builder, notes: list[str]) -> None:
        self._index = index
        self._builder = builder
        self._notes = notes
        self._saved_names = index.state_names
        self._step = index.optimizer_step
        self._expected: dict[tuple[int, int], dict[str, Any] | None] = {}
        steps, skipped = (number(index.engine_value(key)) for key in ("global_steps", "skipped_steps"))
        self._is_fresh = not self._saved_names and steps is not None and steps == (skipped or 0)

    def plan(self, partition: Partition, tensors: list[Tensor], options: dict[str, Any]) -> PartitionState:
        """`tensors` are the saved ones of the partition's members."""
        names = list(dict.fromkeys(name for tensor in tensors for name in tensor.states if name != tensor.weight_state))
        expected = self._expected_of(partition, options)
        if not names:
            return self._plan_without_states(partition, tensors, expected)
        scalars = self._scalars(tensors)
        if STEP not in scalars and self._step is not None:
            scalars[STEP] = self._step
        if expected is None:
            return PartitionState(partition, names, scalars)
        wanted = _element_wise(expected)
        if [tensor.weight.shape for tensor in tensors] == [()]:  # its scalars have its shape, and pass for element-wise
            scalars |= {name: self._builder.tensor(tensors[0].states[name]) for name in names if name not in wanted}
            names = [name for name in names if name in wanted or name not in expected]
        lacking = [name for name in expected if name not in wanted and name not in scalars]
        if set(names) != set(wanted) or lacking:
            raise self._other_optimizer(partition, names, [*wanted, *lacking])
        return PartitionState(partition, names, _as_expected(scalars, expected))

    def _plan_without_states(
        self, partition: Partition, tensors: list[Tensor], expected: dict[str, Any] | None
    ) -> PartitionState:
        """Its members are new, were frozen or have never been stepped, or the optimizer keeps nothing."""
        if expected is None:
            if not self._saved_names and not self._is_fresh and self._step is None:
                self._notes.append("The checkpoint has no optimizer state, so the optimizer starts afresh.")
            return PartitionState(partition, [], self._scalars(tensors))
        wanted = _element_wise(expected)
        if not self._is_fresh and not set(wanted) <= set(self._saved_names):
            raise self._other_optimizer(partition, self._saved_names, wanted)
        if partition.optimizer.state.get(partition.values):  # some optimizers make it only at the start
            return PartitionState(partition, wanted, _as_expected({STEP: 0}, expected))
        return PartitionState(partition, [], {} if wanted else _as_expected(self._scalars(tensors), expected))

    def _expected_of(self, partition: Partition, options: dict[str, Any]) -> dict[str, Any] | None:
        key = id(partition.optimizer), id(partition.group)
        if key not in self._expected:
            settings = partition.group | options
            self._expected[key] = _expected_state(partition.optimizer, settings, partition.values.device)
        return self._expected[key]

    def _scalars(self, tensors: list[Tensor]) -> dict[str, Any]:
        steps = {number(tensor.scalars[STEP]): tensor for tensor in tensors if STEP in tensor.scalars}
        if len(steps) > 1:
            self._notes.append(
                f"Parameters that had taken {min(steps):g} to {max(steps):g} steps now share one counter, the largest."
            )
        saved = steps[max(steps)].scalars if steps else next((t.scalars for t in tensors if t.scalars), {})
        scalars: dict[str, Any] = self._builder.build(saved, "optimizer state")
        return scalars

    def _other_optimizer(self, partition: Partition, saved: list[str], wanted: list[str]) -> ModelMismatchError:
        return ModelMismatchError(
            f"{self._index.path}: has {f'the optimizer state {listed(saved)}' if saved else 'no optimizer state'}, but "
            f"this job's {type(partition.optimizer).__name__} keeps {listed(wanted) or 'none'}. Use the optimizer that "
            "saved it, or load with load_optimizer_states=False to start the optimizer afresh."
        )


def _element_wise(expected: dict[str, Any]) -> list[str]:
    return [name for name, value in expected.items() if getattr(value, "shape", None) == (2,)]


def _as_expected(scalars: dict[str, Any], expected: dict[str, Any]) -> dict[str, Any]:
    return {name: _as(expected[name], value) for name, value in scalars.items() if name in expected}


def _as(like: Any, value: Any) -> Any:
    """torch's optimizers count steps in a tensor, and DeepSpeed's in an int."""
    if torch.is_tensor(like) and value is not None:
        return torch.as_tensor(value).to(like.device, like.dtype).reshape(like.shape).clone()
    return int(value) if isinstance(like, int) else value
