"""Trains, saves and resumes on real ranks. The oracle is the run that was never interrupted."""

import fcntl
import subprocess
import sys
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from pathlib import Path

import numpy as np

import unickpt
from tests.support import models, optimizers, snapshot
from tests.support.paths import CONFIGS
from tools import gpt
from tools.ranks import deepspeed, launch, torch

SAVED_AT = 3
FURTHER_STEPS = 2
CLIENT_STATE = {"epoch": 7, "sampler": {"seen": [3, 1, 2]}}
OPTIMIZERS = optimizers.ELEMENT_WISE | optimizers.BOUND_TO_LAYOUT
DEEPSPEED = tuple(int(part) for part in deepspeed.__version__.split("+")[0].split(".")[:3])


def _finished(gather, *arguments, **options):
    if handle := gather(*arguments, **options):
        handle.wait()
    return handle


# Older ZeRO-3 waits only for the last of several gathers. NCCL finishes them in order, and gloo does not.
for _name in ("all_gather", "all_gather_into_tensor") if DEEPSPEED < (0, 20) else ():
    setattr(deepspeed.comm, _name, partial(_finished, getattr(deepspeed.comm, _name)))


@dataclass(frozen=True)
class Job:
    model: str = "mlp"
    dp: int = 2
    tp: int = 1
    pp: int = 1
    ep: int = 1
    stage: int = 1
    dtype: str = "fp32"  # or bf16, fp16, or bf16opt for BF16_Optimizer
    optimizer: str = "adamw"
    features: tuple = ()  # frozen, extra, one group, reversed groups, no 0-dim
    zero: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)

    def __str__(self):
        changed = [f"{key}={value}" for key, value in vars(self).items() if value != getattr(Job(), key)]
        return ",".join(changed).translate(str.maketrans("", "", "'{}() ")) or "default"

    @property
    def world(self):
        return self.dp * self.tp * self.pp

    @property
    def rules(self):
        return CONFIGS / "tiny-gpt.toml" if self.model == "gpt" else None

    def but(self, **changes):
        return replace(self, **changes)

    def ds_config(self, seed=1):
        buckets = {
            "reduce_bucket_size": 100_000,
            "allgather_bucket_size": 100_000,
            "stage3_param_persistence_threshold": 30,
        }
        config = {
            "train_micro_batch_size_per_gpu": 4,
            "gradient_accumulation_steps": 1,
            "steps_per_print": 10**6,
            "gradient_clipping": 0.0,  # each stage takes the norm in its own way
            "zero_optimization": {"stage": self.stage} | buckets | self.zero,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
            "pipeline": {"pipe_partitioned": False, "grad_partitioned": False},
        }
        if self.dtype == "fp16":
            # The scale must not grow: ZeRO, unlike stage 0, halves the gradient of such a step.
            config["fp16"] = {"enabled": True, "initial_scale_power": 7 - seed, "loss_scale_window": 100}
        elif self.dtype != "fp32":
            config["bf16"] = {"enabled": True}
        if self.dtype == "bf16opt":
            config["data_types"] = {"grad_accum_dtype": "fp32"}
        if self.model in ("llama", "mixtral") and self.tp > 1:
            config["tensor_parallel"] = {"autotp_size": self.tp}
        if self.model == "mixtral":
            config["expert_parallel"] = {
                "enabled": True,
                "autoep_size": self.ep,
                "preset_model": "mixtral",
                "use_grouped_mm": False,
            }
        return config | self.config


def parameter_groups(model, job):
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in parameters if p.dim() > 1], "lr": 0.01, "weight_decay": 0.1, "name": "matrices"},
        {"params": [p for p in parameters if p.dim() <= 1], "lr": 0.003, "weight_decay": 0.0, "name": "rest"},
    ]
    if "one group" in job.features:
        groups = [groups[0] | {"params": parameters}]
    if job.model == "moe":
        from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer

        groups = split_params_into_different_moe_groups_for_optimizer(groups)
    return groups[::-1] if "reversed groups" in job.features else groups


def start(job, seed, **config):
    model = models.build(job, seed)

    def optimizer(_):
        groups = parameter_groups(model, job)
        if job.model == "mixtral":  # its experts exist only once DeepSpeed has replaced them
            from deepspeed.moe.utils import configure_moe_param_groups

            groups = configure_moe_param_groups(groups)
        return OPTIMIZERS[job.optimizer](groups)

    def scheduler(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + 0.2 * step))

    return deepspeed.initialize(
        model=model,
        model_parameters=list(model.parameters()),
        optimizer=optimizer,
        lr_scheduler=scheduler,
        config=job.ds_config(seed) | config,
    )[0]


def train(engine, job, steps):
    """Every DP rank gets the same batch, so the gradient does not depend on their number."""
    for _ in range(steps):
        sizes = gpt.Sizes() if job.model == "gpt" else gpt.Sizes(vocabulary=models.VOCABULARY)
        tokens, targets = gpt.batch(sizes, engine.global_steps, 4)
        if job.model == "gpt":
            engine.train_batch(iter([(tokens, targets)]))
        else:
            output = engine(tokens)
            engine.backward(gpt.loss(getattr(output, "logits", output), targets))
            engine.step()


@dataclass
class Run:
    job: Job
    folder: Path | None
    before: snapshot.Snapshot  # at the save, or just after the load
    after: snapshot.Snapshot
    results: list  # of the load, by rank


def go_on(engine, job, result=None):
    before = snapshot.take(engine, job)
    train(engine, job, FURTHER_STEPS)
    return before, snapshot.take(engine, job), result


def collect(job, folder, outcomes):
    before, after, results = zip(*outcomes, strict=True)
    return Run(
        job, folder, reduce(snapshot.Snapshot.merge, before), reduce(snapshot.Snapshot.merge, after), list(results)
    )


def _launch(job, work):
    if job.model in ("llama", "mixtral"):
        models.build(job, seed=0)  # imports transformers once, not on every rank
    return launch(job.world, work)


def _save_one_at_a_time(saver):
    """With experts folded over TP, DeepSpeed has two ranks write each expert's file, which at times tears it."""
    save = saver.save

    def locked(state, path):
        with open(__file__) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            save(state, path)

    saver.save = locked


def uninterrupted(job, folder, client_state=lambda: CLIENT_STATE, **save_options):
    def work():
        engine = start(job, seed=1)
        train(engine, job, SAVED_AT)
        if job.tp > 1 and job.ep > 1:
            _save_one_at_a_time(engine.checkpoint_engine)
        engine.save_checkpoint(str(folder), client_state=client_state(), **save_options)
        return go_on(engine, job)

    return collect(job, folder, _launch(job, work))


def resumed(job, load, save_to=None, seed=2, **config):
    """From another seed, so that whatever is not restored shows. `load` gets the engine."""

    def work():
        engine = start(job, seed, **config)
        result = load(engine)
        if save_to:
            engine.save_checkpoint(str(save_to), client_state=CLIENT_STATE)
        return go_on(engine, job, result)

    return collect(job, save_to, _launch(job, work))


def resumed_by_stock(job, folder, universal=True):
    def load(engine):
        return engine.load_checkpoint(str(folder))[1]["epoch"]

    return resumed(job, load, checkpoint={"load_universal": universal})


def ds_to_universal(source, output, *flags):
    folders = ["--input_folder", source, "--output_folder", output]
    options = ["--num_extract_workers=1", "--num_merge_workers=1", *flags]
    subprocess.run([sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal", *options, *folders], check=True)


def resumed_by_plugin(job, folder, save_to=None, seed=2, **options):
    return resumed(job, lambda engine: unickpt.load(engine, folder, **options), save_to, seed)


def assert_restored(run, original):
    """Bit for bit."""
    assert run.before.tensors.keys() == original.before.tensors.keys()
    same_precision = run.job.dtype[:4] == original.job.dtype[:4]
    for key, expected in original.before.tensors.items():
        if same_precision or key[1] != "value":
            np.testing.assert_array_equal(run.before.tensors[key], expected, err_msg=str(key))
    for name, expected in original.before.working.items():
        np.testing.assert_allclose(
            run.before.working[name],
            expected,
            rtol=0 if same_precision else 5e-3,
            atol=0 if same_precision else 1e-6,
            err_msg=name,
        )
    assert run.before.options == original.before.options
    ignored = {} if same_precision else {"loss scale": None}
    assert run.before.state | ignored == original.before.state | ignored


def drift(run, original):
    """How far the run ends from the original, as a share of how far the original moved, for the worst state."""
    shares = []
    # The K bias is left out: its true gradient is zero, so Adam amplifies noise.
    for state in {state for _, state in original.before.tensors} - {"value"}:
        keys = [key for key in original.before.tensors if key[1] == state and not key[0].endswith("qkv.bias")]
        start, expected, found = (
            np.concatenate([s.tensors[key].ravel() for key in keys])
            for s in (original.before, original.after, run.after)
        )
        shares.append(np.linalg.norm(found - expected) / np.linalg.norm(expected - start))
    return max(shares)


def assert_goes_on(run, original):
    """Only the order of sums may differ."""
    assert_restored(run, original)
    dtypes = {run.job.dtype, original.job.dtype}
    assert drift(run, original) < (1e-3 if dtypes == {"fp32"} else 0.04)
    assert run.after.options == original.after.options
    assert run.after.state["steps"] == original.after.state["steps"]


def assert_reads_as(checkpoint, taken):
    assert {(name, state) for name in checkpoint for state in checkpoint.info(name).states} == taken.tensors.keys()
    for (name, state), expected in taken.tensors.items():
        found = checkpoint.read(name, state)
        np.testing.assert_array_equal(found.astype(expected.dtype), expected, err_msg=f"{name} {state}", strict=True)
