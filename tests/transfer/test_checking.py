import multiprocessing
import os
import signal
import time

import pytest

import unickpt
from tests.support.files import digests
from tools import synthetic
from unickpt.cli.main import main
from unickpt.core.checks import FileCheck, Lazy
from unickpt.core.report import Issue
from unickpt.transfer import checking, forks

SHAPES = {"a": (5, 19), "b": (880,)}


@pytest.fixture(autouse=True)
def three_cores_for_few_files(monkeypatch):
    monkeypatch.setattr(checking, "_HEADERS_WORTH_A_PROCESS", 1)
    monkeypatch.setattr(forks, "count_cores", lambda: 3)


def checks_that(act, count=6):
    def check(number, holder):
        def run():
            holder.put(os.getpid())
            return Issue.each("suspect", act(number))

        return FileCheck(run, [holder])

    return [check(number, Lazy()) for number in range(count)]


def parsers(checks):
    return {check.headers[0].peek() for check in checks}


def test_helpers_hand_over_their_headers_and_findings():
    def act(number):
        if number == 1:
            raise unickpt.DamagedCheckpointError("broken")
        return [f"doubt {number}"]

    checks = checks_that(act)
    with forks.allowed():
        assert checking.run_checks(checks) == (
            Issue.each("suspect", [f"doubt {number}" for number in (0, 2, 3, 4, 5)]),
            ["broken"],
        )
    assert len(parsers(checks[2:])) == 3


@pytest.mark.parametrize("is_command, workers", [(False, None), (True, 1)])
def test_a_library_call_and_a_single_worker_never_fork(is_command, workers):
    checks = checks_that(lambda number: [])
    (forks.allowed()(checking.run_checks) if is_command else checking.run_checks)(checks, workers)
    assert parsers(checks) == {os.getpid()}


def test_the_work_of_a_helper_that_dies_is_done_again():
    parent = os.getpid()
    checks = checks_that(
        lambda number: [str(number)] if os.getpid() == parent else os.kill(os.getpid(), signal.SIGKILL)
    )
    with forks.allowed():
        assert checking.run_checks(checks) == (Issue.each("suspect", "012345"), [])


def test_an_error_in_a_helper_is_raised_by_the_parent():
    def act(number):
        if number == 4:
            raise unickpt.UnsafeCheckpointError("refers to os.system")
        return []

    with forks.allowed(), pytest.raises(unickpt.UnsafeCheckpointError, match="refers to"):
        checking.run_checks(checks_that(act))


def test_helpers_end_with_an_interrupted_parent():
    others = set(multiprocessing.active_children())
    with pytest.raises(KeyboardInterrupt), forks.started([lambda: time.sleep(600)]):
        (helper,) = set(multiprocessing.active_children()) - others
        raise KeyboardInterrupt
    assert helper.exitcode == -signal.SIGKILL


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("via", ["native", "universal", "dcp"])
def test_the_command_writes_the_same_bytes_with_helpers(stage, via, tmp_path):
    source = synthetic.write(tmp_path / "saved", SHAPES, synthetic.random_values(SHAPES), dp=7, stage=stage)
    if via != "native":
        source = unickpt.convert(source, tmp_path / "via" / "step", to=via)
    unickpt.convert(source, tmp_path / "alone" / "step")
    assert main(["convert", os.fspath(source), str(tmp_path / "helped" / "step"), "--quiet"]) == 0
    assert digests(tmp_path / "helped") == digests(tmp_path / "alone")


def test_damage_is_found_in_every_helpers_share(tmp_path, capsys):
    source = synthetic.write(tmp_path, SHAPES, synthetic.random_values(SHAPES), dp=7)
    damaged = sorted(tmp_path.glob("*/*optim_states.pt"))[2:5]
    for path in damaged:
        path.write_bytes(path.read_bytes()[:-100])
    assert main(["convert", str(source)]) == 2
    errors = capsys.readouterr().err
    assert all(f"{path}: is truncated" in errors for path in damaged)
