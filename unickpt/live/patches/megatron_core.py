"""Replaces Megatron-LM's `load_checkpoint`, which refuses its default format on another TP, PP or EP."""

import os
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from unickpt.frameworks.megatron.dist_checkpoint import COUNTERS, LEGACY, RELEASE, get_folder_name
from unickpt.live.load import load_into_megatron
from unickpt.live.megatron_core.load import OPERATIONS, Other
from unickpt.live.megatron_core.model import get_launch_args
from unickpt.live.patches import patching
from unickpt.live.patches.patching import Function
from unickpt.live.request import Request

MODULE = "megatron.training.checkpointing"
_ONLY_THEIRS = "non_persistent_ckpt_type override_ckpt_iteration freeze_all_layers load_main_params_from_ckpt".split()
_HARMLESS = ("checkpointing_context", "restore_training_state", "record_finetune", "rng_state_key_prefix")


def install(request_for: Callable[[str], Request]) -> None:
    def load_checkpoint(own: Function, model: Any, optimizer: Any, scheduler: Any, *more: Any, **options: Any) -> Any:
        unusual = [
            key for key, value in options.items() if value and key not in _HARMLESS and not key.endswith("_group")
        ]
        is_plain = not (more or unusual) and options.get("restore_training_state", True)
        resumed = _resume(model, optimizer, scheduler, request_for) if is_plain else None
        return resumed or own(model, optimizer, scheduler, *more, **options)

    original = sys.modules[MODULE].load_checkpoint
    for module in map(sys.modules.get, (MODULE, "megatron.training.training")):  # the second imports it by name
        if getattr(module, "load_checkpoint", None) is original:
            patching.patch(module, "load_checkpoint", load_checkpoint)


def _resume(
    model: Any, optimizer: Any, scheduler: Any, request_for: Callable[[str], Request]
) -> tuple[int, Any] | None:
    """The iteration and the count of operations; None leaves it to Megatron."""
    args = get_launch_args()
    if args.ckpt_format not in ("torch_dist", LEGACY) or any(getattr(args, key, None) for key in _ONLY_THEIRS):
        return None
    tag = get_folder_name(str(args.ckpt_step)) if args.ckpt_step else None
    for folder, is_fresh in ((args.load, args.finetune), (args.pretrained_checkpoint, True)):
        if not folder:
            continue
        has_state = not (is_fresh or args.no_load_optim)
        request = replace(request_for(folder), tag=tag, job_optimizer=optimizer, job_scheduler=scheduler)
        request = replace(request, optimizer=has_state, scheduler=has_state, module_only=is_fresh)
        if (loaded := load_into_megatron(model, request)) is Other.NO_CHECKPOINT:
            continue
        if isinstance(loaded, Other) or loaded[0] is None:
            return None
        return _set_counters(args, {} if os.path.basename(loaded[0]) == RELEASE else loaded[1], is_fresh)
    return None


def _set_counters(args: Any, client: dict[Any, Any], is_fresh: bool) -> tuple[int, Any]:
    """Since 0.21 they are in a train state, and before that in the arguments."""
    module, counters = sys.modules[MODULE], {key: client.get(key, 0) for key in COUNTERS}
    module.set_checkpoint_version(3.0)
    if state := getattr(module, "get_train_state", lambda: None)():
        counters |= {"effective_finetune": is_fresh, "iteration": client.get("iteration", 0)}
    else:
        module.update_num_microbatches(consumed_samples=counters[COUNTERS[0]])
    for key, value in counters.items():
        setattr(state or args, key, value)
    return client.get("iteration", 0), client.get(OPERATIONS, 0)
