"""Every sample through every target, and through drawn chains. docs/sweep.md has the method."""

import os

import pytest

from tests.sweep import cases
from tests.sweep.chains import TARGETS

SEEDS = range(*map(int, os.environ.get("UNICKPT_SEEDS", "0:24").split(":")))
DIRECT = [(name, to) for name in cases.SAMPLES for to in TARGETS]


@pytest.fixture
def check(tmp_path, servers, record_property):
    def run(chain):
        record_property("outcome", cases.outcome_of(chain, tmp_path, servers))

    record_property("sweep", True)
    return run


@pytest.mark.parametrize(("name", "to"), DIRECT)
def test_a_sample_through_a_target(name, to, samples, check):
    check(cases.direct(name, to, samples))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_drawn_chain(seed, samples, check):
    check(cases.drawn(seed, samples))
