from collections import Counter
from contextlib import ExitStack
from functools import cache

import pytest


@pytest.fixture(scope="session")
def samples(tmp_path_factory):
    """Each is made once, so tests must leave it as it is."""
    from tests.sweep.cases import SAMPLES

    return cache(lambda name: SAMPLES[name](tmp_path_factory.mktemp("sample")))


@pytest.fixture(scope="session")
def servers():
    """Starts a Megatron when a case first needs it."""
    from tests.sweep.serving import started

    with ExitStack() as stack:
        yield cache(lambda module, folder: stack.enter_context(started(f"tests.sweep.{module}", folder)))


def pytest_terminal_summary(terminalreporter):
    reports = [each for kind in ("passed", "failed") for each in terminalreporter.stats.get(kind, ())]
    found = [dict(each.user_properties) for each in reports if getattr(each, "when", "") == "call"]
    counts = Counter(case.get("outcome", "wrong") for case in found if "sweep" in case)
    if counts:
        terminalreporter.section(f"sweep: {counts.total()} cases")
        for outcome, count in sorted(({"wrong": 0} | counts).items()):
            terminalreporter.write_line(f"{count:6} {outcome}")
