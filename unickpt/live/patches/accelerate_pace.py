"""Keep a schedule's rates on another number of processes. accelerate steps a scheduler once for each of them.

Some scripts multiply their schedule's length by that number, and others do not. The rates show which.
"""

from collections.abc import Callable
from functools import partial
from math import isclose
from typing import Any

from unickpt.checkpoint.open import read_step
from unickpt.containers import torch_load
from unickpt.core.objects import as_count, fields, number
from unickpt.live.patches.hf_resume import SavedFolder
from unickpt.live.request import Request

_STEPS = sorted({int(1.25**power) for power in range(80)})  # at which two schedules are compared
_PACE, _LENGTH = "_unickpt_pace", "_unickpt_length"  # on accelerate's wrapper, once they are not the job's own
_OF_DEEPSPEED = "DeepSpeedSchedulerWrapper"
Rates = list[list[float] | None]


def list_own_schedulers(accelerator: Any) -> list[Any]:
    """Those that no engine holds."""
    return [each for each in accelerator._schedulers if type(each).__name__ != _OF_DEEPSPEED]


def _get_pace(accelerator: Any, wrapper: Any) -> int | None:
    """How often it steps with each step of the optimizer. None unless that follows the number of processes."""
    is_scaled = getattr(wrapper, "step_with_optimizer", False) and not wrapper.split_batches
    return getattr(wrapper, _PACE, accelerator.num_processes if is_scaled else None)


def _compute_factors(scheduler: Any, position: int) -> list[float] | None:
    try:
        return [float(factor(position)) for factor in scheduler.lr_lambdas]
    except Exception:  # the script's function, far past the end of its run
        return None


def _sample(scheduler: Any, pace: int, steps: list[int] = _STEPS) -> Rates:
    return [_compute_factors(scheduler, step * pace) for step in steps]


def _agree(one: Rates, other: Rates) -> bool:
    pairs = [pair for a, b in zip(one, other, strict=True) if a and b for pair in zip(a, b, strict=False)]
    return bool(pairs) and all(isclose(a, b, rel_tol=1e-9, abs_tol=1e-12) for a, b in pairs)


def _has_functions(scheduler: Any) -> bool:
    """Functions are not saved. Any other scheduler gets its whole schedule back with its state."""
    return hasattr(scheduler, "lr_lambdas") or any(map(_has_functions, getattr(scheduler, "_schedulers", ())))


def describe_pace(accelerator: Any) -> list[dict[str, Any]]:
    """For each scheduler, what a job on another number of processes needs to know."""
    facts: list[dict[str, Any]] = []
    for wrapper in accelerator._schedulers:
        inner = getattr(wrapper, "scheduler", None)
        if type(wrapper).__name__ == _OF_DEEPSPEED:
            length = getattr(inner, "total_num_steps", None)
            own = length and [length, accelerator.num_processes]
            facts.append({"length": getattr(wrapper, _LENGTH, own)})
        else:
            pace = _get_pace(accelerator, wrapper)
            facts.append(
                {"pace": pace, "factors": _sample(inner, pace) if pace and hasattr(inner, "lr_lambdas") else None}
            )
    return facts


def plan_pace(accelerator: Any, saved: SavedFolder, request: Request, notes: list[str]) -> list[Callable[[], None]]:
    """What to do to the schedulers once they are loaded."""
    changes, own = [], list_own_schedulers(accelerator)
    recorded = saved.facts.get("schedules", [])
    for at, wrapper in enumerate(accelerator._schedulers):
        facts = recorded[at] if at < len(recorded) else {}
        if wrapper not in own:
            changes += _plan_length(accelerator, wrapper, facts.get("length"))
            continue
        name = f"scheduler_{own.index(wrapper)}.bin" if own.index(wrapper) else "scheduler.bin"
        if name in saved.files and _get_pace(accelerator, wrapper):
            state = fields(torch_load.load(f"{saved.small_files}/{name}").root)
            old = facts["pace"] if "pace" in facts else _infer_pace(accelerator, saved, state)
            if old and old != accelerator.num_processes:
                changes += _plan_schedule(
                    wrapper, old, accelerator.num_processes, state, facts.get("factors"), request, notes
                )
    return changes


def _infer_pace(accelerator: Any, saved: SavedFolder, state: dict[str, Any]) -> int:
    """Of a save that was made without the plugin. A script may have saved on rank 0 alone."""
    if (processes := saved.count_random_states()) > 1:
        return processes
    steps, position = read_step(saved.path), as_count(state.get("last_epoch"))
    return position // steps if steps and position and position % steps == 0 else processes


def _plan_length(accelerator: Any, wrapper: Any, saved: list[int] | None) -> list[Callable[[], None]]:
    """accelerate divides a DummyScheduler's total_num_steps by the number of processes, and rounds up."""
    length, processes = getattr(wrapper.scheduler, "total_num_steps", None), accelerator.num_processes
    if (
        not saved
        or not length
        or length == saved[0]
        or abs(length * processes - saved[0] * saved[1]) >= max(processes, saved[1])
    ):
        return []

    def keep() -> None:
        wrapper.scheduler.total_num_steps = saved[0]
        setattr(wrapper, _LENGTH, saved)

    return [keep]


def _plan_schedule(
    wrapper: Any, old: int, new: int, state: dict[str, Any], factors: Rates | None, request: Request, notes: list[str]
) -> list[Callable[[], None]]:
    scheduler, position = wrapper.scheduler, as_count(state.get("last_epoch")) or 0
    paces = [old] if not _has_functions(scheduler) else _find_fitting_paces(scheduler, old, new, state, factors)
    ahead = [position // old + step for step in _STEPS]
    if len(paces) == 2 and _agree(_sample(scheduler, old, ahead), _sample(scheduler, new, ahead)):
        paces = [new]
    if paces == [old]:
        notes.append(f"The scheduler keeps stepping {old} times a step, as on the processes that began the run.")
        return [partial(_keep_pace, wrapper, old)]
    if paces == [new]:
        notes.append("The script scales its schedule by the number of processes, so its position is scaled too.")
        return [partial(_move, scheduler, position // old * new)]
    request.permit_change(
        f"accelerate stepped the scheduler {old} times a step, and would now step it {new} times. The saved rates do "
        "not show whether the script scales its schedule by that number.",
        "Resume with the schedule that the run had, or on the old number of processes.",
        notes,
    )
    return []


def _find_fitting_paces(scheduler: Any, old: int, new: int, state: dict[str, Any], factors: Rates | None) -> list[int]:
    """Those with which the job's schedule is the run's. Failing that, those that give the saved rate."""
    steps, rest = divmod(as_count(state.get("last_epoch")) or 0, old)
    if not hasattr(scheduler, "lr_lambdas") or rest:
        return []
    if fitting := [pace for pace in (old, new) if factors and _agree(_sample(scheduler, pace), factors)]:
        return fitting
    pairs = zip(state.get("_last_lr", ()), state.get("base_lrs", ()), strict=False)
    last = [float(number(rate)) / float(number(base)) if number(base) else 0.0 for rate, base in pairs]
    return [pace for pace in (old, new) if _agree(_sample(scheduler, pace, [steps]), [last])]


def _keep_pace(wrapper: Any, pace: int) -> None:
    def step(*args: Any, **kwargs: Any) -> None:
        for _ in range(pace if wrapper.gradient_state.sync_gradients else 1):
            if getattr(wrapper.scheduler, "total_steps", float("inf")) >= getattr(wrapper.scheduler, "_step_count", 0):
                type(wrapper).step(wrapper, *args, **kwargs)

    wrapper.split_batches, wrapper.step = True, step  # with that it steps once
    setattr(wrapper, _PACE, pace)


def _move(scheduler: Any, position: int) -> None:
    scheduler.last_epoch = position
