import os

import pytest

from tests.support.files import digests
from unickpt.storage.local.sink import FileSink


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """No test here cuts the power, and flushing is most of a small conversion's time."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr("unickpt.storage.local.reading._RETRY_PAUSES", (0.0, 0.0))
    monkeypatch.setattr(FileSink, "_start_writeback", lambda *_: None)
    monkeypatch.setattr("unickpt.storage.local.sink._uncache", lambda *_: None)


@pytest.fixture
def stopped(cli, tmp_path):
    """Asserts that convert, verify and diff each stop, say all of `words`, and leave nothing."""

    def run(folder, *words, flags=()):
        before = sorted(tmp_path.rglob("*")), digests(tmp_path)
        for argv, statuses in [
            (["convert", "--to", "universal", folder, tmp_path / "new/output"], [2]),
            (["verify", folder], [1, 2]),
            (["diff", folder, folder], [2]),
        ]:
            status, out, err = cli(*argv, "--quiet", *flags)
            assert status in statuses and (status == 1 or "error: " in err), (argv[0], status, out + err)
            assert all(str(word) in out + err for word in words), (argv[0], out + err)
        assert (sorted(tmp_path.rglob("*")), digests(tmp_path)) == before

    return run


@pytest.fixture
def passed(cli, tmp_path):
    """Asserts that convert, verify and diff each succeed, and warn with all of `words`."""

    def run(folder, *words, flags=()):
        output = tmp_path / "new/output"
        for argv in (["convert", "--to", "universal", folder, output], ["verify", folder], ["diff", folder, output]):
            status, out, err = cli(*argv, "--quiet", *flags)
            assert status == 0 and all(str(word) in err for word in words), (argv[0], out + err)
        return output

    return run
