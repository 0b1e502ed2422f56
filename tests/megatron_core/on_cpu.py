"""What Megatron-Core needs in order to run without a GPU. What saves, loads or arranges parameters stays its own."""

import contextlib
import os
import sys
import types
import typing
import warnings
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from unittest.mock import MagicMock

import torch
import torch._dynamo
import torch.distributed.checkpoint

CPU = torch.device("cpu")


class GroupCountingAdam(torch.optim.Optimizer):
    """Stands in for the fused kernel, which keeps its step in the group."""

    def __init__(self, params, lr, betas, eps, weight_decay, **_):
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "bias_correction": True}
        super().__init__(params, settings)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            if not (params := group["params"]):
                continue
            moments = [
                [self.state[p].setdefault(key, torch.zeros_like(p)) for p in params]
                for key in ("exp_avg", "exp_avg_sq")
            ]
            steps = [torch.tensor(float(group.get("step", 0))) for _ in params]
            settings = dict(zip(("beta1", "beta2"), group["betas"], strict=True))
            settings |= {key: group[key] for key in ("lr", "weight_decay", "eps")}
            torch.optim._functional.adamw(
                params, [p.grad for p in params], *moments, [], steps, amsgrad=False, maximize=False, **settings
            )
            group["step"] = group.get("step", 0) + 1


def _for_cpu(function):
    def is_cuda(value):
        return isinstance(value, (str, torch.device)) and "cuda" in str(value)

    def call(*args, pin_memory=None, **options):
        options = {key: CPU if is_cuda(value) else value for key, value in options.items()}
        return function(*(CPU if is_cuda(value) else value for value in args), **options)

    return call


def _patch_torch():
    for name in "arange empty empty_like full ones tensor zeros zeros_like".split():
        setattr(torch, name, _for_cpu(getattr(torch, name)))
    own_type, torch.Tensor.to = torch.Tensor.type, _for_cpu(torch.Tensor.to)
    torch.Tensor.type = lambda tensor, *new: own_type(tensor, *new) if new else f"torch.cuda.{own_type(tensor)[6:]}"
    torch.Tensor.cuda = torch.Tensor.pin_memory = torch.nn.Module.cuda = lambda unmoved, *_, **__: unmoved
    idle = "Event Stream current_stream default_stream manual_seed set_device set_rng_state synchronize".split()
    vars(torch.cuda).update(
        {name: MagicMock() for name in idle},
        FloatTensor=torch.FloatTensor,
        current_device=lambda: CPU,
        get_rng_state=lambda *_, **__: torch.zeros(16, dtype=torch.uint8),
        is_current_stream_capturing=lambda: False,
        stream=lambda _: contextlib.nullcontext(),
    )


def has_training_loop():
    return find_spec("megatron.training") is not None


def import_megatron():
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    warnings.warn = lambda *_, **__: None  # it passes an argument that Python 3.12 added
    vars(typing).setdefault("override", lambda method: method)
    sys.modules["apex.optimizers"] = types.SimpleNamespace(FusedAdam=GroupCountingAdam, FusedSGD=None)
    triton = MagicMock(__version__="3.0.0", __spec__=ModuleSpec("triton", None))  # imported, and never called
    sys.modules.update({"triton": triton, "triton.language": triton.language})
    sys.modules["transformers"] = None  # it would only take time
    from megatron.core.models.common.embeddings import rotary_pos_embedding, yarn_rotary_pos_embedding
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import moe_utils

    if has_training_loop():
        from megatron.training import arguments, training

        arguments.get_device_arch_version, training.report_memory = lambda: 9, MagicMock()
    _patch_torch()
    random._get_cuda_rng_state, random._set_cuda_rng_state = torch.cuda.get_rng_state, torch.cuda.set_rng_state
    rotary_pos_embedding.torch = types.SimpleNamespace(**vars(torch) | {"device": lambda *_: CPU})
    yarn_rotary_pos_embedding.torch = rotary_pos_embedding.torch
    moe_utils.te_general_gemm = None
