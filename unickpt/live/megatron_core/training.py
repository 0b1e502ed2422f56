"""The step, the groups' settings, the schedule and the loss scale of a Megatron-Core job."""

import sys
from copy import copy, deepcopy
from types import SimpleNamespace
from typing import Any

from unickpt.core.index import Index
from unickpt.core.objects import fields, number
from unickpt.errors import ModelMismatchError, UnsupportedCheckpointError, listed
from unickpt.live.megatron_core.optimizer import MOMENTS, Optimizer
from unickpt.live.request import Request

_WITHOUT_OPTIMIZER = "Nothing was loaded. To reset the optimizer, use load_optimizer_states=False (--no-load-optim)."


def find_global_batch_size() -> int | None:
    module = sys.modules.get("megatron.core.num_microbatches_calculator")
    calculator = getattr(module, "_GLOBAL_NUM_MICROBATCHES_CALCULATOR", None)
    return calculator.get_current_global_batch_size() if calculator else None


def find_step(index: Index, keys: list[str]) -> int:
    """The optimizer's. Raises unless the checkpoint has Adam's state for the job's trained `keys`."""
    lacking = [key for key in keys if key not in index.tensors or len(index.tensors[key].states) == 1]
    if lacking:
        raise ModelMismatchError(f"{index.path}: has no optimizer state for {listed(lacking, 3)}. {_WITHOUT_OPTIMIZER}")
    if set(index.state_names) != set(MOMENTS):
        cause = f"its optimizer has the states {listed(index.state_names)}, and the job's is Adam"
    elif len(steps := sorted(set(index.steps.values()))) > 1:
        cause = f"Megatron counts one step for all parameters, and these have {listed(steps)}"
    else:
        return steps[0] if steps else index.progress.step - (index.progress.skipped or 0)
    raise UnsupportedCheckpointError(f"{index.path}: {cause}. {_WITHOUT_OPTIMIZER}")


def plan_options(
    index: Index, members: list[list[str]], optimizer: Optimizer, request: Request, notes: list[str]
) -> list[dict[str, Any]]:
    """For each of the optimizer's groups, given by its keys, the saved settings that no scheduler sets."""
    saved = {name: group.options for group in index.training.groups for name in group.names}
    names = ("betas", "eps") if request.job_scheduler is not None else ("betas", "eps", "lr", "weight_decay")
    planned = []
    for keys, group in zip(members, optimizer.groups, strict=True):
        own = {key: saved[key] for key in keys if key in saved}
        values = {name: {_to_plain(each[name]) for each in own.values() if name in each} for name in names}
        if mixed := [name for name, found in values.items() if len(found) > 1]:
            change = f"The job has {listed(list(own), 3)} in one group, and the run gave them another {listed(mixed)}."
            request.permit_change(change, "Give the job the run's groups.", notes)
        decays = {bool(_to_plain(each["weight_decay"])) for each in own.values() if "weight_decay" in each}
        if "weight_decay" not in names and True in decays and group.get("wd_mult") == 0:
            change = f"The run decays some of {listed(list(own), 3)}, which Megatron does not."
            request.permit_change(change, "Megatron decays no bias and no norm.", notes)
        planned.append({name: found.pop() for name, found in values.items() if len(found) == 1})
    return planned


def _to_plain(value: Any) -> Any:
    return tuple(map(number, value)) if isinstance(value, (list, tuple)) else number(value)


def plan_schedule(index: Index, scheduler: Any) -> dict[str, Any]:
    """The state to load: Megatron's own if it saved one, or else the job's at the run's count of samples."""
    if not hasattr(scheduler, "num_steps"):
        raise ModelMismatchError("A Megatron-Core job takes its OptimizerParamScheduler as lr_scheduler, or none.")
    saved = fields(index.training.client_state.get("opt_param_scheduler") or index.training.scheduler)
    if "start_wd" not in saved or saved.get("lr_decay_tokens") or saved.get("lr_warmup_tokens"):
        return dict(scheduler.state_dict()) | {"num_steps": index.progress.samples or 0}
    trial = copy(scheduler)
    trial.optimizer = SimpleNamespace(param_groups=[])
    try:
        trial.load_state_dict(deepcopy(saved))
    except AssertionError as error:
        raise ModelMismatchError(
            f"{index.path}: has another schedule than the job ({error}). Nothing was loaded. Choose one, with "
            "--override-opt-param-scheduler or --use-checkpoint-opt-param-scheduler."
        ) from None
    return saved


def set_schedule(scheduler: Any, state: dict[str, Any]) -> None:
    for group in () if scheduler.override_opt_param_scheduler else scheduler.optimizer.param_groups:
        if group.get("default_config", True) and not group.get("is_decoupled_lr"):  # it goes by the group's own
            group |= {key: state[key] for key in ("max_lr", "min_lr") if key in state}
    scheduler.num_steps = 0  # it adds the saved count to its own
    scheduler.load_state_dict(state)


def set_loss_scale(index: Index, scaler: Any) -> None:
    if (scale := index.progress.loss_scale) is not None and (state := scaler and scaler.state_dict()):
        state["scale"] = state["scale"].new_full(state["scale"].shape, scale)
        state["growth_tracker"] = index.training.steps_since_rescaling
        state["hysteresis_tracker"] = index.training.loss_scaler.get("cur_hysteresis", state["hysteresis_tracker"])
        scaler.load_state_dict(state)
