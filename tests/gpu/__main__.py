"""Runs the checks on this machine's GPUs, and prints a report. It needs neither pytest nor a network."""

import importlib.metadata
import os
import platform
import sys
import tempfile
import time
from collections import Counter

SECONDS = 450
_PACKAGES = ("deepspeed", "transformers", "accelerate")


def describe(machine):
    import torch

    import unickpt

    found = {name: each.version for name in _PACKAGES for each in importlib.metadata.distributions(name=name)}
    versions = {"unickpt": unickpt.__version__, "Python": platform.python_version(), "torch": torch.__version__} | found
    yield ", ".join(f"{name} {version}" for name, version in versions.items())
    if machine.gpus:
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        yield f"{machine.gpus} x {torch.cuda.get_device_name(0)}, CUDA {torch.version.cuda}, NCCL {nccl}"


def report(machine, checks):
    """Returns whether none has failed."""
    from tests.gpu.checks import Skipped

    print(*describe(machine), "", sep="\n", flush=True)
    failures, counts = [], Counter()
    for name, check in checks.items():
        start = time.time()
        try:
            if start > machine.deadline:
                raise TimeoutError("the time ran out before its turn")
            with tempfile.TemporaryDirectory() as folder:
                outcome, text = "ok", check(machine, f"{folder}/run")
        except Skipped as cause:
            outcome, text = "skipped", str(cause)
        except Exception as error:
            outcome, text = "FAILED", "see below"
            failures += ["", f"{name}: {type(error).__name__}", *str(error).strip().splitlines()[-12:]]
        counts[outcome] += 1
        print(f"{name:24}{outcome:9}{time.time() - start:4.0f} s  {text[:160]}", flush=True)
    print(*failures, "", ", ".join(f"{count} {outcome}" for outcome, count in counts.items()), sep="\n")
    return not failures


def main():
    start = time.time()
    try:
        from tests.gpu.checks import CHECKS
        from tests.gpu.machine import Machine

        machine = Machine(deadline=start + SECONDS)
        if machine.gpus:
            import unickpt.live.load  # noqa: F401
    except ModuleNotFoundError as error:
        sys.exit(f"{sys.executable} lacks {error.name}. Install torch, and run `pip install .` here.")
    if not machine.gpus:
        sys.exit(f"The torch of {sys.executable} finds no GPU, so nothing was tested.")
    # A build that is cut short leaves a lock, on which the user's own jobs would wait for ever.
    with tempfile.TemporaryDirectory() as os.environ["TORCH_EXTENSIONS_DIR"]:
        sys.exit(not report(machine, CHECKS))


if __name__ == "__main__":
    main()
