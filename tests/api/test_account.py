"""Every item of a source is carried, left out for a stated reason, or the command is refused."""

import json
from dataclasses import replace

import pytest

import unickpt
from tests.support import hub
from tests.support.paths import sample
from unickpt.checkpoint.find import locate
from unickpt.core.account import check_transform
from unickpt.core.edits import rename_tensors, without
from unickpt.core.report import Report
from unickpt.core.training import RankState
from unickpt.core.view_ops import narrow
from unickpt.formats import writers
from unickpt.formats.options import ReadOptions

FP16, FROZEN = sample("ds0.10-zero2-fp16-dp3"), sample("ds0.20-zero2-bf16-dp3-frozen-tied")
TRAINING = {"optimizer state", "optimizer step", "step", "samples", "loss scale", "schedule", "client state"}


def fates(result, fate):
    return {entry.item: entry.reason for entry in result.account if entry.fate == fate}


@pytest.mark.parametrize("to", ["universal", "dcp"])
def test_a_format_for_resuming_carries_every_item(to, tmp_path):
    result = unickpt.convert(FP16, tmp_path / "out", to=to, dry_run=True)
    assert fates(result, "carried").keys() == {"weights", *TRAINING} and not fates(result, "left out")


@pytest.mark.parametrize(
    ("options", "reason"), [({"to": "safetensors"}, "no place"), ({"to": "dcp", "weights_only": True}, "asked")]
)
def test_training_state_is_left_out_with_its_reason(options, reason, tmp_path):
    result = unickpt.convert(FP16, tmp_path / "out", dry_run=True, **options)
    assert fates(result, "left out")["optimizer state"] == reason and "weights" in fates(result, "carried")
    assert "optimizer state" not in fates(result, "carried")


def test_json_and_the_summary_show_the_account(cli, tmp_path):
    flags = ("--to", "safetensors", "--exclude-frozen", "--dry-run")
    saved, account = unickpt.open(FROZEN), json.loads(cli("convert", FROZEN, tmp_path, *flags, "--json")[1])["account"]
    frozen = [name for name in saved if saved.info(name).role == "frozen"]
    carried, left_out = (entry for entry in account if entry["item"] == "weights")
    assert (carried["count"], left_out["names"], left_out["reason"]) == (len(saved) - len(frozen), frozen, "asked")
    summary = cli("convert", FROZEN, tmp_path, *flags)[1]
    assert "Left out" in summary and frozen[0] in summary


def without_a_tensor(index):
    return without(index, [list(index.tensors)[2]])


def without_a_moment(index):
    name, tensor = list(index.tensors.items())[2]
    states = {key: view for key, view in tensor.states.items() if key != "exp_avg_sq"}
    return index.with_model(tensors={**index.tensors, name: replace(tensor, states=states)})


@pytest.mark.parametrize("to", ["universal", "dcp", "lightning"])
@pytest.mark.parametrize(("lose", "item"), [(without_a_tensor, "weights"), (without_a_moment, "optimizer state")])
def test_a_writer_that_skips_a_tensor_is_refused(to, lose, item, tmp_path, monkeypatch):
    writer = writers.WRITERS[to]
    careless = writer._replace(plan=lambda index, *rest: writer.plan(lose(index), *rest))
    monkeypatch.setitem(writers.WRITERS, to, careless)
    with pytest.raises(unickpt.UnsupportedCheckpointError, match=rf"lack its {item} \({unickpt.open(FP16).names[2]}"):
        unickpt.convert(FP16, tmp_path / "out", to=to)
    assert not list(tmp_path.iterdir())


def with_engine(index, **changes):
    rank = index.training.rank()
    return index.with_training(ranks=[RankState(rank.engine | changes, rank.client)])


def without_first_rows(index):
    name, tensor = next((name, tensor) for name, tensor in index.tensors.items() if len(tensor.shape) == 2)
    states = {key: narrow(view, 0, 1, view.shape[0] - 1) for key, view in tensor.states.items()}
    return index.with_model(tensors={**index.tensors, name: replace(tensor, states=states, working=None)})


@pytest.mark.parametrize(
    ("transform", "item"),
    [
        (without_a_tensor, "weights"),
        (without_first_rows, "weights"),
        (without_a_moment, "optimizer state"),
        (lambda index: with_engine(index, global_steps=0), "step"),
        (lambda index: with_engine(index, lr_scheduler=None), "schedule"),
        (lambda index: index.with_training(optimizer_state={}), "loss scale"),
        (lambda index: index.with_training(ranks=[RankState(index.training.rank().engine, {})]), "client state"),
    ],
)
def test_a_transform_that_loses_an_item_is_refused(transform, item):
    index = locate(FP16).read(ReadOptions())
    with pytest.raises(unickpt.UnsupportedCheckpointError, match=f"would lack its {item}"):
        check_transform(index, transform(index))


def test_a_reason_for_one_tensor_excuses_no_other():
    index, report = locate(FP16).read(ReadOptions()), Report()
    first, second = list(index.tensors)[:2]
    report.omit_tensors([index.tensors[first]], "asked", "a flag")
    check_transform(index, rename_tensors(without(index, [first]), "new.{}".format).with_omissions(report.omissions))
    with pytest.raises(unickpt.UnsupportedCheckpointError, match=second):
        check_transform(index, without(index, [first, second]).with_omissions(report.omissions))


def test_a_translation_says_what_the_other_trainer_has_no_place_for(tmp_path):
    result = unickpt.convert(hub.LLAMA.checkpoint, tmp_path / "out", to="dcp", names="hf", dry_run=True)
    assert fates(result, "left out") == dict.fromkeys(["weights", "client state", "schedule"], "no place")
    assert fates(result, "carried").keys() >= {"weights", "optimizer state", "optimizer step", "step", "samples"}
