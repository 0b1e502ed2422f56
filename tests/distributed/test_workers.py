"""`--distributed`, on gloo ranks."""

import contextlib
import io
import os
import time

import pytest

import unickpt
from tests.support.files import digests, flip_bit, tag_of
from tests.support.paths import sample
from tools import synthetic
from tools.ranks import launch, torch
from unickpt.cli.main import main
from unickpt.containers import torch_load
from unickpt.distributed import launch as cluster
from unickpt.distributed.launch import find_first_host
from unickpt.storage.local import staging_folder
from unickpt.storage.local.store import LocalStore
from unickpt.transfer.copying import Copier
from unickpt.transfer.plan import measure_batch

MEGATRON, ZERO3 = sample("megatron-gpt-bf16-tp2pp2dp2"), sample("ds0.20-zero3-bf16-dp3-extrastate")


@pytest.fixture
def small_tasks(monkeypatch):
    """So that several workers write into one file."""
    monkeypatch.setattr("unickpt.transfer.plan.TASK_BYTES", 4096)


def on_workers(count, *argv, prepare=lambda rank: None):
    """Each worker's exit status, output and errors."""

    def work():
        prepare(int(os.environ["RANK"]))
        with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as errors:
            status = main([*map(str, argv), "--distributed"])
        assert not torch.distributed.is_initialized()
        return status, out.getvalue(), errors.getvalue()

    return launch(count, work, join=False)


@pytest.mark.parametrize(
    "command",
    [
        ("convert", MEGATRON),
        ("convert", ZERO3, "--to", "dcp"),
        ("convert", sample("dcp-torchao-delayed-dp2"), "--to", "safetensors"),
        ("reshape", MEGATRON, "--tp", 4, "--pp", 1),
        ("reshape", ZERO3, "--dp", 2),
    ],
    ids=lambda command: " ".join(map(str, (command[0], *command[2:]))),
)
def test_the_output_equals_one_processes_and_one_worker_speaks(command, small_tasks, cli, tmp_path):
    assert cli(*command[:2], tmp_path / "one" / "out", *command[2:])[0] == 0
    first, *others = on_workers(3, *command[:2], tmp_path / "many" / "out", *command[2:])
    assert digests(tmp_path / "many") == digests(tmp_path / "one")
    assert first[0] == 0 and "Wrote" in first[1] and "100%" in first[2] and others == [(0, "", "")] * 2


def test_a_huge_tensor_is_spread_and_headers_are_parsed_once(small_tasks, tmp_path, monkeypatch):
    shapes = {"embedding": (3000, 40), "bias": (7,)}
    tag = synthetic.write(tmp_path, shapes, synthetic.random_values(shapes), dp=4, stage=3)
    parsed, written, load, write = [], [], torch_load.load, Copier.write
    monkeypatch.setattr(torch_load, "load", lambda path, **options: parsed.append(path) or load(path, **options))
    monkeypatch.setattr(
        Copier,
        "write",
        lambda copier, batch, reader: written.append(measure_batch(batch)) or write(copier, batch, reader),
    )

    def work():
        result = unickpt.convert(tag, distributed=True)
        return parsed, sum(written), result.bytes_read

    parses, sizes, read = zip(*launch(3, work), strict=True)
    assert sorted(path for paths in parses for path in paths) == sorted(map(str, tag.iterdir()))
    assert max(sizes) < 1.05 * min(sizes)
    assert set(read) == {3 * 4 * (3000 * 40 + 8)}


def test_without_the_flag_one_rank_of_a_job_works_alone(tmp_path):
    def work():
        return (
            torch.distributed.get_rank() or unickpt.verify(unickpt.convert(ZERO3, tmp_path / "out", to="universal")).ok
        )

    assert launch(2, work, timeout=60) == [True, 1]


def test_checksums_are_combined_across_workers(small_tasks, copy, tmp_path):
    assert [status for status, _, _ in on_workers(3, "verify", ZERO3)] == [0] * 3
    shard = next(tag_of(copy(ZERO3)).glob("*rank_1*optim_states.pt"))
    flip_bit(
        shard,
        max(
            torch_load.load(str(shard)).records.values(), key=lambda record: (record.name[-1].isdigit(), record.size)
        ).name,
    )
    first, *others = on_workers(3, "convert", "--to", "universal", shard.parent, tmp_path / "out" / "tag", "-q")
    assert first[0] == 2 and shard.name in first[2] and others == [(2, "", "")] * 2
    assert not (tmp_path / "out").exists()
    first, *others = on_workers(3, "verify", shard.parent, "-q")
    assert first[0] == 1 and "CRC-32" in first[1] and others == [(1, "", "")] * 2


def fail_after(batches, failure):
    write, done = Copier.write, []

    def failing(copier, batch, reader):
        done.append(batch)
        return failure() if len(done) > batches else write(copier, batch, reader)

    Copier.write = failing


def test_a_worker_that_fails_ends_all_with_its_error(tmp_path):
    def prepare(rank):
        if rank == 2:
            fail_after(3, lambda: 1 / 0)

    first, *others = on_workers(3, "convert", "--to", "universal", ZERO3, tmp_path / "out", "-q", prepare=prepare)
    assert first == (2, "", "error: Rank 2 failed: ZeroDivisionError: division by zero\n")
    assert others == [(2, "", "")] * 2 and not (tmp_path / "out").exists()


def test_an_output_that_is_not_shared_is_detected_at_the_start(tmp_path):
    def prepare(rank):
        hidden = str(tmp_path)
        if rank == 1:
            staging_folder._NAME_CACHE_SECONDS = 0.1
            exists = os.path.lexists
            os.path.lexists = lambda path: not str(path).startswith(hidden) and exists(path)
            LocalStore.exists = staticmethod(os.path.lexists)

    first, _ = on_workers(2, "convert", "--to", "universal", ZERO3, tmp_path / "out", "-q", prepare=prepare)
    assert first[0] == 2 and "worker 1 does not see" in first[2] and list(tmp_path.iterdir()) == []


def test_srun_needs_no_more_than_its_own_variables(tmp_path):
    def prepare(rank):
        del os.environ["RANK"], os.environ["WORLD_SIZE"], os.environ["MASTER_ADDR"]
        os.environ.update(SLURM_PROCID=str(rank), SLURM_NTASKS="2", SLURM_STEP_NODELIST="127.0.0.[1-2]")

    assert [
        status
        for status, _, _ in on_workers(2, "convert", "--to", "universal", ZERO3, tmp_path / "out", prepare=prepare)
    ] == [0, 0]


@pytest.mark.parametrize(
    ("nodes", "host"), [("a", "a"), ("a,b", "a"), ("gpu[03-07,12],b", "gpu03"), ("r[1,2]-n[08-09]", "r1-n08")]
)
def test_the_first_host_of_a_node_list(nodes, host):
    assert find_first_host(nodes) == host


def test_the_flag_without_a_launcher_says_how_to_launch(cli, monkeypatch):
    for name in ("RANK", "SLURM_PROCID"):
        monkeypatch.delenv(name, raising=False)
    status, _, errors = cli("verify", ZERO3, "--distributed")
    assert status == 2 and "torchrun" in errors


def test_a_node_that_remembers_the_new_parent_as_absent_comes_to_see_it(tmp_path):
    """As an NFS client does, until the parent is listed."""

    def prepare(rank):
        absent, exists, scandir = {str(tmp_path / "new")} if rank else set(), os.path.lexists, os.scandir
        os.path.lexists = lambda path: not str(path).startswith(tuple(absent)) and exists(path)
        os.scandir = lambda path: (str(path) == str(tmp_path) and absent.clear(), scandir(path))[1]

    results = on_workers(2, "convert", "--to", "universal", ZERO3, tmp_path / "new/out", "-q", prepare=prepare)
    assert [status for status, _, _ in results] == [0, 0] and unickpt.diff(ZERO3, tmp_path / "new/out").same


def test_a_batch_script_without_srun_is_told_at_once(cli, monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    for name, value in {"SLURM_PROCID": "0", "SLURM_NTASKS": "16", "SLURM_JOB_NODELIST": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    status, _, err = cli("verify", ZERO3, "--distributed")
    assert status == 2 and "16 workers" in err and "srun" in err


def test_a_worker_says_whom_it_waits_for():
    def prepare(rank):
        cluster._QUIET_SECONDS = 0.0
        time.sleep(rank)

    first, _ = on_workers(2, "verify", ZERO3, "-q", prepare=prepare)
    assert first[0] == 0 and "waiting for all 2 workers to meet at 127.0.0.1:" in first[2]
