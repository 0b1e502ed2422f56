"""The cases in which DeepSpeed's own load reports success, and has left state out."""

import os
from typing import Any

from unickpt.core.index import Index
from unickpt.errors import UnsupportedEngineError
from unickpt.live.deepspeed.partitions import uses_zenflow
from unickpt.live.request import Request
from unickpt.storage import source

_SWAP_FOLDER = "offloaded_tensors"
_WITHOUT_OPTIMIZER = "load_optimizer_states=False takes the rest, and starts the optimizer afresh."


def require_whole_load(engine: Any, index: Index, request: Request) -> None:
    if cause := _find_skipped_state(engine, index, request):
        raise UnsupportedEngineError(
            f"{index.path}: unickpt cannot load this itself, and DeepSpeed's own load {cause} Nothing was changed."
        )


def _find_skipped_state(engine: Any, index: Index, request: Request) -> str | None:
    wrapper = engine.optimizer
    if getattr(wrapper, "swap_optimizer", False):
        if request.module_only and hasattr(wrapper, "load_module_only_nvme_checkpoint"):
            return None
        return (
            "with NVMe offload restores only the swap files: no step, and neither the masters nor the moments of "
            "groups that are too small to be swapped. Offload to the CPU in a run that has to be resumed."
        )
    if _has_swap_files(os.path.join(index.path, _SWAP_FOLDER)):
        return "without NVMe offload does not read the swap files that hold its masters and moments."
    if request.optimizer and uses_zenflow(wrapper):
        return f"restores nothing of ZenFlow's selective optimizer, which is not saved. {_WITHOUT_OPTIMIZER}"
    is_superoffload = "superoffload" in type(wrapper).__name__.lower()
    if request.optimizer and is_superoffload and "load_state_dict" not in vars(type(wrapper)):
        return f"does not reach SuperOffload's worker process in this release. {_WITHOUT_OPTIMIZER}"
    wants_schedule = request.scheduler and not request.module_only and engine.lr_scheduler is not None
    if wants_schedule and index.training.scheduler is None:
        return "finds no learning rate scheduler in it. load_lr_scheduler_states=False takes the rest."
    slices = [
        each.ds_tensor for each in engine.module.parameters() if hasattr(each, "ds_id") and not each.requires_grad
    ]
    if index.model.frozen_excluded:
        return None
    if any(getattr(each, "final_location", None) == "nvme" for each in slices):
        return "skips frozen parameters that lie on NVMe. Offload the parameters to the CPU."
    if any(hasattr(each, "ds_quant_scale") for each in slices) and not hasattr(
        engine, "_restore_frozen_param_fragment"
    ):
        return "restores quantised frozen parameters without their scales in this release. Upgrade DeepSpeed."
    return None


def _has_swap_files(folder: str) -> bool:
    if not source.is_folder(folder):
        return False
    files, ranks = source.list_folder(folder)
    return bool(files) or any(source.list_folder(os.path.join(folder, rank)).files for rank in ranks)
