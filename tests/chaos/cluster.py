"""Nodes on loopback, each with a disk of its own, and a scheduler that starts torchrun on them."""

import json
import multiprocessing
import os
import re
import shutil
import sys
import time
from multiprocessing.connection import wait
from pathlib import Path

from torch.distributed import run as torchrun

import unickpt.run

SCRIPTS = Path(__file__).with_name("scripts")
IS_COLD = bool(os.environ.get("UNICKPT_CHAOS_COLD"))


def _run_agent(disk, flags, command, plan):
    """Forked, torchrun and its ranks skip ten seconds of imports on every restart."""
    os.chdir(disk)
    output = os.open(f"{plan['out']}/output", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.stdout = sys.stderr = open(output, "w", buffering=1)  # noqa: SIM115
    os.environ.update(CHAOS=json.dumps(plan), TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1", HF_HUB_OFFLINE="1")
    if IS_COLD:
        program = Path(sys.executable).with_name("torchrun")
        os.execv(program, [program, *flags, "-m", "unickpt.run", *command])
    torchrun.main([*flags, "--start-method=fork", "--run-path", unickpt.run.__file__, *command])


class Cluster:
    def __init__(self, folder, script, variant, options=()):
        self._folder, self._variant, self._launches = folder, variant, 0
        self._command = [*options, str(SCRIPTS / f"with_{script}.py")]
        folder.mkdir()

    def launch(self, ranks_by_node, kills=()):
        """Whether the job ends well. torchrun restarts it after each kill but the last."""
        self._launches += 1
        plan = {"variant": self._variant, "out": str(self._folder), "launch": self._launches, "kills": kills}
        flags = [f"--nnodes={len(ranks_by_node)}", f"--max-restarts={max(len(kills) - 1, 0)}", "--rdzv-backend=c10d"]
        flags += [f"--rdzv-endpoint={self._folder}/agents-{self._launches}", "--rdzv-conf=store_type=file"]
        flags += ["--local-addr=127.0.0.1", f"--log-dir={self._folder}/torchrun"]
        agents = []
        try:
            for node, ranks in enumerate(ranks_by_node):
                (disk := self._folder / f"node{node}").mkdir(exist_ok=True)
                args = disk, [*flags, f"--nproc-per-node={ranks}"], self._command, plan
                agents.append(multiprocessing.get_context("fork").Process(target=_run_agent, args=args))
                agents[-1].start()
            return self._await(agents)
        finally:
            for agent in agents:
                agent.terminate()
            for agent in agents:
                agent.join()

    def _await(self, agents):
        deadline = time.monotonic() + 400
        while (running := [each.sentinel for each in agents if each.is_alive()]) and not any(
            each.exitcode for each in agents
        ):
            assert time.monotonic() < deadline, f"The job hangs:\n{self.output}"
            wait(running, 0.2)
        return not any(each.exitcode for each in agents) and not running

    def wipe(self, nodes):
        for node in nodes:
            shutil.rmtree(self._folder / f"node{node}", ignore_errors=True)

    @property
    def log(self):
        path = self._folder / "log"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    @property
    def output(self):
        lines = (self._folder / "output").read_text(errors="replace").splitlines()
        return "\n".join([line for line in lines if not re.match(r"[EW][0-9]{4} | ", line)][-30:])

    @property
    def weights(self):
        return self._folder / "weights.pt"
