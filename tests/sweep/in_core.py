"""Judges by Megatron-Core's own load on real ranks, its logits, and a further step."""

import shlex

import numpy as np

from tests.megatron_core.conftest import _whole
from tests.megatron_core.test_resume import launch_flags
from tests.sweep.megatron_names import in_transformers
from tests.sweep.truth import assert_logits, assert_megatron_resumed


def _own_flags(config):
    """Those of the job that saved a sample of Megatron-Core's, which its user has."""
    flags = f"""--num-layers {config.num_hidden_layers} --hidden-size {config.hidden_size}
        --num-attention-heads {config.num_attention_heads} --max-position-embeddings {config.max_position_embeddings}
        --make-vocab-size-divisible-by 1"""
    if config.model_type == "gpt2":
        return f"{flags} --ffn-hidden-size {config.n_inner} --no-bias-gelu-fusion"
    return f"""{flags} --ffn-hidden-size {config.intermediate_size} --swiglu --normalization RMSNorm
        --position-embedding-type rope --disable-bias-linear --untie-embeddings-and-output-weights
        --group-query-attention --num-query-groups {config.num_key_value_heads}
        {"--num-experts 4" * (config.model_type == "mixtral")}"""


def _flags(chain, results):
    """The model's flags are those of the last summary that gave any."""
    sample, job, printed = chain.sample, chain.last.job, launch_flags(results[-1])
    if "--num-layers" not in printed:
        given = [line for result in results for line in result.advice if "--num-layers" in line]
        printed = f"{given[-1][given[-1].index('--') :] if given else _own_flags(sample.config)} {printed}"
    flags = f"""--lr 0.003 {printed} --vocab-size {sample.config.vocab_size} --seed 5 --train-iters 1000
        --tensor-model-parallel-size {job.tp} --pipeline-model-parallel-size {job.pp}
        --expert-model-parallel-size {job.ep}"""
    flags += "" if "--override-opt" in flags else " --use-checkpoint-opt-param-scheduler"
    return shlex.split(flags + ("" if job.dtype == "fp32" else f" --{job.dtype[:4]}"))


def judge(chain, results, core):
    sample, step, truth, job = chain.sample, chain.last, chain.truth, chain.last.job
    flags = _flags(chain, results)
    print(" ", shlex.join(flags))
    reports = core(job.world, flags, truth.tokens.tolist(), step.has_optimizer)
    shards = [np.concatenate(report["logits"]) for report in reports if report["logits"]][: job.tp]
    logits = np.concatenate(shards, axis=-1)[..., : sample.config.vocab_size]
    assert_logits(logits, truth, job.dtype)
    if not step.has_optimizer:
        return
    before, after = (
        in_transformers(_whole([{"state": report[when]} for report in reports])["state"], sample.config)
        for when in ("before", "after")
    )
    assert_megatron_resumed(reports, before, after, truth, "--override-opt-param-scheduler" in flags)
