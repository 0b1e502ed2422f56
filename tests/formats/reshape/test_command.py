"""What `reshape` says, and what it refuses."""

import json

import pytest
import torch

import unickpt
from tests.support import jobs
from tests.support.files import digests
from tests.support.jobs import Job
from tests.support.paths import sample
from unickpt import OutputError, PlacementError, UnsupportedCheckpointError, UsageError
from unickpt.core.objects import StoredTensor
from unickpt.frameworks.megatron.rng import seed_state

MEGATRON, ZERO = sample("megatron-gpt-bf16-tp2pp2dp2"), sample("ds0.20-zero2-bf16-dp3-frozen-tied")
PIPELINE, MOE = sample("ds0.20-pipe-zero1-bf16-pp2-dp2"), sample("ds0.20-moe-zero2-bf16-ep2-dp2")


def test_a_dry_run_prints_the_layouts_the_files_and_the_batch_size(cli, tmp_path):
    status, output, _ = cli("reshape", MEGATRON, tmp_path / "step", "--tp", 4, "--pp", 1, "--dp", 3, "--dry-run")
    assert status == 0 and list(tmp_path.iterdir()) == []
    for text in ("TP2 x PP2 x DP2", "TP4 x PP1 x DP3", "bf16_zero_pp_rank_2_mp_rank_03_optim_states.pt", "KiB"):
        assert text in output
    assert "global batch size 8 no longer divides" in output and "Assumed" in output
    assert "from 112 to 128 rows, and each new one is the mean row" in output and "--padded-vocab-size 112" in output


@pytest.mark.parametrize("cuts", [["0,2,5"], ["2", "5"], ["[0, 2, 5, 8]"]])
def test_cuts_can_be_written_in_several_ways(cuts, cli, tmp_path):
    assert cli("reshape", PIPELINE, tmp_path / "step", "--pp", 3, "--pp-cuts", *cuts)[0] == 0
    stages = json.loads(cli("inspect", tmp_path, "--json", "--tensors")[1])["tensors"]
    assert [stages[name]["stages"] for name in ("1.weight", "4.weight", "5.weight")] == [[0], [1], [2]]
    assert stages["tied_modules.embed.weight"]["stages"] == [0, 2]
    assert (tmp_path / "latest").read_text() == "step"


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        (MEGATRON, {"tp": 3}, UsageError, "num_attention_heads.*TP can be 1, 2, 4\\."),
        (MEGATRON, {"pp": 3}, UsageError, "PP can be 1, 2, 4"),
        (MEGATRON, {"zero_stage": 2}, UsageError, "only up to ZeRO-1"),
        (MEGATRON, {"padded_vocab_size": 50}, UsageError, "smaller than the vocabulary"),
        (MEGATRON, {"padded_vocab_size": 111}, UsageError, "TP2 does not divide"),
        (PIPELINE, {"pp": 3}, UsageError, "give --pp-cuts"),
        (PIPELINE, {"pp": 3, "pp_cuts": [5, 2]}, UsageError, "rising order"),
        (PIPELINE, {"pp": 2, "pp_cuts": [0, 3, 5]}, UsageError, "does not fit the pipeline"),
        (ZERO, {"pp": 2}, UsageError, "not from a PipelineModule"),
        (ZERO, {"tp": 2}, PlacementError, r"(?s)nothing says how.*\[\[rule"),
        (ZERO, {"ep": 2}, UsageError, "no experts"),
        (ZERO, {"dp": 0}, UsageError, "--dp must be"),
        (ZERO, {"zero_stage": 3, "ds_config": {"zero_optimization": {"stage": 2}}}, UsageError, "--ds-config says 2"),
        (ZERO, {"ds_config": {"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}}, UsageError, "NVMe"),
        (ZERO, {"ds_config": "none.json"}, UsageError, "none.json"),
        (ZERO, {"ds_config": {"zero_optimization": {"sub_group_size": "big"}}}, UsageError, "must be a number"),
        (ZERO, {"ds_config": {"zero_optimization": {"round_robin_gradients": "false"}}}, UsageError, "true or false"),
        (PIPELINE, {"pp_cuts": "0,2"}, UsageError, "list of layer numbers"),
        (MOE, {"dp": 3}, UsageError, "--ep can be 1\\."),
        (MOE, {"tp": 2}, UnsupportedCheckpointError, "unickpt.run"),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_what_cannot_be_derived_is_refused_before_anything_is_written(source, options, error, message, tmp_path):
    with pytest.raises(error, match=message):
        unickpt.reshape(source, tmp_path / "step", **options)
    assert list(tmp_path.iterdir()) == []


def test_groups_that_do_not_follow_the_layers_are_not_recut(tmp_path, monkeypatch):
    groups, job = jobs.parameter_groups, Job("gpt", dp=1)
    monkeypatch.setattr(
        jobs, "parameter_groups", lambda *args: [g | {"params": g["params"][::-1]} for g in groups(*args)]
    )
    jobs.uninterrupted(job, tmp_path)
    with pytest.raises(UnsupportedCheckpointError, match="layer by layer.*unickpt.run"):
        unickpt.reshape(tmp_path, tmp_path / "step", pp_cuts=[4])
    assert unickpt.reshape(tmp_path, tmp_path / "step", dp=2).new_layout.dp == 2


def test_force_replaces_a_reshaped_checkpoint_and_never_a_jobs_own(copy, tmp_path):
    unickpt.reshape(ZERO, tmp_path / "step", dp=2)
    with pytest.raises(OutputError, match="--force"):
        unickpt.reshape(ZERO, tmp_path / "step", dp=4)
    unickpt.reshape(ZERO, tmp_path / "step", dp=1, force=True)
    assert len(list((tmp_path / "step").glob("*optim*"))) == 1
    before = digests(real := copy(ZERO))
    with pytest.raises(OutputError, match="not even --force"):
        unickpt.reshape(ZERO, real / "global_step3", dp=2, force=True)
    assert digests(real) == before


def test_new_random_states_are_those_of_a_seeded_generator():
    state = seed_state(None, StoredTensor.of(torch.get_rng_state().numpy()), 1234)
    assert state.record.data == torch.Generator().manual_seed(1234).get_state().numpy().tobytes()
    philox = seed_state(None, StoredTensor.of(torch.full((16,), 7, dtype=torch.uint8).numpy()), 1234)
    assert philox.record.data == (1234).to_bytes(8, "little") + bytes(8)


@pytest.mark.parametrize(
    ("config", "precision"),
    [
        ({"zero_optimization": {"round_robin_gradients": True}}, "bfloat16"),
        ({"train_batch_size": 8, "fp16": {"enabled": "auto"}, "bf16": {"enabled": "auto"}}, "bfloat16"),
        ({"train_batch_size": 8, "fp16": {"enabled": True}, "bf16": {"enabled": "auto"}}, "float16"),
        ({"train_batch_size": 8}, "float32"),
    ],
)
def test_what_a_configuration_leaves_open_is_the_sources(config, precision, tmp_path):
    notes = " ".join(unickpt.reshape(ZERO, tmp_path / "step", ds_config=config).notes)
    assert f"From --ds-config: {precision}," in notes and "names no stage" in notes
    assert ("precision changes" in notes) == (precision != "bfloat16")


def test_a_configuration_file_is_read_as_deepspeed_reads_it(tmp_path):
    (path := tmp_path / "config.json").write_text('{\n  // new\n  "zero_optimization": {"stage": 3.0,},\n}')
    assert unickpt.reshape(ZERO, tmp_path / "step", ds_config=path).new_layout.zero_stage == 3


@pytest.mark.parametrize("text", ["", "{", "{/* open", "[1]", '{"zero_optimization": {"stage": 1.5}}'])
def test_a_broken_configuration_file_is_refused(text, tmp_path):
    (path := tmp_path / "config.json").write_text(text)
    with pytest.raises(UsageError, match=r"config\.json: is no|not a whole number"):
        unickpt.reshape(ZERO, tmp_path / "step", ds_config=path)


def test_no_byte_of_the_source_is_read_twice(tmp_path):
    result, source = unickpt.reshape(ZERO, tmp_path / "step", dp=5, zero_stage=1), unickpt.open(ZERO)
    arrays = [(source.info(name).role, source.read(name)) for name in source]
    needed = sum(array.size * (2 + 3 * 4) if role == "trained" else array.nbytes for role, array in arrays)
    assert needed <= result.bytes_read < 1.05 * needed


def test_a_checkpoint_without_an_optimizer_is_pointed_to_the_flag_that_works(tmp_path):
    weights = unickpt.reshape(MEGATRON, tmp_path / "weights/step", weights_only=True)
    with pytest.raises(UnsupportedCheckpointError, match="has no optimizer.*--weights-only"):
        unickpt.reshape(weights, tmp_path / "tp4/step", tp=4)
    assert unickpt.diff(weights, unickpt.reshape(weights, tmp_path / "tp4/step", tp=4, weights_only=True)).same
