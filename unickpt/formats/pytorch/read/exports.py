"""What unickpt's own exports record beside their state dicts."""

import os
from typing import Any

from unickpt.containers import torch_load
from unickpt.core.dtypes import FLOATS
from unickpt.core.index import Index
from unickpt.core.objects import fields
from unickpt.core.optimizer_state import STEP
from unickpt.formats.pytorch.read.state_dict import StateDict
from unickpt.storage import source

TRAINING_STATE = "unickpt"  # the key of what the format has no place for
INNER_NAME = "unickpt"  # of the zip's folder in an exported torch file; it marks one that --force may replace
_SWITCHES = {"fp16": "float16", "bf16": "bfloat16", "bfloat16": "bfloat16"}


def optimizer_path(model_path: str) -> str:
    stem, suffix = os.path.splitext(model_path)
    return f"{stem}_optimizer{suffix}"


def add_optimizer_file(path: str, saved: StateDict) -> None:
    """The one that --with-optimizer wrote beside these weights."""
    beside = optimizer_path(path)
    if not saved.is_export or not source.exists(beside):
        return
    root = torch_load.load(beside).root
    # Without the key it is no export's, or an early one's, which --force could leave beside other weights.
    if isinstance(own := fields(root).pop(TRAINING_STATE, None), bytes):
        saved.tree = {"model": saved.tree, "optim": root, TRAINING_STATE: torch_load.load_bytes(own, beside)}
        saved.files.append(beside)


def restore(index: Index, own: dict[str, Any]) -> None:
    """The earliest exports lack the precision, but have the configuration that set it."""
    enabled = [dtype for key, dtype in _SWITCHES.items() if fields(index.config.get(key)).get("enabled") is True]
    dtypes = own.get("dtypes")
    if dtypes is None and enabled and index.precision == "float32":
        dtypes = {name: enabled[0] for name, t in index.tensors.items() if t.dtype == "float32" and t.role == "trained"}
        index.precision = enabled[0]
    for name, dtype in (dtypes or {}).items():
        if name in index.tensors and dtype in FLOATS:
            index.tensors[name].dtype = dtype
    index.precision = own["precision"] if own.get("precision") in FLOATS else index.precision
    index.job_names |= {str(name): str(job_name) for name, job_name in own.get("job_names", {}).items()}
    index.module_versions = dict(own.get("module_versions", {}))
    index.absent, index.frozen_excluded = list(map(str, own.get("absent", ()))), bool(own.get("frozen_excluded"))
    for group, step in zip(index.stage_groups[0], own.get("group_steps", ()), strict=False):
        if step is not None:  # apex counts there, and torch's form has the count in each parameter's state
            group.options[STEP] = step
            for name in group.names:
                index.tensors[name].scalars.pop(STEP, None)
