"""Real saves of three releases, against the live job's truth."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import unickpt
from tests.support.paths import DATA, core_sample
from tools.ranks import launch, torch
from unickpt.checkpoint.find import locate
from unickpt.formats.options import ReadOptions

FOLDERS = [DATA / "mcore", Path(f"{os.environ.get('UNICKPT_CORPUS')}-mcore")]
CASES = {case.name.removeprefix("mcore"): case for folder in FOLDERS[::-1] for case in folder.glob("mcore*")}
CORRUPT, LEGACY = "0.16-fullyreshardable-dp2-buckets", "0.16-torch-tp2-dp2-buckets"
BUCKETS, EXPERTS = "0.21-dpreshardable-gpt-pp2-dp2", "0.16-dpreshardable-moe-ep2-dp2"
ITERATION = "iter_0000003"


def truth_of(case):
    """By the saved name, the state, and the layer and the expert."""
    for key, values in load_file(CASES[case] / "truth.safetensors").items():
        name, state = key.split("/")
        at = tuple(map(int, re.findall(r"\.(\d+)\.", name)))
        name = re.sub(r"\.\d+\.", ".", name).replace("local_experts", "experts")
        name = name.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_")
        yield name.replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_"), state, at, values


def assert_is_true(path, case):
    checkpoint, counted = unickpt.open(path), 0
    for name, state, at, values in truth_of(case):
        np.testing.assert_array_equal(checkpoint.read(name, state)[at], values, err_msg=name, strict=True)
        counted += values.size
    assert counted == 3 * sum(np.prod(checkpoint.info(name).shape) for name in checkpoint)
    assert (checkpoint.optimizer_step, checkpoint.global_steps) == (3, 3)
    assert sorted(name for group in checkpoint.param_groups for name in group["params"]) == sorted(checkpoint.names)


def change(path, how):
    saved = torch.load(path, weights_only=False)
    how(saved)
    torch.save(saved, path)


@pytest.mark.parametrize("case", sorted(CASES.keys() - {CORRUPT}))
def test_every_format_gives_the_jobs_state(case, tmp_path):
    assert_is_true(source := CASES[case] / "ckpt", case)
    report = unickpt.verify(source)
    assert (report.problems, report.warnings) == ([], [])
    for to in ("megatron-core", "universal", "dcp"):
        assert_is_true(unickpt.convert(source, tmp_path / to, to=to), case)


def test_the_corrupt_save_of_one_release_is_refused_with_its_cause(cli, tmp_path):
    status, out, _ = cli("verify", source := core_sample(CORRUPT))
    assert status == 1 and "0.16.1" in out and "several buckets" in out
    for command in (["convert", source, tmp_path / "out", "--no-strict"], ["diff", source, source]):
        status, _, errors = cli(*command)
        assert status == 2 and "0.16.1" in errors and "--weights-only" in errors
    saved = unickpt.open(unickpt.convert(source, tmp_path / "out", to="safetensors", weights_only=True))
    for name, _, at, values in (entry for entry in truth_of(CORRUPT) if entry[1] == "fp32"):
        np.testing.assert_array_equal(saved.read(name)[at], torch.tensor(values).bfloat16().float())


def gathered(saved):
    return next(iter(saved[0].values()))


def test_the_gaps_are_neither_reported_nor_copied(copy, tmp_path):
    file = (source := copy(core_sample(LEGACY))) / ITERATION / "mp_rank_00" / "distrib_optim.pt"
    used = torch.tensor(np.concatenate([values.ravel() for _, state, _, values in truth_of(LEGACY) if state == "fp32"]))

    def poison(saved):
        gaps = ~torch.isin(gathered(saved)["param"], used)
        assert gaps.any()
        for state in ("param", "exp_avg", "exp_avg_sq"):
            gathered(saved)[state][gaps] = torch.nan

    change(file, poison)
    assert unickpt.verify(source).problems == []
    assert_is_true(unickpt.convert(source, tmp_path / "new", to="megatron-core"), LEGACY)


def test_an_order_that_the_contents_do_not_prove_is_refused(copy, tmp_path):
    file = (source := copy(core_sample(LEGACY))) / ITERATION / "mp_rank_01" / "distrib_optim.pt"
    change(file, lambda saved: gathered(saved).update(param=gathered(saved)["param"].roll(64)))
    with pytest.raises(unickpt.UnsupportedCheckpointError, match=r"in another order.*--weights-only"):
        unickpt.convert(source, tmp_path / "new", to="megatron-core", strict=False)
    change(file, lambda saved: gathered(saved).update(param=gathered(saved)["param"] * 1.1))
    with pytest.raises(unickpt.DamagedCheckpointError, match=r"mp_rank_01.*corrupt.*--weights-only"):
        unickpt.convert(source, tmp_path / "new", to="megatron-core", strict=False)
    assert "not masters" in unickpt.convert(source, tmp_path / "new", to="dcp", weights_only=True).warnings[0]


def with_args(**args):
    return "model_optim_rng.pt", lambda saved: vars(saved["args"]).update(args)


def fp8_buffer(saved):
    saved[0] = {(torch.uint8, torch.float32): gathered(saved)}


def remainders(saved):
    gathered(saved)["param"] = gathered(saved)["param"].to(torch.int16)


def other_module(saved):
    saved["model"]["decoder.own_norm.weight"] = torch.ones(24)


@pytest.mark.parametrize(
    ("name", "how", "cause"),
    [
        (*with_args(moe_mlp_glu_interleave_size=32), "--moe-mlp-glu-interleave-size"),
        ("distrib_optim.pt", fp8_buffer, "--fp8-param-gather"),
        ("distrib_optim.pt", remainders, "--use-precision-aware-optimizer"),
        ("model_optim_rng.pt", other_module, "decoder.own_norm.weight"),
    ],
    ids=["interleaved rows", "fp8", "remainders", "unknown module"],
)
def test_what_cannot_be_read_rightly_is_refused_by_name(name, how, cause, copy, tmp_path):
    for file in (source := copy(core_sample(LEGACY))).rglob(name):
        change(file, how)
    with pytest.raises(unickpt.UnsupportedCheckpointError, match=f"{cause}.*--weights-only"):
        unickpt.convert(source, tmp_path / "new", to="megatron-core")
    assert unickpt.convert(source, tmp_path / "new", to="dcp", weights_only=True).tensors


@pytest.mark.parametrize(
    ("case", "name"),
    [
        (LEGACY, "mp_rank_01/distrib_optim.pt"),
        (LEGACY, "mp_rank_01/model_optim_rng.pt"),
        (EXPERTS, "common.pt"),
        (EXPERTS, "__1_0.distcp"),
        (BUCKETS, ".metadata"),
    ],
)
def test_a_missing_file_is_named(case, name, copy, tmp_path):
    ((source := copy(core_sample(case))) / ITERATION / name).unlink()
    with pytest.raises(unickpt.DamagedCheckpointError, match=name):
        unickpt.convert(source, tmp_path / "new", to="megatron-core")
    assert not (tmp_path / "new").exists()


def test_a_flipped_bit_outside_the_samples_is_found(copy, tmp_path):
    tensor = (
        locate(source := copy(core_sample(BUCKETS))).read(ReadOptions()).tensors["embedding.word_embeddings.weight"]
    )
    record, start, _ = next(tensor.states["exp_avg"].pieces[0].copies[0].runs())
    data = bytearray(Path(record.path).read_bytes())
    data[record.offset + start] ^= 1
    Path(record.path).write_bytes(data)
    with pytest.raises(unickpt.DamagedCheckpointError, match="checksum"):
        unickpt.convert(source, tmp_path / "new", to="megatron-core")


def test_the_tracker_chooses_among_iterations(copy):
    source = copy(core_sample(BUCKETS))
    copy(source / ITERATION, "saved/iter_0000009")
    (source / "latest_checkpointed_iteration.txt").write_bytes(b"\xef\xbb\xbf3\r\n")
    assert unickpt.open(source).path == str(source / ITERATION)


@pytest.mark.parametrize(
    ("case", "sharding", "layout", "changes"),
    [
        (BUCKETS, "dp_reshardable", "TP1 x PP2 x DP2", ["DP"]),
        (LEGACY, "torch", "TP2 x PP1 x DP2", ["DP"]),
        (
            "0.12-modelspace-tp2-dp2",
            "fully_sharded_model_space",
            "TP2 x PP1 x DP2",
            ["DP", "TP", "PP", "EP", "buckets"],
        ),
    ],
)
def test_inspect_says_what_megatron_loads_by_itself(case, sharding, layout, changes, cli):
    text, facts = (cli("inspect", core_sample(case), *flags)[1] for flags in ([], ["--json"]))
    assert sharding in text and layout in text
    assert changes in json.loads(facts)["megatron_core"].values()


def test_workers_write_what_one_process_does(tmp_path):
    alone = unickpt.convert(core_sample(EXPERTS), tmp_path / "alone", to="megatron-core")
    launch(2, lambda: unickpt.convert(core_sample(EXPERTS), tmp_path / "both", to="megatron-core", distributed=True))
    for name in alone.files:
        assert (tmp_path / "both" / ITERATION / name).read_bytes() == (Path(alone) / name).read_bytes()
    assert (tmp_path / "both/latest_checkpointed_iteration.txt").read_text() == "3"


def test_version_1_of_the_output_opens_whole():
    assert_is_true(written := DATA / "formats" / "megatron-core-1", BUCKETS)
    assert unickpt.verify(written).ok and unickpt.diff(core_sample(BUCKETS), written).differences == []


def test_a_later_version_asks_for_an_upgrade(monkeypatch, tmp_path):
    monkeypatch.setattr("unickpt.formats.megatron_core.write.common_state.VERSION", 2)
    written = unickpt.convert(core_sample(BUCKETS), tmp_path / "new", to="megatron-core")
    with pytest.raises(unickpt.UnsupportedCheckpointError, match="Upgrade"):
        unickpt.open(written)
