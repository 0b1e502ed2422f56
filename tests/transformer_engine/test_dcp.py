"""FP8 state in the DCPs that torch and unickpt write."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

import unickpt
from tests.support import fp8


def state_dict(encoding, seed, **more):
    return {"weight": torch.ones(2), "fc._extra_state": fp8.encode(fp8.state(seed) | more, encoding)}


@pytest.mark.parametrize("encoding", fp8.ENCODINGS)
def test_torch_loads_every_encoding_from_our_dcp(encoding, tmp_path, monkeypatch):
    monkeypatch.setattr("unickpt.formats.pytorch.write.dcp._CHUNK_BYTES", 16)
    saved = state_dict(encoding, 0)
    torch.save(saved, tmp_path / "model.pt")
    output = unickpt.convert(tmp_path / "model.pt", to="dcp")
    loaded = state_dict(encoding, 1)
    if encoding == "blob":  # its length depends on the addresses of its tensors
        loaded["fc._extra_state"] = torch.zeros_like(saved["fc._extra_state"])
    dcp.load({"model": loaded}, checkpoint_id=output.destination, no_dist=True)
    fp8.assert_equal(fp8.decode(loaded["fc._extra_state"]), fp8.state(0))
    assert unickpt.diff(tmp_path / "model.pt", output).differences == []


@pytest.mark.parametrize("treatment", ["keep", "compact", "drop"])
@pytest.mark.parametrize("encoding", ["dict", "blob", "BytesIO"])
def test_under_the_same_keys_only_the_models_state_is_treated(encoding, treatment, tmp_path):
    grown = state_dict(encoding, 0, global_fp8_buffer={"BWD_AMAX_1": [torch.rand(2) for _ in range(40)]})
    teacher = state_dict("dict", 1) | {"head._extra_state": 7, "fc._extra_state": 8}
    dcp.save({"model": grown, "teacher": teacher}, checkpoint_id=tmp_path / "saved", no_dist=True)
    output = unickpt.convert(tmp_path / "saved", to="dcp", extra_state=treatment)
    loaded = {"teacher": dict.fromkeys(["head._extra_state", "fc._extra_state"])}
    dcp.load(loaded, checkpoint_id=output.destination, no_dist=True)
    assert loaded["teacher"] == {"head._extra_state": 7, "fc._extra_state": 8}
    exported = torch.load(unickpt.convert(output, to="torch").destination, weights_only=False)
    assert ("fc._extra_state" in exported) == (treatment != "drop")
    if treatment != "drop":
        state = fp8.decode(exported["fc._extra_state"])
        fp8.assert_equal(state, fp8.state(0))
        assert bool(state.get("global_fp8_buffer")) == (treatment == "keep")
