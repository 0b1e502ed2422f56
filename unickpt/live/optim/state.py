"""The optimizer's state and hyperparameters, for this rank's partitions."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from unickpt.core.index import Framework, Index
from unickpt.core.objects import fingerprint, number
from unickpt.core.optimizer_state import (
    NOT_SETTINGS,
    STEP,
    check_shared_counter,
    merge_scalars,
    report_differing_parameters,
)
from unickpt.core.payload import Payload
from unickpt.core.tensor import Tensor
from unickpt.core.training import Group
from unickpt.core.view import View
from unickpt.errors import ModelMismatchError, listed
from unickpt.live.fill import get_dtype_name
from unickpt.live.model.tensors import to_local
from unickpt.live.objects import ObjectBuilder
from unickpt.live.optim import probe
from unickpt.live.optim.partitions import Partition
from unickpt.live.optim.probe import Expected
from unickpt.live.request import Request

_MARKS = frozenset({"betas", "dampening", "ns_steps", "alpha", "rho"})  # of Adam, SGD, Muon, RMSprop and Adadelta


def plan_group_options(
    index: Index, groups: list[Group], builder: ObjectBuilder, request: Request, notes: list[str]
) -> list[dict[str, Any]]:
    """For each live group, the settings that its parameters had.

    `groups` has the checkpoint's names, and the settings that the job's group has now.
    """
    saved = index.training.groups
    group_of = {name: at for at, group in enumerate(saved) for name in group.names}
    result = []
    for group in groups:
        origins = [saved[at].options for at in dict.fromkeys(group_of[n] for n in group.names if n in group_of)]
        keys = [key for key in dict.fromkeys(key for options in origins for key in options) if key not in NOT_SETTINGS]
        agreed = {key: origins[0].get(key) for key in keys if len({fingerprint(o.get(key)) for o in origins}) == 1}
        if disputed := [key for key in keys if key not in agreed and key in group.options]:
            request.permit_change(
                f"One of the job's groups has parameters that were saved with different {listed(disputed)} "
                f"({listed(group.names, 3)}), so it can only keep the job's own values.",
                "Build the groups as the run did.",
                notes,
            )
        if not origins and (stepped := _find_stepped(index, group.names)):
            request.permit_change(
                f"The checkpoint has no group's settings, such as the rate, for {listed(stepped, 3)}, so they can "
                "only keep the job's own.",
                "If pipeline stages saved their groups under one key, only one stage's are left: save with "
                "flatten_optimizer_state_dict=True.",
                notes,
            )
        result.append(builder.build(agreed, "optimizer's hyperparameters"))
    return result


def _find_stepped(index: Index, names: list[str]) -> list[str]:
    """Those that the run may have stepped. If torch's optimizer kept no state, nothing tells the frozen ones."""
    if index.origin.framework is Framework.PYTORCH and index.training.groups and not index.state_names:
        return names
    return [name for name in names if len(index.tensors[name].states) > 1 or index.tensors[name].scalars]


def select_settings(options: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key not in NOT_SETTINGS}


def set_options(group: dict[str, Any], options: dict[str, Any]) -> None:
    for key, value in options.items():
        if torch.is_tensor(group.get(key)):  # a compiled step holds on to it
            group[key].copy_(torch.as_tensor(value))
        else:
            group[key] = value


@dataclass
class PartitionState:
    """The optimizer's state for one partition."""

    partition: Partition
    names: list[str]  # of the element-wise states
    scalars: dict[str, Any]
    step: int = 0

    def install(self, payloads: dict[str, Payload]) -> dict[str, Any]:
        """Puts the state in the optimizer, and returns the element-wise part, still to be filled."""
        master, optimizer = self.partition.values, self.partition.optimizer
        old = optimizer.state.pop(master, None) or {}
        tensors = {name: self._tensor_for(payloads[name], old.get(name)) for name in self.names}
        if tensors or self.scalars:
            optimizer.state[master] = self.scalars | tensors
        return tensors

    def _tensor_for(self, payload: Payload, old: Any) -> Any:
        master, dtype = self.partition.values.detach(), getattr(torch, payload.dtype)
        if payload.numel != to_local(master).numel():  # whole matrices
            return master.new_empty(payload.numel, dtype=dtype)
        return old if _is_like(old, master) else torch.empty_like(master, dtype=dtype)


def choose_state_dtype(partition: Partition, saved: View | None) -> str:
    """As the weights, unless the optimizer says otherwise. One with a loader of its own casts it there."""
    if getattr(partition.optimizer, "fp32_optimizer_states", False):
        return "float32"
    is_left_as_saved = partition.values.element_size() < 4 and probe.has_own_loader(partition.optimizer)
    return saved.dtype if saved and is_left_as_saved else get_dtype_name(partition.values)


def set_group_steps(states: list[PartitionState]) -> None:
    """Sets the step of optimizers that count in the group. A group's parameters have only one count between them."""
    for state in sorted(states, key=lambda state: state.step):
        group = state.partition.group
        if STEP in group or (state.step and probe.counts_in_group(state.partition.optimizer)):
            set_options(group, {STEP: state.step})


def _is_like(value: Any, master: Any) -> bool:
    return bool(torch.is_tensor(value) and value.shape == master.shape and not value.is_meta)


class StatePlanner:
    """Fits saved state to what the live optimizer keeps, and raises where it does not fit."""

    def __init__(self, index: Index, builder: ObjectBuilder, notes: list[str]) -> None:
        self._index = index
        self._builder = builder
        self._notes = notes
        self._saved_names = index.state_names
        self._steps = index.steps
        self._has_group_steps = any(STEP in group.options for group in index.training.groups)
        self._expected: dict[tuple[int, int, int], Expected | None] = {}
        self._tried: set[tuple[object, ...]] = set()
        steps, skipped = (number(index.training.value(key)) for key in ("global_steps", "skipped_steps"))
        is_unstepped = (bool(index.training.groups) and not self._steps) if steps is None else steps == (skipped or 0)
        self._is_fresh = not self._saved_names and is_unstepped

    def plan(self, partition: Partition, tensors: list[Tensor], options: dict[str, Any]) -> PartitionState:
        """A partition's state, from its members' saved `tensors`."""
        names = list(dict.fromkeys(name for tensor in tensors for name in tensor.states if name != tensor.weight_state))
        expected = self.expected_of(partition, options)
        saved_marks, own_marks = _MARKS & options.keys(), _MARKS & partition.group.keys()
        if expected and saved_marks and own_marks and saved_marks.isdisjoint(own_marks):
            raise make_other_optimizer_error(
                self._index, partition, [*names, *saved_marks], [*expected.element_wise, *own_marks]
            )
        step = max((self._steps.get(tensor.name, 0) for tensor in tensors), default=0)
        if not names:
            return replace(self._plan_without_states(partition, tensors, expected), step=step)
        scalars = self._scalars(tensors)
        if expected is None:
            scalars = self._fit_unknown(partition, options, names, scalars, step)
            return PartitionState(partition, names, move_to_partition(partition, scalars), step)
        if any(tensor.name in self._steps for tensor in tensors):
            scalars.setdefault(STEP, step)
        wanted = expected.element_wise
        if [tensor.weight.shape for tensor in tensors] == [()]:  # its scalars have its shape, and pass for element-wise
            scalars |= {name: self._builder.tensor(tensors[0].states[name]) for name in names if name not in wanted}
            names = [name for name in names if name not in expected.scalars]
        lacking = [name for name in expected.scalars if name not in scalars]
        if set(names) != set(wanted) or lacking:
            raise make_other_optimizer_error(self._index, partition, names, [*wanted, *lacking])
        return PartitionState(partition, names, as_expected(scalars, expected), step)

    def _plan_without_states(
        self, partition: Partition, tensors: list[Tensor], expected: Expected | None
    ) -> PartitionState:
        """Its members are new, were frozen or have never been stepped, or the optimizer keeps nothing."""
        if expected is None:
            if not self._saved_names and not self._is_fresh and not self._steps:
                kept = probe.probe_kept_keys(partition.optimizer, partition.group, partition.values)
                if kept or not self._index.training.groups:
                    raise make_other_optimizer_error(self._index, partition, [], kept or ["its own"])
            return PartitionState(partition, [], self._scalars(tensors))
        wanted = expected.element_wise
        if not self._is_fresh and wanted and not self._saved_names:
            raise make_other_optimizer_error(self._index, partition, self._saved_names, wanted)
        if partition.optimizer.state.get(partition.values) and not expected.is_made_on_demand:
            return PartitionState(partition, wanted, as_expected({STEP: 0}, expected))
        return PartitionState(partition, [], {} if wanted else as_expected(self._scalars(tensors), expected))

    def expected_of(self, partition: Partition, options: dict[str, Any]) -> Expected | None:
        key = id(partition.optimizer), id(partition.group), partition.values.dim()
        if key not in self._expected:
            settings = partition.group | options
            self._expected[key] = probe.probe_state(partition.optimizer, settings, partition.values)
        return self._expected[key]

    def _fit_unknown(
        self, partition: Partition, options: dict[str, Any], names: list[str], scalars: dict[str, Any], step: int
    ) -> dict[str, Any]:
        """The scalars with which an optimizer that we do not know can step. It may want the step in its state."""
        optimizer, like, settings = partition.optimizer, partition.values, partition.group | options
        if probe.counts_in_group(optimizer) and not self._has_group_steps:  # another optimizer's, which would go stale
            scalars = {name: value for name, value in scalars.items() if name != STEP}
        key = id(partition.group), like.dim(), *names, *scalars
        if key in self._tried or not (lacking := probe.probe_lacking_state(optimizer, settings, like, names, scalars)):
            self._tried.add(key)
            return scalars
        for count in (step, torch.tensor(float(step))) if STEP in lacking else ():
            if not probe.probe_lacking_state(optimizer, settings, like, names, scalars | {STEP: count}):
                return scalars | {STEP: count}
        raise make_other_optimizer_error(self._index, partition, names, lacking)

    def _scalars(self, tensors: list[Tensor]) -> dict[str, Any]:
        self._notes += check_shared_counter(self._steps.get(tensor.name) for tensor in tensors)
        saved, disputed = merge_scalars([tensor.scalars for tensor in tensors])
        if disputed:
            raise self._index.refusal_of(report_differing_parameters(self._index.path, disputed))
        scalars: dict[str, Any] = self._builder.build(saved, "optimizer state")
        return scalars


def make_other_optimizer_error(
    index: Index, partition: Partition, saved: list[str], wanted: list[str]
) -> ModelMismatchError:
    remedy = "Use the optimizer (and any ZeRO stage) that saved it, or load" if saved else "Load"
    return ModelMismatchError(
        f"{index.path}: has {f'the optimizer state {listed(saved)}' if saved else 'no optimizer state'}, but this "
        f"job's {type(partition.optimizer).__name__} keeps {listed(wanted) or 'none'}. {remedy} with "
        "load_optimizer_states=False to reset the optimizer."
    )


def move_to_partition(partition: Partition, state: dict[str, Any]) -> dict[str, Any]:
    return probe.move_state(state, partition.values, partition.group)


def as_expected(scalars: dict[str, Any], expected: Expected) -> dict[str, Any]:
    return {name: _as(expected.scalars[name], value) for name, value in scalars.items() if name in expected.scalars}


def _as(like: Any, value: Any) -> Any:
    """torch's optimizers count steps in a tensor, and DeepSpeed's in an int."""
    if torch.is_tensor(like) and value is not None:
        return torch.as_tensor(value).to(like.device, like.dtype).reshape(like.shape).clone()
    return int(value) if isinstance(like, int) else value
