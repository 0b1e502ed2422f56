import subprocess
import sys

import pytest

from tests.support.megatron import CHECKOUTS, NO_CHECKOUT, Megatron
from tests.support.paths import ROOT


@pytest.fixture(scope="module", params=CHECKOUTS or [NO_CHECKOUT], ids=lambda path: path and path.name)
def megatron(request, tmp_path_factory):
    command = [sys.executable, "-m", "tests.trainers.megatron_server", request.param]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield Megatron(request.param, process, tmp_path_factory)
