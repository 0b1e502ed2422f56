"""Which optimizer state can be resharded, and the rest as one rank saved it."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from unickpt.core.details import InvalidAfterTransform
from unickpt.core.dtypes import FLOATS
from unickpt.core.flat import Flat
from unickpt.core.geometry import Shape, is_contiguous
from unickpt.core.objects import Inert, StoredTensor, fields, fingerprint, number, walk
from unickpt.core.placement import MASTER
from unickpt.core.report import Issue
from unickpt.core.view import View
from unickpt.errors import listed

STEP = "step"
# A group's keys that are no hyperparameters: its members, its step, its process group and its kernel.
NOT_SETTINGS = frozenset(
    "params param_names name moe is_expert_parallel step foreach fused capturable differentiable".split()
)
# Lamb and Adafactor note these for each tensor, and compute them again before they use them.
_RECOMPUTED = frozenset({"RMS", "weight_norm", "adam_norm", "trust_ratio"})
_HIDDEN = "__bnb_optimizer_quant_state__"


class PartitionKey(NamedTuple):
    """The elements under one of an optimizer's tensors. State saved for an equal share needs no cutting."""

    names: tuple[str, ...]
    offsets: tuple[int, ...]
    ranks: int
    rank: int
    per_parameter: bool
    shape: Shape

    @classmethod
    def of(cls, names: Sequence[str], flat: Flat, rank: int, shape: Shape) -> "PartitionKey":
        return cls(tuple(names), tuple(flat.offsets), flat.ranks, rank, flat.per_parameter, shape)


class RankOptimizer(NamedTuple):
    """One rank's optimizer, uninterpreted."""

    shares: list[PartitionKey]
    state_dict: Any
    path: str


@dataclass(frozen=True)
class UnshardedStates(InvalidAfterTransform):
    """A detail: the state of parameters that were stepped whole, where it is not one float for each element."""

    by_name: Mapping[str, Mapping[Any, Any]]  # all of such a parameter's state
    issues: Sequence[Issue]  # that it accounts for


class SortedState(NamedTuple):
    """An optimizer's state for one tensor, by what a change of layout can do with it."""

    element_wise: dict[str, Any]
    scalars: dict[str, Any]
    not_reshardable: list[str]


def list_scalar_keys(states: Iterable[tuple[Mapping[Any, Any], Shape]]) -> set[Any]:
    """For a parameter of one element, only the states of larger ones show which keys are not element-wise."""
    return {
        key
        for state, parameter in states
        for key, value in state.items()
        if isinstance(value, (StoredTensor, View)) and prod(value.shape) == 1 < prod(parameter)
    }


def classify(
    state: Mapping[Any, Any], parameter: Shape, is_partition: bool = False, scalars: Collection[Any] = ()
) -> SortedState:
    """Sorts a tensor's optimizer state, for every reader.

    A partition's states may have padding that the partition lacks. `scalars` are the optimizer's `list_scalar_keys`.
    """
    result = SortedState({}, {}, [])
    for name, value in open_state(state).items():
        is_float = isinstance(value, (StoredTensor, View)) and value.dtype in FLOATS
        fits = is_float and (_is_line(value) if is_partition else value.shape == parameter)
        is_known_scalar = name == STEP or (name in scalars and fits and prod(parameter) == 1)
        if is_known_scalar or (not (fits and value.shape == parameter) and _is_scalar(value, parameter)):
            result.scalars[name] = value
        elif fits and isinstance(name, str) and name != MASTER:
            result.element_wise[name] = value
        else:
            result.not_reshardable.append(str(name))
    return result


def open_state(state: Mapping[Any, Any]) -> dict[Any, Any]:
    """bitsandbytes saves its tensors one level down, to hide them from FSDP, and loads them from either level."""
    return {key: value for key, value in state.items() if key != _HIDDEN} | fields(state.get(_HIDDEN))


def _is_line(tensor: StoredTensor) -> bool:
    return len(tensor.shape) == 1 and is_contiguous(tensor.shape, tensor.strides)


def _is_scalar(value: Any, parameter: Shape) -> bool:
    for found, _ in walk(value):
        if isinstance(found, (StoredTensor, View)) and (prod(found.shape) != 1 or found.shape == parameter):
            return False
        if isinstance(found, Inert) and found.kind.endswith("._reconstruct"):  # a numpy array
            return False
    return True


def report_not_element_wise(path: str, names: Sequence[str]) -> Issue:
    return Issue.not_reshardable(
        path,
        f"the optimizer state {listed(names)} is not one float for each element of a parameter (it is factored, "
        "quantised, sparse or kept for whole matrices)",
    )


def report_differing_parameters(path: str, keys: Sequence[str]) -> Issue:
    return Issue.not_reshardable(
        path, f"each parameter has its own {listed(keys)}, where ZeRO keeps one for a whole group"
    )


def report_differing_ranks(path: str, keys: Sequence[str]) -> Issue:
    return Issue.not_reshardable(path, f"each rank's optimizer has its own {listed([*dict.fromkeys(keys)])}")


def list_differing_keys(one: dict[Any, Any], other: dict[Any, Any], with_step: bool = False) -> Iterator[str]:
    """The keys on which two groups' settings, or two tensors' scalar states, differ."""
    for key in dict.fromkeys([*one, *other]):
        first, second = one.get(key), other.get(key)
        is_compared = key not in _RECOMPUTED and (with_step or key != STEP)
        if is_compared and first != second and fingerprint(first) != fingerprint(second):
            yield str(key)


def merge_scalars(each: Sequence[dict[str, Any]]) -> tuple[dict[str, Any], list[str]]:
    """The scalar states for one flat buffer of these parameters, and the keys on which they do not agree."""
    each = list({id(scalars): scalars for scalars in each if scalars}.values())
    latest = max((number(scalars.get(STEP)) or 0 for scalars in each), default=0)
    current = [scalars for scalars in each if (number(scalars.get(STEP)) or 0) == latest]
    keys = (key for other in current[1:] if other is not current[0] for key in list_differing_keys(current[0], other))
    return (current[0] if current else {}), list(dict.fromkeys(keys))


def without_params(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "params"}


def is_torch_form(base: Any) -> bool:
    return isinstance(base, dict) and "state" in base and "param_groups" in base


def list_foreign_entries(base: Any) -> list[str]:
    """What an optimizer's state dict has beside its groups and each parameter's state."""
    if not is_torch_form(base):
        return [str(key) for key in base]
    listed_ids = {member for group in base["param_groups"] for member in group["params"]}
    loose = [key for key in base["state"] if key not in listed_ids and isinstance(key, str)]
    blank = find_blank_entries(base)
    return [*loose, *(str(key) for key in base if key not in ("state", "param_groups") and key not in blank)]


def find_blank_entries(state_dict: Mapping[Any, Any]) -> dict[Any, Any]:
    """Those that hold nothing to carry over. A zero or a False is a value."""
    return {
        key: value
        for key, value in state_dict.items()
        if value is None or (isinstance(value, (dict, list, tuple, set)) and not value)
    }


def list_element_wise_options(options: Mapping[str, Any], numels: Collection[int]) -> list[str]:
    """A group's entries that have a value for each element of one of its tensors, and so are no settings."""
    sizes = {
        key: {prod(t.shape) for t, _ in walk(value) if isinstance(t, StoredTensor)} for key, value in options.items()
    }
    return [str(key) for key, found in sizes.items() if any(size > 2 and size in numels for size in found)]


def check_shared_counter(steps: Iterable[int | None]) -> list[str]:
    """A note, if the parameters of one flat buffer have taken different numbers of steps."""
    if len(taken := {step for step in steps if step is not None}) < 2:
        return []
    return [f"Parameters that had taken {min(taken)} to {max(taken)} steps now share one counter, the largest."]
