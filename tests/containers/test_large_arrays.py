"""A large numpy array in the client state stays in its file until somebody asks for it."""

import shutil

import numpy as np
import pytest
import torch

import unickpt
from tests.support.files import flip_bit, tag_of
from tools import synthetic
from tools.ranks import launch
from unickpt.containers import torch_load, unpickler
from unickpt.core.objects import LargeBytes

SHAPES = {"weight": (4,)}
STATE = {
    "order": np.random.default_rng(0).permutation(600_000),
    "columns": np.asfortranarray(np.arange(6000.0).reshape(2, -1)).astype(">f8"),
    "dates": np.arange(2000).astype("datetime64[s]"),
    "text": "é" * 9000,
    "bytes": bytes(range(256)) * 40,
}


@pytest.fixture
def saved(tmp_path, monkeypatch):
    for module in (torch_load, unpickler):
        monkeypatch.setattr(module, "LARGE_BYTES", 4096)
    return synthetic.write(tmp_path / "saved", SHAPES, synthetic.random_values(SHAPES), dp=2, **STATE).parent


def test_only_arrays_are_left(saved):
    root = torch_load.load(str(tag_of(saved) / "mp_rank_00_model_states.pt")).root
    assert all(isinstance(root[key].state[4], LargeBytes) for key in ("order", "columns", "dates"))
    assert (root["text"], root["bytes"]) == (STATE["text"], STATE["bytes"])


def test_a_large_array_stays_on_disk_in_an_output_too(saved):
    root = torch_load.load(f"{unickpt.convert(saved).destination}/mp_rank_00_model_states.pt").root
    assert isinstance(root["order"].state[4], LargeBytes)


@pytest.mark.parametrize("shift", [0, 1])
def test_one_that_is_left_compares_with_one_that_is_read(saved, tmp_path, shift):
    other = shutil.copytree(saved, tmp_path / "other")
    state = torch.load(path := tag_of(other) / "mp_rank_00_model_states.pt", weights_only=False)
    torch.save(state | STATE | {"order": STATE["order"] + shift}, path, pickle_protocol=4)
    assert len(unickpt.diff(saved, other).differences) == shift


def test_a_large_array_passes_through_every_output(saved, tmp_path):
    source = saved
    for number, to in enumerate(("universal", "dcp")):
        source = unickpt.convert(source, tmp_path / f"{number}/step", to=to)
        assert unickpt.verify(source).ok and unickpt.diff(saved, source).same
        np.testing.assert_array_equal(unickpt.open(source).client_state["order"], STATE["order"], strict=True)
    unickpt.reshape(source, tmp_path / "new/step", dp=2, zero_stage=3)
    loaded = torch.load(tmp_path / "new/step/zero_pp_rank_1_mp_rank_00_model_states.pt", weights_only=False)
    np.testing.assert_equal({key: loaded[key] for key in STATE}, STATE)


def test_a_job_gets_it_whole_and_may_change_it(saved):
    def work():
        (model := torch.nn.Module()).weight = torch.nn.Parameter(torch.ones(4))
        client = unickpt.load(model, saved)[1]
        assert client["order"].flags.writeable
        return {key: client[key] for key in STATE}

    np.testing.assert_equal(launch(2, work), [STATE] * 2)


def test_damage_in_it_is_found(saved):
    flip_bit(tag_of(saved) / "mp_rank_00_model_states.pt", "data.pkl")
    with pytest.raises(unickpt.DamagedCheckpointError, match="CRC-32"):
        unickpt.convert(saved)
