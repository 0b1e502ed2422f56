"""Has Megatron-Core save a GPT in its default format: `python -m tools.benchmark.core_source RANKS FLAGS...`."""

import logging
import sys
from importlib import import_module
from pathlib import Path

from tests.megatron_core import on_cpu, server
from tools.ranks import launch


def save() -> None:
    """It takes no step. The moments are the masters themselves, so that 1.3B parameters fit in memory."""
    from megatron.training.checkpointing import save_checkpoint

    if "--multi-latent-attention" in sys.argv:
        import_module("tests.megatron_core.stand_ins").install()
    _, model, optimizer, scheduler, progress = server.set_up(sys.argv[2:])
    for part in optimizer.chained_optimizers:
        for group in part.optimizer.param_groups:
            group["step"] = progress.iteration = 1
            part.optimizer.state |= {p: {"exp_avg": p.detach(), "exp_avg_sq": p.detach()} for p in group["params"]}
    save_checkpoint(1, model, optimizer, scheduler, 0)


if __name__ == "__main__":
    sys.path.append(str(Path(sys.prefix) / "megatron-core"))
    logging.disable(logging.WARNING)
    on_cpu.import_megatron()
    launch(int(sys.argv[1]), save, join=False, timeout=1800)
