"""Judges by Megatron-DeepSpeed's own load on real ranks, its logits, and a further step. It needs $UNICKPT_MEGATRON."""

import re
import shlex
from pathlib import Path

import numpy as np

from tests.support.megatron import CHECKOUTS
from tests.sweep.megatron_names import in_transformers
from tests.sweep.truth import assert_logits, assert_megatron_resumed

# By the order of QKV rows that each has.
BY_ORDER = {
    "blocks" if "fpdt" in (checkout / "megatron/arguments.py").read_text() else "interleaved": checkout
    for checkout in CHECKOUTS
}


def _own_flags(config):
    """Those of the job that saved a sample of Megatron-DeepSpeed's, which its user has."""
    flags = f"""--num-layers {config.num_hidden_layers} --hidden-size {config.hidden_size}
        --num-attention-heads {config.num_attention_heads} --make-vocab-size-divisible-by 8"""
    if config.model_type == "gpt2":
        return f"{flags} --ffn-hidden-size {config.n_inner} --layernorm-epsilon {config.layer_norm_epsilon}"
    return f"""{flags} --ffn-hidden-size {config.intermediate_size} --swiglu --normalization rmsnorm
        --use-rotary-position-embeddings --disable-bias-linear --untie-embeddings-and-output-weights
        --num-key-value-heads {config.num_key_value_heads}
        --rotary-position-embeddings-theta {config.rope_parameters["rope_theta"]:.0f}"""


def _flags(chain, results):
    sample, step, job = chain.sample, chain.last, chain.last.job
    given = [line for result in results for line in result.advice if "--num-layers" in line]
    model = given[-1][given[-1].index("--") :] if given else _own_flags(sample.config)
    model = model.replace("--no-pipeline-parallel", "")
    advice = " ".join(line for line in results[-1].advice if "--num-layers" not in line and "--qkv" not in line)
    printed = re.findall(r"--[\w-]+(?: [\d.e-]*\d)?", advice.replace("--load ", ""))
    flags = f"""{model} {" ".join(printed)} --load {Path(results[-1].destination).parent} --seed 5
        --vocab-size {sample.config.vocab_size - 1} --zero-stage {job.stage} --global-batch-size {4 * job.dp}
        --tensor-model-parallel-size {job.tp} --pipeline-model-parallel-size {job.pp} --micro-batch-size 4
        {"--no-pipeline-parallel" * (step.scheme == "megatron")} {f"--{job.dtype}" * (job.dtype != "fp32")}"""
    return shlex.split(flags + ("" if "--override-opt" in flags else " --use-checkpoint-opt_param-scheduler"))


def _whole(reports, when, config, order):
    """Each TP rank has its own [gate|up], and in the order `blocks` its own [Q|K|V]."""
    pieces, tensors = {}, {}
    for report in reports:
        for key, (dim, values) in report[when].items():
            # The first stage's copy of a tied module counts: the last never trains its positions.
            pieces.setdefault(key, (dim, {}))[1].setdefault(report["tp rank"], values)
    for (name, state), (dim, by_rank) in pieces.items():
        shards = [by_rank[rank] for rank in sorted(by_rank)]
        is_gated = "h_to_4h" in name and config.model_type != "gpt2"
        blocks = 3 if "query_key_value" in name and order == "blocks" else 2 if is_gated else 1
        parts = [np.split(shard, blocks)[at] for at in range(blocks) for shard in shards]
        tensors[name, state] = shards[0] if dim is None else np.concatenate(parts, dim)
    return in_transformers(tensors, config, order)


def judge(chain, results, megatron):
    sample, step, truth, job = chain.sample, chain.last, chain.truth, chain.last.job
    flags = _flags(chain, results)
    print(" ", shlex.join(flags))
    reports = megatron(job.world, job.ds_config(), flags, truth.tokens.tolist())
    shards = [report["logits"][0] for report in reports if report["logits"]][: job.tp]
    logits = np.concatenate(shards, axis=-1)[: len(truth.tokens), :, : sample.config.vocab_size]
    assert_logits(logits, truth, job.dtype)
    if not step.has_optimizer:
        return
    before, after = (_whole(reports, when, sample.config, step.options["qkv"]) for when in ("before", "after"))
    assert_megatron_resumed(reports, before, after, truth, "--override-opt_param-scheduler" in flags)
