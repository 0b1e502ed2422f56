"""What unickpt's own exports record beside their state dicts."""

from dataclasses import replace
from typing import Any

from unickpt.containers import torch_load
from unickpt.core.builder import IndexBuilder
from unickpt.core.dtypes import FLOATS
from unickpt.core.objects import fields
from unickpt.core.optimizer_state import STEP
from unickpt.formats.pytorch.names import TRAINING_STATE, get_optimizer_path
from unickpt.formats.pytorch.read.state_dict import StateDict
from unickpt.frameworks.deepspeed.config import get_precision
from unickpt.storage import source
from unickpt.training.steps import without_step


def add_optimizer_file(path: str, saved: StateDict) -> None:
    """Adds the file that --with-optimizer wrote beside these weights."""
    beside = get_optimizer_path(path)
    if not saved.is_export or not source.exists(beside):
        return
    root = torch_load.load(beside).root
    # Without the key it is not an export's, or an early one's, which --force could leave beside other weights.
    if isinstance(own := fields(root).pop(TRAINING_STATE, None), bytes):
        saved.tree = {"model": saved.tree, "optim": root, TRAINING_STATE: torch_load.load_bytes(own, beside)}
        saved.files.append(beside)


def restore(index: IndexBuilder, own: dict[str, Any]) -> None:
    """Adds what an export recorded. The earliest lack the precision, but have the configuration that set it."""
    configured, dtypes = get_precision(fields(index.ranks[0].engine.get("ds_config"))), own.get("dtypes")
    if dtypes is None and index.precision == "float32":
        dtypes = {tensor.name: configured for tensor in index.with_role("trained") if tensor.dtype == "float32"}
        index.precision = configured
    for name, dtype in (dtypes or {}).items():
        if name in index.tensors and dtype in FLOATS:
            index.tensors[name] = replace(index.tensors[name], dtype=dtype)
    index.precision = own["precision"] if own.get("precision") in FLOATS else index.precision
    index.job_names |= {str(name): str(job_name) for name, job_name in own.get("job_names", {}).items()}
    index.module_versions = dict(own.get("module_versions", {}))
    index.absent, index.frozen_excluded = list(map(str, own.get("absent", ()))), bool(own.get("frozen_excluded"))
    for group, step in zip(index.stage_groups[0], own.get("group_steps", ()), strict=False):
        if step is not None:  # apex counts there, and torch's form has the count in each parameter's state
            group.options[STEP] = step
            index.tensors |= {name: without_step(index.tensors[name]) for name in group.names}
