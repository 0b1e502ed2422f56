"""What matters on a GPU. Each check raises if it fails, and returns a few words for the report."""

import importlib.util
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch

from tests.gpu import jobs
from tests.gpu.jobs import TorchJob, ZeroJob
from tools.processes import RankError


class Skipped(Exception):
    pass


def _require(package):
    if not importlib.util.find_spec(package):
        raise Skipped(f"{package} is not installed")


def _build_fused_adam(_):
    from deepspeed.ops.adam import FusedAdam

    FusedAdam([torch.nn.Parameter(torch.zeros(1))])


def fused_adam(machine, _):
    """The ZeRO jobs take torch's AdamW if it cannot be built, so that a machine without nvcc still runs them."""
    _require("deepspeed")
    if not machine.gpus:
        raise Skipped("it needs a GPU")
    try:
        machine.launch(1, _build_fused_adam, most_seconds=150)
    except RankError as error:
        machine.has_fused_adam = False
        if not str(error).startswith("rank 0: "):  # it has hung or crashed
            raise
        raise Skipped(f"it cannot be built, so ZeRO runs with AdamW: {str(error).splitlines()[-1]}") from None
    return "built"


def resume(machine, folder, make_job, run=jobs.run, tolerance=1e-4, shrinks=False):
    """Against the run that was not interrupted."""
    before, after = sorted((max(machine.ranks // 2, 1), machine.ranks), reverse=shrinks)
    expected = machine.launch(before, run, make_job, folder, False)[0]
    path = f"{before} -> {after} ranks"
    if before == after and getattr(make_job, "func", None) is ZeroJob:  # one GPU, so another world size comes offline
        import unickpt

        unickpt.reshape(folder, f"{folder}-3/global_step{jobs.SAVED_AT}", dp=3)
        folder, path = f"{folder}-3", "1 -> 3 (reshape) -> 1 ranks"
    found = machine.launch(after, run, make_job, folder, True)[0]
    np.testing.assert_allclose(found, expected, rtol=tolerance)
    return f"{path}, losses within {np.abs(np.subtract(found, expected)).max():.0e}"


def zero(machine, folder, tolerance=1e-4, shrinks=False, **options):
    _require("deepspeed")
    job = partial(ZeroJob, has_fused_adam=machine.has_fused_adam, **options)
    return resume(machine, folder, job, tolerance=tolerance, shrinks=shrinks)


def in_torch(machine, folder, **options):
    if options.get("capturable") and not machine.gpus:
        raise Skipped("it needs a GPU")
    return resume(machine, folder, partial(TorchJob, **options))


def trainer(machine, folder):
    _require("transformers"), _require("accelerate")
    return resume(machine, folder, None, jobs.run_trainer, tolerance=1e-3)


def _time(machine, action):
    torch.distributed.barrier()
    start = time.perf_counter()
    action()
    if machine.gpus:
        torch.cuda.synchronize()
    torch.distributed.barrier()
    return time.perf_counter() - start


def _time_loads(machine, make_job, folder):
    """Each goes into a job that has not stepped, and ours includes its import."""
    (job := make_job(machine, 1)).step(0)
    job.save(folder)
    seconds = [
        _time(machine, partial(getattr(make_job(machine, 2), how), folder)) for how in ("load_by_itself", "load")
    ]
    return seconds, sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def first_load(machine, folder, kind):
    sizes = {"width": 2048, "depth": 30} if machine.gpus else {"width": 16}  # 126M parameters
    if kind is ZeroJob:
        _require("deepspeed")
    own = {"stage": 1, "has_fused_adam": machine.has_fused_adam} if kind is ZeroJob else {"is_sharded": True}
    (theirs, ours), size = machine.launch(machine.ranks, _time_loads, partial(kind, **sizes, **own), folder)[0]
    return f"{size / 1e9:.2f} GB in {ours:.2f} s, {ours / theirs:.2f} times the framework's own"


CHECKS = {
    "FSDP2, fused AdamW": partial(in_torch, is_sharded=True, fused=True),
    "DDP, foreach AdamW": partial(in_torch, is_sharded=False, foreach=True),
    "DDP, capturable AdamW": partial(in_torch, is_sharded=False, capturable=True),
    "the Trainer": trainer,
    "FusedAdam": fused_adam,
    "ZeRO-1": partial(zero, stage=1),
    "ZeRO-2, bf16": partial(zero, stage=2, dtype=torch.bfloat16, tolerance=5e-3),
    "ZeRO-3": partial(zero, stage=3, shrinks=True),
    "first load, FSDP2": partial(first_load, kind=TorchJob),
    "first load, ZeRO-1": partial(first_load, kind=ZeroJob),
}
