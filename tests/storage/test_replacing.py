"""--force deletes only what unickpt wrote, a pointer never moves a run back, and a link stays a link."""

import json
import os
import shutil
import zlib
from pathlib import Path

import pytest
from safetensors import safe_open

import unickpt
from tests.support.files import digests, edit, files_in, flip_data_bit, tag_of
from tests.support.paths import DATA, sample
from unickpt import OutputError
from unickpt.storage import source
from unickpt.transfer import output as writing
from unickpt.transfer.inventory import INVENTORY

ZERO, GPT = sample("ds0.20-zero2-bf16-dp3-frozen-tied"), sample("megatron-gpt-bf16-tp2pp2dp2")  # steps 3 and 4
CORE = DATA / "mcore/mcore0.16-torch-tp2-dp2-buckets/ckpt"
TRACKER = "latest_checkpointed_iteration.txt"
WRITERS = {
    "universal": lambda path, **flags: unickpt.convert(ZERO, path, to="universal", **flags),
    "safetensors": lambda path, **flags: unickpt.convert(ZERO, path, to="safetensors", max_shard_size=2000, **flags),
    "dcp": lambda path, **flags: unickpt.convert(ZERO, path, to="dcp", **flags),
    "hf": lambda path, **flags: unickpt.convert(GPT, path, to="hf", **flags),
    "megatron-core": lambda path, **flags: unickpt.convert(CORE, path, to="megatron-core", **flags),
    "reshape": lambda path, **flags: unickpt.reshape(ZERO, path, dp=2, **flags),
    "keep-layout": lambda path, **flags: unickpt.reshape(ZERO, path, dp=2, keep_layout=True, **flags),
}


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def assert_refused(write, folder, cause):
    """Also in a dry run, and with nothing written."""
    before = digests(folder), {path: path.is_symlink() for path in folder.rglob("*")}
    for dry_run in (True, False):
        with pytest.raises(OutputError, match=cause):
            write(force=True, dry_run=dry_run)
    assert (digests(folder), {path: path.is_symlink() for path in folder.rglob("*")}) == before


@pytest.mark.parametrize("has_inventory", [True, False], ids=["today's", "release 0.1's"])
@pytest.mark.parametrize("kind", WRITERS)
def test_force_replaces_an_output_only_while_it_is_as_written(kind, has_inventory, tmp_path):
    def write(**flags):
        return WRITERS[kind](tmp_path / "out", **flags)

    folder = Path(write())
    written = files_in(folder)
    listed = {name: [len(data), zlib.crc32(data)] for name, data in written.items() if name != INVENTORY}
    assert json.loads(written[INVENTORY]) == listed
    if not has_inventory:
        (folder / INVENTORY).unlink()
    for name in ("tokenizer.json", ".git/HEAD", "zero/results.pt"):
        (added := folder / name).parent.mkdir(exist_ok=True)
        added.write_text("{}")
        assert_refused(write, tmp_path, name if has_inventory else "not even --force")
        added.unlink()
        if not any(added.parent.iterdir()):
            added.parent.rmdir()
    write(force=True)
    assert files_in(folder) == written


@pytest.mark.parametrize("has_inventory", [True, False], ids=["today's", "release 0.1's"])
@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_force_keeps_an_edit_of_the_same_size_and_time(name, has_inventory, tmp_path):
    path = Path(WRITERS["hf"](tmp_path / "out")) / name
    if not has_inventory:
        (path.parent / INVENTORY).unlink()
    before, data = path.stat(), path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 3]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_refused(lambda **flags: WRITERS["hf"](path.parent, **flags), tmp_path, f"1 file .*: {name}. Choose")


def test_force_keeps_a_file_that_torch_saved_over_one_of_release_0_1(tmp_path):
    import torch

    path = min((folder := Path(WRITERS["universal"](tmp_path / "out"))).glob("zero/*/fp32.pt"))
    (folder / INVENTORY).unlink()
    torch.save(torch.load(path), path)
    assert_refused(lambda **flags: WRITERS["universal"](folder, **flags), tmp_path, str(path.relative_to(folder)))


def test_force_keeps_a_link_in_the_output_and_another_output_inside_it(tmp_path):
    folder = Path(WRITERS["universal"](tmp_path / "out"))
    (folder / "unickpt_state.pt").symlink_to((folder / "unickpt_state.pt").rename(tmp_path / "moved.pt"))
    (folder / "logs").symlink_to(tmp_path / "elsewhere")
    unickpt.convert(ZERO, folder / "model.pt", to="torch")
    for _ in ("with the inventory", "without"):
        assert_refused(lambda **flags: WRITERS["universal"](folder, **flags), tmp_path, "logs, model.pt, unickpt_state")
        (folder / INVENTORY).unlink(missing_ok=True)


def test_a_copy_of_an_output_is_replaced_by_its_contents(tmp_path):
    folder = shutil.copytree(WRITERS["hf"](tmp_path / "first"), tmp_path / "copy")
    unickpt.convert(GPT, folder, to="hf", dtype="fp16", force=True)
    with safe_open(folder / "model.safetensors", "np") as file:
        assert file.get_tensor(file.keys()[0]).dtype == "float16"


def test_tensors_that_are_older_than_the_inventory_are_not_read(tmp_path, monkeypatch):
    inventory = Path(WRITERS["universal"](tmp_path / "out")) / INVENTORY
    os.utime(inventory, (later := inventory.stat().st_mtime + 1, later))  # the clock's tick may have been too long
    read, compute = [], source.compute_crc
    monkeypatch.setattr(source, "compute_crc", lambda path: read.append(os.path.basename(path)) or compute(path))
    WRITERS["universal"](tmp_path / "out", force=True, dry_run=True)
    assert read == ["unickpt.json"]


@pytest.mark.parametrize("change", ["added", "flipped"])
def test_force_keeps_what_changes_while_the_new_output_is_written(change, tmp_path, monkeypatch):
    folder, commit = Path(WRITERS["reshape"](tmp_path / "out")), writing.Output._commit
    path = folder / "notes.txt" if change == "added" else min(folder.glob("*optim_states.pt"))
    alter = Path.touch if change == "added" else flip_data_bit
    monkeypatch.setattr(writing.Output, "_commit", lambda job: (alter(path), commit(job)))
    with pytest.raises(OutputError, match=path.name):
        WRITERS["reshape"](folder, force=True)


def test_an_output_of_an_output_lists_its_own_files(tmp_path):
    second = unickpt.reshape(WRITERS["keep-layout"](tmp_path / "first"), tmp_path / "second", dp=1, keep_layout=True)
    assert {*json.loads((Path(second) / INVENTORY).read_text()), INVENTORY} == files_in(Path(second)).keys()


def at_step(folder, tag, step):
    """A save directory whose `latest` names `tag`."""
    saved = tag_of(folder).rename(folder / tag)
    edit(saved / "mp_rank_00_model_states.pt", lambda root: root.update(global_steps=step))
    (folder / "latest").write_text(tag)
    return folder


@pytest.mark.parametrize("tag", ["global_step900", "last", "dp2"])
def test_latest_does_not_go_back(tag, copy, tmp_path):
    run = at_step(copy(ZERO), tag, 900)
    assert_refused(lambda **flags: unickpt.reshape(ZERO, run / "step1000", dp=2, **flags), tmp_path, "at step 900")
    (run / "latest").unlink()
    assert tag_of(Path(unickpt.reshape(ZERO, run / "step1000", dp=2)).parent).name == "step1000"


@pytest.mark.parametrize(("tag", "step"), [("last", 3), ("global_step900", 2)])
def test_latest_goes_to_the_same_step_or_a_later_one(tag, step, copy):
    unickpt.reshape(ZERO, (run := at_step(copy(ZERO), tag, step)) / "global_step0", dp=2)
    assert tag_of(run).name == "global_step0"


@pytest.mark.parametrize(("tag", "cause"), [("global_step900", "at step 900"), ("last", "step cannot be read")])
def test_latest_does_not_leave_a_damaged_checkpoint_that_may_be_later(tag, cause, copy, tmp_path):
    run = at_step(copy(ZERO), tag, 900)
    os.truncate(run / tag / "mp_rank_00_model_states.pt", 100)
    assert_refused(lambda **flags: unickpt.reshape(ZERO, run / "new", dp=2, **flags), tmp_path, cause)


def test_latest_universal_does_not_go_back(tmp_path):
    unickpt.convert(GPT, tmp_path / "later", to="universal")
    assert_refused(
        lambda **flags: WRITERS["universal"](tmp_path / "out", **flags), tmp_path, "latest_universal.*step 4"
    )


@pytest.mark.parametrize("name", ["", "release"])
def test_megatrons_tracker_does_not_go_back(name, tmp_path):
    (tmp_path / TRACKER).write_text("3\n" if name else "900")

    def write(**flags):
        unickpt.convert(CORE, tmp_path / name, to="megatron-core", weights_only=bool(name), **flags)

    assert_refused(write, tmp_path, f"remove {TRACKER} first")
    (tmp_path / TRACKER).write_text("release")
    write()
    assert (tmp_path / TRACKER).read_text() == (name or "3")


def test_a_pointer_that_the_job_moves_on_meanwhile_stays(tmp_path, monkeypatch):
    commit, pointer = writing.Output._commit, tmp_path / "latest"
    monkeypatch.setattr(writing.Output, "_commit", lambda job: (commit(job), pointer.write_text("global_step900")))
    with pytest.raises(OutputError, match="would go back"):
        WRITERS["reshape"](tmp_path / "out")
    assert pointer.read_text() == "global_step900"


def test_a_pointer_that_is_a_link_to_a_file_is_written_through(tmp_path):
    for name in ("run", "state"):
        (tmp_path / name).mkdir()
    (tmp_path / "state/latest").write_text("global_step1")
    (tmp_path / "run/latest").symlink_to("../state/latest")
    WRITERS["reshape"](tmp_path / "run/out")
    assert (tmp_path / "run/latest").is_symlink() and files_in(tmp_path / "state") == {"latest": b"out"}


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("../saved/global_step3", "link to a folder"),
        ("gone", "or to nothing"),
        ("../saved/latest", "another pointer"),
        ("../notes", "more than a checkpoint's name"),
    ],
)
def test_any_other_link_in_a_pointers_place_is_refused(target, cause, copy, tmp_path):
    copy(ZERO)
    (tmp_path / "notes").write_text("two\nlines")
    (tmp_path / "run").mkdir()
    (tmp_path / "run/latest").symlink_to(target)
    assert_refused(lambda **flags: WRITERS["reshape"](tmp_path / "run/out", **flags), tmp_path, cause)


def test_a_link_to_the_output_itself_is_left_as_it_is(tmp_path):
    WRITERS["reshape"](tmp_path / "out")
    (tmp_path / "latest").unlink()
    (tmp_path / "latest").symlink_to("out")
    unickpt.reshape(ZERO, tmp_path / "out", dp=1, force=True)
    assert os.readlink(tmp_path / "latest") == "out" and unickpt.open(tmp_path / "latest").layout.dp == 1


def test_files_that_are_links_stay_links(tmp_path):
    names = ["run.pt", "run_optimizer.pt"]
    unickpt.convert(ZERO, tmp_path / "disk/run.pt", to="torch", with_optimizer=True)
    for name in names:
        (tmp_path / name).symlink_to(f"disk/{name}")
    unickpt.convert(ZERO, tmp_path / "run.pt", to="torch", with_optimizer=True, dtype="bf16", force=True)
    assert all((tmp_path / name).is_symlink() for name in names) and sorted(os.listdir(tmp_path / "disk")) == names
    assert unickpt.open(tmp_path / "disk/run.pt").info("emb.weight").dtype == "bfloat16"
