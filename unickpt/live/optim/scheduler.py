"""Loads the learning rate scheduler of a job that may have more parameter groups than the checkpoint."""

import warnings
from collections import Counter
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from unickpt.live.optim.state import set_options
from unickpt.training.scheduler import (
    NewGroup,
    find_lists_by_group,
    is_position,
    is_scheduler_state,
    make_position_state,
)

# Between them these tell torch's schedulers apart, in every release.
_MARKS = frozenset("gamma step_size milestones T_max T_0 factor start_factor power total_steps step_ratio".split())


def pair_schedulers(schedulers: list[Any], states: list[Any], rates: dict[int, Any]) -> list[Any]:
    """The states in the schedulers' order, where the rates show another. `rates` has the saved one by a group's id."""
    order = []
    for at, scheduler in enumerate(schedulers):
        own = [rates.get(id(group)) for group in _groups_of(scheduler)]
        fitting = [number for number, state in enumerate(states) if state.get("_last_lr") == own]
        order.append(fitting[0] if len(fitting) == 1 else at)
    return [states[number] for number in order] if len(set(order)) == len(states) else states


def _unwrap_scheduler(scheduler: Any) -> Any:
    """accelerate's wrapper steps once for each rank."""
    return scheduler.scheduler if type(scheduler).__module__.startswith("accelerate.") else scheduler


def _groups_of(scheduler: Any) -> list[dict[str, Any]]:
    return list(getattr(getattr(_unwrap_scheduler(scheduler), "optimizer", None), "param_groups", ()))


def apply_last_rates(scheduler: Any) -> None:
    """For groups whose settings are not loaded. Most schedulers get each rate from the one that the group has."""
    for group, rate in zip(_groups_of(scheduler), getattr(_unwrap_scheduler(scheduler), "_last_lr", ()), strict=False):
        set_options(group, {"lr": rate})


def adapt_scheduler_state(scheduler: Any, state: Any, notes: list[str]) -> Any:
    """The saved state in a form that this scheduler loads. Of another kind's it takes the position."""
    own = scheduler.state_dict()
    if not is_scheduler_state(state) or not is_scheduler_state(own):
        return state
    if own.keys() == {"last_epoch"}:  # torchtitan's schedule is a function of the step
        return {"last_epoch": _count_steps(state)}
    if state.keys() == {"last_epoch"} or is_position(state):
        return make_position_state(_position(state), 0) | state
    if any(key in own and key not in state for key in ("last_epoch", "last_batch_iteration", "_schedulers")):
        return extract_position(state, notes)
    if (
        type(_unwrap_scheduler(scheduler)).__module__.startswith("torch.")
        and _MARKS & own.keys() != _MARKS & state.keys()
    ):
        return extract_position(state, notes)
    # DCP saves no empty dict, and turns every key into a string.
    state = ({"lr_lambdas": [None] * len(own["lr_lambdas"])} if "lr_lambdas" in own else {}) | state
    for key, value in own.items():
        if isinstance(value, Counter) and type(state.get(key)) is dict:
            state[key] = Counter({int(step): count for step, count in state[key].items()})
        elif key == "_schedulers" and len(links := getattr(scheduler, key, ())) == len(state[key]):
            state[key] = [
                adapt_scheduler_state(link, saved, notes) for link, saved in zip(links, state[key], strict=True)
            ]
    return state


def _count_steps(state: dict[str, Any]) -> int:
    return int(state["last_batch_iteration"] + 1 if "last_batch_iteration" in state else _position(state))


def extract_position(state: dict[str, Any], notes: list[str]) -> dict[str, Any]:
    steps = _count_steps(state)
    notes.append(
        f"The saved scheduler is not of the job's kind, so the job's own continues from step {steps} and the saved "
        "rate."
    )
    return make_position_state(steps, 0)


def load_scheduler(scheduler: Any, state: Any, has_new_groups: bool) -> None:
    """Loads its state. The groups' settings are restored later, so only a new group keeps the rate it gets here."""
    if is_position(state):
        _catch_up(scheduler, state)
        return
    if has_new_groups or any(_needs_own(*pair) for pair in find_lists_by_group(state, scheduler.state_dict())):
        _catch_up(scheduler, state)
        for saved, own in find_lists_by_group(state, scheduler.state_dict()):
            if len(saved) != len(own):  # nothing says which groups they were for
                saved[:] = own
            saved[:] = [mine if value is NewGroup else value for value, mine in zip(saved, own, strict=True)]
    scheduler.load_state_dict(state)


def _needs_own(saved: list[Any], own: list[Any]) -> bool:
    return len(saved) != len(own) or any(value is NewGroup for value in saved)


def _catch_up(scheduler: Any, state: Any) -> None:
    """Most of torch's schedulers get each rate from the one before, so they have to take every step."""
    scheduler = _unwrap_scheduler(scheduler)
    if isinstance(scheduler, LRScheduler) and not isinstance(scheduler, ReduceLROnPlateau):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of stepping before the optimizer
            for _ in range(_position(state) - _position(scheduler.state_dict())):
                scheduler.step()
    elif type(scheduler).__module__.startswith("deepspeed.") and state.get("last_batch_iteration", -1) >= 0:
        scheduler.step(state["last_batch_iteration"])
    elif is_position(state) and not isinstance(scheduler, ReduceLROnPlateau):
        for _ in range(state["last_epoch"]):
            scheduler.step()


def _position(state: dict[str, Any]) -> int:
    """A chain of schedulers leaves the counting to its links."""
    if "last_epoch" not in state and state.get("_schedulers"):
        return _position(state["_schedulers"][0])
    return int(state.get("last_epoch", 0))
