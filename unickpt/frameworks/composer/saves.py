"""Composer's save folder has a file or a DCP for each save, and a link to the last."""

import os
import re
from typing import Any

from unickpt.core.objects import StoredTensor, as_count, fields
from unickpt.errors import UnsupportedCheckpointError
from unickpt.storage import source

LINK = "latest-rank0.pt"
SAVE_FILE = re.compile(r"ep[0-9]+-ba[0-9]+-rank0\.pt")


def follow_link(folder: str) -> str | None:
    """The save beside it that the link names. In a bucket the link is a file with the path in it."""
    path = os.path.join(folder, LINK)
    if source.exists(text := f"{path}.symlink"):
        target = source.read_text(text).strip().removesuffix("/")
    elif source.exists(path):
        target = source.absolute(path, follow_links=True)
    else:
        return None
    return beside if source.exists(beside := os.path.join(folder, os.path.basename(target))) else None


def read_counters(client: dict[Any, Any]) -> dict[str, Any]:
    """Those of the run, under an engine's keys. Empty unless Composer saved the client state."""
    state = fields(client.get("state"))
    time = fields(fields(state.get("timestamp")).get("Timestamp"))
    schedulers = list(fields(state.get("schedulers")).values()) if time else []
    found: dict[str, Any] = {
        "global_steps": as_count(time.get("batch")),
        "global_samples": as_count(time.get("sample")),
    }
    found |= {"lr_scheduler": schedulers[0] if len(schedulers) == 1 else schedulers} if schedulers else {}
    return {key: value for key, value in found.items() if value is not None}


def with_trained_model_first(saved: dict[Any, Any], path: str) -> dict[Any, Any]:
    """The EMA algorithm saves its average in the model's place, and the trained weights in its own."""
    state = fields(saved.get("state"))
    listed: Any = state.get("algorithms") if read_counters(saved) else None
    algorithms = list(listed.items() if isinstance(listed, dict) else listed or ())
    at = next((at for at, (_, own) in enumerate(algorithms) if "ema_weights_active" in fields(own)), None)
    if at is None or not (name_and_state := algorithms[at])[1]["ema_weights_active"]:
        return saved
    (name, own), average = name_and_state, fields(state.get("model"))
    parts = fields(own.get("ema_model"))
    held = {key: value for part in parts.values() for key, value in fields(part).items() if key in average}
    if not held or not all(isinstance(average[key], StoredTensor) for key in held):
        raise UnsupportedCheckpointError(
            f"{path}: has the average of Composer's EMA in its model's place, and the trained weights in a form that "
            "unickpt does not read. Resume it in Composer, and save it with state_dict_type='full'."
        )
    by_place: dict[Any, Any] = {
        average[key].span: value for key, value in held.items()
    }  # a tied weight is there under one name
    model = {key: by_place.get(getattr(value, "span", None), value) for key, value in average.items()}
    swapped = {kind: {key: average.get(key, value) for key, value in part.items()} for kind, part in parts.items()}
    algorithms[at] = name, own | {"ema_model": swapped, "ema_weights_active": False}
    return saved | {"state": state | {"model": model, "algorithms": type(listed)(algorithms)}, "ema": average}
