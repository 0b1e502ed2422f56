"""Finds out what state the live optimizer keeps, on a stand-in parameter."""

import copy
import re
from collections import OrderedDict, defaultdict
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from unickpt.core.optimizer_state import STEP

_STEP_IN_GROUP = ("apex.", "transformer_engine.")
_FUSED_PACKAGES = ("deepspeed.ops.", *_STEP_IN_GROUP)
_FUSED_STATES = {
    "(?i:Adam|Lamb)": ("exp_avg", "exp_avg_sq"),
    "Lion": ("exp_avg",),
    "CPUAdagrad": ("exp_avg_sq",),
    "FusedAdagrad": ("sum",),
}
_CONTENTS = ("state", "param_groups", "step")  # a scheduler wraps `step` in the instance


class Expected(NamedTuple):
    """The state that an optimizer keeps for one tensor."""

    element_wise: list[str]
    scalars: dict[str, Any]  # an example of each
    is_made_on_demand: bool = False  # else it may be made only along with the optimizer

    @property
    def keys(self) -> set[str]:
        return {*self.element_wise, *self.scalars}


def counts_in_group(optimizer: Any) -> bool:
    packages = (kind.__module__ for kind in type(optimizer).__mro__ if kind.__module__.startswith(_FUSED_PACKAGES))
    return next(packages, "").startswith(_STEP_IN_GROUP)


def keeps_own_masters(optimizer: Any) -> bool:
    """Whether it is one of the fused optimizers, which hold fp32 state and perhaps masters for 16-bit parameters."""
    is_16_bit = any(each.element_size() == 2 for group in optimizer.param_groups for each in group["params"])
    return is_16_bit and counts_in_group(optimizer)


def is_bitsandbytes(optimizer: Any) -> bool:
    return any(kind.__module__.startswith("bitsandbytes.") for kind in type(optimizer).__mro__)


def probe_kept_keys(optimizer: Any, options: dict[str, Any], like: Any) -> list[str]:
    """The keys of its state for a tensor with as many dimensions as `like`, as far as a trial step shows them."""
    return ["state1"] if is_bitsandbytes(optimizer) else _try_step(optimizer, options, like, [], {}) or []


def probe_state(optimizer: Any, options: dict[str, Any], like: Any) -> Expected | None:
    """The state of a tensor with as many dimensions as `like`.

    None unless the optimizer is one of those that we know.
    """
    kind = type(optimizer)
    if kind.__module__.startswith(_FUSED_PACKAGES):
        names = next((names for words, names in _FUSED_STATES.items() if re.search(words, kind.__name__)), None)
        return Expected(list(names), {} if counts_in_group(optimizer) else {STEP: 0}) if names else None
    if not kind.__module__.startswith("torch.optim."):
        return None
    parameter = _stand_in(like, max(like.dim(), 1))
    try:
        probe = kind([options | {"params": [parameter]}])
        is_made_on_demand = not probe.state
        probe.step()
    except (TypeError, ValueError, RuntimeError):  # it needs more arguments, or other shapes
        return None
    state = probe.state[parameter]
    element_wise = [name for name, value in state.items() if getattr(value, "shape", None) == parameter.shape]
    scalars = {name: value for name, value in state.items() if name not in element_wise}
    return Expected(element_wise, scalars, is_made_on_demand)


def _stand_in(like: Any, dimensions: int) -> Any:
    parameter = torch.nn.Parameter(torch.ones([*range(2, 2 + dimensions)], device=like.device, dtype=like.dtype))
    parameter.grad = torch.ones_like(parameter)
    return parameter


def probe_lacking_state(
    optimizer: Any, options: dict[str, Any], like: Any, names: list[str], scalars: Any
) -> list[str]:
    """What an optimizer that we do not know keeps, if it fails to step from this state and not from none."""
    if is_bitsandbytes(optimizer):
        return [] if "state1" in names else ["state1"]
    own = _try_step(optimizer, options, like, [], {})
    return own if own and _try_step(optimizer, options, like, names, scalars) is None else []


def _try_step(optimizer: Any, options: dict[str, Any], like: Any, names: list[str], scalars: Any) -> list[str] | None:
    """The keys of a copy's state after a step. None if that fails, or could reach anything that the job uses."""
    attributes: dict[str, Any] = {
        key: OrderedDict() if key.endswith("_hooks") else value
        for key, value in vars(optimizer).items()
        if key not in _CONTENTS
    }
    options = {key: value for key, value in options.items() if key != "params"}
    if not is_plain(attributes):
        return None
    parameter = _stand_in(like, like.dim())
    try:
        probe = object.__new__(type(optimizer))
        vars(probe).update(copy.deepcopy(attributes), param_groups=[copy.deepcopy(options) | {"params": [parameter]}])
        probe.state = defaultdict(dict)
        if names:
            moments = {name: torch.ones_like(parameter) for name in names}
            probe.state[parameter] = move_state(copy.deepcopy(scalars), parameter, options) | moments
        with torch.random.fork_rng([like.device] if like.is_cuda else []), _WithoutCollectives():
            probe.step()
    except Exception:
        return None
    return list(probe.state[parameter])


def move_state(state: dict[str, Any], like: Any, group: dict[str, Any]) -> dict[str, Any]:
    """The state with its tensors where torch's own load puts them: beside the parameter, except for most steps."""
    moved = {
        key: each.to(like.device) if torch.is_tensor(each) and key != STEP else each for key, each in state.items()
    }
    if torch.is_tensor(state.get(STEP)) and (group.get("fused") or group.get("capturable")):
        moved[STEP] = state[STEP].to(like.device, torch.float32)
    return moved


def is_plain(value: Any) -> bool:
    if isinstance(value, (dict, list, tuple)):
        return all(map(is_plain, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, (int, float, str, torch.dtype))


class _WithoutCollectives(TorchDispatchMode):  # type: ignore[misc]
    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in operation.namespace:
            raise RuntimeError("the other ranks would not take part")
        return operation(*args, **kwargs or {})


def has_own_loader(optimizer: Any) -> bool:
    """Whether state that is put in place may miss it, as with a wrapper around another optimizer."""
    return not type(optimizer).load_state_dict.__module__.startswith(("torch.", *_FUSED_PACKAGES))
