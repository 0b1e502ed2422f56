"""Real Megatron-DeepSpeed resumes on other layouts."""

from pathlib import Path

import pytest

import unickpt
from tests.support.megatron import PADDED, ROTARY_GQA, assert_goes_on, random_states
from tests.trainers.megatron_server import SAVED_AT

MOE = "--num-experts=4 --create-moe-param-group --disable-moe-token-dropping --moe-loss-coeff=0".split()
CHANGES = [((2, 2, 1), (1, 1, 2)), ((1, 1, 2), (2, 2, 1)), ((2, 1, 2), (1, 4, 1))]


@pytest.mark.parametrize("route", ["plugin", "convert"])
@pytest.mark.parametrize(("source", "target"), CHANGES, ids=str)
@pytest.mark.parametrize("model", ["gpt", "llama"])
def test_the_universal_flag_resumes_on_another_layout(megatron, model, source, target, route, tmp_path):
    folder, original = megatron.original(model, source)
    if route == "convert":
        folder = Path(unickpt.convert(folder, tmp_path / "universal")).parent
    resumed = megatron.resume(model, target, folder, "--universal-checkpoint", with_plugin=route == "plugin")
    assert_goes_on(resumed, original, target)


def test_the_same_tp_and_pp_give_every_rank_its_own_random_state(megatron):
    folder, original = megatron.original("gpt", (2, 2, 1))
    resumed = megatron.resume("gpt", (2, 2, 1), folder, "--universal-checkpoint", with_plugin=True)
    assert_goes_on(resumed, original, (2, 2, 1))
    assert random_states(resumed) == random_states(original)


def test_zero_2_without_a_pipeline_resumes_with_more_random_states(megatron):
    flags = ("--data-parallel-random-init",)
    folder, original = megatron.original("no pipeline", (2, 1, 1), *flags, stage=2)
    resumed = megatron.resume(
        "no pipeline", (1, 1, 4), folder, *flags, "--universal-checkpoint", stage=2, with_plugin=True
    )
    assert_goes_on(resumed, original, (1, 1, 4))


def test_rotary_embeddings_resume_without_a_pipeline(megatron):
    """Megatron never saves their buffer."""
    flags = ROTARY_GQA.split()[:2]
    folder, original = megatron.original("no pipeline", (2, 1, 1), *flags)
    resumed = megatron.resume("no pipeline", (1, 1, 2), folder, *flags, "--universal-checkpoint", with_plugin=True)
    assert_goes_on(resumed, original, (1, 1, 2))


def test_a_vocabulary_that_fits_on_one_rank_is_still_cut(megatron):
    """Padded to twice its size, it gives each rank a shard with the shape of the saved tensor."""
    folder, original = megatron.original("gpt", (1, 1, 2))
    resumed = megatron.resume("gpt", (2, 1, 1), folder, "--universal-checkpoint", with_plugin=True, multiple=PADDED)
    first = str(SAVED_AT + 1)
    # Mean rows add less to the softmax than a second copy of the vocabulary, which would add log 2.
    assert 0 < resumed[-1][first]["loss"] - original[-1][first]["loss"] < 0.68


@pytest.mark.parametrize(("target", "ep"), [((1, 1, 4), 4), ((1, 1, 1), 1)], ids=str)
def test_experts_move_to_another_ep(megatron, target, ep):
    folder, original = megatron.original("no pipeline", (1, 1, 2), *MOE, "--moe-expert-parallel-size=2", stage=2)
    flags = [*MOE, f"--moe-expert-parallel-size={ep}", "--universal-checkpoint"]
    assert_goes_on(megatron.resume("no pipeline", target, folder, *flags, stage=2, with_plugin=True), original, target)


@pytest.mark.parametrize(("source", "target"), CHANGES, ids=str)
@pytest.mark.parametrize("model", ["gpt", "llama"])
def test_a_reshaped_checkpoint_resumes_without_the_flag(megatron, model, source, target, tmp_path):
    folder, original = megatron.original(model, source)
    tp, pp, dp = target
    unickpt.reshape(folder, tmp_path / f"global_step{SAVED_AT}", tp=tp, pp=pp, dp=dp, padded_vocab_size=PADDED)
    assert (tmp_path / "latest_checkpointed_iteration.txt").read_text() == str(SAVED_AT)
    assert_goes_on(megatron.resume(model, target, tmp_path), original, target)


def test_zero_2_without_a_pipeline_is_reshaped(megatron, tmp_path):
    flags = ("--data-parallel-random-init",)
    folder, original = megatron.original("no pipeline", (2, 1, 1), *flags, stage=2)
    unickpt.reshape(folder, tmp_path / "step", tp=1, dp=4, padded_vocab_size=PADDED)
    assert_goes_on(megatron.resume("no pipeline", (1, 1, 4), tmp_path, *flags, stage=2), original, (1, 1, 4))


def test_experts_are_reshaped(megatron, tmp_path):
    folder, original = megatron.original("no pipeline", (1, 1, 2), *MOE, "--moe-expert-parallel-size=2", stage=2)
    unickpt.reshape(folder, tmp_path / "step", dp=4, ep=4)
    resumed = megatron.resume("no pipeline", (1, 1, 4), tmp_path, *MOE, "--moe-expert-parallel-size=4", stage=2)
    assert_goes_on(resumed, original, (1, 1, 4))
