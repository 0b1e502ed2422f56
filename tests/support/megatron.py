"""Runs real pretrain_gpt.py. $UNICKPT_MEGATRON lists checkouts of Megatron-DeepSpeed, separated by colons."""

import json
import os
from pathlib import Path

import pytest

from tests.trainers.megatron_server import ANSWER, SAVED_AT, STEPS

CHECKOUTS = [Path(path) for path in os.environ.get("UNICKPT_MEGATRON", "").split(":") if path]
NO_CHECKOUT = pytest.param(None, marks=pytest.mark.skip(reason="$UNICKPT_MEGATRON names no checkout"))
PADDED = 128
LLAMA = (
    "--swiglu --normalization=rmsnorm --disable-bias-linear --untie-embeddings-and-output-weights --ffn-hidden-size=48"
)
ROTARY_GQA = "--use-rotary-position-embeddings --no-position-embedding --num-key-value-heads=2"


class Megatron:
    def __init__(self, checkout, process, folders):
        self.process, self.folders, self.originals = process, folders, {}
        # Rotary embeddings in a pipeline, and GQA, have not run since the commit that added FPDT.
        self.is_old = is_old = "fpdt" not in (checkout / "megatron" / "arguments.py").read_text()
        self.models = {"gpt": "", "llama": f"{LLAMA} {ROTARY_GQA * is_old}", "no pipeline": "--no-pipeline-parallel"}

    def run(self, model, layout, *flags, stage=1, with_plugin=False, multiple=None, bf16=True, may_fail=False):
        flags = [
            *self.models.get(model, model).split(),
            f"--make-vocab-size-divisible-by={multiple or PADDED // layout[0]}",
            *flags,
        ]
        job = {"layout": layout, "stage": stage, "flags": flags, "with_plugin": with_plugin, "bf16": bf16}
        print(json.dumps(job), file=self.process.stdin, flush=True)
        reports = json.loads(next(line for line in self.process.stdout if line.startswith(ANSWER))[len(ANSWER) :])
        assert may_fail or isinstance(reports, list), reports
        return reports

    def original(self, model, layout, *flags, **options):
        key = repr((model, layout, flags, options))
        if key not in self.originals:
            folder = self.folders.mktemp("megatron")
            self.originals[key] = folder, self.run(model, layout, f"--save={folder}", *flags, **options)
        return self.originals[key]

    def resume(self, model, layout, folder, *flags, **options):
        return self.run(model, layout, f"--load={folder}", "--seed=77", *flags, **options)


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
