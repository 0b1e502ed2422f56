"""Hand the load to DeepSpeed where unickpt cannot do it, the layout is the saved one, and DeepSpeed skips no state."""

import os
from dataclasses import replace
from functools import partial
from typing import Any

from unickpt.checkpoint.resume_point import choose
from unickpt.checkpoint.verify import verify_all
from unickpt.containers import torch_load
from unickpt.core.index import Index
from unickpt.distributed.communicator import Communicator
from unickpt.errors import DamagedCheckpointError, UnickptError, UnsupportedEngineError, raise_all
from unickpt.formats.deepspeed.read.model_file import ModelFile
from unickpt.formats.options import ReadOptions
from unickpt.frameworks.deepspeed.names import FileNames
from unickpt.live.adapters.deepspeed.module import Place
from unickpt.live.adapters.deepspeed.partitions import uses_zenflow
from unickpt.live.objects import ObjectBuilder, untrusted_error
from unickpt.live.patches.deepspeed import get_own_load
from unickpt.live.request import Loaded, Request
from unickpt.sharding.rules import load_rules
from unickpt.storage import source
from unickpt.storage.stores import get_access, get_own_store
from unickpt.transfer.pool import Pool
from unickpt.transfer.reader import ViewReader

_SWAP_FOLDER = "offloaded_tensors"
_WITHOUT_OPTIMIZER = "load_optimizer_states=False takes the rest, and resets the optimizer."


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
        return "skips frozen parameters that are on NVMe. Offload the parameters to the CPU."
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


def load_by_deepspeed(job: Any, request: Request, comm: Communicator, refusal: UnickptError) -> Loaded:
    """Checks the files and lets DeepSpeed load them. Raises `refusal` unless that is right."""
    place, rules = comm.on_all_ranks(lambda: (Place(job), load_rules(request.rules)))
    options = ReadOptions(rules, weights_only=True, live_config=place.config)
    if (index := comm.on_rank0(lambda: choose(request.load_dir, request.tag, options))) is None:
        return None, None
    own_path = comm.on_all_ranks(lambda: _fits(index, job, place, request) and _on_own_disk(index))
    if not all(comm.gather(own_path)):
        raise refusal
    comm.on_all_ranks(lambda: require_whole_load(job, index, request))
    raise_all([error for error in index.errors if isinstance(error, DamagedCheckpointError)])
    if request.verify and not (
        found := verify_all(index.path, None, request.rules, request.strict, partial(Pool, comm=comm))
    ):
        raise DamagedCheckpointError(*found.problems)
    places = comm.gather(comm.on_all_ranks(lambda: _find_untrusted(index, request, comm)))
    if untrusted := {name: where for part in places for name, where in part.items()}:
        raise untrusted_error(index.path, untrusted)
    folder, tag = os.path.split(str(own_path))
    loaded: Loaded = get_own_load()(
        job,
        folder,
        tag,
        load_module_strict=request.match_strictly,
        load_optimizer_states=request.optimizer,
        load_lr_scheduler_states=request.scheduler,
        load_module_only=request.module_only,
        custom_load_fn=request.custom_load_fn,
    )
    if not request.optimizer and not place.layout.zero_stage and hasattr(job.optimizer, "refresh_fp32_params"):
        job.optimizer.refresh_fp32_params()  # DeepSpeed leaves the masters as they were, and a step would restore them
    return loaded


def _on_own_disk(index: Index) -> str | None:
    """The tag folder, if this rank has all of its files. DeepSpeed reads neither buckets nor other nodes."""
    gathering = get_access().gathering
    own = [gathering.own_copy(path) if gathering else path for path in index.origin.files]
    return os.path.dirname(str(own[0])) if all(own) and not get_own_store(str(own[0])).is_remote else None


def _fits(index: Index, engine: Any, place: Place, request: Request) -> bool:
    """DeepSpeed matches ZeRO's state by position, and checks no name."""
    saved, live = index.layout, place.layout
    if index.origin.format != "deepspeed" or request.rename or engine.load_universal_checkpoint():
        return False
    if request.grow or request.job_scheduler not in (None, engine.lr_scheduler):
        return False
    # Without ZeRO any DP will do. With it the flat buffers tell EP, which an unread optimizer cannot.
    if (replace(saved, ep=live.ep) if saved.zero_stage else replace(saved, dp=live.dp)) != live:
        return False
    flats = ModelFile.open(find_model_file(index, place.rank.stage * live.tp + place.rank.tp)).flats
    return place.flat_shapes() == (None if flats is None else [list(flat.items()) for flat in flats])


def _find_untrusted(index: Index, request: Request, comm: Communicator) -> dict[str, str]:
    """DeepSpeed unpickles the files with no allow-list."""
    with ViewReader() as reader:
        builder = ObjectBuilder(index.path, request.trust, reader)
        for path in index.origin.files[comm.rank :: comm.size]:
            builder.vet(torch_load.load(path).root, "state")
    return builder.untrusted


def find_model_file(index: Index, mp: int) -> str:
    """The path of a rank's model file, which DeepSpeed's load returns."""
    names = (FileNames(has_rank_models=is_stage3).model_name(mp, 0) for is_stage3 in (False, True))
    return next((path for name in names if (path := os.path.join(index.path, name)) in index.origin.files), index.path)
