"""Composer's save folder has a file or a DCP for each save, and a link to the last."""

import os
import re
from typing import Any

from unickpt.core.objects import as_count, fields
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
