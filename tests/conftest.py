import os
import shutil
import sys
from collections import Counter
from importlib import import_module
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.paths import ROOT, sample
from tools import s3_server

# A test that forgets its server must not reach a real bucket, with the keys of whoever runs it.
os.environ.update(s3_server.environment("http://127.0.0.1:9"))
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


# Their cases are real jobs of several ranks, or whole trips through a bucket.
SLOW = "buckets chaos differential export formats/reshape hub live megatron_core restarts sweep torchtitan trainers"


def pytest_collection_modifyitems(config, items):
    """Unless $UNICKPT_WIDE is set, a slow test runs every third of its cases. What is asked for by name runs whole."""
    if os.environ.get("UNICKPT_WIDE") or config.args_source != config.ArgsSource.TESTPATHS:
        return
    folders, seen, left_out = [ROOT / "tests" / name for name in SLOW.split()], Counter(), set()
    for item in items:
        is_slow = any(map(item.path.is_relative_to, folders))
        if item.get_closest_marker("wide") or (is_slow and seen[item.path, item.originalname] % 3):
            left_out.add(item)
        seen[item.path, item.originalname] += 1
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    """Every forked rank would otherwise spend a fifth of its time on these imports."""
    for name in ("adapters.deepspeed.engine", "patches.deepspeed", "load") if "tools.ranks" in sys.modules else ():
        import_module(f"unickpt.live.{name}")


@pytest.fixture(autouse=True)
def _without_accelerates_state():
    """Ranks that later tests fork would inherit it, and each believe that it is alone."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    """A job's uninterrupted run. It is made once, so tests must leave its folder as it is."""
    from tests.support import jobs

    runs = {}

    def run(job):
        if str(job) not in runs:
            runs[str(job)] = jobs.uninterrupted(job, tmp_path_factory.mktemp("saved"))
        return runs[str(job)]

    return run


@pytest.fixture
def copy(tmp_path):
    """A writable copy of a sample's save directory, or of any folder."""

    def make(source, name="saved"):
        folder = tmp_path / name
        shutil.copytree(source if isinstance(source, Path) else sample(source), folder, copy_function=shutil.copyfile)
        for path in (folder, *folder.rglob("*")):
            path.chmod(0o755 if path.is_dir() else 0o644)
        return folder

    return make


@pytest.fixture
def cli(capsys):
    """Runs a command, and returns its exit status, output and errors."""
    from unickpt.cli.main import main

    def run(*argv):
        capsys.readouterr()
        status = main([str(word) for word in argv])
        return status, *capsys.readouterr()

    return run
