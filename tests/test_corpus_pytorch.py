"""Real DCP, OLMo and Megatron-Core checkpoints, against the truth from their live jobs."""

import re

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import unickpt
from tests.support.paths import cases

AS_STORED = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
}


def truth_of(case):
    truth = load_file(case / "truth.safetensors")
    if not case.name.startswith("mcore"):
        return truth
    layers = {}
    for key in sorted(truth, key=lambda key: [int(number) for number in re.findall(r"layers\.(\d+)", key)]):
        stored = re.sub("|".join(AS_STORED), lambda match: AS_STORED[match[0]], re.sub(r"layers\.\d+", "layers", key))
        layers.setdefault(stored, []).append(truth[key])
    return {key: np.stack(parts) if "layers" in key else parts[0] for key, parts in layers.items()}


def loaded_by_torch(folder, tmp_path):
    dcp_to_torch_save(folder, tmp_path / "joined.pt")
    return torch.load(tmp_path / "joined.pt", weights_only=False)


@pytest.mark.parametrize("case", cases("dcp-", "olmo-", "mcore-"), ids=lambda case: case.name)
def test_source_and_outputs_match_the_truth(case, tmp_path):
    truth, source = truth_of(case), case / "ckpt"
    outputs = [unickpt.convert(source, tmp_path / to, to=to) for to in ("universal", "dcp")]
    for path in (source, *outputs):
        checkpoint = unickpt.open(path)
        trained = [name for name in checkpoint if checkpoint.info(name).role == "trained"]
        assert {f"{name}/{state}" for name in trained for state in checkpoint.info(name).states} == truth.keys()
        for key, expected in truth.items():
            np.testing.assert_array_equal(checkpoint.read(*key.split("/")), expected, err_msg=key, strict=True)
        assert sorted(name for group in checkpoint.param_groups for name in group["params"]) == sorted(trained)
        assert checkpoint.optimizer_step == 3 or case.name.startswith("mcore")
        report = unickpt.verify(path)
        assert (report.problems, [warning for warning in report.warnings if "safetensors" not in warning]) == ([], [])
        assert unickpt.diff(source, path).differences == []
        if (case / "buffers.safetensors").exists():
            for key, expected in load_file(case / "buffers.safetensors").items():
                np.testing.assert_array_equal(checkpoint.read(key.partition("/")[0]), expected, strict=True)


@pytest.mark.parametrize("case", cases("dcp-"), ids=lambda case: case.name)
def test_torch_loads_the_dcp_output_under_the_same_keys(case, tmp_path):
    output = unickpt.convert(case / "ckpt", tmp_path / "plain", to="dcp").destination
    reader = torch.distributed.checkpoint.FileSystemReader
    assert list(reader(output).read_metadata().state_dict_metadata) == list(
        reader(case / "ckpt").read_metadata().state_dict_metadata
    )
    state = loaded_by_torch(output, tmp_path)
    for key, expected in truth_of(case).items():
        name, kind = key.split("/")
        found = state["model"][name] if kind == "fp32" else state["optim"]["state"][name][kind]
        assert type(found) is torch.Tensor and np.array_equal(found.numpy(), expected)


@pytest.mark.parametrize("case", cases("olmo-legacy", "olmo-local", "olmo-dcp"), ids=lambda case: case.name)
def test_every_ranks_trainer_state_is_kept(case, tmp_path):
    output = unickpt.convert(case / "ckpt", tmp_path / "out")
    checkpoint = unickpt.open(output)
    assert (checkpoint.global_steps, checkpoint.client_state["world_size"]) == (3, 3)
    own = torch.load(tmp_path / "out" / "ranks" / "mp_0_dp_2.pt", weights_only=False)
    assert own["global_step"] == 3 and own["rng"]["python"] != checkpoint.client_state["rng"]["python"]
