"""Several torchrun agents on loopback, and the SLURM example."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from torch.distributed.run import parse_args

import unickpt
from tests.support.files import digests
from tests.support.paths import CONFIGS, sample
from tools.ranks import free_port

SOURCE = sample("megatron-gpt-bf16-tp2pp2dp2")
# Starts two tasks, as srun would on one node.
SRUN = """#!/bin/sh
shift
export SLURM_NTASKS=2 SLURM_STEP_NODELIST=127.0.0.1
SLURM_PROCID=1 "$@" &
SLURM_PROCID=0 "$@" && wait $!
"""


def torchrun(workers_by_node, *command):
    common = [f"--nnodes={len(workers_by_node)}", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    agents = [
        subprocess.Popen(
            [
                sys.executable,
                "-m",
                "torch.distributed.run",
                *common,
                f"--node_rank={node}",
                f"--nproc_per_node={count}",
                *command,
            ],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for node, count in enumerate(workers_by_node)
    ]
    try:
        return [(agent.communicate(timeout=300)[0], agent.returncode) for agent in agents]
    finally:
        for agent in agents:
            agent.terminate()


def test_a_worker_that_dies_ends_all_and_a_rerun_on_more_workers_continues(tmp_path):
    command = ("convert", SOURCE, tmp_path / "many" / "out", "--distributed")
    (first, status), (_, other_status) = torchrun([1, 1], Path(__file__).with_name("dying_worker.py"), *command)
    assert status and other_status and first.count("error: Worker 0 lost contact") == 1
    assert [path.name for path in (tmp_path / "many").iterdir()] == [".out.unickpt-partial"]

    (first, status), (second, other_status) = torchrun([2, 1], "-m", "unickpt", *command)
    assert (status, other_status) == (0, 0) and "reused from an interrupted run" in first and "Wrote" not in second
    unickpt.convert(SOURCE, tmp_path / "one" / "out")
    assert digests(tmp_path / "many") == digests(tmp_path / "one")


def test_the_slurm_example(tmp_path):
    (tmp_path / "srun").write_text(SRUN)
    (tmp_path / "srun").chmod(0o755)
    path = os.pathsep.join([str(tmp_path), os.path.dirname(sys.executable), os.environ["PATH"]])
    env = os.environ | {"PATH": path, "MASTER_PORT": str(free_port())}
    subprocess.run(["bash", CONFIGS / "convert.sbatch", SOURCE, tmp_path / "out"], env=env, check=True, timeout=300)
    assert unickpt.diff(SOURCE, tmp_path / "out").same


@pytest.mark.parametrize(
    ("srun", "restarts", "is_requeued"),
    [("true", 0, False), ("false", 3, True), ("false", 50, False), ("kill -USR1 $PPID; sleep 1", 50, True)],
)
def test_the_training_example_requeues_itself_until_it_ends(srun, restarts, is_requeued, tmp_path):
    programs = {
        "srun": f"printf '%s\\n' \"$@\" > words; {srun}",
        "scontrol": 'echo "$@" >> calls; echo first; echo second',
    }
    for name, text in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    job = {"JOB_ID": 7, "JOB_NUM_NODES": 2, "GPUS_ON_NODE": 8, "RESTART_COUNT": restarts}
    env = {f"SLURM_{key}": str(value) for key, value in job.items()} | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    subprocess.run(["bash", CONFIGS / "train.sbatch", "s3://runs/a", "train.py", "two words"], env=env, cwd=tmp_path)
    assert ("requeue 7" in (tmp_path / "calls").read_text()) == is_requeued
    given = parse_args((tmp_path / "words").read_text().splitlines()[2:])
    assert (given.rdzv_endpoint, given.training_script) == ("first:29400", "unickpt.run")
    assert given.training_script_args == ["--mirror", "s3://runs/a", "--keep", "3", "train.py", "two words"]
