"""Jobs that are killed at seeded moments, and restarted on other nodes. UNICKPT_CHAOS=0:30 runs more seeds."""

import json
import os
import re
from collections import Counter, defaultdict
from random import Random

import pytest
from transformers import LlamaForCausalLM, Trainer  # noqa: F401  (once, and not on each forked rank)

import unickpt
from tests.chaos.cluster import Cluster
from tests.chaos.scripts.probe import BATCH, EPOCH, SAVE_EVERY, STEPS
from tools.ranks import torch

SEEDS = range(*map(int, os.environ.get("UNICKPT_CHAOS", "0:1").split(":")))
VARIANTS = {"deepspeed": (2, 3, 1), "trainer": (0, 2), "fsdp": (False, True)}
LAYOUTS = ([1], [2], [3], [4], [1, 1], [2, 1], [2, 2])  # ranks by node
EVENTS = {"step": 1, "save": 30, "upload": 30, "load": 40}  # about as many as a phase has
KEEP = 2


def draw_kills(dice):
    """Two in each phase."""
    phases = dice.sample(2 * list(EVENTS), 2 * len(EVENTS))
    return [
        {
            "phase": phase,
            "time": {"load": 1, "step": dice.randint(2, 5)}.get(phase, dice.randint(1, 3)),
            "events": dice.randrange(EVENTS[phase]),
            "bytes": dice.choice([None, dice.randrange(3000)]),
            "rank": dice.choice([0, dice.randrange(4)]),
        }
        for phase in phases
    ]


def list_shown(bucket):
    """The steps of the saves that the bucket shows, each of which has to be whole."""
    bucket.proxy.settle()
    files = bucket.files("run")
    names = [name.removesuffix("/.unickpt-mirrored") for name in files if name.endswith("/.unickpt-mirrored")]
    shown = [name for name in names if f"{name}/.unickpt-saving" not in files]
    for name in shown:
        sizes = json.loads(files[f"{name}/.unickpt-mirrored"])["sizes"]
        assert {file: len(files[f"{name}/{file}"]) for file in sizes} == sizes
        assert not unickpt.verify(bucket / f"run/{name}").problems
    return sorted(
        unickpt.open(bucket / "run/last").optimizer_step if name == "last" else int(re.sub("[^0-9]", "", name))
        for name in shown
    )


def collect_samples(log):
    """By attempt and step, all ranks' together."""
    seen = defaultdict(lambda: defaultdict(list))
    for entry in log:
        if "samples" in entry:
            seen[tuple(entry["launch"])][entry["step"]] += entry["samples"]
    return seen


def follow_run(log):
    """The samples of each step, without the steps that a later attempt went back on."""
    steps = {}
    for _, seen in sorted(collect_samples(log).items()):
        steps = {step: samples for step, samples in steps.items() if step < min(seen)} | seen
    return {step: sorted(samples) for step, samples in steps.items()}


def restart_until_done(cluster, bucket, dice, keeps_first_world):
    kills, counts, layout = draw_kills(dice), Counter(), [2]
    while True:
        before, shown = len(cluster.log), list_shown(bucket)
        planned = kills[: dice.randint(1, 2) if len(layout) == 1 else 1]
        has_ended = cluster.launch(layout, planned)
        entries = cluster.log[before:]
        killed = [entry["killed"] for entry in entries if "killed" in entry]
        assert has_ended or len(killed) == len(planned) > 0, cluster.output
        assert max(entry["launch"][1] for entry in entries or [{"launch": [0, 0]}]) <= len(killed), cluster.output
        assert all(entry["step"] >= max(shown, default=0) for entry in entries if "step" in entry), cluster.output
        counts.update(f"kills in phase: {phase}" for phase in killed)
        counts["restarts by torchrun"] += len(killed) - (not has_ended)
        if has_ended:
            return counts
        del kills[: len(planned)]
        old, layout = layout, dice.choice(LAYOUTS)
        if keeps_first_world and not list_shown(bucket):  # a run that starts anew has the batch of its command
            layout = dice.choice([[2], [1, 1]])
        cluster.wipe(wiped := dice.choice([[], [0], [1], [0, 1], [0, 1]]))
        counts.update(
            {"requeues": 1, "changes of world size": sum(old) != sum(layout), "disks wiped": len(wiped)},
        )


@pytest.mark.parametrize("script", VARIANTS)
@pytest.mark.parametrize("seed", SEEDS)
def test_a_job_that_is_killed_again_and_again_ends_as_the_uninterrupted_run(
    script, seed, bucket, tmp_path, record_property
):
    variant = VARIANTS[script][seed % len(VARIANTS[script])]
    original = Cluster(tmp_path / "original", script, variant)
    assert original.launch([2]), original.output
    cluster = Cluster(tmp_path / "killed", script, variant, ["--mirror", bucket / "run", "--keep", str(KEEP)])
    counts = restart_until_done(cluster, bucket, Random(f"{script} {seed}"), keeps_first_world=script == "trainer")

    steps = follow_run(cluster.log)
    assert steps == follow_run(original.log)
    for start in range(0, STEPS, EPOCH):
        assert sorted(each for step in range(start, start + EPOCH) for each in steps[step]) == [*range(BATCH * EPOCH)]
    expected, weights = torch.load(original.weights), torch.load(cluster.weights)
    error = max((weights[name] - expected[name]).abs().max().item() for name in expected)
    assert error < 1e-5
    is_overwritten = script == "fsdp" and variant
    assert list_shown(bucket)[-KEEP:] == ([STEPS] if is_overwritten else [STEPS - SAVE_EVERY, STEPS])
    assert not bucket.uploads()
    record_property("chaos", dict(counts))
    record_property("error", error)
