"""Draws a job from a seed: a model, an optimizer, its groups, a scheduler, a precision, a stage and two layouts."""

import random
from dataclasses import dataclass, replace

from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from tests.support.optimizers import BOUND_TO_LAYOUT, ELEMENT_WISE
from tools.ranks import deepspeed, torch

nn, schedulers = torch.nn, torch.optim.lr_scheduler
FEATURES = (
    "tied",
    "frozen",
    "frozen in a group",
    "checkpointed",
    "compiled",
    "scalar",
    "empty",
    "second name",
    "sparse",
)
SCHEDULERS = {
    "none": None,
    "lambda": lambda optimizer: schedulers.LambdaLR(optimizer, lambda step: 1 / (1 + 0.2 * step)),
    "step": lambda optimizer: schedulers.StepLR(optimizer, 2, 0.7),
    "cosine": lambda optimizer: schedulers.CosineAnnealingLR(optimizer, 12),
    "sequential": lambda optimizer: schedulers.SequentialLR(
        optimizer, [schedulers.LinearLR(optimizer, total_iters=4), schedulers.ExponentialLR(optimizer, 0.9)], [4]
    ),
    "warmup": lambda optimizer: deepspeed.runtime.lr_schedules.WarmupLR(optimizer, 0.001, 0.01, 6),
}


@dataclass(frozen=True)
class Case:
    features: tuple
    optimizer: str
    groups: int
    scheduler: str
    dtype: str
    stage: int
    dp: int
    zero: tuple  # pairs of options
    saved_at: int
    chain: tuple  # of formats, and "reshape"
    new_stage: int
    new_dp: int

    @property
    def moved(self):
        return replace(self, stage=self.new_stage, dp=self.new_dp, zero=())


def draw(seed):
    pick = random.Random(seed)
    features = tuple(feature for feature in FEATURES[:-1] if pick.random() < 0.3)
    optimizer = pick.choice([*ELEMENT_WISE, *BOUND_TO_LAYOUT, "muon", "sparse"])
    stage, dtype = pick.randrange(4), pick.choice(["fp32", "bf16", "fp16"])
    if optimizer == "sparse":
        features, stage, dtype = ("sparse",), 0, "fp32"
    options = [("sub_group_size", 150)] if stage == 3 else [("round_robin_gradients", True)] if stage == 2 else []
    return Case(
        features,
        optimizer,
        groups=pick.randint(1, 3),
        scheduler=pick.choice(list(SCHEDULERS)),
        dtype=dtype,
        stage=stage,
        dp=pick.choice([1, 2, 2, 3]),
        zero=tuple(option for option in options if pick.random() < 0.4),
        saved_at=pick.choice([0, 3, 3, 3]),
        chain=tuple(pick.choices(["universal", "dcp", "torch", "reshape"], k=pick.randint(1, 3))),
        new_stage=0 if optimizer == "sparse" else pick.randrange(4),
        new_dp=pick.choice([1, 2]),
    )


class Model(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.embed = nn.Embedding(13, 7, sparse="sparse" in features)
        self.first = nn.Linear(7, 11)
        self.middle = nn.Linear(11, 11).requires_grad_(not any("frozen" in feature for feature in features))
        self.last = nn.Sequential(nn.LayerNorm(11), nn.Linear(11, 7))
        self.head = nn.Linear(7, 13)
        self.scale = nn.Parameter(torch.rand(()) + 0.5) if "scalar" in features else 1.0
        self.register_buffer("order", torch.randperm(11))
        if "tied" in features:
            self.head.weight = self.embed.weight
        if "empty" in features:
            self.nothing = nn.Parameter(torch.empty(0, 3))
        if "second name" in features:
            self.first.kernel = self.first.weight
        if "checkpointed" in features:
            self.middle, self.last = checkpoint_wrapper(self.middle), checkpoint_wrapper(self.last)

    def forward(self, tokens):
        hidden = self.middle(self.first(self.embed(tokens)).tanh())[..., self.order]
        return self.head(self.last(hidden)) * self.scale


def _groups(model, case):
    listed = [p for p in model.parameters() if p.requires_grad or "frozen in a group" in case.features]
    return [{"params": listed[at :: case.groups], "lr": 0.01 / (1 + at)} for at in range(case.groups)]


def config(case, seed):
    buckets = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000, "stage3_param_persistence_threshold": 20}
    settings = {
        "train_micro_batch_size_per_gpu": 4,
        "steps_per_print": 10**6,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": case.stage, "reduce_scatter": False, **buckets, **dict(case.zero)},
        "zero_allow_untested_optimizer": True,
    }
    if case.dtype == "fp16":
        settings["fp16"] = {"enabled": True, "initial_scale_power": 3 + seed, "loss_scale_window": 100}
    if case.optimizer == "muon":
        settings["optimizer"] = {"type": "muon", "params": {"lr": 0.02, "torch_adam": True}}
    return settings | ({"bf16": {"enabled": True}} if case.dtype == "bf16" else {})


def start(case, seed):
    torch.manual_seed(seed)
    torch._dynamo.config.disable = True  # the wrapper matters, not what it compiles
    model = Model(case.features)
    model = torch.compile(model, backend="eager") if "compiled" in case.features else model
    make = (ELEMENT_WISE | BOUND_TO_LAYOUT).get(case.optimizer, ELEMENT_WISE["sgd"])
    return deepspeed.initialize(
        model=model,
        model_parameters=list(model.parameters()),
        optimizer=None if case.optimizer == "muon" else make(_groups(model, case)),
        lr_scheduler=SCHEDULERS[case.scheduler],
        config=config(case, seed),
    )[0]


def train(engine, steps):
    """Every rank gets the same batches. Returns the weights."""
    for _ in range(steps):
        tokens = torch.randint(13, (4, 6), generator=torch.Generator().manual_seed(engine.global_steps))
        engine.backward(nn.functional.cross_entropy(engine(tokens).float().flatten(0, 1), tokens.flip(1).flatten()))
        engine.step()
    parameters = [parameter for parameter in engine.module.parameters() if getattr(parameter, "ds_numel", 1)]
    with deepspeed.zero.GatheredParameters(parameters):
        return torch.cat([parameter.detach().float().flatten() for parameter in parameters]).numpy()
