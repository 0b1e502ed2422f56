import json
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch

import unickpt
from tests.support import files
from tests.support.files import digests, edit, tag_of
from tests.support.paths import ROOT, sample
from unickpt.api import writing
from unickpt.containers import torch_load
from unickpt.transfer.output import Output
from unickpt.transfer.reader import ViewReader

PLAIN = "ds0.20-zero1-bf16-dp2-richclient"
FROZEN = "ds0.20-zero2-bf16-dp3-frozen-tied"
MEGATRON = "megatron-gpt-bf16-tp2pp2dp2"
STAGE0 = "ds0.20-zero0-fp32-dp2"
SHARD = "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"
MODEL = "mp_rank_00_model_states.pt"


@pytest.fixture
def saved(copy):
    return copy(PLAIN)


def flip_a_bit(path):
    """The lowest of a number in the largest tensor, which nothing but a checksum can notice."""
    with zipfile.ZipFile(path) as archive:
        record = max((info for info in archive.infolist() if "/data/" in info.filename), key=lambda i: i.file_size)
    data = bytearray(path.read_bytes())
    start = record.header_offset + 30 + sum(struct.unpack_from("<HH", data, record.header_offset + 26))
    data[start] ^= 1
    path.write_bytes(data)


def set_first_moment(folder, value):
    """Of one element, in a file that stays valid. Returns how far it moved."""
    root = torch.load(tag_of(folder) / SHARD, weights_only=False)
    moments = root["optimizer_state_dict"]["base_optimizer_state"]["state"][0]["exp_avg"]
    distance = abs(value - moments[0].item())
    moments[0] = value
    torch.save(root, tag_of(folder) / SHARD)
    return distance


def give_a_shard_another_inner_name(folder):
    path = tag_of(folder) / SHARD
    files.save(torch_load.load(str(path)).root, path, path.stem.replace("rank_1", "rank_0"))


def test_convert_writes_beside_the_source_and_leaves_it_alone(saved, cli):
    before = digests(saved / "global_step3")
    status, out, err = cli("convert", saved)
    assert status == 0
    assert {path.name for path in saved.iterdir()} == {
        "global_step3",
        "global_step3_universal",
        "latest",
        "latest_universal",
    }
    assert (saved / "latest").read_text() == "global_step3"
    assert (saved / "latest_universal").read_text() == "global_step3_universal"
    assert digests(saved / "global_step3") == before
    assert "DeepSpeed 0.20.3, TP1 x PP1 x DP2, ZeRO-1" in out
    assert '"load_universal": true' in out and f"load_checkpoint('{saved}')" in out
    assert "Converting: 100%" in err and "B/s" in err


def test_convert_makes_the_parents_of_dst_and_points_to_it(cli, tmp_path):
    assert cli("convert", sample(PLAIN), "--quiet", f"{tmp_path}/new/folder/tag/") == (0, "", "")
    assert (tmp_path / "new/folder/latest_universal").read_text() == "tag"
    assert unickpt.diff(sample(PLAIN), tmp_path / "new/folder").same


@pytest.mark.parametrize("command", ["convert", "inspect", "verify"])
def test_tag_overrides_latest(command, saved, copy, cli):
    copy(tag_of(sample("ds0.20-zero1-bf16-dp11")), "saved/other")
    status, out, _ = cli(command, saved, "--tag", "other")
    assert status == 0 and str(saved / "other") in out and "global_step3" not in out


def test_an_earlier_output_is_replaced_only_with_force(cli, tmp_path):
    output = tmp_path / "out"
    cli("convert", sample(FROZEN), output, "--to", "universal")
    before = digests(tmp_path)
    status, _, err = cli("convert", sample(PLAIN), output)
    assert status == 2 and "--force" in err
    assert digests(tmp_path) == before
    assert cli("convert", sample(PLAIN), output, "--force")[0] == 0
    assert unickpt.diff(sample(PLAIN), output).same
    assert not (output / "zero/frozen.weight").exists()


@pytest.mark.parametrize(
    ("dst", "cause"),
    [
        ("saved/global_step3", "is the source"),
        ("saved", "holds it"),
        ("link", "is the source"),
        ("notes", "not even --force"),
        ("notes/todo.txt", "not even --force"),
        ("notes/todo.txt/out", "cannot be written"),
        ("latest_universal", "cannot point"),
        ("out ", "cannot point"),
    ],
)
def test_force_harms_nothing_else(dst, cause, saved, cli, tmp_path):
    (tmp_path / "link").symlink_to(saved / "global_step3")
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/todo.txt").write_text("mine")
    before = digests(tmp_path)
    status, _, err = cli("convert", saved, tmp_path / dst, "--force")
    assert status == 2 and cause in err
    assert digests(tmp_path) == before


def test_an_output_inside_the_tag_folder_leaves_the_source_readable(saved, cli):
    tag, before = tag_of(saved), digests(tag_of(saved))
    for flags in ([], ["--force"]):
        assert cli("convert", tag, tag / "universal", *flags)[0] == 0
    assert digests(tag).items() > before.items()
    assert unickpt.open(saved).path == str(tag) and unickpt.diff(saved, tag / "universal").same


def test_a_dry_run_writes_nothing_and_foretells_the_files(saved, cli):
    before = sorted(saved.rglob("*"))
    status, out, _ = cli("convert", saved, "--dry-run")
    assert status == 0 and "Would write" in out and "Wrote" not in out
    planned = unickpt.convert(saved, dry_run=True)
    assert sorted(saved.rglob("*")) == before and planned.bytes_written == 0
    cli("convert", saved)
    output = saved / "global_step3_universal"
    assert planned.files == {name: (output / name).stat().st_size for name in digests(output) if name.endswith(".pt")}
    assert cli("convert", saved, "--dry-run")[0] == 2


def test_the_output_does_not_depend_on_the_number_of_workers(cli, tmp_path):
    for workers in (1, 5):
        assert cli("convert", sample(MEGATRON), tmp_path / str(workers), "--workers", workers)[0] == 0
    assert digests(tmp_path / "1") == digests(tmp_path / "5")


@pytest.mark.parametrize(
    ("flags", "workers"),
    [
        (["--workers", 3], 3),
        (["--num_extract_workers", 3, "--num_merge_workers", 2], 3),
        (["--num_merge_workers", 7], 7),
        (["--num_merge_workers", 7, "--workers", 2], 2),
    ],
)
def test_worker_flags_size_the_pool(flags, workers, saved, cli, monkeypatch):
    sizes = []
    monkeypatch.setattr(
        writing, "Output", lambda plan, request, pool: sizes.append(pool.workers) or Output(plan, request, pool)
    )
    cli("convert", saved, *flags)
    assert sizes == [workers]


@pytest.mark.parametrize("command", [[], ["convert"]])
def test_a_ds_to_universal_script_changes_only_the_programs_name(command, saved, cli, tmp_path):
    paths = ["--input_folder", tag_of(saved), f"--output_folder={tmp_path}/stock/tag"]
    flags = "--num_extract_workers 4 --num_merge_workers 2 --keep_temp_folder --no_strict --inject_missing_state"
    assert cli(*command, *flags.split(), *paths)[0] == 0
    cli("convert", saved, tmp_path / "own/tag")
    assert digests(tmp_path / "stock") == digests(tmp_path / "own")


@pytest.mark.parametrize("flag", ["--no-strict", "--no_strict"])
def test_no_strict_turns_a_doubt_into_a_warning(flag, saved, cli):
    give_a_shard_another_inner_name(saved)
    status, _, err = cli("convert", saved)
    assert status == 2 and SHARD in err and "--no-strict" in err
    status, out, err = cli("convert", saved, flag, "-q")
    assert (status, out) == (0, "") and err.startswith("warning: ") and SHARD in err
    assert [cli("verify", saved, *flags)[0] for flags in ([], [flag])] == [1, 0]
    assert [cli("diff", saved, sample(PLAIN), *flags)[0] for flags in ([], [flag])] == [2, 0]


@pytest.mark.parametrize("damage", [flip_a_bit, lambda path: path.unlink()], ids=["corrupt", "missing"])
def test_a_damaged_source_leaves_no_output_even_with_no_strict(damage, saved, cli):
    damage(tag_of(saved) / SHARD)
    status, _, err = cli("convert", saved, "--no-strict")
    assert status == 2 and SHARD in err
    assert {path.name for path in saved.iterdir()} == {"global_step3", "latest"}


def test_weights_only_leaves_out_the_optimizer(cli, tmp_path):
    status, out, _ = cli("convert", sample(PLAIN), tmp_path / "out", "--weights-only")
    assert status == 0 and "load_optimizer_states=False" in out
    assert {path.name for path in tmp_path.glob("out/zero/*/*")} == {"fp32.pt"}
    assert cli("diff", sample(PLAIN), tmp_path, "--weights-only")[0] == 0
    status, out, _ = cli("diff", sample(PLAIN), tmp_path)
    assert status == 1 and "emb.weight [exp_avg]: only in A" in out


@pytest.mark.parametrize(("version", "is_bare"), [("0.16", True), ("0.19.2", True), ("0.19.3", False)])
def test_for_deepspeed_writes_bare_tensors_before_0_19_3(version, is_bare, cli, tmp_path):
    source = sample("ds0.16-bf16opt-dp3")
    status, out, _ = cli("convert", source, tmp_path / "out", "--for-deepspeed", version)
    assert status == 0 and ("bare tensors" in out) == is_bare and "The source is from" not in out
    assert torch.is_tensor(torch.load(tmp_path / "out/zero/emb.weight/fp32.pt")) == is_bare
    assert unickpt.diff(source, tmp_path).same


@pytest.mark.parametrize(
    ("case", "note"),
    [
        (FROZEN, "frozen parameters (frozen.weight, frozen.bias)"),
        ("ds0.20-moe-zero2-bf16-ep2-dp2", "MoE experts"),
        ("ds0.20-zero3-bf16-dp3-extrastate", "extra state (fc1._extra_state)"),
        ("ds0.20-zero2-bf16-dp3-roundrobin", "round_robin_gradients"),
        ("ds0.20-pipe-zero1-bf16-pp2-dp2", "pipeline stage that lacks"),
        (MEGATRON, "--universal-checkpoint"),
        (MEGATRON, "the Megatron-DeepSpeed preset"),
    ],
)
def test_the_summary_has_a_note_only_where_it_applies(case, note, cli, tmp_path):
    flags = "--dry-run", "--for-deepspeed", "0.20.3"
    assert note in cli("convert", sample(case), tmp_path / "out", "--to", "universal", *flags)[1]
    status, out, _ = cli("convert", sample(PLAIN), tmp_path / "out", *flags)
    assert status == 0 and note not in out


def test_the_summary_warns_of_differing_groups_under_stage_3(saved, cli):
    def level(root):
        first, second = root["optimizer_state_dict"]["base_optimizer_state"]["param_groups"]
        second.update(first, params=second["params"])

    flags = "--dry-run", "--for-deepspeed", "0.20.3"
    assert "these groups differ" in cli("convert", saved, *flags)[1]
    for path in tag_of(saved).glob("*optim_states.pt"):
        edit(path, level)
    status, out, _ = cli("convert", saved, *flags)
    assert status == 0 and "these groups differ" not in out


def test_inspect_reports_the_job(cli):
    facts = json.loads((sample(FROZEN).parent / "case.json").read_text())
    status, out, _ = cli("inspect", sample(FROZEN), "--json")
    found = json.loads(out)
    assert status == 0 and "tensors" not in found
    assert found["layout"] == {key: facts["layout"][key] for key in ("tp", "pp", "dp", "ep", "zero_stage")}
    assert found["steps"] == {key: facts["live"][key] for key in ("global_steps", "skipped_steps", "global_samples")}
    assert [group["options"]["lr"] for group in found["optimizer"]["groups"]] == [
        group["lr"] for group in facts["live"]["param_groups"]
    ]
    assert (found["producer"], found["precision"]) == ("DeepSpeed 0.20.3", "bfloat16")
    assert (found["frozen"], found["tied"]) == (["frozen.weight", "frozen.bias"], facts["aliases"])
    assert found["sizes"]["bytes"] == sum(path.stat().st_size for path in tag_of(sample(FROZEN)).iterdir())
    text = cli("inspect", sample(FROZEN))[1]
    for fact in ("TP1 x PP1 x DP3, ZeRO-2, bfloat16", "frozen.weight", "lm_head.weight = emb.weight", "group 1"):
        assert fact in text


def test_inspect_maps_layers_to_ranks(cli):
    first, second = (line.split() for line in cli("inspect", sample(MEGATRON))[1].splitlines()[-2:])
    assert (first[:3], first[-1]) == (["0", "0-1", "0-1"], "2-3")
    assert (second[:3], second[-1]) == (["1", "2-3", "0-1"], "4-6")


def test_inspect_lists_tensors_in_their_whole_shapes(cli):
    checkpoint = unickpt.open(sample(MEGATRON))
    found = json.loads(cli("inspect", sample(MEGATRON), "--tensors", "--json")[1])["tensors"]
    assert {name: tuple(entry["shape"]) for name, entry in found.items()} == {
        name: checkpoint.read(name).shape for name in checkpoint
    }
    rows = {line.split()[0]: line for line in cli("inspect", sample(MEGATRON), "--tensors")[1].splitlines() if line}
    assert rows.keys() >= found.keys()
    assert "split on dim 1" in rows["2.mlp.dense_4h_to_h.weight"]


def test_inspect_reads_no_tensor_data(cli, monkeypatch):
    reads, read_file = [], ViewReader._read_file
    monkeypatch.setattr(ViewReader, "_read_file", lambda *args: reads.append(args[1]) or read_file(*args))
    assert cli("inspect", sample(MEGATRON), "--tensors")[0] == 0
    assert reads == []
    cli("verify", sample(MEGATRON))
    assert reads


def test_inspect_describes_what_convert_refuses(cli, tmp_path):
    status, out, _ = cli("inspect", sample(STAGE0))
    assert status == 0 and "ZeRO-0" in out and "problem: " in out
    assert cli("convert", sample(STAGE0), tmp_path / "out")[0] == 2


def test_verify_passes_a_source_and_its_output(saved, cli):
    for path in (saved, unickpt.convert(saved).destination):
        status, out, _ = cli("verify", path, "--workers", 2)
        assert status == 0 and ": OK (" in out
        assert cli("verify", path, "-q") == (0, "", "")


def test_verify_names_every_damaged_file_of_a_source(saved, cli):
    for name in (SHARD, MODEL):
        flip_a_bit(tag_of(saved) / name)
    status, out, _ = cli("verify", saved, "--json")
    found = json.loads(out)
    assert (status, found["ok"]) == (1, False)
    assert {problem.partition(":")[0] for problem in found["problems"]} == {
        str(tag_of(saved) / name) for name in (SHARD, MODEL)
    }


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_bit,
        lambda path: path.unlink(),
        lambda path: path.write_bytes(path.read_bytes()[:-40]),
        lambda path: path.write_bytes(path.with_name("exp_avg_sq.pt").read_bytes()),
    ],
    ids=["corrupt", "missing", "truncated", "swapped"],
)
def test_verify_names_a_damaged_file_of_an_output(damage, cli, tmp_path):
    unickpt.convert(sample(PLAIN), tmp_path / "out")
    damage(tmp_path / "out/zero/emb.weight/exp_avg.pt")
    status, out, _ = cli("verify", tmp_path, "--quiet")
    assert status == 1 and f"problem: {tmp_path}/out/zero/emb.weight/exp_avg.pt" in out


def test_verify_finds_a_run_that_diverged(saved, cli):
    set_first_moment(saved, np.nan)
    status, out, _ = cli("verify", saved)
    assert status == 1 and "holds NaN" in out


def test_diff_finds_a_source_and_its_output_the_same(cli, tmp_path):
    output = unickpt.convert(sample(MEGATRON), tmp_path / "out")
    assert cli("diff", sample(MEGATRON), tmp_path, "--workers", 2)[:2] == (0, f"Same: {output.tensors} tensors.\n")


def test_diff_finds_one_element_unless_atol_covers_it(saved, cli):
    distance = set_first_moment(saved, 0.25)
    status, out, _ = cli("diff", sample(PLAIN), saved)
    assert status == 1 and "[exp_avg]: 1 of " in out and out.endswith("Different: 1 difference.\n")
    (difference,) = json.loads(cli("diff", sample(PLAIN), saved, "--json")[1])["differences"]
    assert (difference["state"], difference["max_abs"]) == ("exp_avg", distance)
    assert cli("diff", sample(PLAIN), saved, "--atol", distance)[0] == 0
    assert cli("diff", sample(PLAIN), saved, "--atol", distance * 0.99, "-q") == (1, "", "")


def test_diff_prints_valid_json_for_nan(saved, cli):
    set_first_moment(saved, np.nan)
    status, out, _ = cli("diff", sample(PLAIN), saved, "--json", "--atol", 1e9)
    assert status == 1 and [difference["max_abs"] for difference in json.loads(out)["differences"]] == [None]
    assert cli("diff", saved, saved)[0] == 0


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda root: root.update(epoch=2), "client_state.epoch"),
        (lambda root: root.update(global_samples=1), "global_samples"),
        (lambda root: root["lr_scheduler"].update(last_epoch=9), "lr_scheduler.last_epoch"),
    ],
)
def test_diff_compares_the_training_state(change, name, saved, cli):
    edit(tag_of(saved) / MODEL, change)
    status, out, _ = cli("diff", sample(PLAIN), saved, "--json")
    assert status == 1 and [difference["name"] for difference in json.loads(out)["differences"]] == [name]
    assert cli("diff", sample(PLAIN), saved, "--weights-only")[0] == 0


def test_diff_calls_damage_an_error_and_not_a_difference(saved, cli):
    flip_a_bit(tag_of(saved) / SHARD)
    status, out, err = cli("diff", sample(PLAIN), saved)
    assert (status, out) == (2, "") and SHARD in err


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ("convert nowhere", "does not exist"),
        ("inspect nowhere", "does not exist"),
        ("verify nowhere", "does not exist"),
        ("diff saved nowhere", "does not exist"),
        ("convert saved --workers 0", "at least 1"),
        ("convert saved --for-deepspeed new", "not a DeepSpeed version"),
        ("diff saved saved --atol nan", "atol"),
    ],
)
def test_an_error_is_one_line_and_status_2(argv, cause, saved, cli, monkeypatch):
    monkeypatch.chdir(saved.parent)
    status, out, err = cli(*argv.split())
    assert (status, out) == (2, "") and err.startswith("error: ") and cause in err and err.count("\n") == 1


@pytest.mark.parametrize("argv", ["", "convert", "convert a --input_folder b", "diff a", "verify a --force"])
def test_wrong_usage_has_status_2(argv, cli):
    with pytest.raises(SystemExit) as caught:
        cli(*argv.split())
    assert caught.value.code == 2


@pytest.mark.parametrize(("error", "status"), [(RuntimeError, 2), (KeyboardInterrupt, 130)])
def test_a_crash_never_reads_as_different(error, status, cli, monkeypatch):
    def crash(*args, **kwargs):
        raise error

    monkeypatch.setattr(unickpt, "diff", crash)
    assert cli("diff", "a", "b")[0] == status


@pytest.mark.parametrize(
    ("argv", "status", "ending"),
    [(["--version"], 0, f"unickpt {unickpt.__version__}\n"), (["diff", sample(PLAIN), sample(FROZEN)], 1, "ces.\n")],
)
def test_the_package_runs_as_a_module(argv, status, ending):
    done = subprocess.run([sys.executable, "-m", "unickpt", *argv], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == status and done.stdout.endswith(ending)
