"""The plugin refuses what the commands refuse, on every rank, and loads what they accept."""

import os
import shutil

import numpy as np
import pytest

import unickpt
from tests.support.files import edit, flip_data_bit, overwrite, save_legacy, save_pickle, tag_of
from tests.support.jobs import Job
from tests.support.loading import loaded, refused
from unickpt import AmbiguousCheckpointError, DamagedCheckpointError, UnsafeCheckpointError
from unickpt.containers import torch_load
from unickpt.core.objects import Global, Inert

SOURCE, TARGET = Job(dp=4, dtype="bf16", stage=2), Job(dp=2, dtype="bf16")
MODEL = "mp_rank_00_model_states.pt"
SHARD = "bf16_zero_pp_rank_3_mp_rank_00_optim_states.pt"


@pytest.fixture
def saved(original, copy):
    return copy(original(SOURCE).folder, "run [1] (größe)")


def dangle(path):
    path.unlink()
    path.symlink_to("unmounted")


def at_another_step(root):
    for state in root["optimizer_state_dict"]["base_optimizer_state"]["state"].values():
        state["step"] = overwrite(state["step"], lambda step: step.fill(99))


def with_other_masters(root):
    masters = root["optimizer_state_dict"]["single_partition_of_fp32_groups"]
    masters[:] = [overwrite(master, lambda values: values.fill(7)) for master in masters]


def putting(**entries):
    return lambda path: edit(path, lambda root: root.update(entries))


FAULTS = {
    "has no model file": (MODEL, os.unlink, DamagedCheckpointError),
    "dangling link": (SHARD, dangle, DamagedCheckpointError),
    "optimizer step": (SHARD, lambda path: edit(path, at_another_step), DamagedCheckpointError),
    "do not round": (SHARD, lambda path: edit(path, with_other_masters), DamagedCheckpointError),
    "is at step 9": (MODEL, putting(global_steps=9), DamagedCheckpointError),
    "os.getcwd": (SHARD, putting(extra=Inert(Global("os", "getcwd"))), UnsafeCheckpointError),
    "dp_world_size": (MODEL, putting(dp_world_size=10**9), UnsafeCheckpointError),
    "nesting": (SHARD, lambda path: save_pickle(b"]" * 999 + b"a" * 998 + b".", path), UnsafeCheckpointError),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_every_rank_refuses_before_the_engine_changes(cause, saved):
    name, change, kind = FAULTS[cause]
    change(tag_of(saved) / name)
    message = refused(TARGET, saved, kind)
    assert name in message and cause in message


def test_a_flipped_bit_in_an_output_even_if_not_strict(saved, tmp_path):
    unickpt.convert(saved, tmp_path / "output")
    flip_data_bit(path := min(tmp_path.glob("output/zero/*/exp_avg.pt")))
    assert str(path) in refused(TARGET, tmp_path / "output", DamagedCheckpointError, untouched=False, strict=False)


def test_several_tags_and_no_pointer_are_listed(saved):
    shutil.copytree(tag_of(saved), saved / "best")
    tag_of(saved).rename(saved / "warm")
    (saved / "latest").unlink()
    assert "best, warm" in refused(TARGET, saved, AmbiguousCheckpointError)


def test_an_untidy_folder_loads_as_a_clean_one(original, saved, tmp_path):
    tag = tag_of(saved).rename(saved / "my tag")
    (saved / "latest").write_bytes("\ufeffmy tag\r\n".encode())
    for name in (f"._{SHARD}", f"{SHARD}.bak", f"{MODEL[:-3]} (1).pt", ".DS_Store"):
        (tag / name).write_bytes(b"\0")
    save_legacy(torch_load.load(str(tag / SHARD)).root, tag / SHARD)
    (tag / MODEL).symlink_to((tag / MODEL).rename(tmp_path / "blob"))
    clean, untidy = loaded(TARGET, original(SOURCE).folder), loaded(TARGET, f"{saved}/")
    assert all(np.array_equal(value, untidy.after.tensors[key]) for key, value in clean.after.tensors.items())
    assert not untidy.is_untouched and untidy.after.state == clean.after.state
    assert "No checksums" in untidy.log and SHARD in untidy.log
