"""Every sample through every target, and through drawn chains. docs/testing.md has the method."""

import os
import random

import pytest

from tests.sweep import cases
from tests.sweep.chains import TARGETS
from tests.sweep.sample import CORE, MEGATRON_DEEPSPEED

WIDE = os.environ.get("UNICKPT_SEEDS")
SEEDS = range(*map(int, (WIDE or "0:16").split(":")))
ON_RANKS = ("deepspeed", "universal", CORE, *MEGATRON_DEEPSPEED)
# Starting ranks takes a second or two, so the quick sweep gives a sample at most one of the targets that need them.
DIRECT = [
    (name, to)
    for name in cases.SAMPLES
    for to in TARGETS
    if WIDE or to not in ON_RANKS or to == random.Random(name).choice([*ON_RANKS[:3], None])
]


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
