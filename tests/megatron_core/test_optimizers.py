"""The optimizers of real recipes: grouped experts with biases, and the precision-aware one."""

import numpy as np
import pytest
import torch

import unickpt
from tests.megatron_core import remainder_adam
from tests.support.core_jobs import BUCKETS, EP, EXPERTS, GPT, PP, RATES, TP, assert_same_state, launch_flags
from unickpt.core.objects import StoredTensor
from unickpt.core.view import View
from unickpt.frameworks.transformer_engine import remainders
from unickpt.transfer.reader import ViewReader

PRECISION_AWARE = f"{EXPERTS} {RATES} --bf16 --use-precision-aware-optimizer"
WITH_BIASES = (
    f"{GPT} {RATES} --hidden-size 64 --ffn-hidden-size 64 --num-layers 1 --num-experts 2 --no-bias-gelu-fusion"
)


def read_state(folder):
    checkpoint = unickpt.open(folder)
    return {
        (name, state): checkpoint.read(name, state) for name in checkpoint for state in checkpoint.info(name).states
    }


def test_grouped_experts_with_biases_are_read_in_transformer_engines_order(core, tmp_path):
    run = core(WITH_BIASES, steps=2, save=tmp_path / "run", stand_ins=True, experts="grouped")
    assert_same_state(read_state(tmp_path / "run"), run.state)


def test_a_sound_save_in_an_unknown_order_is_not_called_damaged(core, tmp_path):
    core(WITH_BIASES, steps=2, save=tmp_path / "run", stand_ins=True, experts="reversed")
    with pytest.raises(unickpt.UnsupportedCheckpointError, match="in another order"):
        unickpt.convert(tmp_path / "run", tmp_path / "out", to="megatron-core")
    assert unickpt.open(tmp_path / "run", weights_only=True).names


def test_masters_and_remainders_become_each_other_by_transformer_engines_arithmetic():
    bits = np.array([0, 0x3F808000, 0x3F807FFF, 0x3F818000, 0xBF80FFFF, 0x80000001, 0x3FFF8000], np.uint32)
    masters = np.concatenate([bits.view(np.float32), np.random.default_rng(0).normal(size=999).astype(np.float32)])
    weights, rest = remainder_adam.split(torch.from_numpy(masters))
    view = View.of("master", StoredTensor.of(masters).shard)
    with ViewReader() as reader:
        np.testing.assert_array_equal(reader.read(remainders.to_weight(view), dtype="float32"), weights.float())
        np.testing.assert_array_equal(reader.read(remainders.to_remainder(view)), rest)
        joined = remainders.join_master(remainders.to_weight(view), remainders.to_remainder(view))
        assert reader.read(joined).tobytes() == masters.tobytes()


@pytest.mark.parametrize("how", ["", "--dist-ckpt-optim-fully-reshardable"], ids=["buckets", "reshardable"])
def test_remainders_are_read_as_the_exact_masters(how, core, tmp_path):
    run = core(f"{PRECISION_AWARE} {EP} {how}", 2, steps=3, save=tmp_path / "run")
    found = read_state(tmp_path / "run")
    for (name, state), live in run.state.items():
        values = found[name, state]
        if state == "fp32":
            weight, rest = remainder_adam.split(torch.from_numpy(values))
            np.testing.assert_array_equal(weight.float(), run.weights[name], err_msg=name)
            values = rest.numpy()
        np.testing.assert_array_equal(values, live, err_msg=f"{name} {state}")

    result = unickpt.convert(tmp_path / "run", tmp_path / "new", to="megatron-core", ep=1)
    assert any("--like" in note for note in result.notes) and unickpt.verify(result).ok
    assert_same_state(core(f"{EXPERTS} --bf16 {launch_flags(result)} --seed 5").state, found)


def test_a_job_with_remainders_resumes_on_another_layout_live_and_with_its_own_loader(core, tmp_path):
    run = core(f"{PRECISION_AWARE} {EP}", 2, steps=3, save=tmp_path / "run")
    job = f"{PRECISION_AWARE} {PP} {BUCKETS} --seed 5"
    core(job, 2, steps=1, save=tmp_path / "sample")
    result = unickpt.convert(tmp_path / "run", tmp_path / "new", to="megatron-core", like=tmp_path / "sample")
    for resumed in (core(f"{job} {launch_flags(result)}", 2), core(f"{job} --load {tmp_path / 'run'}", 2, plugin=True)):
        assert_same_state(resumed.state, run.state)
        assert_same_state(*({(key, ""): values for key, values in each.weights.items()} for each in (resumed, run)))
        assert resumed.progress == run.progress
        np.testing.assert_allclose(resumed.losses, run.losses, atol=5e-3)
    assert_same_state(read_state(result), read_state(tmp_path / "run"))


def test_plain_masters_are_written_like_a_save_of_the_same_model_only(core, tmp_path):
    run = core(f"{GPT} {RATES} --bf16 {PP}", 2, steps=3, save=tmp_path / "run")
    job = f"{GPT} {RATES} --bf16 {TP} --use-precision-aware-optimizer --seed 5"
    core(job, 2, steps=1, save=tmp_path / "sample")
    result = unickpt.convert(tmp_path / "run", tmp_path / "new", to="megatron-core", like=tmp_path / "sample")
    resumed = core(f"{job} {launch_flags(result)}", 2, save=tmp_path / "again")
    assert_same_state(read_state(tmp_path / "again"), run.state)
    assert resumed.progress == run.progress
    core(f"{GPT} {RATES} --norm-epsilon 0.001", steps=1, save=tmp_path / "other")
    with pytest.raises(unickpt.ModelMismatchError, match="layernorm_epsilon"):
        unickpt.convert(tmp_path / "run", tmp_path / "bad", to="megatron-core", like=tmp_path / "other")
