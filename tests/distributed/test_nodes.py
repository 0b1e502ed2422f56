"""Checkpoints on the nodes' own disks. Each rank has a folder, and cannot open the others'."""

import ctypes
import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import unickpt
from tests.support import jobs
from tests.support.files import digests, flip_data_bit
from tests.support.jobs import Job
from tools import synthetic
from tools.ranks import launch, torch
from unickpt.storage.local import reading

NODE_LOCAL = {"checkpoint": {"use_node_local_storage": True}}


def own_disk(root, nodes):
    """This rank's folder, given each rank's node."""
    folder, opened = root / nodes[int(os.environ["RANK"])], reading._open

    def guarded(path):
        assert not path.startswith(f"{root}/node") or path.startswith(f"{folder}/"), f"{path} is another node's"
        return opened(path)

    reading._open = guarded
    return folder / "ckpt"


def save_on_nodes(job, root, steps=jobs.SAVED_AT, tag=None):
    """By DeepSpeed itself, with one rank on each node."""

    def work():
        rank = int(os.environ["RANK"])
        os.environ["LOCAL_RANK"] = "0"
        engine = jobs.start(job, seed=1, **NODE_LOCAL)
        jobs.train(engine, job, steps)
        engine.save_checkpoint(str(root / f"node{rank}/ckpt"), tag, client_state={"saved by": rank})
        return jobs.go_on(engine, job)

    return jobs.collect(job, root, launch(job.world, work))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    runs = {}

    def run(stage=1):
        if stage not in runs:
            runs[stage] = save_on_nodes(Job(dp=3, stage=stage), tmp_path_factory.mktemp("nodes"))
        return runs[stage]

    return run


def errors_of(root, nodes, tag=None):
    def work():
        with pytest.raises(unickpt.UnickptError) as raised:
            unickpt.load(jobs.start(Job(dp=len(nodes)), seed=2), own_disk(root, nodes), tag)
        return f"{type(raised.value).__name__}: {raised.value}"

    (error,) = set(launch(len(nodes), work))
    return error


@pytest.mark.parametrize(
    ("old", "new", "nodes"),
    [
        (1, 1, ["node0", "node1", "node2"]),
        (1, 3, ["node-new", "node2", "node1", "node0"]),
        (3, 2, ["node2", "node2", "node0", "node1"]),
    ],
)
def test_a_job_resumes_whichever_node_has_which_file(old, new, nodes, saved):
    run = saved(old)
    assert not (run.folder / "node1/ckpt/latest").exists()
    again = jobs.resumed(
        Job(dp=len(nodes), stage=new), lambda engine: unickpt.load(engine, own_disk(run.folder, nodes))
    )
    jobs.assert_goes_on(again, run)
    assert again.results[0][1]["saved by"] == 0


def test_the_nodes_may_have_their_disks_at_one_path(saved, tmp_path):
    run, nodes, libc = saved(), ["node-new", "node1", "node0", "node2"], ctypes.CDLL(None)
    (tmp_path / "empty").mkdir()
    (mount := tmp_path / "local").mkdir()

    def enter(rank):
        disk = run.folder / nodes[rank] if rank else tmp_path / "empty"
        new_mounts, private, bind = 0x20000, 0x44000, 0x1000
        return not (
            libc.unshare(new_mounts)
            or libc.mount(None, b"/", None, private, None)
            or libc.mount(bytes(disk), bytes(mount), None, bind, None)
        )

    if launch(1, lambda: enter(1), join=False) != [True]:
        pytest.skip("this user may not mount")

    def load(engine):
        assert enter(torch.distributed.get_rank())
        return unickpt.load(engine, mount / "ckpt")

    jobs.assert_goes_on(jobs.resumed(Job(dp=4, stage=2), load), run)


def test_a_file_on_no_node_is_named_on_every_rank(saved):
    error = errors_of(saved().folder, ["node-new", "node0", "node2"])
    assert error.startswith("DamagedCheckpointError") and "zero_pp_rank_1_mp_rank_00_optim_states.pt" in error


def test_damage_is_reported_with_the_node_that_holds_it(saved, copy):
    flip_data_bit(shard := next((root := copy(saved().folder)).glob("node2/ckpt/*/*optim_states.pt")))
    error = errors_of(root, ["node1", "node2", "node0"])
    assert f"{shard} (on " in error and "rank 1): record" in error and "CRC-32" in error


@pytest.fixture(scope="module")
def two_steps(tmp_path_factory):
    return [save_on_nodes(Job(dp=2), tmp_path_factory.mktemp("step"), steps, "last").folder for steps in (2, 3)]


@pytest.mark.parametrize("stale", ["*", "*model_states.pt", "*optim_states.pt"])
@pytest.mark.parametrize("is_spare", [False, True])
def test_nodes_with_different_steps_under_one_tag_are_refused(stale, is_spare, two_steps, copy):
    root, node = copy(two_steps[1]), "node2" if is_spare else "node1"
    (root / node / "ckpt/last").mkdir(parents=True, exist_ok=True)
    for path in two_steps[0].glob(f"node1/ckpt/last/{stale}"):
        shutil.copy(path, root / node / "ckpt/last")
    error = errors_of(root, ["node0", "node1", "node2"])
    assert error.startswith("DamagedCheckpointError") and f"{root / node}/ckpt/last" in error


def test_of_two_pointers_the_later_holds_unless_their_times_contradict_it(saved, copy):
    root, nodes = copy(saved().folder), ["node1", "node0", "node2"]
    (old := root / "node1/ckpt/latest").write_text("global_step1")
    assert "Give the tag" in errors_of(root, nodes)
    os.utime(old, (1, 1))
    jobs.assert_goes_on(jobs.resumed(Job(dp=3), lambda engine: unickpt.load(engine, own_disk(root, nodes))), saved())


def test_a_first_launch_starts_afresh_on_empty_disks(tmp_path):
    (tmp_path / "node1/ckpt").mkdir(parents=True)
    loaded = launch(2, lambda: unickpt.load(torch.nn.Linear(1, 1), own_disk(tmp_path, ["node0", "node1"])))
    assert loaded == [(None, None)] * 2


def test_deepspeed_is_handed_the_load_only_where_each_node_has_all_files(saved, tmp_path):
    from unickpt.live.adapters.deepspeed import engine as adapter

    def refuse(*_):
        raise unickpt.UnsupportedEngineError("as with NVMe offload")

    def load(engine, root):
        adapter.find_partitions = refuse
        try:
            return unickpt.load(engine, own_disk(root, ["node0", "node1", "node2"]))[0]
        except unickpt.UnsupportedEngineError:
            return "refused"

    run = saved()
    assert jobs.resumed(Job(dp=3), lambda engine: load(engine, run.folder)).results == ["refused"] * 3
    for source, target in itertools.product(range(3), repeat=2):
        shutil.copytree(run.folder / f"node{source}", tmp_path / f"node{target}", dirs_exist_ok=True)
    jobs.assert_goes_on(again := jobs.resumed(Job(dp=3), lambda engine: load(engine, tmp_path)), run)
    assert again.results[2].startswith(f"{tmp_path}/node2")


@pytest.mark.parametrize(("first", "others"), [("", ""), ("/global_step3", "/global_step3"), ("", "/global_step3")])
def test_also_reads_gathered_folders_as_one(first, others, saved, cli, tmp_path):
    run = saved(3)
    source, *more = (f"{run.folder}/node{number}/ckpt" for number in (1, 2, 0))
    source, also = source + first, [word for path in more for word in ("--also", path + others)]
    assert cli("verify", source)[0] == 1 and cli("verify", source, *also)[0] == 0
    assert "DP3" in cli("inspect", source, *also)[1]
    assert cli("convert", "--to", "universal", source, tmp_path / "out/step", *also)[0] == 0
    assert cli("reshape", source, tmp_path / "new/step", "--dp", 2, *also)[0] == 0
    assert cli("diff", source, tmp_path / "new", *also)[0] == 0
    jobs.assert_reads_as(unickpt.open(tmp_path / "out"), run.before)
    jobs.assert_reads_as(unickpt.open(source, also=more), run.before)
    assert "typo: does not exist" in cli("verify", source, "--also", tmp_path / "typo")[2]


def test_force_does_not_replace_a_part_of_the_source(saved, tmp_path):
    whole = Path(
        unickpt.convert(*(folders := sorted(saved().folder.glob("node*/ckpt")))[:1], tmp_path / "a", also=folders)
    )
    shutil.copytree(whole, tmp_path / "b")
    (whole / "unickpt_state.pt").unlink()
    with pytest.raises(unickpt.OutputError, match="is the source"):
        unickpt.convert(whole, tmp_path / "b", also=tmp_path / "b", force=True, to="universal")


def test_distributed_workers_read_mostly_their_own_disks(tmp_path, monkeypatch):
    from unickpt.distributed import nodes

    shapes = {f"layer{number}": (300, 400) for number in range(20)}
    tag = synthetic.write(tmp_path / "whole", shapes, synthetic.random_values(shapes), dp=2)
    for rank in range(2):
        other = f"*pp_rank_{1 - rank}_*"
        shutil.copytree(tag, tmp_path / f"node{rank}/ckpt" / tag.name, ignore=shutil.ignore_patterns(other))
    fetched, read = [], nodes._PeerDisk.read_into
    monkeypatch.setattr(nodes._PeerDisk, "read_into", lambda *args: fetched.append(len(args[3])) or read(*args))

    def work():
        folder = own_disk(tmp_path, ["node-new", "node1", "node0"])
        result = unickpt.convert(folder, tmp_path / "many/out", distributed=True)
        assert unickpt.verify(folder, distributed=True).ok
        return sum(fetched), result.bytes_read

    over_the_network, total = np.transpose(launch(3, work))
    assert over_the_network.sum() < 0.05 * total[0]
    unickpt.convert(tag, tmp_path / "one/out")
    assert digests(tmp_path / "many") == digests(tmp_path / "one")


def test_ranks_that_name_different_files_are_refused(tmp_path):
    def work():
        torch.save((model := torch.nn.Linear(1, 1)).state_dict(), path := tmp_path / f"{os.environ['RANK']}.pt")
        with pytest.raises(unickpt.UsageError, match="different names"):
            unickpt.load(model, path)
        return True

    assert all(launch(2, work))


def test_folders_of_different_steps_are_not_joined(saved, copy):
    parts = [copy(saved().folder / f"node{at}/ckpt/global_step3", f"step_{3 + at // 2}") for at in (0, 2)]
    with pytest.raises(unickpt.UsageError, match="step_3, step_4"):
        unickpt.open(parts[0], also=parts[1])


def test_model_files_that_deepspeed_never_saved_are_explained(tmp_path):
    def work():
        engine = jobs.start(Job(model="gpt", dp=1, pp=2), seed=1, **NODE_LOCAL)
        engine.save_checkpoint(str(tmp_path))

    launch(2, work)
    assert "only a node's first rank" in unickpt.verify(tmp_path).problems[0]
