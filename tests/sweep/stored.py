"""The samples in tests/data and $UNICKPT_CORPUS, but for Megatron's."""

from functools import partial

import numpy as np
from transformers import AutoConfig

import unickpt
from tests.formats import test_versions as versions
from tests.support.jobs import Job
from tests.support.paths import cases
from tests.sweep.architectures import Mixture, Pipeline, StandIn
from tests.sweep.sample import HF, STATES, Sample, facts_of, true_tensors, with_class
from tests.sweep.truth import Truth, rounded

_OPTIMIZERS = {"adagrad": "adagrad", "amsgrad": "amsgrad", "sgd": "sgd", "fusedadam": "fused", "offload": "fused"}
_ZERO_OPTIONS = ("round_robin_gradients", "parameter_alignment", "sub_group_size", "elastic_checkpoint")


def _deepspeed(case, folder):
    facts, name = facts_of(case), case.name
    live, zero = facts["live"], facts["ds_config"].get("zero_optimization", {})
    group_of = dict(live["param_group_of"])
    if "-pipe-" in name or "-moe-" in name:  # these list the parameters rank by rank
        group_of = {key: group_of[key] for key in sorted(group_of, key=partial(_place_in_model, list(group_of)))}
    groups = [[key for key, at in group_of.items() if at == number] for number in range(len(live["param_groups"]))]
    schedule = live["lr_scheduler"]
    truth = Truth(
        true_tensors(case),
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
    architecture = kind(truth, groups, facts["aliases"], frozen=("frozen.weight", "frozen.bias"))
    sample = Sample(name, case / "ckpt", truth, architecture, job, scheduler=facts["lr_scheduler_class"])
    if kind is Pipeline:
        sample.degrees = {"pp": (1, 2, 3)}
    elif kind is Mixture:
        sample.job, sample.degrees = job.but(model="moe"), {"ep": (1, 2, 4)}
    elif "-autotp-" in name:
        sample.job, sample.scheme, sample.degrees = job.but(model="llama"), HF, {"tp": (1, 2)}
        with_class(sample, _llama(truth.weights, heads=6 if "uneven" in name else 4), folder)
    if not any(case.glob("ckpt/*/*optim_states.pt")):
        sample.traits.add("incomplete optimizer")
        # Its masters are among the optimizer's unnamed state, so what can be had are the model's own weights.
        truth.tensors = {(key, "fp32"): rounded(values, job.dtype) for key, values in truth.weights.items()}
    if job.stage < 3 and job.zero.get("elastic_checkpoint"):
        sample.traits |= {"incomplete optimizer", "no settings"}
    if "tinygroup" in name:
        sample.traits.add("tiny group")
    return sample


def _llama(weights, heads):
    rows = len(weights["model.embed_tokens.weight"])
    width, inner = weights["model.layers.0.mlp.down_proj.weight"].shape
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
    truth = Truth(true_tensors(case), options, optimizer_step=facts_of(case)["steps"])
    architecture = StandIn(truth, [group["params"] for group in saved.param_groups], {})
    return Sample(case.name, case / "ckpt", truth, architecture, Job(), format="torch")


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
    frozen = () if name.startswith("lightning") else ("frozen",)  # that file does not tell it from a buffer
    architecture = StandIn(truth, [list(versions.TRAINED)], {"head.weight": "embed.weight"}, frozen)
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


_READERS = {"ds0.": _deepspeed, "dcp-": _pytorch, "olmo-": _pytorch}
_EARLIER = ("universal-1", "dcp-1", "safetensors-1", "torch-1/model.pt", "lightning-1/model.ckpt")

STORED = {case.name: partial(read, case) for prefix, read in _READERS.items() for case in cases(prefix)}
STORED |= {name.split("/")[0]: partial(_earlier_release, name) for name in _EARLIER} | {"verl-1": _verl}
