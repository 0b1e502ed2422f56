"""Between FSDP2 and DeepSpeed, on real ranks."""

import pytest
import torch.distributed.checkpoint as dcp

import unickpt
from tests.support import fsdp, jobs
from tests.support.jobs import assert_goes_on, assert_reads_as
from tests.support.loading import loaded
from tools.ranks import torch


def as_dcp(folder, **keys):
    return lambda run: dcp.save(run.state(**keys), checkpoint_id=folder)


def as_rank_files(folder):
    rank = torch.distributed.get_rank
    return lambda run: torch.save(run.state() | {"seed": rank()}, folder / f"rank{rank()}.pt")


@pytest.mark.parametrize(
    "source", [fsdp.JOB.but(dp=3, stage=3), fsdp.JOB.but(dp=4, stage=2, zero={"round_robin_gradients": True})], ids=str
)
def test_a_deepspeed_run_goes_on_under_fsdp2(source, original, tmp_path):
    run = original(source)
    output = unickpt.convert(run.folder, tmp_path / "dcp", to="dcp")

    def work():
        resumed = fsdp.Run(seed=2)
        resumed.load(output.destination)
        return resumed.go_on()

    assert_goes_on(jobs.collect(fsdp.JOB, None, jobs.launch(2, work)), run)
    assert unickpt.diff(run.folder, output).differences == []
    assert unickpt.open(output).client_state == jobs.CLIENT_STATE


@pytest.mark.parametrize(
    ("save", "mesh", "stage"),
    [
        (as_dcp, (3,), 3),
        (lambda folder: as_dcp(folder, model="net", optimizer="adam"), (2, 2), 1),
        (as_rank_files, (3,), 2),
        (as_rank_files, (2, 2), 3),
    ],
    ids=["dcp", "dcp of hsdp", "rank files", "rank files of hsdp"],
)
def test_an_fsdp2_run_goes_on_under_deepspeed(save, mesh, stage, tmp_path):
    run = fsdp.uninterrupted(torch.Size(mesh).numel(), tmp_path, save(tmp_path), mesh)
    checkpoint = unickpt.open(tmp_path)
    assert_reads_as(checkpoint, run.before)
    assert checkpoint.aliases == {"head.weight": "embed.weight"}
    assert_goes_on(jobs.resumed_by_plugin(fsdp.JOB.but(stage=stage), tmp_path), run)


def test_stock_deepspeed_resumes_from_a_converted_fsdp2_run(tmp_path, monkeypatch):
    monkeypatch.setattr(fsdp, "JOB", fsdp.JOB.but(features=("no 0-dim",)))  # it restores no frozen parameters
    run = fsdp.uninterrupted(3, None, as_dcp(tmp_path / "dcp"))
    unickpt.convert(tmp_path / "dcp", for_deepspeed=jobs.deepspeed.__version__)
    resumed = jobs.resumed(
        fsdp.JOB, lambda engine: engine.load_checkpoint(str(tmp_path))[0], checkpoint={"load_universal": True}
    )
    assert_goes_on(resumed, run)


def test_diff_compares_an_fsdp_checkpoint_with_a_zero_one(original, tmp_path):
    fsdp.uninterrupted(3, None, as_dcp(tmp_path))
    zero = original(fsdp.JOB.but(dp=3, stage=3)).folder
    assert unickpt.diff(zero, tmp_path, atol=1e-4).differences == []
    assert {difference.state for difference in unickpt.diff(zero, tmp_path).differences} <= {
        "fp32",
        "exp_avg",
        "exp_avg_sq",
    }


def test_per_rank_state_is_reported_where_it_cannot_be_mapped(tmp_path):
    fsdp.uninterrupted(3, None, as_rank_files(tmp_path))
    assert "Per-rank client state (seed)" in loaded(fsdp.JOB, tmp_path).log
    assert [client["seed"] for _, client in jobs.resumed_by_plugin(fsdp.JOB.but(dp=3), tmp_path).results] == [0, 1, 2]


def test_dtensors_of_fsdp2_with_tensor_parallelism_are_put_together(tmp_path):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    def build():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(5, 14), torch.nn.Linear(14, 1))

    def work():
        mesh, model = fsdp.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), build()
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
        fsdp.fully_shard(model, mesh=mesh["dp"])
        torch.save(model.state_dict(), tmp_path / f"model_world_size_4_rank_{torch.distributed.get_rank()}.pt")

    jobs.launch(4, work)
    checkpoint = unickpt.open(tmp_path)
    for name, expected in build().state_dict().items():
        assert torch.equal(torch.from_numpy(checkpoint.read(name)), expected)
    (tmp_path / "model_world_size_4_rank_3.pt").unlink()
    with pytest.raises(unickpt.DamagedCheckpointError, match="rank.?3"):
        unickpt.open(tmp_path)


def test_sharded_tensors_outside_the_model_are_kept_but_not_exported_as_weights(tmp_path):
    def save(run):
        state = run.state()
        state = {"ema": state["model"], "model": state["model"], "optimizers": [state["optim"]]}
        dcp.save(state, checkpoint_id=tmp_path / "saved")

    run = fsdp.uninterrupted(2, None, save)
    checkpoint = unickpt.open(tmp_path / "saved")
    assert (checkpoint.read("embed.weight", "exp_avg") == run.before.tensors["embed.weight", "exp_avg"]).all()
    assert "ema.embed.weight" in checkpoint and "exports of the weights leave out ema" in checkpoint.warnings[-1]
    assert unickpt.diff(tmp_path / "saved", unickpt.convert(tmp_path / "saved", to="dcp")).differences == []
    exported = unickpt.open(unickpt.convert(tmp_path / "saved", to="safetensors"))
    assert exported.names == [name for name in checkpoint if not name.startswith("ema.")]


def test_plain_shards_among_sharded_tensors_do_not_pass_for_whole(tmp_path):
    def save(run):
        rank = torch.distributed.get_rank()
        torch.save(run.state()["model"] | {"cut.weight": torch.full((2, 3), rank)}, tmp_path / f"rank{rank}.pt")

    fsdp.uninterrupted(2, None, save)
    with pytest.raises(unickpt.UnsupportedCheckpointError, match="different plain tensors"):
        unickpt.open(tmp_path)
