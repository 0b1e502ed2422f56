"""The samples that lie in tests/data, and in $UNICKPT_CORPUS."""

import json
from functools import partial

import ml_dtypes  # noqa: F401 (lets safetensors read bfloat16)
import numpy as np
from safetensors.numpy import load_file
from transformers import AutoConfig

import unickpt
from tests.formats import test_versions as versions
from tests.megatron_core import test_reading as core
from tests.support import hub
from tests.support.jobs import Job
from tests.support.paths import DATA, cases
from tests.sweep.architectures import Hub, Mixture, Pipeline, StandIn
from tests.sweep.megatron_names import in_transformers
from tests.sweep.sample import CORE, HF, Sample
from tests.sweep.truth import Truth, assert_logits, rounded

STATES = ("fp32", "exp_avg", "exp_avg_sq")
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
NO_TOKEN_IDS = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
_OPTIMIZERS = {"adagrad": "adagrad", "amsgrad": "amsgrad", "sgd": "sgd", "fusedadam": "fused", "offload": "fused"}
_ZERO_OPTIONS = ("round_robin_gradients", "parameter_alignment", "sub_group_size", "elastic_checkpoint")


def _tensors(case):
    tensors = {tuple(key.split("/")): values for key, values in load_file(case / "truth.safetensors").items()}
    buffers = load_file(case / "buffers.safetensors") if (case / "buffers.safetensors").exists() else {}
    return tensors | {(key.partition("/")[0], "value"): values for key, values in buffers.items()}


def _facts(case):
    return json.loads((case / "case.json").read_text())


def _with_class(sample, config, folder):
    """Gives it the class of transformers that computes it, and that class's logits for the true masters."""
    truth, sample.config, sample.base = sample.truth, config, folder / "base"
    sample.architecture = Hub(truth, config)
    config.architectures = [type(sample.architecture.build()).__name__]
    config.save_pretrained(sample.base)
    if truth.tokens is None:
        truth.tokens = hub.TOKENS[:, : config.max_position_embeddings] % config.vocab_size
        truth.logits = sample.architecture.logits(truth.weights)
    assert_logits(sample.architecture.logits(truth.weights), truth)
    return sample


def _deepspeed(case, folder):
    facts, name = _facts(case), case.name
    live, zero = facts["live"], facts["ds_config"].get("zero_optimization", {})
    group_of = dict(live["param_group_of"])
    if "-pipe-" in name or "-moe-" in name:  # these list the parameters rank by rank
        group_of = {key: group_of[key] for key in sorted(group_of, key=partial(_place_in_model, list(group_of)))}
    groups = [[key for key, at in group_of.items() if at == number] for number in range(len(live["param_groups"]))]
    schedule = live["lr_scheduler"]
    truth = Truth(
        _tensors(case),
        options={key: live["param_groups"][at] for key, at in group_of.items()},
        optimizer_step=(live["optimizer_step"] or [None])[0],
        steps=live["global_steps"],
        samples=live["global_samples"],
        schedule=schedule.get("last_epoch", schedule.get("last_batch_iteration")),
        loss_scale=live["loss_scale"] if "-fp16" in name else None,
        calls={key: state["calls"] for key, state in live["extra_state"].items()},
    )
    job = Job(
        stage=facts["layout"]["zero_stage"],
        dtype="bf16opt" if "bf16opt" in name else facts["layout"]["dtype"],
        optimizer=next((kind for word, kind in _OPTIMIZERS.items() if word in name), "adamw"),
        zero={key: zero[key] for key in _ZERO_OPTIONS if key in zero},
    )
    kind = Pipeline if "-pipe-" in name else Mixture if "-moe-" in name else StandIn
    architecture = kind(truth, groups, facts["aliases"])
    sample = Sample(name, case / "ckpt", truth, architecture, job, scheduler=facts["lr_scheduler_class"])
    if kind is Pipeline:
        sample.degrees = {"pp": (1, 2, 3)}
    elif kind is Mixture:
        sample.job, sample.degrees = job.but(model="moe"), {"ep": (1, 2, 4)}
    elif "-autotp-" in name:
        sample.job, sample.scheme, sample.degrees = job.but(model="llama"), HF, {"tp": (1, 2)}
        _with_class(sample, _llama(truth.weights, heads=6 if "uneven" in name else 4), folder)
    if not any(case.glob("ckpt/*/*optim_states.pt")):
        sample.traits.add("incomplete optimizer")
        # Its masters lie among the optimizer's unnamed state, so what can be had are the model's own weights.
        truth.tensors = {(key, "fp32"): rounded(values, job.dtype) for key, values in truth.weights.items()}
    if job.stage < 3 and job.zero.get("elastic_checkpoint"):
        sample.traits |= {"incomplete optimizer", "no settings"}
    if "tinygroup" in name:
        sample.traits.add("tiny group")
    return sample


def _llama(weights, heads):
    rows, (width, inner) = (
        len(weights["model.embed_tokens.weight"]),
        weights["model.layers.0.mlp.down_proj.weight"].shape,
    )
    sizes = {"vocab_size": rows, "hidden_size": width, "intermediate_size": inner, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": heads // 2, "max_position_embeddings": 16}
    return AutoConfig.for_model("llama", tie_word_embeddings="lm_head.weight" not in weights, **sizes)


def _place_in_model(listed, name):
    numbers = [int(part) for part in name.split(".") if part.isdigit()]
    return numbers, listed.index(name)


def _pytorch(case, folder):
    """Their truth has no groups, so those are as unickpt reads them."""
    saved = unickpt.open(case / "ckpt")
    options = {name: group for group in saved.param_groups for name in group["params"]}
    truth = Truth(_tensors(case), options, optimizer_step=_facts(case)["steps"])
    architecture = StandIn(truth, [group["params"] for group in saved.param_groups], {})
    return Sample(case.name, case / "ckpt", truth, architecture, Job(), format="torch")


def _config(args, tensors, vocabulary):
    inner = next(v.shape[-1] for (name, _), v in tensors.items() if name.endswith(("fc2.weight", "4h_to_h.weight")))
    positions, epsilon = getattr(args, "max_position_embeddings", 8), getattr(args, "layernorm_epsilon", 1e-5)
    both = {"num_hidden_layers": args.num_layers, "hidden_size": args.hidden_size, "vocab_size": vocabulary}
    both |= {"num_attention_heads": args.num_attention_heads, "max_position_embeddings": positions} | NO_TOKEN_IDS
    if not args.swiglu:
        activation = "gelu_new" if args.bias_gelu_fusion else "gelu"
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
    config = config or _config(args, tensors, vocabulary)
    truth.tensors = in_transformers(tensors, config, order)
    groups = sorted(saved.param_groups or [{}], key=lambda group: group.get("weight_decay"))
    truth.options = {key: groups[-(values.ndim > 1)] for key, values in truth.weights.items()}
    return _with_class(sample, config, folder)


def _megatron_deepspeed(case, folder):
    facts = _facts(case)
    scheme = "megatron" if "nopipe" in case.name else "megatron-pipeline"
    known = {"vocabulary": facts["vocab"]["original"], "steps": facts["saved_at_step"]}
    order = "blocks" if "blocks" in facts["qkv_layout"] else "interleaved"
    return _megatron(case.name, case / "ckpt", folder, _tensors(case), scheme, order, **known)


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
    sample = _megatron(case.name, case / "ckpt", folder, _tensors(case), CORE, steps=3)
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


def _earlier_release(name, folder):
    """The made-up job of tests/formats/test_versions.py."""
    tensors = {("frozen", "value"): np.arange(40, 44, dtype=np.float32), ("positions", "value"): np.arange(3)}
    for key, (shape, first, _) in versions.TRAINED.items():
        counted = np.arange(np.prod(shape, dtype=int), dtype=np.float32).reshape(shape) + first
        counted = counted[:7] if key == "embed.weight" else counted
        tensors |= {(key, state): np.asarray(counted + 1000 * at) for at, state in enumerate(STATES)}
    group = {"lr": 0.001, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
    truth = Truth(tensors, dict.fromkeys(versions.TRAINED, group), 5, schedule=5, calls={"qkv._extra_state": 5})
    if name == "safetensors-1":
        truth = Truth({key: values for key, values in tensors.items() if key[1] in ("fp32", "value")})
    architecture = StandIn(truth, [list(versions.TRAINED)], {"head.weight": "embed.weight"})
    format_, job = name.partition("-")[0], Job(stage=3, dtype="bf16")
    known = {"scheduler": "StepLR", "rows": 7 if format_ == "universal" else None}
    return Sample(name.split("/")[0], versions.FORMATS / name, truth, architecture, job, format_, **known)


def _verl(folder):
    """Its moments are those of one step, whose gradient was ten times the weight."""
    saved, counted = unickpt.open(versions.FORMATS / "verl-1"), np.arange(6, dtype=np.float32).reshape(3, 2)
    tensors = {("weight", state): saved.read("weight", state) for state in STATES}
    np.testing.assert_allclose(list(tensors.values()), [counted, counted, counted**2 / 10], rtol=1e-4)
    truth = Truth(tensors, {"weight": saved.param_groups[0]}, optimizer_step=1)
    return Sample("verl-1", versions.FORMATS / "verl-1", truth, StandIn(truth, [["weight"]], {}), Job(), "verl")


_READERS = {"ds0.": _deepspeed, "dcp-": _pytorch, "olmo-": _pytorch, "megatron-": _megatron_deepspeed}
_READERS["mcore-"] = _without_args
_EARLIER = ("universal-1", "dcp-1", "safetensors-1", "torch-1/model.pt", "lightning-1/model.ckpt")

# Each takes a folder of its own, and returns the sample.
STORED = {case.name: partial(read, case) for prefix, read in _READERS.items() for case in cases(prefix)}
STORED |= {case.name: partial(_with_logits, case) for case in (*hub.DEEPSPEED_CASES, hub.CORE)}
STORED |= {f"mcore{key}": partial(_megatron_core, key) for key in sorted(core.CASES)}
STORED |= {name.split("/")[0]: partial(_earlier_release, name) for name in _EARLIER} | {"verl-1": _verl}
STORED["megatron-core-1"] = partial(
    _megatron_core, core.BUCKETS, name="megatron-core-1", path=DATA / "formats/megatron-core-1"
)
