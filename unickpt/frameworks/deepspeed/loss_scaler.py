"""The fp16 loss scaler, as ZeRO pickles it."""

from typing import Any

from unickpt.core.index import Index
from unickpt.core.objects import Global, Inert, fields, number
from unickpt.errors import UsageError

PROGRESS = ("cur_iter", "last_overflow_iter", "cur_hysteresis")
FIELDS = (
    "cur_scale",
    *PROGRESS,
    "scale_factor",
    "scale_window",
    "min_scale",
    "delayed_shift",
    "consecutive_hysteresis",
)
_GRAD_SCALER = ("scale", "growth_factor", "growth_interval", "_growth_tracker")
_LARGEST = {"initial_scale_power": 127, "loss_scale": 2.0**127, "min_loss_scale": 2.0**127}
_LARGEST |= {"loss_scale_window": 2.0**63, "hysteresis": 2.0**63}


def _scaler(state: dict[str, Any]) -> Inert:
    kind = "DynamicLossScaler" if state["dynamic"] else "LossScaler"
    return Inert(Global("deepspeed.runtime.fp16.loss_scaler", kind), new=True, state=state)


def read_scaler(saved: dict[str, Any]) -> dict[str, Any]:
    """The fields of an fp16 wrapper without ZeRO, in the form that ZeRO gives them."""
    state: dict[str, Any] = {key: saved[key] for key in ("clip_grad", "dynamic_loss_scale") if key in saved}
    if "cur_scale" in saved:
        values = {key: saved[key] for key in FIELDS if key in saved}
        state["loss_scaler"] = _scaler(values | {"dynamic": bool(saved.get("dynamic_loss_scale"))})
    return state


def make_dynamic_scaler(
    scale: float,
    steps: int,
    since_rescaling: int,
    window: int,
    hysteresis: tuple[int, int],
    least: float,
    factor: float = 2.0,
) -> dict[str, Any]:
    """Another trainer's scaler in ZeRO's form, which is the index's. `hysteresis` is what is left, and its start."""
    entries = read_scaler(
        {
            "cur_scale": scale,
            "cur_iter": steps,
            "last_overflow_iter": steps - since_rescaling - 1,
            "cur_hysteresis": hysteresis[0],
            "scale_factor": factor,
            "scale_window": window,
            "min_scale": least,
            "delayed_shift": hysteresis[1],
            "consecutive_hysteresis": False,
            "dynamic_loss_scale": True,
        }
    )
    entries["loss_scaler"].state |= {"raise_error_at_min_scale": False, "dtype": Global("torch", "float16")}
    return entries


def from_grad_scaler(client: dict[Any, Any], steps: int) -> dict[str, Any]:
    """The one state of torch's GradScaler in a job's saved entries. Nothing if there are none, or several."""
    values = [*client.values(), *(inner for value in client.values() for inner in fields(value).values())]
    found = [
        fields(value) for value in values if all(type(fields(value).get(key)) in (int, float) for key in _GRAD_SCALER)
    ]
    if len(found) != 1:
        return {}
    scale, factor, window, count = (found[0][key] for key in _GRAD_SCALER)
    return make_dynamic_scaler(scale, steps, count, window, (1, 1), min(scale, 1.0), factor) if window >= 1 else {}


def to_grad_scaler(index: Index) -> dict[str, Any] | None:
    """The loss scale as torch's GradScaler has it. None if the run did not scale its loss."""
    saved = index.training.loss_scaler
    if (scale := index.progress.loss_scale) is None or (scale == 1 and not saved.get("dynamic")):
        return None
    factor = float(saved.get("scale_factor", 2.0))
    return {
        "scale": float(scale or 1),
        "growth_factor": factor,
        "backoff_factor": 1 / factor,
        "growth_interval": saved.get("scale_window", 2000),
        "_growth_tracker": index.training.steps_since_rescaling,
    }


def _check_options(options: dict[str, Any]) -> None:
    for key, largest in _LARGEST.items():
        if type(value := options.get(key, 0)) not in (int, float) or not 0 <= value <= largest:
            raise UsageError(
                f"The configuration's fp16.{key} must be a number from 0 to {largest:g}, not {str(value)[:40]!r}. Give "
                "one with --ds-config."
            )


def plan_scaler(index: Index, precision: str, config: Any) -> dict[str, Any]:
    """A shard's entries. The loader replaces the job's scaler by this one, so it has to suit the job's precision."""
    saved = index.training.optimizer_state
    was_scaled = index.origin.precision == "float16" or number(index.training.loss_scaler.get("cur_scale", 1)) != 1
    if "loss_scaler" in saved and (precision == "float16") == was_scaled:
        kept = {key: value for key, value in saved.items() if key != "clip_grad"}
        return {"dynamic_loss_scale": False, "overflow": False} | kept
    options = fields(fields(config).get("fp16")) if precision == "float16" else {"loss_scale": 1.0}
    _check_options(options)
    state: dict[str, Any] = {"cur_scale": options.get("loss_scale"), "dynamic": not options.get("loss_scale")}
    if state["dynamic"]:
        hysteresis = options.get("hysteresis", 2)
        state |= {
            "cur_scale": 2 ** options.get("initial_scale_power", 16),
            "cur_iter": 0,
            "last_overflow_iter": -1,
            "scale_factor": 2.0,
            "scale_window": options.get("loss_scale_window", 1000),
            "min_scale": options.get("min_loss_scale", 1),
            "delayed_shift": hysteresis,
            "cur_hysteresis": hysteresis,
            "consecutive_hysteresis": options.get("consecutive_hysteresis", False),
            "raise_error_at_min_scale": True,
            "dtype": Global("torch", "float16"),
        }
    return {"loss_scaler": _scaler(state), "dynamic_loss_scale": state["dynamic"], "overflow": False}
