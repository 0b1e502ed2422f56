"""What network file systems and mounted object stores answer, and outputs of two files."""

import errno
import fcntl
import itertools
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import unickpt
from tests.robustness.test_interruption import (
    FORK,
    NEW,
    OLD,
    PATIENCE,
    before_each_call,
    convert_until,
    ended,
    in_child,
    is_commit,
    nth_call,
)
from tests.support.files import digests
from unickpt.cli.main import main
from unickpt.storage.local.staging import LocalStaging
from unickpt.transfer import journal, output


def failure(code):
    return OSError(code, os.strerror(code))


def fail_reads(monkeypatch, is_time, code=errno.ESTALE):
    real, counter = os.preadv, itertools.count()

    def preadv(*args):
        if is_time(next(counter)):
            raise failure(code)
        return real(*args)

    monkeypatch.setattr(os, "preadv", preadv)


@pytest.fixture
def clean(tmp_path_factory):
    return digests(Path(unickpt.convert(NEW, tmp_path_factory.mktemp("clean") / "output", to="universal")))


@pytest.mark.parametrize("code", [errno.ESTALE, errno.EIO])
def test_a_read_that_fails_now_and_then_is_tried_again(code, clean, tmp_path, monkeypatch):
    fail_reads(monkeypatch, lambda number: number % 7 == 0, code)
    assert digests(Path(unickpt.convert(NEW, tmp_path / "output", to="universal", workers=1))) == clean


@pytest.mark.parametrize("to", ["safetensors", "dcp", "torch"])
def test_short_reads_of_headers_and_data_change_nothing(to, tmp_path, monkeypatch):
    export, real = unickpt.convert(NEW, tmp_path / "export", to=to), os.preadv
    monkeypatch.setattr(os, "preadv", lambda file, buffers, at: real(file, [buffers[0][:5]], at))
    assert unickpt.diff(NEW, export, weights_only=True).same


@pytest.mark.parametrize("side", ["read", "write"])
def test_storage_that_stays_away_costs_no_finished_file(side, clean, tmp_path, monkeypatch):
    def fail(*_):
        raise failure(errno.EIO)

    commit = output.Output._commit
    with monkeypatch.context() as patch:
        if side == "read":
            patch.setattr(output.Output, "_commit", lambda job: (patch.setattr(os, "stat", fail), commit(job)))
        else:
            patch.setattr(os, "rename", lambda old, new, real=os.rename: real(old, new) if "probe" in old else fail())
        with pytest.raises(unickpt.UnickptError, match="Check its storage"):
            unickpt.convert(NEW, tmp_path / "output", to="universal")
    assert unickpt.convert(NEW, tmp_path / "output", to="universal").bytes_written == 0
    assert digests(tmp_path / "output") == clean


@pytest.mark.parametrize("code", [errno.ENOSYS, 524])
def test_a_file_system_without_locks_is_written(code, clean, tmp_path, monkeypatch):
    def flock(*_):
        raise failure(code)

    monkeypatch.setattr(fcntl, "flock", flock)
    assert digests(Path(unickpt.convert(NEW, tmp_path / "output", to="universal"))) == clean


@pytest.mark.parametrize("lacking", ["renaming folders", "moving folders", "writing backwards"])
def test_a_mounted_object_store_is_refused_before_any_work(lacking, tmp_path, monkeypatch):
    written = []

    def answer(name, *args):
        if name == "pwrite":
            written.append(len(args[1]))
        if name == "rename" and lacking == "renaming folders" and os.path.isdir(args[0]):
            raise failure(errno.ENOTSUP)
        if name == "rename" and lacking == "moving folders" and len(set(map(os.path.dirname, args))) > 1:
            raise failure(errno.EXDEV)
        if name == "pwrite" and lacking == "writing backwards" and args[2] != os.fstat(args[0]).st_size:
            raise failure(errno.EINVAL)

    before_each_call(answer, monkeypatch.setattr)
    with pytest.raises(unickpt.OutputError, match="mounted object store"):
        unickpt.convert(NEW, tmp_path / "output", to="universal")
    assert sum(written) < 200 and os.listdir(tmp_path) == []


@pytest.mark.parametrize("first_ends_first", [True, False])
def test_two_nodes_that_both_get_the_lock_do_not_mix(first_ends_first, tmp_path, tmp_path_factory, monkeypatch):
    """The first run is stopped among its files, and continues while the second is there, or after it has ended."""
    expected = digests(Path(unickpt.convert(OLD, tmp_path_factory.mktemp("clean") / "output")))
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    destination, is_waiting, may_go_on = tmp_path / "output", FORK.Event(), FORK.Event()

    def work():
        before_each_call(
            lambda name, path, *_: str(path).endswith("fp32.pt") and (is_waiting.set(), may_go_on.wait(PATIENCE))
        )
        sys.exit(main(["convert", "--to", "universal", "--quiet", "--force", str(NEW), str(destination)]))

    child, commit = in_child(work), output.Output._commit
    assert is_waiting.wait(PATIENCE)
    if first_ends_first:
        monkeypatch.setattr(output.Output, "_commit", lambda job: (may_go_on.set(), child.join(PATIENCE), commit(job)))
    unickpt.convert(OLD, destination)
    may_go_on.set()
    assert ended(child) == 2 and digests(destination) == expected
    assert sorted(os.listdir(tmp_path)) == ["latest_universal", "output"]


def test_a_stalled_run_does_not_empty_the_files_of_the_one_that_took_over(clean, tmp_path, monkeypatch):
    def stalled(*args):
        is_waiting.set()
        may_go_on.wait(PATIENCE)
        with suppress(unickpt.OutputError):
            part(*args)
        os._exit(0)

    def work():
        monkeypatch.setattr(LocalStaging, "part", stalled)
        unickpt.convert(NEW, tmp_path / "output", to="universal", workers=1)

    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    is_waiting, may_go_on, part, commit = FORK.Event(), FORK.Event(), LocalStaging.part, output.Output._commit
    child = in_child(work)
    assert is_waiting.wait(PATIENCE)
    monkeypatch.setattr(output.Output, "_commit", lambda job: (may_go_on.set(), child.join(PATIENCE), commit(job)))
    assert digests(Path(unickpt.convert(NEW, tmp_path / "output", to="universal"))) == clean


PAIR = {"to": "torch", "with_optimizer": True}


def pair_in(folder):
    return {name: digest for name, digest in digests(folder).items() if not name.startswith(".")}


@pytest.mark.parametrize("force", [False, True])
def test_a_kill_never_leaves_weights_beside_another_optimizer(force, tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "_PAUSE_SECONDS", 0.001)
    old, new = (
        pair_in(Path(unickpt.convert(source, tmp_path / name / "run.pt", **PAIR)).parent)
        for name, source in (("old", OLD), ("new", NEW))
    )
    statuses = []
    for step in range(14):
        path = tmp_path / str(step) / "run.pt"
        if force:
            unickpt.convert(OLD, path, **PAIR)
        statuses.append(convert_until(nth_call(step, is_commit), path, force=force, **PAIR))
        if path.exists():
            assert pair_in(path.parent) in (old, new)
        elif force:
            assert set(old.values()) <= set(digests(path.parent).values())
        if pair_in(path.parent) != new:
            unickpt.convert(NEW, path, force=force, **PAIR)
            assert digests(path.parent) == new
    assert set(statuses) == {-signal.SIGKILL}


def test_new_weights_take_the_old_optimizer_away(tmp_path):
    unickpt.convert(OLD, tmp_path / "run.pt", **PAIR)
    result = unickpt.convert(NEW, tmp_path / "run.pt", to="torch", force=True)
    assert os.listdir(tmp_path) == ["run.pt"] and any("run_optimizer.pt is removed" in note for note in result.notes)


@pytest.mark.parametrize("url", ["nostore://bucket/run", Path("nostore://bucket/run"), "cache::nostore://bucket/run"])
def test_a_url_is_no_local_folder(url, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for argv in (["convert", NEW, url], ["reshape", NEW, url], ["inspect", url], ["diff", NEW, url]):
        status, _, err = cli(*argv)
        assert status == 2 and "is a URL" in err
    assert os.listdir(tmp_path) == []


def test_a_lock_file_that_never_stays_and_a_disk_that_takes_no_byte_are_errors(tmp_path, monkeypatch):
    monkeypatch.setattr("unickpt.storage.local.staging_folder._LOCK_PAUSES", (0.0, 0.0))
    with monkeypatch.context() as patch, pytest.raises(unickpt.OutputError, match="lock file keeps"):
        patch.setattr(os.path, "samestat", lambda *_: False)
        unickpt.convert(NEW, tmp_path / "output", to="dcp")
    monkeypatch.setattr(os, "pwrite", lambda *_: 0)
    with pytest.raises(unickpt.OutputError, match="no byte was taken"):
        unickpt.convert(NEW, tmp_path / "output", to="dcp")
