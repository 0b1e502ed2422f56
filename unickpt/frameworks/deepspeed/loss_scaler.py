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
