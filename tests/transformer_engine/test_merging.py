"""FP8 state on another number of TP ranks."""

import pytest
import torch

import unickpt
from tests.support import fp8
from tools import synthetic

KEY = "linear._extra_state"


def saved_at_tp(folder, values):
    shapes, info = {"linear.weight": (2, 3)}, {"parameter_with_row_parallelism_patterns": ["linear"]}
    tag = synthetic.write(
        folder, shapes, synthetic.random_values(shapes), 1, len(values), universal_checkpoint_info=info
    )
    for rank, value in enumerate(values):
        path = tag / f"mp_rank_{rank:02d}_model_states.pt"
        model = torch.load(path, weights_only=False)
        model["module"][KEY] = value
        torch.save(model, path)
    return tag


def exported(folder, values):
    result = unickpt.convert(saved_at_tp(folder, values), folder / "model.pt", to="torch")
    return torch.load(result.destination, weights_only=False)[KEY], result.notes


@pytest.mark.parametrize("encoding", fp8.ENCODINGS)
def test_joining_takes_the_largest_amaxes_and_the_smallest_scales_in_the_same_encoding(encoding, tmp_path):
    states = [fp8.state(seed) for seed in range(3)]
    values = [fp8.encode(state, encoding) for state in states]
    value, notes = exported(tmp_path, values)
    assert type(value) is type(values[0]) and notes == []
    fp8.assert_equal(fp8.decode(value), fp8.joined(states))


def test_the_initial_scale_of_a_rank_that_saw_nothing_does_not_count(tmp_path):
    busy, idle = fp8.state(0), fp8.state(1)
    idle["amax_history_bwd"][:, 0], idle["scale_bwd"][0] = 0, 1
    value, _ = exported(tmp_path, [idle, busy])
    assert value["scale_bwd"][0] == busy["scale_bwd"][0] > 1 and value["scale_fwd"][2] == 1


def test_nested_states_are_joined(tmp_path):
    states = [fp8.state(seed) for seed in range(2)]
    value, _ = exported(tmp_path, [fp8.encode({"forward": state, "backward": {}}, "blob") for state in states])
    fp8.assert_equal(fp8.decode(value)["forward"], fp8.joined(states))


@pytest.mark.parametrize("encoding", ["blob", "BytesIO"])
def test_equal_states_keep_their_bytes(encoding, tmp_path):
    states = [fp8.state(0), fp8.state(0)]
    values = [fp8.encode(state, encoding) for state in states]
    assert fp8.raw(exported(tmp_path, values)[0]) == fp8.raw(values[0])


def test_other_state_that_differs_is_refused(tmp_path):
    with pytest.raises(unickpt.UnsupportedCheckpointError, match="different extra state"):
        exported(tmp_path, [{"calls": 1}, {"calls": 2}])
