"""The checks of `make test-gpu`, on whichever device this machine has, and the copies that a device gets."""

import os
import subprocess
import sys
import threading
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest

import unickpt
from tests.gpu.__main__ import report
from tests.gpu.checks import CHECKS, Skipped
from tests.gpu.machine import Machine
from tests.support.paths import ROOT
from tools.ranks import RankError, torch
from unickpt.live import device


@pytest.mark.parametrize("name", CHECKS)
def test_check(name, tmp_path):
    try:
        assert CHECKS[name](Machine(), str(tmp_path / "run"))
    except Skipped as cause:
        pytest.skip(str(cause))


class OneRank(Machine):
    ranks = 1


def test_the_report_on_one_device_with_ranks_that_are_new_processes(capsys):
    def broken(*_):
        raise RuntimeError("an illegal memory access")

    assert not report(OneRank(start="spawn"), {"ZeRO-3": CHECKS["ZeRO-3"], "broken": broken})
    words = " ".join(capsys.readouterr().out.split())
    assert "ZeRO-3 ok" in words and "3 (reshape)" in words and "broken FAILED" in words and "illegal memory" in words
    assert words.endswith("1 ok, 1 FAILED")


@pytest.mark.parametrize(
    ("failure", "outcome"), [("rank 0: no nvcc", Skipped), ("rank 0 died", RankError), ("ranks [0] hang", RankError)]
)
def test_only_an_error_of_the_build_skips_fused_adam(failure, outcome, monkeypatch):
    def launch(*_, **__):
        raise RankError(failure)

    monkeypatch.setattr(machine := Machine(gpus=1), "launch", launch)
    with pytest.raises(outcome):
        CHECKS["FusedAdam"](machine, "")
    assert not machine.has_fused_adam


def test_without_a_gpu_it_says_so_and_fails():
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-m", "tests.gpu"], cwd=ROOT, env=hidden, capture_output=True, text=True)
    assert done.returncode == 1 and "finds no GPU" in done.stderr


def test_a_buffer_is_left_alone_until_its_copy_is_done(tmp_path, monkeypatch):
    """This stream does its copies only once they are waited for, which is the latest that a real one may."""

    class Stream:
        most = 0

        def __init__(self, device):
            assert current.device == device
            self.started, self.waiting = [], []

        def record_event(self):
            self.waiting.append(copies := [*self.started])
            self.started.clear()
            Stream.most = max(Stream.most, sum(map(bool, self.waiting)))
            return SimpleNamespace(synchronize=lambda: [copy(*copies.pop()) for _ in [*copies]])

    def use(stream):
        current.stream = stream
        return nullcontext()

    def copy_later(target, source, non_blocking=False):
        return current.stream.started.append((target, source)) if non_blocking else copy(target, source)

    def allocate(*size, pin_memory=False, **options):
        pinned.append(pin_memory)
        return empty(*size, **options)

    torch.save(saved := torch.nn.Linear(300, 500).state_dict(), tmp_path / "model.pt")
    current, pinned, copy, empty = threading.local(), [], torch.Tensor.copy_, torch.empty
    model = torch.nn.Linear(300, 500)
    model.weight.data = model.weight.data.t().contiguous().t()
    module = SimpleNamespace(
        Stream=Stream, stream=use, synchronize=lambda _: None, set_device=partial(setattr, current, "device")
    )
    monkeypatch.setattr(device, "BUFFER_BYTES", 1 << 16)
    monkeypatch.setattr(device, "_has_streams", lambda _: True)
    monkeypatch.setattr("unickpt.live.fill.is_addressable", lambda tensor: False)
    monkeypatch.setattr(torch, "get_device_module", lambda _: module)
    monkeypatch.setattr(torch, "empty", allocate)
    monkeypatch.setattr(torch.Tensor, "copy_", copy_later)
    unickpt.load(model, tmp_path / "model.pt")
    assert all(torch.equal(value, saved[name]) for name, value in model.state_dict().items())
    assert Stream.most == 2 and any(pinned)
