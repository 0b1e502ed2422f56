"""Stock DeepSpeed resumes from what `reshape` writes, and a live engine of that layout saves the same shards."""

import json

import numpy as np
import pytest

import unickpt
from tests.support import jobs
from tests.support.files import tag_of
from tests.support.jobs import Job, assert_goes_on, resumed_by_stock
from tools.ranks import deepspeed, torch

FULL = Job(features=("frozen", "extra"))
BF16 = FULL.but(dtype="bf16")
ROUND_ROBIN = {"round_robin_gradients": True}
GPT = Job("gpt", tp=2, pp=2, dp=1, features=("frozen",))
MOE = Job("moe", dp=2, ep=2, stage=2, features=("frozen",))
GPT_CUTS = {1: None, 2: [0, 4], 3: [0, 3, 6, 8], 4: [2, 4, 6]}
EVERY_RELEASE = [
    (FULL.but(dp=3), FULL.but(dp=2)),
    (BF16.but(dp=3, stage=2, zero=ROUND_ROBIN), BF16.but(dp=2, stage=2, zero=ROUND_ROBIN)),
    (FULL.but(dp=3, stage=3, zero={"sub_group_size": 200}), FULL.but(dp=4, stage=2, zero=ROUND_ROBIN)),
    (FULL.but(dp=3), FULL.but(stage=3, zero={"sub_group_size": 300})),
    (BF16.but(dp=3, stage=2, zero=ROUND_ROBIN), BF16.but(dtype="bf16opt")),
    (GPT, GPT.but(tp=1, pp=3, dp=2)),
    (MOE, MOE.but(dp=4, ep=4)),
]
NEWEST_RELEASE = [
    (BF16.but(dtype="bf16opt"), BF16.but(dp=3, stage=3)),
    (BF16.but(dp=3, stage=3), BF16.but(stage=2, zero={"parameter_alignment": True} | ROUND_ROBIN)),
    (FULL.but(dtype="fp16", stage=2), FULL.but(dtype="fp16", dp=3, stage=3)),
    (FULL.but(dp=3), FULL.but(stage=2, zero={"offload_optimizer": {"device": "cpu"}})),
    (Job(stage=3, optimizer="sgd"), Job(dp=3, optimizer="sgd")),
    (Job(stage=2, optimizer="nadam"), Job(dp=3, stage=3, optimizer="nadam")),
    (GPT.but(tp=1, pp=1, dp=2), GPT.but(tp=4, pp=1)),
    (GPT.but(tp=1, pp=1, dp=2), GPT),
    (GPT.but(dp=2, dtype="bf16opt"), GPT.but(tp=1, pp=4, dtype="bf16opt")),
    (GPT, GPT.but(dp=2)),
    (MOE, MOE.but(dp=3, ep=1, stage=1)),
    (MOE.but(dp=4, zero=ROUND_ROBIN), MOE.but(dp=4, ep=1, zero=ROUND_ROBIN)),
    (MOE, MOE.but(dp=4, config={"use_data_before_expert_parallelism": True})),
    (Job("llama", tp=2, dp=1), Job("llama", dp=3, stage=3)),
    (Job("llama", tp=2, dp=1), Job("llama", tp=3, dp=1)),
    (Job("llama", tp=2, dp=1), Job("llama", tp=2, dp=2, stage=2)),
]


def reshape(folder, destination, job, **options):
    layout = {"dp": job.dp, "tp": job.tp, "pp": job.pp, "ep": job.ep, "ds_config": job.ds_config()}
    cuts = GPT_CUTS[job.pp] if job.model == "gpt" else None
    return unickpt.reshape(folder, destination, **layout | {"pp_cuts": cuts, "rules": job.rules} | options)


def assert_same(ours, theirs, where):
    if torch.is_tensor(theirs):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape) and torch.equal(ours, theirs), where
    elif isinstance(theirs, dict):
        assert ours.keys() == theirs.keys(), where
        for key in theirs:
            assert_same(ours[key], theirs[key], f"{where}/{key}")
    elif isinstance(theirs, list):
        assert len(ours) == len(theirs), where
        for at, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_same(*pair, f"{where}/{at}")
    else:
        assert getattr(ours, "__dict__", ours) == getattr(theirs, "__dict__", theirs), where


def assert_same_files(ours, theirs, job):
    names = {path.name for path in theirs.iterdir() if not path.name.startswith("expp_")}
    assert {path.name for path in ours.glob("*.pt")} == names
    for name in names:
        mine, live = (torch.load(folder / name, weights_only=False) for folder in (ours, theirs))
        if name.startswith("layer"):
            assert_same(mine, live, name)
        elif "optim" in name:
            mine, live = mine["optimizer_state_dict"], live["optimizer_state_dict"]
            # DeepSpeed's mappings are wrong under round robin.
            skipped = {"universal_checkpoint_info", *["param_slice_mappings"] * ("round_robin_gradients" in job.zero)}
            skipped |= set() if "parameter_alignment" in job.zero else {"param_alignment_paddings"}
            assert_same(*({key: each[key] for key in each.keys() - skipped} for each in (mine, live)), name)
        else:
            if "param_shapes" in live:  # 0.16 saves none for MoE
                assert [[*flat.items()] for flat in mine["param_shapes"]] == [
                    [*flat.items()] for flat in live["param_shapes"]
                ]
            assert_same(
                *({key: each[key] for key in ("module", "lr_scheduler", "global_steps")} for each in (mine, live)), name
            )


@pytest.mark.parametrize(
    ("source", "target"),
    [*(pytest.param(*pair, marks=pytest.mark.old_deepspeed) for pair in EVERY_RELEASE), *NEWEST_RELEASE],
    ids=str,
)
def test_a_reshaped_run_resumes_and_has_the_shards_that_a_live_engine_saves(source, target, original, tmp_path):
    run = original(source)
    output = reshape(run.folder, tmp_path / "ours" / "step", target)
    resumed = resumed_by_stock(target, tmp_path / "ours", universal=False)
    assert_goes_on(resumed, run)
    assert set(resumed.results) == {jobs.CLIENT_STATE["epoch"]}
    assert unickpt.diff(run.folder, output, rules=source.rules).differences == []
    assert unickpt.verify(output, rules=source.rules).problems == []
    jobs.resumed_by_plugin(target, run.folder, save_to=tmp_path / "live", rules=source.rules)
    assert_same_files(tmp_path / "ours" / "step", tag_of(tmp_path / "live"), target)


@pytest.mark.parametrize(("source", "target"), [EVERY_RELEASE[1], EVERY_RELEASE[5], EVERY_RELEASE[6]], ids=str)
def test_a_universal_source_and_the_recorded_options_serve_as_well(source, target, original, tmp_path):
    run = original(source)
    universal = unickpt.convert(run.folder, tmp_path / "universal", to="universal", rules=source.rules)
    result = reshape(universal, tmp_path / "out" / "step", target, ds_config=None, rules=None)
    assert any(note.startswith("Assumed from the source's recorded options") for note in result.notes)
    assert_goes_on(resumed_by_stock(target, tmp_path / "out", universal=False), run)


@pytest.mark.parametrize(
    "zero", [{}, ROUND_ROBIN, {"parameter_alignment": True}, {"elastic_checkpoint": True}], ids=str
)
def test_the_shards_show_the_options_of_a_job_that_gave_a_path(zero, tmp_path, monkeypatch):
    source, initialize, groups = BF16.but(dp=3, stage=2, zero=zero), deepspeed.initialize, jobs.parameter_groups
    monkeypatch.setattr(
        jobs, "parameter_groups", lambda *args: [g | {"params": g["params"][::-1]} for g in groups(*args)]
    )
    (path := tmp_path / "config.json").write_text(json.dumps(source.ds_config()))
    monkeypatch.setattr(deepspeed, "initialize", lambda config, **rest: initialize(config=str(path), **rest))
    run = jobs.uninterrupted(source, tmp_path / "saved")
    unickpt.reshape(run.folder, tmp_path / "out" / "step", dp=2)
    resumed = resumed_by_stock(source.but(dp=2), tmp_path / "out", universal=False)
    if "elastic_checkpoint" in zero:  # which saves no learning rates
        resumed.before.options, resumed.after = run.before.options, run.after
    assert_goes_on(resumed, run)


@pytest.mark.parametrize(("source", "target"), [("fp16", "bf16"), ("bf16", "fp16")])
def test_the_precision_can_change(source, target, original, tmp_path):
    run, job = original(Job(dtype=source, stage=2)), Job(dtype=target, dp=3, stage=3)
    reshape(run.folder, tmp_path / "step", job)
    resumed = resumed_by_stock(job, tmp_path, universal=False)
    jobs.assert_restored(resumed, run)
    assert jobs.drift(resumed, run) < 0.1


def test_an_fsdp_run_becomes_an_ordinary_zero_checkpoint(tmp_path):
    from tests.support import fsdp

    run = fsdp.uninterrupted(3, None, lambda run: fsdp.dcp.save(run.state(), checkpoint_id=tmp_path / "dcp"))
    unickpt.reshape(tmp_path / "dcp", tmp_path / "out" / "step", dp=2, zero_stage=3)
    assert_goes_on(
        jobs.resumed(fsdp.JOB.but(stage=3), lambda engine: engine.load_checkpoint(str(tmp_path / "out"))[0]), run
    )


@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeeds_own_tools_read_it(stage, original, tmp_path):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    run = original(Job(dp=3, features=("frozen", "no 0-dim")))
    output = unickpt.reshape(run.folder, tmp_path / "step", dp=4, zero_stage=stage)
    weights = get_fp32_state_dict_from_zero_checkpoint(str(tmp_path))
    for name, expected in run.before.working.items():
        np.testing.assert_array_equal(weights[name], expected, err_msg=name)
    jobs.ds_to_universal(output.destination, tmp_path / "theirs")
    jobs.assert_reads_as(unickpt.open(tmp_path / "theirs"), run.before)
