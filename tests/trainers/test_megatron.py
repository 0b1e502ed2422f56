"""Real pretrain_gpt.py. $UNICKPT_MEGATRON lists checkouts of Megatron-DeepSpeed, separated by colons."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import unickpt
from tests.support.paths import ROOT
from tests.trainers.megatron_server import ANSWER, SAVED_AT, STEPS

CHECKOUTS = [Path(path) for path in os.environ.get("UNICKPT_MEGATRON", "").split(":") if path]
NO_CHECKOUT = pytest.param(None, marks=pytest.mark.skip(reason="$UNICKPT_MEGATRON names no checkout"))
PADDED = 128
LLAMA = (
    "--swiglu --normalization=rmsnorm --disable-bias-linear --untie-embeddings-and-output-weights --ffn-hidden-size=48"
)
ROTARY_GQA = "--use-rotary-position-embeddings --no-position-embedding --num-key-value-heads=2"
MOE = "--num-experts=4 --create-moe-param-group --disable-moe-token-dropping --moe-loss-coeff=0".split()
CHANGES = [((2, 2, 1), (1, 1, 2)), ((1, 1, 2), (2, 2, 1)), ((2, 1, 2), (1, 4, 1))]


class Megatron:
    def __init__(self, checkout, process, folders):
        self.process, self.folders, self.originals = process, folders, {}
        # Rotary embeddings in a pipeline, and GQA, have not run since the commit that added FPDT.
        is_old = "fpdt" not in (checkout / "megatron" / "arguments.py").read_text()
        self.models = {"gpt": "", "llama": f"{LLAMA} {ROTARY_GQA * is_old}", "no pipeline": "--no-pipeline-parallel"}

    def run(self, model, layout, *flags, stage=1, with_plugin=False, multiple=None):
        flags = [
            *self.models[model].split(),
            f"--make-vocab-size-divisible-by={multiple or PADDED // layout[0]}",
            *flags,
        ]
        job = {"layout": layout, "stage": stage, "flags": flags, "with_plugin": with_plugin}
        print(json.dumps(job), file=self.process.stdin, flush=True)
        reports = json.loads(next(line for line in self.process.stdout if line.startswith(ANSWER))[len(ANSWER) :])
        assert isinstance(reports, list), reports
        return reports

    def original(self, model, layout, *flags, **options):
        key = repr((model, layout, flags, options))
        if key not in self.originals:
            folder = self.folders.mktemp("megatron")
            self.originals[key] = folder, self.run(model, layout, f"--save={folder}", *flags, **options)
        return self.originals[key]

    def resume(self, model, layout, folder, *flags, **options):
        return self.run(model, layout, f"--load={folder}", "--seed=77", *flags, **options)


@pytest.fixture(scope="module", params=CHECKOUTS or [NO_CHECKOUT], ids=lambda path: path and path.name)
def megatron(request, tmp_path_factory):
    command = [sys.executable, "-m", "tests.trainers.megatron_server", request.param]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield Megatron(request.param, process, tmp_path_factory)


def random_states(reports):
    """Each rank's, at the first step after the save."""
    return [report[str(SAVED_AT + 1)]["random"] for report in reports]


def assert_goes_on(resumed, original, layout):
    steps, expected = resumed[-1], original[-1]
    assert list(map(int, steps)) == list(range(SAVED_AT + 1, STEPS + 1))
    assert all(
        (step["samples"], step["lr"]) == (expected[n]["samples"], expected[n]["lr"]) for n, step in steps.items()
    )
    gaps = [abs(step["loss"] - expected[n]["loss"]) for n, step in steps.items()]
    print(f"largest gap: {max(gaps):.1e}")
    assert all(gap < 2e-3 for gap in gaps)
    assert len(set(random_states(resumed)[: layout[0]])) == layout[0]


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
    # Logits of zero add less to the softmax than a second copy of the vocabulary, which would add log 2.
    assert 0 < resumed[-1][first]["loss"] - original[-1][first]["loss"] < 0.65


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
