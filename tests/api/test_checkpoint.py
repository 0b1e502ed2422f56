import argparse
import random
import sys

import ml_dtypes  # noqa: F401 (lets safetensors read bfloat16)
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import unickpt
from tests.support.files import edit, tag_of
from tests.support.paths import sample
from unickpt.core.objects import Global, Inert, StoredTensor

MEGATRON = "megatron-gpt-bf16-tp2pp2dp2"
FROZEN = "ds0.14-zero3-bf16-dp3-frozen-tied"
RICH = "ds0.20-zero1-bf16-dp2-richclient"
STAGE3 = "ds0.20-zero3-bf16-dp3-extrastate"
VOCABULARY = "tied_modules.embed.word_embeddings.weight"


@pytest.fixture(scope="module", params=["source", "output"])
def opened(request, tmp_path_factory):
    """Opens a sample as it was saved, and in a second run of the test as it was converted."""
    if request.param == "source":
        return lambda case: unickpt.open(sample(case))
    return lambda case: unickpt.open(
        unickpt.convert(sample(case), tmp_path_factory.mktemp("out") / "step", to="universal")
    )


def truth(case, file="truth"):
    return load_file(sample(case).parent / f"{file}.safetensors")


def test_regions_index_as_numpy_does(opened):
    s = np.s_
    regions = [3, -1, s[2:30], s[5:5], s[9:2], s[:9999], s[::7], s[::-3], s[..., 1], s[1, 2], s[-20:, 3:29:5], (), ...]
    checkpoint, expected = opened(MEGATRON), truth(MEGATRON)
    for name in (VOCABULARY, "2.self_attention.query_key_value.weight", "2.mlp.dense_4h_to_h.weight"):
        for region in [*regions, np.int64(4)]:
            found = checkpoint.read(name, "exp_avg", region)
            np.testing.assert_array_equal(found, expected[f"{name}/exp_avg"][region], f"{name} {region}", strict=True)
    np.testing.assert_array_equal(
        checkpoint.read(VOCABULARY, region=[s[1:3], s[2:]]), expected[f"{VOCABULARY}/fp32"][1:3, 2:]
    )


@pytest.mark.parametrize("region", [9999, (0, 0, 0), (..., ...), 1.5, "ab", slice(0, 4, 0), [0, 1], range(2), []])
def test_a_region_that_numpy_refuses_or_reads_as_a_list_of_rows_is_refused(region):
    with pytest.raises(unickpt.UsageError, match="slices and integers"):
        unickpt.open(sample(RICH)).read("emb.weight", region=region)


def test_vocabulary_padding_is_there_only_on_request(opened):
    checkpoint, whole = opened(MEGATRON), truth(MEGATRON, "truth_padded")[f"{VOCABULARY}/fp32"]
    rows = checkpoint.info(VOCABULARY).shape[0]
    assert len(checkpoint.read(VOCABULARY)) == rows < len(whole)
    np.testing.assert_array_equal(checkpoint.read(VOCABULARY, region=-1), whole[rows - 1])
    np.testing.assert_array_equal(checkpoint.read(VOCABULARY, region=slice(rows, None), padded=True), whole[rows:])


def test_an_alias_reads_as_its_tensor_and_is_not_listed_twice(opened):
    checkpoint = opened(FROZEN)
    assert checkpoint.aliases == {"lm_head.weight": "emb.weight"}
    assert "lm_head.weight" in checkpoint and "lm_head.weight" not in checkpoint.names
    assert checkpoint.info("lm_head.weight").name == "emb.weight"
    np.testing.assert_array_equal(checkpoint.read("lm_head.weight", "exp_avg"), truth(FROZEN)["emb.weight/exp_avg"])


@pytest.mark.parametrize(
    ("name", "role", "state"),
    [
        ("fc1.weight", "trained", "fp32"),
        ("frozen.weight", "frozen", "value"),
        ("mask", "buffer", "value"),
        ("bn.num_batches_tracked", "buffer", "value"),
    ],
)
def test_the_weight_is_the_master_or_else_the_stored_value(name, role, state, opened):
    checkpoint = opened(FROZEN)
    assert checkpoint.info(name).role == role
    found, expected = checkpoint.read(name), truth(FROZEN)[f"{name}/{state}"]
    assert (found.dtype, found.shape, found.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


def test_an_array_is_the_callers_own(opened):
    checkpoint = opened(RICH)
    checkpoint.read("fc1.weight")[:] = 0
    np.testing.assert_array_equal(checkpoint.read("fc1.weight"), truth(RICH)["fc1.weight/fp32"])


def test_the_optimizers_own_step_and_the_loss_scaler(opened):
    checkpoint = opened("ds0.10-zero2-fp16-dp3")
    shard = next(tag_of(sample("ds0.10-zero2-fp16-dp3")).glob("*optim_states.pt"))
    saved = torch.load(shard, weights_only=False)["optimizer_state_dict"]
    assert checkpoint.read("fc1.weight", "step") == saved["base_optimizer_state"]["state"][0]["step"].item()
    for key in ("cur_scale", "cur_iter", "last_overflow_iter"):
        assert checkpoint.loss_scaler[key] == getattr(saved["loss_scaler"], key)


def test_client_state_comes_back_as_python_and_numpy_values(opened):
    saved = torch.load(tag_of(sample(RICH)) / "mp_rank_00_model_states.pt", weights_only=False)
    client = opened(RICH).client_state
    assert isinstance(client["args"], argparse.Namespace)
    assert {key: str(value) for key, value in vars(client["args"]).items()} == {
        key: str(value) for key, value in vars(saved["args"]).items()
    }
    assert "ds_config" not in client and "module" not in client
    np.testing.assert_array_equal(client["torch_rng_state"], saved["torch_rng_state"].numpy(), strict=True)
    np.testing.assert_equal(client["np_rng_state"], saved["np_rng_state"])
    generator = random.Random()
    generator.setstate(client["random_rng_state"])
    assert generator.getstate() == saved["random_rng_state"]


def test_an_unknown_object_in_the_client_state_is_carried_and_never_built(copy, tmp_path, monkeypatch):
    (tmp_path / "my_trainer.py").write_text("class Settings: ...")
    monkeypatch.syspath_prepend(tmp_path)
    saved, settings = copy(RICH), Inert(Global("my_trainer", "Settings"), new=True, state={"warmup": 10})
    edit(tag_of(saved) / "mp_rank_00_model_states.pt", lambda root: root.update(settings=settings))
    output = unickpt.convert(saved)
    assert "my_trainer.Settings" in output.warnings[0]
    for path in (saved, output):
        found = unickpt.open(path).client_state["settings"]
        assert (found.kind, found.attributes) == ("my_trainer.Settings", {"warmup": 10})
    assert "my_trainer" not in sys.modules


def test_extra_state(opened):
    checkpoint, key = opened(STAGE3), "fc1._extra_state"
    saved = torch.load(tag_of(sample(STAGE3)) / "zero_pp_rank_0_mp_rank_00_model_states.pt", weights_only=False)
    np.testing.assert_equal(checkpoint.extra_state, {key: saved["module"][key]})
    with pytest.raises(unickpt.UnknownTensorError, match="extra_state"):
        checkpoint.read(key)


def test_unknown_names_list_the_known_ones():
    with unickpt.open(sample(FROZEN)) as checkpoint:
        assert "fc9.weight" not in checkpoint
        with pytest.raises(KeyError, match="no tensor 'fc9.weight'. It has scale"):
            checkpoint.read("fc9.weight")
        with pytest.raises(unickpt.UnknownTensorError, match="no state 'momentum'. It has fp32, exp_avg"):
            checkpoint.read("fc1.weight", "momentum")
        with pytest.raises(unickpt.UnknownTensorError, match="It has value"):
            checkpoint.read("frozen.weight", "exp_avg")


def test_a_region_is_checked_against_the_checksum_of_its_whole_record(tmp_path):
    output, expected = unickpt.convert(sample(RICH), tmp_path / "out"), truth(RICH)["emb.weight/fp32"]
    path = tmp_path / "out/zero/emb.weight/fp32.pt"
    path.write_bytes(path.read_bytes().replace(expected[-1].tobytes(), (-expected[-1]).tobytes()))
    checkpoint = unickpt.open(output)
    for _ in range(2):
        with pytest.raises(unickpt.DamagedCheckpointError, match="emb.weight/fp32.pt"):
            checkpoint.read("emb.weight", region=0)
    np.testing.assert_array_equal(unickpt.open(output, verify=False).read("emb.weight", region=-1), -expected[-1])


def test_a_comparison_cannot_be_mistaken_for_a_truth_value():
    with pytest.raises(TypeError, match="same"):
        bool(unickpt.diff(sample(RICH), sample(RICH)))


@pytest.mark.parametrize("has_swap_files", [True, False], ids=["with-swap-files", "without"])
def test_nvme_offload_without_the_names_of_its_files_is_refused_before_anything_is_written(has_swap_files, copy, cli):
    def offload(root):
        root["ds_config"]["zero_optimization"]["offload_optimizer"] = {"device": "nvme"}

    def swap_out(root):
        saved, empty = root["optimizer_state_dict"], StoredTensor.of(np.zeros(0, "float32"))
        saved["fp32_flat_groups"] = [empty for _ in saved["fp32_flat_groups"]]
        for state in saved["optimizer_state_dict"]["state"].values():
            state.update(exp_avg=empty, exp_avg_sq=empty)

    saved = copy(STAGE3)
    for path in list(tag_of(saved).iterdir()):
        edit(path, swap_out if "optim" in path.name else offload)
    if has_swap_files:
        (tag_of(saved) / "offloaded_tensors/rank0").mkdir(parents=True)
    before = sorted(saved.rglob("*"))
    for call in (unickpt.convert, unickpt.open):
        with pytest.raises(unickpt.UnsupportedCheckpointError, match="NVMe offload.*save_16bit_model"):
            call(saved)
    assert sorted(saved.rglob("*")) == before
    status, out, _ = cli("inspect", saved)
    assert status == 0 and "NVMe offload" in out
