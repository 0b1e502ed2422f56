"""A job starts from step 0 only where the disk shows that there is no checkpoint."""

import errno
import os

import pytest
import torch

import unickpt
from tests.support.paths import sample

SAVED = sample("ds0.20-zero2-bf16-dp3-frozen-tied")


def load(path):
    return unickpt.load(torch.nn.Linear(1, 1), path)


def fail(monkeypatch, call, prefix, code):
    """Permissions do not bind root."""
    real = getattr(os, call)

    def answer(path, **options):
        if str(path).startswith(prefix):
            raise OSError(code, os.strerror(code))
        return real(path, **options)

    monkeypatch.setattr(os, call, answer)
    monkeypatch.setattr("unickpt.storage.local.reading._RETRY_PAUSES", (0.0,))


def test_a_folder_that_is_empty_or_not_made_yet(tmp_path, monkeypatch):
    (tmp_path / "lost+found").mkdir()
    (tmp_path / "link").symlink_to("lost+found")
    assert load(tmp_path / "link/new/run") == (None, None)
    (tmp_path / "link").unlink()
    monkeypatch.setattr(os, "access", lambda path, mode: not path.endswith("lost+found"))
    fail(monkeypatch, "scandir", f"{tmp_path}/lost+found", errno.EACCES)
    assert load(tmp_path) == (None, None)


@pytest.mark.parametrize(
    ("path", "cause"), [("scratch/run", "dangling link"), ("loop/run", "cannot be read"), ("file/run", "is a file")]
)
def test_a_way_that_leads_nowhere(path, cause, tmp_path):
    (tmp_path / "scratch").symlink_to(tmp_path / "unmounted")
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "file").touch()
    with pytest.raises(unickpt.UnickptError, match=cause):
        load(tmp_path / path)


@pytest.mark.parametrize(
    ("call", "prefix", "code"),
    [
        ("stat", "/user/", errno.EACCES),
        ("stat", "/user/run/", errno.EACCES),
        ("scandir", "/user/run", errno.EACCES),
        ("stat", "/user", errno.ESTALE),
        ("stat", "/user/run/latest", errno.EIO),
    ],
)
def test_a_folder_that_does_not_answer(call, prefix, code, copy, tmp_path, monkeypatch):
    run = copy(SAVED, "user/run")
    fail(monkeypatch, call, f"{tmp_path}{prefix}", code)
    with pytest.raises(unickpt.UnickptError, match=os.strerror(code)):
        load(run)


def test_a_step_behind_a_dangling_link_or_in_a_closed_folder(copy, tmp_path, monkeypatch):
    (tmp_path / "checkpoint-500").symlink_to(tmp_path / "unmounted")
    with pytest.raises(unickpt.UnickptError, match="checkpoint-500 in it may be a save"):
        load(tmp_path)
    (tmp_path / "checkpoint-500").unlink()
    closed = str(copy(SAVED, "checkpoint-500"))
    monkeypatch.setattr(os, "access", lambda path, mode: path != closed)
    fail(monkeypatch, "scandir", closed, errno.EACCES)
    with pytest.raises(unickpt.UnickptError, match="checkpoint-500: cannot be read"):
        load(tmp_path)
