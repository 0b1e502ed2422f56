"""Saves in which no one file describes all ranks' parts."""

import numpy as np
import pytest
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import unickpt
from tests.support.paths import DATA
from tools.ranks import launch, torch

WHOLE = np.arange(28, dtype=np.float32).reshape(7, 4)


def save(world_size, **options):
    def work():
        mesh = init_device_mesh("cpu", (world_size,))
        state = {
            name: distribute_tensor(torch.tensor(WHOLE), mesh, [Shard(dim)])
            for dim, name in enumerate(("rows", "cols"))
        }
        dcp.save(state, **options)

    launch(world_size, work)


def assert_is_whole(folder):
    checkpoint = unickpt.open(folder)
    for name in ("rows", "cols"):
        np.testing.assert_array_equal(checkpoint.read(name), WHOLE)
    assert unickpt.verify(folder).ok


def test_a_dcp_without_collectives_is_read_if_every_rank_has_finished(tmp_path):
    save(3, checkpoint_id=tmp_path, use_collectives=False)
    assert_is_whole(tmp_path)
    (tmp_path / "__2.metadata").unlink()
    with pytest.raises(unickpt.DamagedCheckpointError, match="lacks __2.metadata"):
        unickpt.open(tmp_path)
    (tmp_path / "__2_0.distcp").unlink()
    assert not unickpt.verify(tmp_path).ok


def test_a_ranks_safetensors_file_is_never_read_as_the_whole(tmp_path):
    save(2, storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path), save_distributed=True))
    assert_is_whole(tmp_path)
    files = sorted(tmp_path.rglob("*.safetensors"))
    for file in files:
        with pytest.raises(unickpt.UnsupportedCheckpointError, match="only one rank's part"):
            unickpt.open(file)
    files[-1].unlink()
    with pytest.raises(unickpt.DamagedCheckpointError, match="only one rank"):
        unickpt.open(tmp_path)


def test_fsdp_over_uneven_tp_shards_is_read_and_filled(tmp_path):
    """Seven rows are 2, 2 on one TP rank and 2, 1 on the other; five are 2, 1 and 1, 1."""

    def work():
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        model = torch.nn.ParameterDict(
            {f"w{rows}": distribute_tensor(torch.zeros(rows, 4), mesh["tp"], [Shard(0)]) for rows in (5, 7)}
        )
        unickpt.load(fully_shard(model, mesh=mesh["dp"]), tmp_path / "whole.pt")
        torch.save(model.state_dict(), tmp_path / "ranks" / f"rank{torch.distributed.get_rank()}.pt")
        return model["w5"].to_local()[:, 0].div(4).tolist()

    torch.save({f"w{rows}": torch.tensor(WHOLE[:rows]) for rows in (5, 7)}, tmp_path / "whole.pt")
    (tmp_path / "ranks").mkdir()
    assert launch(4, work) == [[0, 1], [3], [2], [4]]
    assert unickpt.diff(tmp_path / "whole.pt", tmp_path / "ranks").same


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(b"short")])
def test_verify_needs_every_swap_file_of_nvme_offload(damage, copy):
    folder = copy(DATA / "nvme" / "ckpt")
    assert unickpt.verify(folder).ok
    damage(path := folder / "global_step3/offloaded_tensors/rank01/exp_avg-0_2.tensor.swp")
    assert [problem.partition(": ")[0] for problem in unickpt.verify(folder).problems] == [str(path)]
