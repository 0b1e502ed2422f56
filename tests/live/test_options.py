"""`load_checkpoint`'s options, models that differ from the saved one, and what the plugin says."""

from dataclasses import replace

import numpy as np
import pytest

import unickpt
from tests.support import jobs, models
from tests.support.jobs import Job
from tests.support.loading import attempt, loaded, refused
from tools import gpt
from tools.ranks import torch

SOURCE = Job(dp=3, stage=2, dtype="bf16", features=("frozen", "extra"))
TARGET = SOURCE.but(dp=2)


def edit_model(monkeypatch, change):
    build = models.build

    def edited(job, seed):
        model = build(job, seed)
        change(model)
        return model

    monkeypatch.setattr(models, "build", edited)


def assert_weights(outcome, run, renamed=lambda name: name):
    for (name, state), expected in run.before.tensors.items():
        if state in ("fp32", "value"):
            np.testing.assert_array_equal(outcome.after.tensors[renamed(name), state], expected, err_msg=name)
            np.testing.assert_array_equal(outcome.after.working[renamed(name)], run.before.working[name], err_msg=name)


@pytest.mark.old_deepspeed
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(
    "options",
    [{}, {"load_optimizer_states": False}, {"load_lr_scheduler_states": False}, {"load_module_only": True}],
    ids=str,
)
def test_options_mean_what_they_mean_to_deepspeed(stage, options, original):
    job = SOURCE.but(stage=stage, features=("frozen",))
    run = original(job)
    ours = loaded(job, run.folder, **options)
    theirs = attempt(job, lambda engine: engine.load_checkpoint(str(run.folder), **options))[0]
    assert_weights(ours, run)
    assert ours.after.tensors.keys() == theirs.after.tensors.keys()
    assert (ours.after.state, ours.after.options) == (theirs.after.state, theirs.after.options)
    (path, client), (their_path, their_client) = ours.result, theirs.result
    assert path == their_path
    of_the_old_layout = {"buffer_names", "shared_params", "optimizer", "sparse_tensor_module_names"}
    expected = {key for key in their_client if key not in of_the_old_layout and "param_" not in key}
    assert client.keys() - of_the_old_layout == expected
    assert all(client[key] == their_client[key] for key in expected)


def test_the_summary_names_both_layouts_and_a_changed_batch_size(original):
    log = loaded(TARGET.but(stage=3), original(SOURCE).folder).log
    assert "step 3" in log and "(TP1 x PP1 x DP3, ZeRO-2) into TP1 x PP1 x DP2, ZeRO-3" in log
    assert "global batch size changes from 12 to 8" in log


def test_loading_over_a_run_in_progress_rolls_it_back(original):
    run = original(SOURCE)

    def load(engine):
        jobs.train(engine, TARGET, 4)
        unickpt.load(engine, run.folder)

    jobs.assert_goes_on(jobs.resumed(TARGET, load), run)


def test_deepspeeds_accessors_see_the_loaded_state(original):
    run = original(SOURCE)

    def load(engine):
        unickpt.load(engine, run.folder)
        return jobs.deepspeed.utils.safe_get_full_optimizer_state(engine.module.last.weight, "exp_avg").numpy()

    np.testing.assert_array_equal(attempt(TARGET, load)[0].result, run.before.tensors["last.weight", "exp_avg"])


def test_missing_unexpected_and_misshapen_tensors_are_all_listed_before_anything_changes(original, monkeypatch):
    folder = original(SOURCE).folder

    def change(model):
        model.added = torch.nn.Linear(2, 2)
        model.last = torch.nn.Linear(19, 41)
        del model.norm

    edit_model(monkeypatch, change)
    message = refused(TARGET, folder, unickpt.ModelMismatchError)
    assert all(name in message for name in ("added.weight", "added.bias", "norm.weight", "last.weight", "[19, 41]"))
    assert "last.bias" in refused(TARGET, folder, unickpt.ModelMismatchError, load_module_strict=False)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_without_strictness_a_new_layer_keeps_its_values(stage, original, monkeypatch):
    run = original(SOURCE)
    edit_model(monkeypatch, lambda model: model.add_module("added", torch.nn.Linear(5, 3)))
    outcome = loaded(TARGET.but(stage=stage), run.folder, load_module_strict=False)
    assert_weights(outcome, run)
    np.testing.assert_array_equal(outcome.after.working["added.weight"], outcome.before.working["added.weight"])
    assert not outcome.after.tensors.get(("added.weight", "exp_avg"), np.zeros(1)).any()
    assert "added.weight" in outcome.log


def test_rename_serves_a_renamed_module(original, monkeypatch):
    run = original(SOURCE)
    edit_model(monkeypatch, lambda model: model._modules.update(final=model._modules.pop("last")))
    assert "rename=" in refused(TARGET, run.folder, unickpt.ModelMismatchError)
    assert "las" in refused(TARGET, run.folder, unickpt.UsageError, rename={"las": "final"})
    for rename in ({"last": "final"}, lambda name: name.replace("last.", "final.")):
        outcome = loaded(TARGET, run.folder, rename=rename)
        assert_weights(outcome, run, lambda name: name.replace("last.", "final."))
        assert outcome.after.options["final.weight"] == run.before.options["last.weight"]


def test_tying_what_was_trained_apart_is_refused(original, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        edit_model(patch, lambda model: setattr(model.head, "weight", torch.nn.Parameter(model.embed.weight + 1)))
        jobs.uninterrupted(SOURCE, tmp_path)
    assert "embed.weight and head.weight" in refused(TARGET, tmp_path, unickpt.ModelMismatchError)


@pytest.mark.parametrize("stage", [1, 3])
def test_an_absent_frozen_base_is_fine_and_reported(stage, tmp_path):
    jobs.uninterrupted(SOURCE.but(stage=stage), tmp_path, exclude_frozen_parameters=True)
    outcome = loaded(TARGET.but(stage=4 - stage), tmp_path)
    np.testing.assert_array_equal(outcome.after.working["middle.weight"], outcome.before.working["middle.weight"])
    assert "2 frozen parameters" in outcome.log and "middle.weight" in outcome.log


def test_a_parameter_can_be_thawed_or_frozen(original):
    run = original(SOURCE)
    outcome = loaded(TARGET.but(features=("extra",)), run.folder)
    np.testing.assert_array_equal(outcome.after.tensors["middle.bias", "fp32"], run.before.working["middle.bias"])
    assert not outcome.after.tensors["middle.bias", "exp_avg"].any() and "state is reset" in outcome.log
    thawed = original(SOURCE.but(features=("extra",)))
    frozen = loaded(TARGET.but(stage=3), thawed.folder)
    np.testing.assert_array_equal(frozen.after.working["middle.weight"], thawed.before.working["middle.weight"])


def test_extra_state_that_only_one_side_has_is_a_mismatch(original):
    for job, source in [(TARGET.but(features=("frozen",)), SOURCE), (TARGET, SOURCE.but(features=("frozen",)))]:
        assert "first._extra_state" in refused(job, original(source).folder, unickpt.ModelMismatchError)
        assert "first._extra_state" in loaded(job, original(source).folder, load_module_strict=False).log


def test_another_optimizer_is_refused_unless_it_starts_afresh(original):
    run, job = original(SOURCE), TARGET.but(optimizer="sgd")
    assert "momentum_buffer" in refused(job, run.folder, unickpt.ModelMismatchError)
    assert_weights(loaded(job, run.folder, load_optimizer_states=False), run)


def test_a_checkpoint_without_optimizer_state_does_not_pass_for_a_resume(original, tmp_path):
    unickpt.convert(original(SOURCE).folder, tmp_path / "weights", to="universal", weights_only=True)
    assert "load_optimizer_states=False" in refused(TARGET, tmp_path, unickpt.ModelMismatchError)


def test_a_checkpoint_from_before_the_first_step_loads(tmp_path):
    def save():
        jobs.start(SOURCE, seed=1).save_checkpoint(str(tmp_path))

    jobs.launch(3, save)
    assert not loaded(TARGET, tmp_path).is_untouched


def test_groups_that_were_merged_keep_the_jobs_values_where_they_disagree(original):
    outcome = loaded(TARGET.but(features=(*SOURCE.features, "one group")), original(SOURCE).folder, strict=False)
    assert "different lr, weight_decay" in outcome.log
    assert outcome.after.options["last.bias"]["weight_decay"] == 0.1


@pytest.mark.parametrize("module_only", [False, True])
def test_custom_load_fn_gets_the_modules_state_dict(module_only, original):
    run = original(SOURCE)

    def doubled(src, dst):
        dst.load_state_dict({key: value * 2 if key.endswith("bias") else value for key, value in src.items()})

    outcome = loaded(TARGET, run.folder, custom_load_fn=doubled, load_module_only=module_only)
    for name in ("middle.bias", "last.bias"):
        np.testing.assert_array_equal(outcome.after.working[name], 2 * run.before.working[name])
    expected = 2 * run.before.working["last.bias"] if module_only else run.before.tensors["last.bias", "fp32"]
    np.testing.assert_array_equal(outcome.after.tensors["last.bias", "fp32"], expected)


def test_strided_parameters_are_filled(tmp_path):
    def start(seed, stage):
        torch.manual_seed(seed)
        model = torch.nn.Conv2d(3, 4, 2)
        optimizer = torch.optim.AdamW(model.parameters())
        return jobs.deepspeed.initialize(model=model, optimizer=optimizer, config=Job(stage=stage).ds_config())[0]

    def work():
        saved, resumed = start(1, 2), start(2, 0)
        saved.backward(saved(torch.randn(1, 3, 4, 4)).square().sum())
        saved.step()
        saved.save_checkpoint(str(tmp_path))
        resumed.module.to(memory_format=torch.channels_last)
        unickpt.load(resumed, tmp_path)
        weight = resumed.module.weight
        assert not weight.is_contiguous() and torch.equal(weight, saved.module.weight)
        moments = jobs.deepspeed.utils.safe_get_full_optimizer_state(saved.module.weight, "exp_avg")
        assert torch.equal(resumed.optimizer.state[weight]["exp_avg"], moments)

    jobs.launch(1, work)


@pytest.mark.old_deepspeed
@pytest.mark.parametrize(
    "source", [Job("gpt", tp=2, pp=2, dp=1, features=("frozen",)), Job("llama", tp=2, dp=1)], ids=str
)
def test_an_unchanged_tp_needs_no_rules(source, original, monkeypatch):
    # Before 0.20 AutoTP records nothing, and takes the CPU accelerator's local rank for a device.
    if jobs.DEEPSPEED < (0, 20) and source.model == "llama":
        monkeypatch.setattr(type(jobs.deepspeed.get_accelerator()), "current_device", lambda _: "cpu")
    run = original(source)
    jobs.assert_goes_on(jobs.resumed_by_plugin(source.but(pp=1, dp=2), run.folder), run)


def test_a_shard_with_the_size_of_the_saved_tensor_is_not_taken_for_a_copy(monkeypatch, tmp_path):
    build = gpt.build
    monkeypatch.setattr(gpt, "build", lambda sizes, *rest: build(replace(sizes, vocabulary_multiple=64), *rest))
    source, name = Job("gpt", dp=1), "tied_modules.vocabulary.weight"
    jobs.uninterrupted(source, tmp_path)
    split = f"[[rule]]\nmatch = '{name}'\nplacement = 'split'\ndim = 0\n"
    (rules := tmp_path / "rules.toml").write_text(split + source.rules.read_text())
    assert name in refused(source.but(tp=2), tmp_path, unickpt.ModelMismatchError, rules=rules)


def test_a_cut_that_nothing_describes_shows_the_rule_to_write(original, monkeypatch, tmp_path):
    folder = original(Job("gpt", dp=1)).folder
    edit_model(monkeypatch, lambda model: vars(getattr(model, "2").down.weight).update(partition_dim=-1))
    monkeypatch.setattr(jobs.snapshot, "take", lambda *_: jobs.snapshot.Snapshot())
    (rules := tmp_path / "rules.toml").write_text(Job("gpt").rules.read_text().replace(r"(out|down)\.w", r"out\.w"))
    message = refused(Job("gpt", dp=1, tp=2), folder, unickpt.PlacementError, rules=rules)
    assert "2.down.weight is sharded over TP2" in message and r"match = '\d+\.down\.weight'" in message


def test_vocabulary_padding_comes_back_as_far_as_it_fits(monkeypatch, tmp_path):
    build = gpt.build
    monkeypatch.setattr(gpt, "build", lambda sizes, *rest: build(replace(sizes, vocabulary_multiple=12), *rest))
    source, name = Job("gpt", dp=1, tp=4), "tied_modules.vocabulary.weight"
    jobs.uninterrupted(source, tmp_path)
    saved = unickpt.open(tmp_path, rules=source.rules).read(name, padded=True)

    def load(engine):
        unickpt.load(engine, tmp_path, rules=source.rules)
        return engine.module.tied_modules.vocabulary.weight.detach().numpy()

    outcomes = attempt(source.but(tp=2), load)
    np.testing.assert_array_equal(np.concatenate([outcome.result for outcome in outcomes]), saved[:72])
    assert "from 96 to 72 rows" in outcomes[0].log and "--make-vocab-size-divisible-by 48" in outcomes[0].log


def test_an_engine_that_is_not_known_is_named(original):
    def load(engine):
        known = engine.optimizer
        engine.optimizer = type("NovelOptimizer", (), {"optimizer": known.optimizer})()
        try:
            unickpt.load(engine, original_folder)
        finally:
            engine.optimizer = known

    original_folder = original(SOURCE).folder
    for outcome in attempt(TARGET, load):
        assert isinstance(outcome.error, unickpt.UnsupportedEngineError) and "NovelOptimizer" in str(outcome.error)
