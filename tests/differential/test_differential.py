"""The plugin against DeepSpeed's own load and the uninterrupted run, on drawn jobs.

UNICKPT_SEEDS=0:500 runs more of them, and `-rP` shows what came of each.
"""

import os
from dataclasses import replace

import numpy as np
import pytest

import unickpt
from tests.differential import cases
from tests.support.optimizers import ELEMENT_WISE
from tools.ranks import RankError, launch

ONCE_FAILED = (
    277,  # a wrapped frozen block into ZeRO-3
    309,  # NAdam before its first step
    1182,  # an optimizer's own count of zero
    1268,  # factors with a bias's shape
    1360,  # Adagrad through DeepSpeed's own load
    1440,  # NAdam's product for a 0-dim parameter
    1679,  # an export with a group that has no state yet
)
SEEDS = sorted({*range(*map(int, os.environ.get("UNICKPT_SEEDS", "0:24").split(":"))), *ONCE_FAILED})
LEG = 2


def uninterrupted(case, folder):
    """The weights at the save, and after each of two legs."""
    engine = cases.start(case, seed=1)
    at_save = cases.train(engine, case.saved_at)
    engine.save_checkpoint(str(folder / "saved"))
    return at_save, cases.train(engine, LEG), cases.train(engine, LEG)


def by_deepspeed(engine, folder):
    assert engine.load_checkpoint(str(folder))[0]


def resumed_twice(case, folder, load):
    engine = cases.start(case, seed=2)
    load(engine, folder / "saved")
    cases.train(engine, LEG)
    engine.save_checkpoint(str(folder / load.__name__))
    engine = cases.start(case, seed=3)
    load(engine, folder / load.__name__)
    return cases.train(engine, LEG)


def resumed_once(case, folder, load):
    """The weights after the load and after a leg, or the refusal."""
    engine = cases.start(case, seed=2)
    before = cases.train(engine, 0)
    try:
        load(engine, folder)
    except (unickpt.UnsupportedCheckpointError, unickpt.ModelMismatchError) as error:
        assert np.array_equal(before, cases.train(engine, 0))
        return error
    found = cases.train(engine, 0), cases.train(engine, LEG)
    engine.optimizer.state_dict()
    return found


def on_ranks(case, work, *args):
    return launch(case.dp, lambda: work(case, *args), timeout=60)[0]


def unless_deepspeed_fails(case, work, *args):
    try:
        return on_ranks(case, work, *args)
    except RankError:
        return None


def assert_goes_on(case, found, expected):
    np.testing.assert_array_equal(found[0], expected[0])
    # In 16 bits DeepSpeed scales the gradients differently without ZeRO, and apex counts a step for each sub-group.
    is_rescaled = case.dtype != "fp32" and (case.stage == 0) != (case.new_stage == 0)
    is_recounted = case.optimizer in ("apex", "te") and case.zero and case.stage == 3
    if case.optimizer in ELEMENT_WISE and not is_rescaled and not is_recounted:
        drift = np.linalg.norm(found[1] - expected[1]) / np.linalg.norm(expected[1] - expected[0])
        assert drift < (1e-3 if case.dtype == "fp32" else 0.25)


def check_same_layout(case, folder, expected):
    own = unless_deepspeed_fails(case, resumed_twice, folder, by_deepspeed)
    found = on_ranks(case, resumed_twice, folder, unickpt.load)
    if np.array_equal(found, expected[2], equal_nan=True):
        return "exact" if np.array_equal(own, expected[2], equal_nan=True) else "exact where DeepSpeed is not"
    np.testing.assert_array_equal(found, own)
    return "as DeepSpeed, which is not exact"


def check_new_layout(case, folder, expected):
    found = on_ranks(case.moved, resumed_once, folder / "saved", unickpt.load)
    if isinstance(found, Exception):
        is_positional = case.stage == 0 and "by position" in str(found)
        assert case.optimizer not in ELEMENT_WISE or is_positional, found
        return "refused"
    assert_goes_on(case, found, expected)
    return "resumed"


def check_chain(case, folder, expected):
    """It ends in DeepSpeed's own load after a reshape, and else in the plugin."""
    path, target = folder / "saved", case.moved
    for at, step in enumerate(case.chain):
        try:
            if step == "reshape":
                config = cases.config(replace(target, stage=target.stage or 1), seed=2)
                unickpt.reshape(path, folder / f"{at}/new", dp=target.dp, ds_config=config)
                path = folder / str(at)
            else:
                options = {"with_optimizer": True} if step == "torch" else {}
                path = unickpt.convert(path, folder / f"{at}/out", to=step, **options).destination
        except unickpt.UnsupportedCheckpointError as error:
            assert case.stage == 0 or case.optimizer not in ELEMENT_WISE, error
            assert "bug in unickpt" not in str(error)
            return "refused"
        assert unickpt.diff(folder / "saved", path).differences == []
    load = by_deepspeed if case.chain[-1] == "reshape" and target.stage else unickpt.load
    if isinstance(found := on_ranks(target, resumed_once, path, load), Exception):
        assert case.optimizer not in ELEMENT_WISE, found
        return "refused"
    if load is by_deepspeed and case.optimizer == "adagrad" and target.stage < 3:
        # ZeRO-1 and 2 rebuild Adagrad, and their own load then cuts it off from the scheduler, from any save.
        np.testing.assert_array_equal(found[0], expected[0])
        found = on_ranks(target, resumed_once, path, unickpt.load)
    assert_goes_on(case, found, expected)
    return "resumed"


def trainable_case(seed, folder):
    """DeepSpeed itself cannot train some of the combinations."""
    for attempt in range(8):
        case, place = cases.draw(seed + attempt * 10**6), folder / str(attempt)
        expected = unless_deepspeed_fails(case, uninterrupted, place)
        if expected is not None and np.isfinite(expected[2]).all():
            return case, place, expected
    raise AssertionError("DeepSpeed trains none of the drawn jobs")


@pytest.mark.parametrize("seed", SEEDS)
def test_a_drawn_job(seed, tmp_path):
    case, tmp_path, expected = trainable_case(seed, tmp_path)
    print(case)
    assert unickpt.verify(tmp_path / "saved").problems == []
    print("OUTCOME same layout:", check_same_layout(case, tmp_path, expected))
    if unless_deepspeed_fails(case.moved, uninterrupted, tmp_path / "moved") is not None:
        print("OUTCOME new layout:", check_new_layout(case, tmp_path, expected))
        print("OUTCOME chain:", check_chain(case, tmp_path, expected))
