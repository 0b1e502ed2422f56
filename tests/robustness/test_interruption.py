"""Kills, signals, full disks, rivals and sources that change."""

import errno
import fcntl
import importlib
import itertools
import multiprocessing
import os
import resource
import shutil
import signal
import sys
import time
from random import Random

import pytest

import unickpt
from tests.support.files import digests, edit, flip_data_bit, overwrite, tag_of
from tests.support.paths import sample
from unickpt.checkpoint import open as opening
from unickpt.cli.main import main
from unickpt.storage.local import sink
from unickpt.transfer import journal
from unickpt.transfer import plan as tasks
from unickpt.transfer.pool import Pool

NEW, OLD = sample("ds0.20-zero2-bf16-dp3-frozen-tied"), sample("ds0.20-zero1-bf16-dp11")
SHARD = "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"
CALLS = ("open", "pwrite", "fsync", "mkdir", "rename", "replace", "unlink", "rmdir")
PATIENCE = 60
FORK = multiprocessing.get_context("fork")


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("expected")
    for name, source in (("new", NEW), ("old", OLD)):
        unickpt.convert(source, folder / name, to="universal")
    return {name: digests(folder / name) for name in ("new", "old")} | {"old folder": folder / "old"}


def in_child(work):
    child = FORK.Process(target=work, daemon=True)
    child.start()
    return child


def ended(child):
    child.join(PATIENCE)
    status = child.exitcode
    child.kill()
    return status


def before_each_call(action, patch=setattr):
    def watch(owner, name):
        real = getattr(owner, name)
        patch(owner, name, lambda *args, **options: (action(name, *args), real(*args, **options))[1])

    for name in CALLS:
        watch(os, name)
    watch(sink, "exchange")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def convert_until(is_time, output, source=NEW, **options):
    """In a child, which is killed before the first file-system call for which `is_time` holds. Returns its status."""

    def work():
        journal._PAUSE_SECONDS = 0.001
        before_each_call(lambda *call: is_time(*call) and die())
        unickpt.convert(source, output, **{"to": "universal"} | options)

    return ended(in_child(work))


def nth_call(number, after=lambda *call: True):
    """Counting from the first call for which `after` holds."""
    counter, started = itertools.count(), []

    def is_time(*call):
        if not started and after(*call):
            started.append(True)
        return bool(started) and next(counter) >= number

    return is_time


def is_commit(name, path, *_):
    return name == "open" and str(path).endswith("committed.tmp")


def is_manifest(name, path, *_):
    """It is written once all else is."""
    return name == "open" and str(path).endswith("new/unickpt.json")


def kill_and_rerun(is_time, folder, expected, force, can_swap=True):
    output, pointer = folder / "output", folder / "latest_universal"
    folder.mkdir()
    pointer.write_text("earlier")
    if force:
        shutil.copytree(expected["old folder"], output, copy_function=os.link)
    status = convert_until(is_time, output, force=force, workers=2)
    assert status in (0, -signal.SIGKILL)

    found = digests(output) if output.exists() else None
    if found is None and force and not can_swap:
        found = digests(folder / ".output.unickpt-partial/old")
    assert found in (expected["new"], expected["old"] if force else None)
    assert pointer.read_text() in (["earlier", "output"] if found == expected["new"] else ["earlier"])

    was_finished = pointer.read_text() == "output"
    try:
        unickpt.convert(NEW, output, force=force, to="universal")
    except unickpt.OutputError as error:
        assert was_finished and "already exists" in str(error)
    assert digests(output) == expected["new"] and pointer.read_text() == "output"
    assert sorted(os.listdir(folder)) == ["latest_universal", "output"]
    return status != 0


@pytest.mark.parametrize("mode", ["fresh", "force", "force without swap", "files cut into tasks"])
def test_a_kill_at_any_moment_loses_nothing(mode, expected, tmp_path, monkeypatch):
    force, can_swap = "force" in mode, mode != "force without swap"
    if not can_swap:
        monkeypatch.setattr(sink, "exchange", lambda *paths: False)
    if mode == "files cut into tasks":
        monkeypatch.setattr(tasks, "TASK_BYTES", 1024)
    calls = []
    with monkeypatch.context() as patch:
        before_each_call(lambda *call: calls.append(call), patch.setattr)
        unickpt.convert(NEW, tmp_path / "counted", to="universal")
    writing = next(at for at, call in enumerate(calls) if is_commit(*call))
    rng = Random(mode)
    points = [nth_call(number) for number in rng.sample(range(writing), 8)]
    # Every step of the commit, and some of the clearing up.
    steps = range(0, 20, 4) if mode == "files cut into tasks" else range(20)
    points += [nth_call(number, is_commit) for number in [*steps, *rng.sample(range(20, 100 if force else 36), 3)]]
    kills = [kill_and_rerun(point, tmp_path / str(at), expected, force, can_swap) for at, point in enumerate(points)]
    assert sum(kills) >= len(points) - 3


def test_kill_after_kill_still_ends_well(expected, tmp_path):
    output, rng = tmp_path / "output", Random(0)
    for _ in range(8):
        assert convert_until(nth_call(rng.randrange(10, 70)), output) == -signal.SIGKILL
    unickpt.convert(NEW, output, to="universal")
    assert digests(output) == expected["new"] and sorted(os.listdir(tmp_path)) == ["latest_universal", "output"]


def test_a_rerun_keeps_the_finished_files_but_not_a_touched_one(expected, tmp_path):
    convert_until(is_manifest, tmp_path / "output")
    touched = min(tmp_path.glob(".output.unickpt-partial/new/zero/*/fp32.pt"))
    size = touched.stat().st_size
    os.truncate(touched, 10)
    assert unickpt.convert(NEW, tmp_path / "output", to="universal").bytes_written == size
    assert digests(tmp_path / "output") == expected["new"]


def test_a_rerun_that_lacks_force_keeps_the_finished_files(tmp_path):
    unickpt.convert(OLD, tmp_path / "output", to="universal")
    convert_until(is_manifest, tmp_path / "output", force=True)
    with pytest.raises(unickpt.OutputError, match="--force"):
        unickpt.convert(NEW, tmp_path / "output", to="universal")
    assert unickpt.convert(NEW, tmp_path / "output", to="universal", force=True).bytes_written == 0


def set_moments(value):
    def change(root):
        state = root["optimizer_state_dict"]["base_optimizer_state"]["state"][0]
        state["exp_avg"] = overwrite(state["exp_avg"], lambda values: values.fill(value))

    return change


@pytest.mark.parametrize("keeps_time", [False, True])
def test_nothing_is_kept_of_a_source_that_has_changed(keeps_time, copy, tmp_path):
    path = tag_of(copy(NEW)) / SHARD
    edit(path, set_moments(1))
    before = path.stat()
    convert_until(is_manifest, tmp_path / "output", path.parent)
    edit(path, set_moments(2))
    if keeps_time:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert unickpt.convert(path.parent, tmp_path / "output", to="universal").bytes_reused == 0
    assert unickpt.diff(path.parent, tmp_path / "output").same


def test_a_rerun_still_finds_the_damage_that_the_first_run_read(copy, tmp_path):
    tag = tag_of(copy(NEW))
    flip_data_bit(tag / SHARD)

    def work():
        Pool.check = lambda pool: die()
        unickpt.convert(tag, tmp_path / "output", to="universal")

    assert ended(in_child(work)) == -signal.SIGKILL
    with pytest.raises(unickpt.DamagedCheckpointError, match=f"{SHARD}.*CRC-32"):
        unickpt.convert(tag, tmp_path / "output", to="universal")
    assert os.listdir(tmp_path) == ["saved"]


def test_an_output_that_was_emptied_after_the_kill_is_written_again(expected, tmp_path):
    output = tmp_path / "output"
    convert_until(lambda name, path, *_: str(path).endswith("/pointer"), output)
    for path in list(output.iterdir()):
        (shutil.rmtree if path.is_dir() else os.unlink)(path)
    unickpt.convert(NEW, output, to="universal")
    assert digests(output) == expected["new"]


def test_a_full_disk_is_caught_before_starting(cli, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    status, _, err = cli("convert", "--to", "universal", NEW, tmp_path / "new/output")
    assert status == 2 and "only 1,000 free" in err and os.listdir(tmp_path) == []


@pytest.mark.parametrize("call", ["pwrite", "fsync", "mkdir"])
@pytest.mark.parametrize("allowed", [0, 1, 5])
def test_a_disk_that_fills_up_is_a_clean_error(call, allowed, cli, tmp_path, monkeypatch):
    unickpt.convert(OLD, tmp_path / "output")
    before, counter = (digests(tmp_path), sorted(tmp_path.rglob("*"))), itertools.count()

    def fill(name, path, *_):
        if name == call and not (name == "mkdir" and os.path.exists(path)) and next(counter) >= allowed:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before_each_call(fill, monkeypatch.setattr)
    status, _, err = cli("convert", "--to", "universal", NEW, tmp_path / "output", "--force")
    assert status == 2 and "Free some space" in err
    assert (digests(tmp_path), sorted(tmp_path.rglob("*"))) == before


def test_a_real_limit_on_file_size_is_a_clean_error(tmp_path):
    def work():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        with pytest.raises(unickpt.OutputError, match="Free some space"):
            unickpt.convert(NEW, tmp_path / "output", to="universal")

    assert ended(in_child(work)) == 0 and os.listdir(tmp_path) == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("command", ["convert", "verify", "diff"])
def test_a_signal_ends_a_command_that_would_go_on(command, number, expected, tmp_path):
    output, is_working = tmp_path / "output", FORK.Event()

    def work():
        advance = Pool.advance

        def endless(pool, size):
            while size:
                is_working.set()
                advance(pool, 0)
                time.sleep(0.01)

        Pool.advance = endless
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
        others = {"convert": [output, "--to", "universal"], "verify": [], "diff": [NEW]}[command]
        sys.exit(main([command, "--quiet", *map(str, [NEW, *others])]))

    child = in_child(work)
    assert is_working.wait(PATIENCE)
    os.kill(child.pid, number)
    assert ended(child) == 128 + number and not output.exists()
    unickpt.convert(NEW, output, to="universal")
    assert digests(output) == expected["new"] and sorted(os.listdir(tmp_path)) == ["latest_universal", "output"]


@pytest.mark.parametrize(("second", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, -signal.SIGINT)])
def test_a_repeated_sigterm_lets_a_command_finish_ending_and_ctrl_c_does_not(second, status, tmp_path):
    def work():
        def interrupted(*_, **__):
            try:
                signal.raise_signal(signal.SIGTERM)
            finally:
                signal.raise_signal(second)
                (tmp_path / "tidied").touch()

        unickpt.verify, sys.argv = interrupted, ["unickpt", "verify", str(NEW)]
        signal.signal(signal.SIGINT, signal.default_int_handler)
        found = main()
        signal.raise_signal(second)
        sys.exit(found)

    assert ended(in_child(work)) == status and (tmp_path / "tidied").exists() == (second == signal.SIGTERM)


@pytest.mark.parametrize("has_locks", [True, False])
def test_two_conversions_into_one_output_do_not_mix(has_locks, expected, tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    if not has_locks:
        monkeypatch.setattr(fcntl, "flock", no_locks)
    output, is_waiting, may_go_on = tmp_path / "output", FORK.Event(), FORK.Event()

    def work():
        before_each_call(lambda *call: is_manifest(*call) and (is_waiting.set(), may_go_on.wait(PATIENCE)))
        sys.exit(main(["convert", "--to", "universal", "--quiet", str(NEW), str(output)]))

    child = in_child(work)
    assert is_waiting.wait(PATIENCE)
    second = main(["convert", "--quiet", "--force", str(OLD), str(output)])
    may_go_on.set()
    assert (ended(child), second) == ((0, 2) if has_locks else (2, 0))
    assert digests(output) == expected["new" if has_locks else "old"]
    assert sorted(os.listdir(tmp_path)) == ["latest_universal", "output"]


def save_again(path):
    """Its tensors stay where they were, so no checksum of what is yet to be read can tell."""
    before = path.stat()
    path.write_bytes(path.read_bytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + 10**9))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        (SHARD, os.unlink),
        (SHARD, lambda path: os.truncate(path, 100)),
        (SHARD, lambda path: edit(path, set_moments(1))),
        ("mp_rank_00_model_states.pt", save_again),
    ],
    ids=["deleted", "truncated", "rewritten", "model file rewritten"],
)
@pytest.mark.parametrize("command", ["convert", "verify", "diff"])
def test_a_source_that_changes_once_it_is_open_is_an_error(command, name, change, copy, cli, tmp_path, monkeypatch):
    tag, run_checks, pending = tag_of(copy(NEW)), opening.run_checks, [change]

    def audit_then_change(*args):
        found = run_checks(*args)
        while pending:
            pending.pop()(tag / name)
        return found

    for module in ("checkpoint.open", "checkpoint.verify"):
        monkeypatch.setattr(importlib.import_module(f"unickpt.{module}"), "run_checks", audit_then_change)
    status, out, err = cli(
        command, tag, *{"convert": [tmp_path / "output", "--to", "universal"], "verify": [], "diff": [NEW]}[command]
    )
    assert status == (1 if command == "verify" else 2) and name in out + err
    assert os.listdir(tmp_path) == ["saved"]


@pytest.mark.parametrize(
    "kind", ["another checkpoint", "an output that a job saved into", "an output around the source"]
)
def test_force_replaces_only_an_earlier_output(kind, copy, cli, tmp_path):
    source, output = NEW, tmp_path / "output"
    if kind != "another checkpoint":
        unickpt.convert(OLD, output)
    if kind == "an output around the source":
        source = copy(NEW, "output/saved")
    else:
        shutil.copytree(tag_of(OLD), output, dirs_exist_ok=True)
    before = digests(tmp_path)
    status, _, err = cli("convert", "--to", "universal", source, output, "--force")
    assert status == 2 and "Choose another output" in err and digests(tmp_path) == before
