"""Flags for the jobs of the `core` fixture, and checks of what they report."""

import re

import numpy as np

SIZES = "--num-layers 4 --hidden-size 24 --ffn-hidden-size 20 --num-attention-heads 4 --max-position-embeddings 16"
GPT = f"{SIZES} --vocab-size 48 --make-vocab-size-divisible-by 1 --init-method-std 0.1"
LLAMA = f"""{GPT} --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
    --untie-embeddings-and-output-weights --group-query-attention --num-query-groups 2"""
EXPERTS = f"{LLAMA} --num-experts 4 --qk-layernorm --moe-shared-expert-intermediate-size 8 --moe-layer-freq [0,1,1,1]"
RATES = "--lr 0.003 --min-lr 0.0003"
TP, PP, EP = (f"--{kind}-model-parallel-size 2" for kind in ("tensor", "pipeline", "expert"))
BUCKETS = "--overlap-grad-reduce --ddp-bucket-size 900"
VIRTUAL = f"{PP} --num-virtual-stages-per-pipeline-rank 2"


def launch_flags(result):
    """All that the summary tells the user to pass."""
    return " ".join(re.search("--.*", line)[0] for line in result.advice)


def assert_same_state(found, expected, but=None):
    """Bit for bit, `but` for the masters of the tensors that a translation computes."""
    assert found.keys() == expected.keys()
    for (name, state), values in expected.items():
        tolerance = 2e-7 if but and name.endswith(but) and state == "fp32" else 0
        np.testing.assert_allclose(found[name, state], values, 0, tolerance, False, f"{name} {state}", strict=True)
