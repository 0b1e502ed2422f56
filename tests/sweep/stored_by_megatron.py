"""The samples in tests/data and $UNICKPT_CORPUS that a Megatron saved."""

from functools import partial

import numpy as np
from transformers import AutoConfig

import unickpt
from tests.megatron_core import test_reading as core
from tests.support import hub
from tests.support.jobs import Job
from tests.support.paths import DATA, cases
from tests.sweep.megatron_names import in_transformers
from tests.sweep.sample import CORE, STATES, Sample, facts_of, true_tensors, with_class
from tests.sweep.truth import Truth

NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
NO_TOKEN_IDS = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))


def _config(args, tensors, vocabulary):
    inner = next(v.shape[-1] for (name, _), v in tensors.items() if name.endswith(("fc2.weight", "4h_to_h.weight")))
    positions, epsilon = getattr(args, "max_position_embeddings", 8), getattr(args, "layernorm_epsilon", 1e-5)
    both = {"num_hidden_layers": args.num_layers, "hidden_size": args.hidden_size, "vocab_size": vocabulary}
    both |= {"num_attention_heads": args.num_attention_heads, "max_position_embeddings": positions} | NO_TOKEN_IDS
    if not args.swiglu:
        activation = "gelu_new" if getattr(args, "bias_gelu_fusion", False) else "gelu"
        own = {"n_inner": inner, "activation_function": activation, "layer_norm_epsilon": epsilon}
        return AutoConfig.for_model("gpt2", **both | own | NO_DROPOUT)
    both |= {"intermediate_size": inner, "rms_norm_eps": epsilon, "rope_theta": 10000.0}
    both["num_key_value_heads"] = getattr(args, "num_query_groups", None) or args.num_key_value_heads
    if isinstance(args.num_experts, int):
        return AutoConfig.for_model("mixtral", num_local_experts=args.num_experts, **both)
    return AutoConfig.for_model("llama", **both)


def _megatron(name, path, folder, tensors, scheme, order="interleaved", config=None, vocabulary=48, **known):
    """Their truth has no groups and no counts, so those are as unickpt reads them."""
    is_corrupt = core.CORRUPT in name
    saved = unickpt.open(path, weights_only=is_corrupt)
    args = saved.client_state.get("args")
    job = Job(dtype="fp16" if "-fp16" in name else "bf16")
    truth = Truth({}, optimizer_step=known["steps"], schedule=known["steps"], samples=saved.global_samples, **known)
    truth.loss_scale = saved.loss_scaler["cur_scale"] if job.dtype == "fp16" else None
    sample = Sample(name, path, truth, None, job, CORE if scheme == CORE else "deepspeed", scheme, scheduler="LambdaLR")
    sample.traits |= {"corrupt"} if is_corrupt else set()
    if args is None or name.startswith("megatron-moe"):
        truth.tensors, truth.options = tensors, {key: {} for key, _ in tensors}
        return sample
    if args.swiglu and not hasattr(args, "max_position_embeddings"):  # nor does a rotary model's tensor tell it
        sample.traits.add("no context length")
    config = config or _config(args, tensors, vocabulary)
    truth.tensors = in_transformers(tensors, config, order)
    groups = sorted(
        saved.param_groups or [{}], key=lambda group: group.get("weight_decay", 0) * group.get("wd_mult", 1)
    )
    truth.options = {key: groups[-(values.ndim > 1)] for key, values in truth.weights.items()}
    return with_class(sample, config, folder)


def _megatron_deepspeed(case, folder):
    facts = facts_of(case)
    scheme = "megatron" if "nopipe" in case.name else "megatron-pipeline"
    known = {"vocabulary": facts["vocab"]["original"], "steps": facts["saved_at_step"]}
    order = "blocks" if "blocks" in facts["qkv_layout"] else "interleaved"
    return _megatron(case.name, case / "ckpt", folder, true_tensors(case), scheme, order, **known)


def _megatron_core(key, folder, name=None, path=None):
    parts = {}
    for tensor, state, at, values in core.truth_of(key):
        parts.setdefault((tensor, state), {})[at] = values
    tensors = {}
    for tensor, pieces in parts.items():
        grid = [count + 1 for count in max(pieces)]
        tensors[tensor] = np.stack([pieces[at] for at in sorted(pieces)]).reshape(*grid, *pieces[max(pieces)].shape)
    return _megatron(name or f"mcore{key}", path or core.CASES[key] / "ckpt", folder, tensors, CORE, steps=3)


def _without_args(case, folder):
    """Its plain optimizer has no step either."""
    sample = _megatron(case.name, case / "ckpt", folder, true_tensors(case), CORE, steps=3)
    sample.traits.add("incomplete optimizer")
    return sample


def _with_logits(case, folder):
    """Their truth is the live logits. The masters as unickpt reads them have to give those."""
    saved, settings = unickpt.open(case.checkpoint), NO_TOKEN_IDS | NO_DROPOUT | case.facts["config"]
    tensors = {(name, state): saved.read(name, state) for name in saved for state in STATES}
    scheme = CORE if case is hub.CORE else "megatron-pipeline" if case.facts["layout"]["pipeline"] else "megatron"
    known = {"tokens": case.truth["tokens"], "logits": case.truth["logits"][..., : case.facts["vocab_size"]]}
    known |= {"steps": 2 if case is hub.CORE else 4, "config": AutoConfig.for_model(**settings)}
    order = "blocks" if "blocks" in case.name else "interleaved"
    return _megatron(case.name, case.checkpoint, folder, tensors, scheme, order, **known)


_READERS = {"megatron-": _megatron_deepspeed, "mcore-": _without_args}

MEGATRONS = {case.name: partial(read, case) for prefix, read in _READERS.items() for case in cases(prefix)}
MEGATRONS |= {case.name: partial(_with_logits, case) for case in (*hub.DEEPSPEED_CASES, hub.CORE)}
MEGATRONS |= {f"mcore{key}": partial(_megatron_core, key) for key in sorted(core.CASES)}
MEGATRONS["megatron-core-1"] = partial(
    _megatron_core, core.BUCKETS, name="megatron-core-1", path=DATA / "formats/megatron-core-1"
)
