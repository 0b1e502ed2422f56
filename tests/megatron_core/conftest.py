import json
import pickle
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.paths import ROOT


def _whole(reports):
    state = {}
    for key, shape, where, values in (part for report in reports for part in report["state"]):
        _, _, kind, name = key.split(".", 3)
        whole = state.setdefault(
            (name.replace("module.", ""), "fp32" if "param" in kind else kind), np.full(shape, np.nan, np.float32)
        )
        whole[where] = values.reshape(whole[where].shape)
    weights = {name: values for (name, kind), values in state.items() if kind == "weight"}
    return {"state": {key: values for key, values in state.items() if key[1] != "weight"}, "weights": weights}


@pytest.fixture(scope="session")
def core(tmp_path_factory):
    yield from _jobs_of(Path(sys.prefix) / "megatron-core", tmp_path_factory)


@pytest.fixture
def old_core(tmp_path_factory):
    yield from _jobs_of(Path(sys.prefix) / "megatron-core-0.16", tmp_path_factory)


def _jobs_of(installed, tmp_path_factory):
    """Runs a real job: it loads, takes `steps`, saves, reports its state, and takes further steps."""
    if not installed.exists():
        pytest.skip("`make test` installs Megatron-Core")
    answer = tmp_path_factory.mktemp("core") / "answer"
    command = [sys.executable, "-m", "tests.megatron_core.server", installed]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=ROOT) as server:

        def run(flags, ranks=1, steps=0, save=None, tokens=None, **options):
            flags = shlex.split(flags) + (["--save", str(save), "--save-interval", "20"] if save else [])
            job = {"flags": flags, "ranks": ranks, "steps": steps, "answer": str(answer)}
            print(json.dumps(job | {"tokens": tokens} | options), file=server.stdin, flush=True)
            next(line for line in server.stdout if line.strip() == "answered")
            reports = pickle.loads(answer.read_bytes())
            assert isinstance(reports, list), reports
            losses = {key: np.sum([report[key] for report in reports], axis=0) for key in ("first_losses", "losses")}
            return SimpleNamespace(**reports[0] | _whole(reports) | losses)

        yield run
