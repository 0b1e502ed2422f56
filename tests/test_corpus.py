"""Real checkpoints, against the truth that was taken from their live jobs."""

import json

import ml_dtypes  # noqa: F401 (lets safetensors read bfloat16)
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import unickpt
from tests.support.paths import cases

CASES = cases("ds0.", "megatron-")


def has_no_names(case):
    return not any(case.glob("ckpt/*/*optim_states.pt"))


def but_for_batch_norm(warnings):
    """Each ZeRO-3 rank saves running statistics of its own."""
    return [text for text in warnings if not ("-zero3-" in text and "DP ranks saved different buffers" in text)]


def assert_identical(found, expected, key):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), key
    assert found.tobytes() == expected.tobytes(), key


@pytest.mark.parametrize("case", [case for case in CASES if not has_no_names(case)], ids=lambda case: case.name)
def test_source_and_output_match_the_truth(case, tmp_path):
    truth, facts = load_file(case / "truth.safetensors"), json.loads((case / "case.json").read_text())
    padded = load_file(case / "truth_padded.safetensors") if (case / "truth_padded.safetensors").exists() else {}
    output = unickpt.convert(case / "ckpt", tmp_path / "out", to="universal")
    assert but_for_batch_norm(output.warnings) == []
    for path in (case / "ckpt", output):
        checkpoint = unickpt.open(path)
        assert {f"{name}/{state}" for name in checkpoint for state in checkpoint.info(name).states} == truth.keys()
        for key, expected in truth.items():
            assert_identical(checkpoint.read(*key.split("/")), expected, key)
        for key, expected in padded.items():
            assert_identical(checkpoint.read(*key.split("/"), padded=True), expected, key)
        assert {key: getattr(checkpoint.layout, key) for key in ("tp", "pp", "dp", "ep")}.items() <= facts[
            "layout"
        ].items()
        if live := facts.get("live"):
            assert_training_state(checkpoint, facts, live)
        report = unickpt.verify(path)
        assert (report.problems, but_for_batch_norm(report.warnings)) == ([], [])
    assert unickpt.diff(case / "ckpt", output).differences == []

    for key, expected in truth.items():
        stored = torch.load(tmp_path / "out" / "zero" / f"{key}.pt", mmap=True)["param"]
        rows = stored[: len(expected)] if expected.shape else stored
        assert (
            rows.shape == expected.shape and rows.reshape(-1).view(torch.uint8).numpy().tobytes() == expected.tobytes()
        )


def assert_training_state(checkpoint, facts, live):
    assert checkpoint.aliases == facts["aliases"]
    assert checkpoint.layout.zero_stage == facts["layout"]["zero_stage"]
    for counter in ("global_steps", "skipped_steps", "global_samples"):
        assert getattr(checkpoint, counter) == live[counter]
    assert [checkpoint.optimizer_step] == (live["optimizer_step"] or [None])
    assert json.loads(json.dumps(checkpoint.lr_scheduler)) == live["lr_scheduler"]
    assert (checkpoint.loss_scaler or {"cur_scale": 1.0})["cur_scale"] == (live["loss_scale"] or 1.0)
    assert checkpoint.extra_state.keys() == live["extra_state"].keys()
    assert checkpoint.client_state.keys() >= facts["client_state"].keys()
    assert checkpoint.client_state["loss_history"] == facts["client_state"]["loss_history"]
    for group in checkpoint.param_groups:
        for name in group["params"] if "lr" in group else ():
            assert group["lr"] == live["param_groups"][live["param_group_of"][name]]["lr"]


@pytest.mark.parametrize("case", [case for case in CASES if has_no_names(case)], ids=lambda case: case.name)
def test_an_optimizer_without_names_is_refused_and_its_weights_can_be_had(case, tmp_path):
    with pytest.raises(unickpt.UnsupportedCheckpointError, match="stage 0.*--weights-only"):
        unickpt.convert(case / "ckpt", tmp_path / "out", to="universal")
    assert list(tmp_path.iterdir()) == []
    assert unickpt.verify(case / "ckpt").ok
    checkpoint = unickpt.open(unickpt.convert(case / "ckpt", tmp_path / "out", to="universal", weights_only=True))
    for key, expected in load_file(case / "truth.safetensors").items():
        if key.endswith("/fp32"):
            name = key.removesuffix("/fp32").replace("tied_modules.embed", "0")
            np.testing.assert_array_equal(
                checkpoint.read(name), expected.astype(checkpoint.info(name).dtype).astype("f4")
            )
