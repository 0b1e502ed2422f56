"""Optimizers other than torch's Adam, on the layout that saved them and on others."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from torch.distributed import checkpoint
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict

import unickpt
from tests.differential import cases
from tests.support import jobs
from tests.support.files import edit, flip_data_bit, tag_of
from tests.support.jobs import Job
from tests.support.loading import loaded, refused
from tests.support.optimizers import ELEMENT_WISE, SavedOnlyWithState, StrictGroupCountingAdam, WithBlankEntry
from tools.ranks import deepspeed, launch, torch
from unickpt import ModelMismatchError, UnsupportedCheckpointError

PLAIN = cases.Case((), "adamw", 2, "none", "fp32", 2, 2, (), 3, (), 2, 2)


def leg(case, folder, steps, load=unickpt.load, save=True):
    """The weights after `steps` more steps."""

    def work():
        engine = cases.start(case, seed=2 if load else 1)
        if load:
            load(engine, folder)
        weights = cases.train(engine, steps)
        if save:
            engine.save_checkpoint(str(folder))
        return weights

    return launch(case.dp, work)[0]


def refusal(case, folder):
    def work():
        with pytest.raises(unickpt.UnickptError) as raised:
            unickpt.load(cases.start(case, seed=2), folder)
        return raised.value

    return launch(case.dp, work)[0]


@pytest.mark.parametrize(
    ("optimizer", "stage", "dtype"),
    [
        ("8-bit", 2, "bf16"),
        ("8-bit", 3, "fp32"),
        ("prodigy", 1, "fp32"),
        ("adafactor", 0, "fp32"),
        ("hf adafactor", 0, "bf16"),
        ("norms", 3, "fp32"),
        ("own key", 1, "fp32"),
    ],
)
def test_any_state_resumes_where_it_was_saved_and_nowhere_else(optimizer, stage, dtype, tmp_path):
    case = replace(PLAIN, optimizer=optimizer, stage=stage, dtype=dtype)
    leg(case, tmp_path, 3, load=None)
    np.testing.assert_array_equal(leg(case, tmp_path, 2, save=False), leg(case, tmp_path / "whole", 5, load=None))
    error = refusal(replace(case, dp=1, stage=2), tmp_path)
    assert type(error) is UnsupportedCheckpointError and "load_optimizer_states=False" in str(error)
    with pytest.raises(UnsupportedCheckpointError):
        unickpt.reshape(tmp_path, tmp_path / "new/step3", dp=1, zero_stage=2)
    assert not (tmp_path / "new").exists() and unickpt.verify(tmp_path).ok


def test_an_optimizers_own_entry_of_zero_is_state_too(tmp_path):
    case = replace(PLAIN, optimizer="own key")
    leg(case, tmp_path, 0, load=None)
    np.testing.assert_array_equal(leg(case, tmp_path, 2, save=False), leg(case, tmp_path / "whole", 2, load=None))
    error = refusal(replace(case, dp=1), tmp_path)
    assert type(error) is UnsupportedCheckpointError and "calls" in str(error)


@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("kind", [WithBlankEntry, SavedOnlyWithState])
def test_an_optimizers_own_saving_is_no_obstacle_to_another_layout(kind, stage, tmp_path, monkeypatch):
    monkeypatch.setitem(ELEMENT_WISE, "own saving", kind)
    case = replace(PLAIN, optimizer="own saving")
    leg(case, tmp_path, 3, load=None)
    found = leg(replace(case, dp=1, stage=stage), tmp_path, 2)
    np.testing.assert_allclose(found, leg(case, tmp_path / "whole", 5, load=None), atol=1e-6)


@pytest.mark.parametrize(("optimizer", "features"), [("adafactor", ()), ("hf adafactor", ("tied",))], ids=str)
def test_without_zero_factored_state_resumes_on_another_dp(optimizer, features, tmp_path):
    """With the tie, each factor of rows has the shape of some bias."""
    case = replace(PLAIN, optimizer=optimizer, features=features, stage=0)
    leg(case, tmp_path, 3, load=None)
    np.testing.assert_array_equal(leg(replace(case, dp=1), tmp_path, 2), leg(case, tmp_path / "whole", 5, load=None))


def test_without_zero_parameters_in_another_order_are_refused(tmp_path, monkeypatch):
    case, groups = replace(PLAIN, stage=0, dp=1), cases._groups
    leg(case, tmp_path, 3, load=None)
    monkeypatch.setattr(cases, "_groups", lambda *args: [g | {"params": g["params"][::-1]} for g in groups(*args)])
    assert "the state at the position of" in str(refusal(case, tmp_path))


def test_state_that_is_loaded_as_saved_is_checked_too(tmp_path):
    case = replace(PLAIN, optimizer="prodigy")
    leg(case, tmp_path, 3, load=None)
    flip_data_bit(tag_of(tmp_path) / "zero_pp_rank_1_mp_rank_00_optim_states.pt")
    assert "CRC-32" in str(refusal(case, tmp_path))


@pytest.mark.parametrize(
    ("old", "new"), [((1, 2), (2, 2)), ((3, 1), (2, 2)), ((2, 2), (1, 1)), ((2, 2), (2, 2))], ids=str
)
def test_deepspeeds_muon_resumes_on_other_ranks(old, new, tmp_path):
    saved, live = (replace(PLAIN, optimizer="muon", dp=dp, stage=stage) for dp, stage in (old, new))
    start, expected = leg(saved, tmp_path / "saved", 3, load=None), leg(saved, tmp_path / "whole", 5, load=None)
    found = leg(live, tmp_path / "saved", 2, save=False)
    assert np.linalg.norm(found - expected) < 0.01 * np.linalg.norm(expected - start)
    unickpt.reshape(tmp_path / "saved", tmp_path / "new/step3", dp=live.dp, zero_stage=live.stage)
    assert unickpt.diff(tmp_path / "saved", tmp_path / "new").differences == []
    by_deepspeed = leg(live, tmp_path / "new", 2, load=lambda engine, folder: engine.load_checkpoint(str(folder)))
    np.testing.assert_array_equal(by_deepspeed, found)


class Blocks(torch.nn.Module):
    """Every parameter is a multiple of six blocks."""

    def __init__(self, features):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(48, 64), torch.nn.Linear(64, 24, bias=False)

    def forward(self, tokens):
        return self.head(self.embed(tokens))


@pytest.mark.parametrize(
    ("old", "new"), [((2, 2), (3, 1)), ((3, 3), (2, 2)), ((2, 0), (2, 3)), ((2, 1), (1, 0))], ids=str
)
def test_8_bit_state_moves_where_its_blocks_stay_whole(old, new, tmp_path, monkeypatch):
    monkeypatch.setattr(cases, "Model", Blocks)
    saved, live = (replace(PLAIN, optimizer="8-bit", groups=1, dp=dp, stage=stage) for dp, stage in (old, new))
    leg(saved, tmp_path, 3, load=None)
    np.testing.assert_allclose(
        leg(live, tmp_path, 2, save=False), leg(saved, tmp_path / "whole", 5, load=None), atol=1e-6
    )
    assert "cut its blocks" in str(refusal(replace(live, dp=4, stage=1), tmp_path))


@pytest.mark.parametrize(
    ("saved", "live", "error"),
    [
        ({"optimizer": "hf adafactor", "dp": 1}, {"optimizer": "hf adafactor", "stage": 0}, ModelMismatchError),
        ({"optimizer": "adafactor"}, {"optimizer": "adafactor", "stage": 0}, ModelMismatchError),
        ({}, {"optimizer": "unknown"}, ModelMismatchError),
        ({}, {"optimizer": "8-bit", "dp": 1}, ModelMismatchError),
        ({"optimizer": "8-bit"}, {}, ModelMismatchError),
        ({"optimizer": "norms", "stage": 0}, {"optimizer": "norms"}, UnsupportedCheckpointError),
    ],
    ids=str,
)
def test_state_that_would_fail_at_the_first_step_is_refused(saved, live, error, tmp_path):
    leg(replace(PLAIN, **saved), tmp_path, 3, load=None)
    assert type(refusal(replace(PLAIN, **live), tmp_path)) is error


@pytest.mark.parametrize("optimizer", ["apex", "te"])
@pytest.mark.parametrize("stage", [1, 3])
def test_a_step_that_lives_in_the_group_survives_two_resumes(optimizer, stage, tmp_path):
    case = replace(PLAIN, optimizer=optimizer, stage=stage)
    leg(case, tmp_path, 3, load=None)
    leg(replace(case, dp=1), tmp_path, 7)
    assert unickpt.open(tmp_path).optimizer_step == 10
    np.testing.assert_allclose(leg(case, tmp_path, 2), leg(case, tmp_path / "whole", 12, load=None), atol=1e-6)


@pytest.mark.parametrize("dp", [2, 1])
@pytest.mark.parametrize("change", ["subclass", "hook"])
def test_a_changed_fused_adam_gets_the_step_of_torchs(change, dp, tmp_path, monkeypatch):
    def changed(groups):
        if change == "subclass":
            return type("Own", (StrictGroupCountingAdam,), {})(groups)
        (optimizer := StrictGroupCountingAdam(groups)).register_load_state_dict_post_hook(lambda _: None)
        return optimizer

    leg(PLAIN, tmp_path, 3, load=None)
    monkeypatch.setitem(ELEMENT_WISE, "te", changed)
    leg(replace(PLAIN, optimizer="te", dp=dp), tmp_path, 2)
    assert [group["step"] for group in unickpt.open(tmp_path).param_groups] == [5, 5]


def test_exports_keep_a_step_that_lives_in_the_group(tmp_path):
    leg(replace(PLAIN, optimizer="apex"), tmp_path / "saved", 3, load=None)
    unickpt.convert(tmp_path / "saved", tmp_path / "model.pt", to="torch", with_optimizer=True)
    unickpt.convert(tmp_path / "saved", tmp_path / "model.ckpt", to="lightning")
    unickpt.convert(tmp_path / "saved", tmp_path / "dcp", to="dcp")
    dcp_to_torch_save(tmp_path / "dcp", tmp_path / "dcp.pt")
    for state in (
        torch.load(tmp_path / "model_optimizer.pt"),
        torch.load(tmp_path / "model.ckpt")["optimizer_states"][0],
        torch.load(tmp_path / "dcp.pt", weights_only=False)["optim"],
    ):
        assert [group["step"] for group in state["param_groups"]] == [3, 3]


def test_an_export_of_deepspeeds_schedule_moves_one_of_torchs_to_its_step(tmp_path):
    leg(replace(PLAIN, scheduler="warmup"), saved := tmp_path / "saved", 3, load=None)
    output = unickpt.convert(saved, tmp_path / "dcp", to="dcp")
    assert unickpt.open(output).lr_scheduler == unickpt.open(saved).lr_scheduler
    for source in ({"checkpoint_id": output.destination}, {"storage_reader": unickpt.storage_reader(saved)}):
        checkpoint.load(state := {"lr_scheduler": {"last_epoch": 0}}, **source)
        assert state["lr_scheduler"]["last_epoch"] == 3
    lightning = torch.load(unickpt.convert(saved, tmp_path / "run.ckpt", to="lightning"), weights_only=False)
    assert lightning["lr_schedulers"][0]["last_epoch"] == 3


def test_a_reshaped_dcp_reaches_its_milestones_and_names_a_shared_counter(tmp_path):
    def build():
        model = torch.nn.Linear(3, 3)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.5)
        return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [3], 0.5)

    def resumed():
        model, optimizer, scheduler = build()
        config = {"train_batch_size": 1, "zero_optimization": {"stage": 1, "reduce_bucket_size": 1000}}
        engine = deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]
        engine.load_checkpoint(str(tmp_path / "new"))
        engine.backward(engine(torch.ones(3)).sum())
        engine.step()
        return engine.get_lr()

    model, optimizer, scheduler = build()
    for trained in ([model.weight], model.parameters()):
        sum(parameter.sum() for parameter in trained).backward()
        optimizer.step()
        scheduler.step()
    weights, state = get_state_dict(model, optimizer)
    checkpoint.save(
        {"model": weights, "optim": state, "scheduler": scheduler.state_dict()}, checkpoint_id=tmp_path / "old"
    )
    notes = unickpt.reshape(tmp_path / "old", tmp_path / "new/step2", dp=1, zero_stage=1).notes
    assert launch(1, resumed) == [[0.25]] and "had taken 1 to 2 steps" in str(notes)


def test_a_stale_step_in_the_state_gives_way_to_the_groups(tmp_path):
    def plant(root):
        for state in root["optimizer_state_dict"]["base_optimizer_state"]["state"].values():
            state["step"] = 3

    case, saved = replace(PLAIN, optimizer="te"), tmp_path / "saved"
    leg(case, saved, 10, load=None)
    for shard in tag_of(saved).glob("*optim_states.pt"):
        edit(shard, plant)
    unickpt.convert(saved, tmp_path / "model.pt", to="torch", with_optimizer=True)
    assert {int(state["step"]) for state in torch.load(tmp_path / "model_optimizer.pt")["state"].values()} == {10}
    expected = leg(case, tmp_path / "whole", 12, load=None)
    unickpt.reshape(saved, tmp_path / "new/step10")
    by_deepspeed = leg(case, tmp_path / "new", 2, load=lambda engine, folder: engine.load_checkpoint(str(folder)))
    np.testing.assert_array_equal(by_deepspeed, expected)
    np.testing.assert_array_equal(leg(case, saved, 2), expected)


@pytest.mark.parametrize(("saved", "stage"), [("fused", 0), ("apex", 2)])
def test_torchs_adam_gets_the_step_of_a_fused_one_for_every_parameter(saved, stage, tmp_path):
    jobs.uninterrupted(Job(dp=1, stage=stage, optimizer=saved), tmp_path)
    assert loaded(Job(dp=1, stage=0), tmp_path).after.state["steps"] == [jobs.SAVED_AT]


@pytest.mark.parametrize("scheduler", ["lambda", "step", "cosine", "sequential", "warmup"])
@pytest.mark.parametrize("is_first", [False, True])
def test_a_new_group_joins_the_schedule_where_it_stands(scheduler, is_first, tmp_path, monkeypatch):
    def groups(model, case):
        new = [{"params": list(model.middle.parameters()), "lr": 0.001}] if not case.features else []
        old = [{"params": [p for name, p in model.named_parameters() if "middle" not in name], "lr": 0.02}]
        return new + old if is_first else old + new

    def rates(load):
        engine = cases.start(replace(case, dp=1), seed=2)
        unickpt.load(engine, tmp_path) if load else cases.train(engine, 3)
        seen = []
        for _ in range(3):
            seen += [group["lr"] for group in engine.optimizer.param_groups]
            cases.train(engine, 1)
        return seen

    monkeypatch.setattr(cases, "_groups", groups)
    case = replace(PLAIN, scheduler=scheduler)
    leg(replace(case, features=("frozen",)), tmp_path, 3, load=None)
    assert launch(1, lambda: rates(True))[0] == pytest.approx(launch(1, lambda: rates(False))[0], rel=1e-12)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_the_loss_scale_grows_at_the_step_that_it_would_have(stage, tmp_path):
    job = Job(stage=stage, dtype="fp16", config={"fp16": {"enabled": True, "initial_scale_power": 4}})
    job.config["fp16"]["loss_scale_window"] = jobs.SAVED_AT + 1
    original = jobs.uninterrupted(job, tmp_path)
    assert original.after.state["loss scale"][0] == 2 * original.before.state["loss scale"][0]
    other = job.but(dp=1, config={"fp16": {"enabled": True, "initial_scale_power": 9, "loss_scale_window": 50}})
    run = jobs.resumed_by_plugin(other, tmp_path)
    jobs.assert_goes_on(run, original)
    assert run.after.state["loss scale"] == original.after.state["loss scale"]


MOE = Job("moe", stage=0, ep=2)


@pytest.mark.parametrize(("dtype", "dp"), [("fp32", 2), ("fp16", 2), ("fp32", 4)])
def test_experts_without_zero_keep_their_state(dtype, dp, original):
    run = original(MOE.but(dtype=dtype))
    jobs.assert_goes_on(jobs.resumed_by_plugin(MOE.but(dtype=dtype, dp=dp), run.folder), run)


def test_experts_without_zero_need_their_own_ep(original):
    assert "same groups" in refused(MOE.but(ep=1), original(MOE).folder, UnsupportedCheckpointError)


@pytest.mark.parametrize("ranks", [[0], [1], [0, 1]], ids=str)
def test_a_lost_optimizer_of_an_ep_rank_is_damage(ranks, original, copy):
    tag = tag_of(copy(original(MOE).folder))
    assert unickpt.verify(tag).ok
    for rank in ranks:
        (tag / f"expp_rank_{rank}_mp_rank_00_optim_states.pt").unlink()
    assert f"expp_rank_{ranks[0]}" in unickpt.verify(tag).problems[0]
    assert "expp_rank" in refused(MOE, tag, unickpt.DamagedCheckpointError)
    assert len(unickpt.open(tag, weights_only=True)) > 20


def test_experts_resume_from_a_save_that_records_only_the_path_of_its_configuration(original, copy):
    job = Job("moe", dp=4, ep=2)
    run = original(job)
    folder = copy(run.folder)
    edit(tag_of(folder) / "mp_rank_00_model_states.pt", lambda root: root.update(ds_config="ds_config.json"))
    jobs.assert_goes_on(jobs.resumed_by_plugin(job, folder), run)


def test_deepspeeds_fused_adam_without_zero_gives_every_parameter_the_step_that_it_used(tmp_path):
    from deepspeed.ops.adam import fused_adam

    def start(optimizer):
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        config = {"train_micro_batch_size_per_gpu": 1}
        return deepspeed.initialize(model=model, optimizer=optimizer(model.parameters()), config=config)[0]

    def save():
        with mock.patch.object(fused_adam, "FusedAdamBuilder"):  # its own counting, without the CUDA kernel
            engine = start(fused_adam.FusedAdam)
        for _ in range(5):
            engine.backward(engine(torch.ones(1, 2)).sum())
            engine.step()
        engine.save_checkpoint(str(tmp_path))

    def load():
        unickpt.load(engine := start(torch.optim.AdamW), tmp_path)
        return [int(state["step"]) for state in engine.optimizer.state.values()]

    launch(1, save)
    assert launch(1, load) == [[5] * 4]
