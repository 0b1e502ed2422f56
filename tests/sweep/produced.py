"""The samples that real producers make while the test runs."""

import shutil
from functools import partial

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.support import hub, jobs, snapshot
from tests.support.jobs import Job
from tests.sweep.architectures import DemoGpt, Hub, Lora
from tests.sweep.sample import HF, PRETRAINED, Sample
from tests.sweep.truth import Truth
from tools.ranks import launch, torch

ADAM = {"betas": (0.9, 0.999), "eps": 1e-8}
FAMILIES = {
    "gpt2": {},
    "llama": {"rope_parameters": {"rope_theta": 500.0, "rope_type": "default"}},
    "mistral": {"sliding_window": 16},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 6},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "norm_topk_prob": False},
}


def _truth(taken, steps, **more):
    options = {name: ADAM | options for name, options in taken.options.items()}
    return Truth(taken.tensors, options, steps, steps, schedule=steps, **more)


def _hub_folder(kind, folder):
    (model := hub.build(kind, **FAMILIES[kind])).save_pretrained(folder / "model")
    tensors = {(name, "fp32"): parameter.detach().numpy() for name, parameter in model.named_parameters()}
    truth, config = Truth(tensors, tokens=hub.TOKENS, logits=hub.logits(model)), model.config
    return Sample(
        f"hf-{kind}", folder / "model", truth, Hub(truth, config), Job(), HF, PRETRAINED, config, folder / "model"
    )


def _zero_run(kind, job, folder, is_lora=False):
    (model := hub.build(kind, **FAMILIES[kind])).save_pretrained(base := folder / "base")
    architecture = (Lora if is_lora else Hub)(None, model.config)
    if is_lora:
        (adapted := architecture.build()).save_pretrained(folder / "adapter")
        model = hub.randomised(type(adapted).from_pretrained(model, folder / "adapter", is_trainable=True))
        architecture.pretrained, base = base, shutil.copytree(base, folder / "base with the adapter's settings")
        for place in (folder / "run", base):
            model.peft_config["default"].save_pretrained(place)

    def work():
        fp16 = {"fp16": {"enabled": True, "initial_scale_power": 8}} if job.dtype == "fp16" else {}
        hub.train(engine := hub.engine(model, job.stage, settings=fp16))
        engine.save_checkpoint(folder / "run")
        return snapshot.take(engine, job), hub.logits(engine).float().numpy()

    taken, logits = launch(2, work)[0]
    truth = architecture.truth = _truth(taken, 2, samples=8, tokens=hub.TOKENS, logits=torch.from_numpy(logits))
    if job.dtype == "fp16":  # the live logits are those of the rounded masters
        truth.loss_scale, truth.logits = 256, architecture.logits(truth.weights)
    known = {"scheme": "lora" if is_lora else HF, "config": model.config, "base": base, "scheduler": "LambdaLR"}
    return Sample(f"zero-{kind}{'-lora' * is_lora}", folder / "run", truth, architecture, job, **known)


def _fsdp_run(kind, folder):
    """It counts no samples, and has no scheduler."""
    (model := hub.build(kind, **FAMILIES[kind])).save_pretrained(base := folder / "base")
    architecture = Hub(None, model.config)

    def work():
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        groups = architecture.groups(model)
        optimizer = torch.optim.AdamW([groups[0], groups[1] | {"weight_decay": 0.0}], lr=0.003)
        for _ in range(2):
            model(hub.TOKENS, labels=hub.TOKENS).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        state = dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))
        dcp.save(state, checkpoint_id=folder / "run")
        tensors = {}
        for name, parameter in model.named_parameters():
            states = {"fp32": parameter} | {key: optimizer.state[parameter][key] for key in ("exp_avg", "exp_avg_sq")}
            tensors |= {(name, key): value.full_tensor().detach().numpy() for key, value in states.items()}
        return tensors, hub.logits(model).numpy()

    tensors, logits = launch(2, work)[0]
    options = {name: ADAM | {"lr": 0.003, "weight_decay": 0.01 * (v.ndim > 1)} for (name, _), v in tensors.items()}
    truth = architecture.truth = Truth(tensors, options, 2, tokens=hub.TOKENS, logits=torch.from_numpy(logits))
    return Sample(f"fsdp-{kind}", folder / "run", truth, architecture, Job(), "dcp", HF, model.config, base)


def _demo_gpt(folder):
    run = jobs.uninterrupted(job := Job("gpt", dp=1, tp=2, pp=2), folder / "run")
    truth = _truth(run.before, jobs.SAVED_AT, samples=4 * jobs.SAVED_AT)
    # The sort keeps each layer's own order. The tied module comes first on both its stages.
    names = sorted(truth.options, key=lambda name: int(name[0]) if name[0].isdigit() else 0)
    groups = [[name for name in names if (truth.weights[name].ndim > 1) == is_matrix] for is_matrix in (True, False)]
    aliases = {f"{layer}.weight": "tied_modules.vocabulary.weight" for layer in (0, 7)}
    known = {"scheduler": "LambdaLR", "degrees": {"tp": (1, 2, 4), "pp": (1, 2, 3)}}
    return Sample("demo-gpt", run.folder, truth, DemoGpt(truth, groups, aliases), job, **known)


PRODUCED = {f"hf-{kind}": partial(_hub_folder, kind) for kind in FAMILIES} | {
    "zero-gpt2": partial(_zero_run, "gpt2", Job(stage=2)),
    "zero-llama": partial(_zero_run, "llama", Job(stage=1, dtype="fp16")),
    "zero-mixtral": partial(_zero_run, "mixtral", Job(stage=3)),
    "zero-llama-lora": partial(_zero_run, "llama", Job(stage=2), is_lora=True),
    "fsdp-qwen2": partial(_fsdp_run, "qwen2"),
    "demo-gpt": _demo_gpt,
}
