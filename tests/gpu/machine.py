"""The device and the back end, as this machine has them."""

import os
import time
from dataclasses import dataclass, field
from functools import partial

import torch

from tools.processes import run_on_ranks


@dataclass
class Machine:
    gpus: int = field(default_factory=torch.cuda.device_count)
    start: str | None = None  # by default, a rank with a GPU is a new process, since CUDA does not survive a fork
    deadline: float = float("inf")
    has_fused_adam: bool = True

    @property
    def ranks(self):
        """Of a resumed job. NCCL needs a GPU for each."""
        return min(self.gpus, 4) or 2

    @property
    def device(self):
        return torch.device("cuda", int(os.environ["LOCAL_RANK"])) if self.gpus else torch.device("cpu")

    @property
    def back_end(self):
        return "nccl" if self.gpus else "gloo"

    def launch(self, world, work, *arguments, most_seconds=300):
        """The result of `work(machine, *arguments)` on each rank."""
        start = self.start or ("spawn" if self.gpus else "fork")
        seconds = min(self.deadline - time.time(), most_seconds)
        return run_on_ranks(world, partial(_join, self, work, arguments), seconds, start)


def _join(machine, work, arguments):
    os.environ.update(DS_ACCELERATOR=machine.device.type, HF_HUB_OFFLINE="1")
    if machine.gpus:
        torch.cuda.set_device(machine.device)
    torch.distributed.init_process_group(machine.back_end)
    return work(machine, *arguments)
