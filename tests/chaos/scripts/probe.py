"""What the training scripts share. It logs their steps, and kills a rank at the moment that $CHAOS gives."""

import json
import os
import resource
import signal
import sys
from collections import Counter

import torch
import torch.distributed as dist

BATCH, EPOCH, STEPS, SAVE_EVERY = 12, 12, 24, 2
FOLDER = "/proc/self/cwd/run"  # one path on all nodes, with another disk behind it on each
_EVENTS = {"open", "os.mkdir", "os.link", "os.rename", "os.remove", "os.rmdir", "os.listdir", "os.scandir"}


class Probe:
    def __init__(self):
        plan = json.loads(os.environ["CHAOS"])
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        self.rank, self.world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self.variant, self._out, self._launch = plan["variant"], plan["out"], [plan["launch"], attempt]
        kill = plan["kills"][attempt] if attempt < len(plan["kills"]) else None
        self._kill = kill if kill and kill["rank"] % self.world == self.rank else None
        self._log = os.open(f"{self._out}/log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self._entered, self._phase, self._events = Counter(), None, 0
        # A store in a file, since torch's TCP store would listen on every address.
        store = f"file://{self._out}/store-{plan['launch']}-{attempt}"
        dist.init_process_group("gloo", init_method=store, rank=self.rank, world_size=self.world)
        sys.addaudithook(self._count)

    def log(self, **entry):
        os.write(self._log, f"{json.dumps({'launch': self._launch, 'world': self.world, **entry})}\n".encode())

    def enter(self, phase):
        """A kill that is due in the phase before, and has not yet happened, comes now."""
        if self._is_due(self._phase):
            self._die()
        self._phase = phase
        self._entered[phase] += 1

    def _is_due(self, phase):
        return self._kill and self._kill["phase"] == phase and self._entered[phase] == self._kill["time"]

    def _count(self, event, args):
        """An upload is measured in requests that change the bucket, and the rest in all requests and file calls."""
        if not self._kill:
            return
        is_request = event == "http.client.send" and isinstance(args[1], bytes)
        if self._kill["phase"] == "upload":
            is_due = self._entered["save"] >= self._kill["time"]
            self._events += is_due and is_request and args[1].startswith((b"PUT ", b"POST ", b"DELETE "))
        elif self._is_due(self._phase):
            self._events += is_request or (event in _EVENTS and "/run" in str(args[0]))
        if self._events > self._kill["events"]:
            self._die(self._kill["bytes"] if self._kill["phase"] == "save" else None)

    def _die(self, after_bytes=None):
        """With `after_bytes`, the kernel kills it in the middle of writing a file."""
        kill, self._kill = self._kill, None
        if after_bytes is None:
            self.log(killed=kill["phase"])
            os.kill(os.getpid(), signal.SIGKILL)
        self.log(killed="save")
        self._die_at_next_phase()
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (after_bytes, after_bytes))

    def _die_at_next_phase(self):
        self.enter = lambda phase: os.kill(os.getpid(), signal.SIGKILL)

    def take_batch(self, step):
        """This rank's samples, in an order that does not depend on the world size."""
        order = torch.randperm(BATCH * EPOCH, generator=torch.Generator().manual_seed(step // EPOCH))
        samples = order.view(EPOCH, BATCH)[step % EPOCH, self.rank :: self.world]
        self.log(step=step, samples=samples.tolist())
        return torch.sin(samples[:, None] * torch.arange(1.0, 10.0))

    def finish(self, weights):
        self.enter("end")
        if self.rank == 0:
            torch.save(weights, f"{self._out}/weights.pt")


def build_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(9, 31), torch.nn.Tanh(), torch.nn.Linear(31, 9))
