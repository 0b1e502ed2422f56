"""Damage stops every command, which names the file and the cause and leaves no output."""

import errno
import os
import shutil

import numpy as np
import pytest

import unickpt
from tests.support.files import edit, flip_bit, flip_data_bit, overwrite, save_legacy, tag_of
from tests.support.paths import sample
from unickpt.containers import torch_load

WIDE = "ds0.20-zero1-bf16-dp11"
STAGE2 = "ds0.20-zero2-bf16-dp3-frozen-tied"
STAGE3 = "ds0.20-zero3-bf16-dp3-extrastate"
PIPE = "ds0.20-pipe-zero1-bf16-pp2-dp2"
AUTOTP = "ds0.20-autotp-zero1-bf16-tp2-dp2"
MOE = "ds0.20-moe-zero2-bf16-ep2-dp2"
MEGATRON = "megatron-gpt-bf16-tp2pp2dp2"
MODEL = "mp_rank_00_model_states.pt"
NO_STRICT = ["--no-strict"]


def shard(dp, mp=0):
    return f"bf16_zero_pp_rank_{dp}_mp_rank_{mp:02d}_optim_states.pt"


def rank_model(dp):
    return f"zero_pp_rank_{dp}_{MODEL}"


def masters(root):
    saved = root["optimizer_state_dict"]
    return saved.get("fp32_flat_groups") or saved["single_partition_of_fp32_groups"]


def states(root):
    saved = root["optimizer_state_dict"]
    return (saved.get("optimizer_state_dict") or saved["base_optimizer_state"])["state"].values()


def as_legacy(path):
    save_legacy(torch_load.load(str(path)).root, path)


@pytest.mark.parametrize(
    ("case", "name"),
    [
        *((WIDE, name) for name in (shard(0), shard(5), shard(10), MODEL)),
        *((STAGE3, name(dp)) for name in (shard, rank_model) for dp in range(3)),
        *((PIPE, f"layer_{layer:02d}-model_states.pt") for layer in (1, 2, 5)),
        *((PIPE, name) for name in (MODEL, "mp_rank_01_model_states.pt", shard(1, 1))),
        *((MEGATRON, name) for name in ("mp_rank_03_model_states.pt", "layer_01-model_01-model_states.pt")),
        *((MOE, f"layer_0_expert_{expert}_{MODEL}") for expert in (0, 3)),
    ],
)
def test_a_missing_file_is_named(case, name, copy, stopped):
    tag = tag_of(copy(case))
    (tag / name).unlink()
    stopped(tag, name, flags=NO_STRICT)


@pytest.mark.parametrize(("case", "layer"), [(PIPE, "layer_00*"), (MEGATRON, "layer_01*")])
def test_a_tied_layers_missing_file(case, layer, copy, stopped):
    tag = tag_of(copy(case))
    for path in list(tag.glob(layer)):
        path.unlink()
    stopped(tag, "a tied layer's file is missing")


def test_a_missing_node_suggests_node_local_storage(copy, stopped):
    tag = tag_of(copy(WIDE))
    for dp in range(4, 11):
        (tag / shard(dp)).unlink()
    stopped(tag, "node-local", *map(shard, range(4, 11)))


def dangle(path):
    path.unlink()
    path.symlink_to("unmounted/file")


def make_pipe(path):
    path.unlink()
    os.mkfifo(path)


BREAKAGES = {
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "is empty": lambda path: os.truncate(path, 0),
    "does not begin": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "git lfs pull": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\nsize 5\n"),
    "dangling link": dangle,
    "not a regular file": make_pipe,
    "CRC-32": lambda path: flip_bit(path, "data.pkl"),
}
FILES = [
    (STAGE2, shard(2)),
    (STAGE2, MODEL),
    (STAGE3, rank_model(2)),
    (PIPE, "layer_03-model_states.pt"),
    (MOE, f"layer_0_expert_1_{MODEL}"),
]


@pytest.mark.parametrize("cause", BREAKAGES)
@pytest.mark.parametrize(("case", "name"), FILES)
def test_a_broken_file_is_named_with_its_cause(case, name, cause, copy, stopped):
    tag = tag_of(copy(case))
    BREAKAGES[cause](tag / name)
    stopped(tag, name, cause, flags=NO_STRICT)


@pytest.mark.parametrize(("call", "code"), [("open", errno.EACCES), ("open", errno.ESTALE), ("preadv", errno.EIO)])
def test_an_unreadable_file(call, code, copy, stopped, monkeypatch):
    tag, real = tag_of(copy(STAGE2)), getattr(os, call)

    def fail(target, *args, **options):
        if str(target).endswith(shard(1)) or (
            isinstance(target, int) and os.path.samestat(os.fstat(target), (tag / shard(1)).stat())
        ):
            raise OSError(code, os.strerror(code))
        return real(target, *args, **options)

    monkeypatch.setattr(os, call, fail)
    stopped(tag, shard(1), os.strerror(code))


@pytest.mark.parametrize(
    ("case", "name"), [(WIDE, shard(0)), (WIDE, shard(10)), (STAGE3, shard(1)), (AUTOTP, shard(1, 1)), (MOE, shard(1))]
)
def test_one_flipped_bit_in_tensor_data(case, name, copy, stopped):
    tag = tag_of(copy(case))
    flip_data_bit(tag / name)
    stopped(tag, name, "CRC-32", flags=NO_STRICT)


def test_no_flipped_bit_anywhere_in_a_shard_changes_the_result_silently(copy):
    tag = tag_of(copy(STAGE2))
    path, refusals = tag / shard(1), 0
    intact = path.read_bytes()
    for at in np.random.default_rng(0).choice(len(intact) * 8, 40):
        data = bytearray(intact)
        data[at // 8] ^= 1 << at % 8
        path.write_bytes(data)
        try:
            assert unickpt.diff(sample(STAGE2), tag).same
        except unickpt.UnickptError as error:
            assert path.name in str(error)
            refusals += 1
    assert refusals > 20


@pytest.mark.parametrize("cause", ["data", "CRC-32", "truncated", "missing", "swapped"])
def test_a_damaged_output(cause, stopped, tmp_path):
    output = tmp_path / "universal"
    unickpt.convert(sample(STAGE2), output, to="universal")
    path = min(output.glob("zero/*/exp_avg.pt"))
    others = {
        "data": flip_data_bit,
        "missing": os.unlink,
        "swapped": lambda path: shutil.copyfile(path.with_name("exp_avg_sq.pt"), path),
    }
    (BREAKAGES | others)[cause](path)
    stopped(output, path, cause, flags=NO_STRICT)


def test_a_file_without_checksums_is_pointed_out(copy, passed):
    tag = tag_of(copy(STAGE2))
    as_legacy(tag / shard(1))
    assert unickpt.diff(sample(STAGE2), passed(tag, "No checksums", shard(1))).same


def test_a_truncated_file_without_checksums(copy, stopped):
    path = tag_of(copy(STAGE2)) / shard(1)
    as_legacy(path)
    os.truncate(path, path.stat().st_size - 1)
    stopped(path.parent, path.name, "truncated")


def swap(first, second):
    data = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(data)


@pytest.mark.parametrize("mix", [swap, shutil.copyfile])
@pytest.mark.parametrize(
    ("case", "first", "second"),
    [
        (WIDE, shard(3), shard(4)),
        (STAGE3, shard(0), shard(1)),
        (STAGE3, rank_model(1), rank_model(2)),
        (AUTOTP, shard(0, 0), shard(0, 1)),
        (AUTOTP, MODEL, "mp_rank_01_model_states.pt"),
        (MOE, f"layer_0_expert_1_{MODEL}", f"layer_0_expert_2_{MODEL}"),
    ],
)
def test_files_swapped_or_copied_over(case, first, second, mix, copy, stopped):
    tag = tag_of(copy(case))
    mix(tag / first, tag / second)
    stopped(tag, second, "swapped or copied over")


def test_swapped_shards_without_inner_names_do_not_fit_the_weights(copy, stopped):
    tag = tag_of(copy(STAGE2))
    swap(tag / shard(0), tag / shard(1))
    for dp in (0, 1):
        as_legacy(tag / shard(dp))
    stopped(tag, shard(0), "do not round")


def at_another_step(root):
    for state in states(root):
        state["step"] = overwrite(state["step"], lambda step: step.fill(99))


def with_other_masters(root):
    masters(root)[:] = [overwrite(master, lambda values: np.negative(values, values)) for master in masters(root)]


def with_another_count(root):
    root["global_steps"] += 1


def with_other_weights(root):
    for name, weight in root["module"].items():
        root["module"][name] = overwrite(weight, lambda values: values.fill(7))


@pytest.mark.parametrize(
    ("case", "name", "change", "cause"),
    [
        (STAGE2, shard(0), at_another_step, "another step"),
        (STAGE3, shard(2), at_another_step, "another step"),
        (STAGE2, shard(1), with_other_masters, "do not round"),
        (PIPE, shard(1, 1), with_other_masters, "do not round"),
        (STAGE2, MODEL, with_another_count, "another step"),
        (STAGE3, rank_model(1), with_another_count, "another step"),
        (PIPE, "mp_rank_01_model_states.pt", with_another_count, "another step"),
        (WIDE, MODEL, with_other_weights, "do not round"),
    ],
)
def test_a_file_from_another_step_or_run_is_a_doubt(case, name, change, cause, copy, stopped, passed):
    tag = tag_of(copy(case))
    edit(tag / name, change)
    stopped(tag, name, cause)
    passed(tag, name, cause, flags=NO_STRICT)


@pytest.mark.parametrize(("case", "other"), [(STAGE2, WIDE), (STAGE3, "ds0.14-zero3-bf16-dp3-frozen-tied")])
@pytest.mark.parametrize("dp", [0, 2])
def test_a_shard_of_another_size_is_never_accepted(case, other, dp, copy, stopped):
    tag = tag_of(copy(case))
    shutil.copyfile(tag_of(sample(other)) / shard(dp), tag / shard(dp))
    stopped(tag, shard(dp), "another run", flags=NO_STRICT)


@pytest.mark.parametrize(
    ("case", "name", "stale"),
    [(STAGE2, shard(2), shard(3)), (STAGE3, rank_model(2), rank_model(7)), (PIPE, MODEL, "mp_rank_02_model_states.pt")],
)
def test_a_stale_higher_rank_is_named_and_ignored(case, name, stale, copy, passed):
    tag = tag_of(copy(case))
    shutil.copyfile(tag / name, tag / stale)
    assert unickpt.diff(sample(case), passed(tag, stale, "larger")).same


def test_replicas_that_differ_are_a_doubt(copy, stopped, passed):
    def drift(root):
        for state in states(root):
            state["exp_avg"] = overwrite(state["exp_avg"], lambda values: values.fill(1))

    tag = tag_of(copy(AUTOTP))
    for dp in (0, 1):
        edit(tag / shard(dp, 1), drift)
    stopped(tag, "mp_rank_01_optim_states.pt", "replica")
    passed(tag, "replica", flags=NO_STRICT)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("case", [STAGE2, STAGE3])
def test_verify_reports_what_is_not_finite(case, value, copy):
    def diverge(root):
        state = next(iter(states(root)))
        state["exp_avg_sq"] = overwrite(state["exp_avg_sq"], lambda values: values.put(0, value))

    tag = tag_of(copy(case))
    edit(tag / shard(1), diverge)
    (problem,) = unickpt.verify(tag, strict=False).problems
    assert shard(1) in problem and "exp_avg_sq" in problem and "NaN or infinity" in problem


@pytest.mark.parametrize(
    ("case", "missing", "truncated", "flipped"),
    [
        (WIDE, shard(3), shard(7), shard(9)),
        (WIDE, shard(3), MODEL, shard(9)),
        (PIPE, shard(1, 1), MODEL, "layer_02-model_states.pt"),
        (PIPE, shard(1, 1), "mp_rank_01_model_states.pt", shard(0)),
        (STAGE3, shard(2), rank_model(0), shard(0)),
    ],
)
def test_verify_lists_every_problem(case, missing, truncated, flipped, copy):
    tag = tag_of(copy(case))
    (tag / missing).unlink()
    BREAKAGES["truncated"](tag / truncated)
    flip_data_bit(tag / flipped)
    problems = unickpt.verify(tag).problems
    assert len(problems) == 3 and all(name in "".join(problems) for name in (missing, truncated, flipped))


def test_verify_lists_a_missing_and_a_corrupt_file_of_an_output(tmp_path):
    unickpt.convert(sample(STAGE2), tmp_path / "output", to="universal")
    missing, flipped, *_ = sorted(tmp_path.glob("output/zero/*/fp32.pt"))
    missing.unlink()
    flip_data_bit(flipped)
    assert {problem.partition(": ")[0] for problem in unickpt.verify(tmp_path).problems} == {str(missing), str(flipped)}
