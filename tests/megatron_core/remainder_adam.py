"""Stands in for Transformer Engine's FusedAdam with `store_param_remainders`, with its arithmetic and its checks."""

import sys
from types import SimpleNamespace

import torch


def join(weight, remainder):
    upper = weight.view(torch.int16) - (remainder < 0).short()
    return torch.stack([remainder, upper], -1).view(torch.float32).squeeze(-1)


def split(master):
    remainder, upper = master.unsqueeze(-1).view(torch.int16).unbind(-1)
    return (upper + (remainder < 0).short()).view(torch.bfloat16), remainder


class RemainderAdam(torch.optim.Optimizer):
    def __init__(
        self,
        params,
        lr,
        betas,
        eps,
        weight_decay,
        store_param_remainders,
        master_weights,
        master_weight_dtype,
        exp_avg_dtype,
        exp_avg_sq_dtype,
        use_decoupled_grad,
        **_,
    ):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})
        self.store_param_remainders = store_param_remainders
        assert master_weights and store_param_remainders

    def _get_state(self, param):
        zeros = {name: torch.zeros_like(param, dtype=torch.float32) for name in ("exp_avg", "exp_avg_sq")}
        self.state[param] = zeros | {"master_param": torch.zeros_like(param, dtype=torch.int16)} | self.state[param]
        return self.state[param]

    def get_unscaled_state(self, param, name):
        return self.state[param][name]

    def set_scaled_state(self, param, name, values):
        assert values.dtype == (torch.int16 if name == "master_param" else torch.float32)
        self._get_state(param)[name].copy_(values)

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict | {"state": {}})
        params = [param for group in self.param_groups for param in group["params"]]
        for at, state in state_dict["state"].items():
            for name, values in state.items():
                self.set_scaled_state(params[at], name, values)

    @torch.no_grad()
    def step(self):
        for group in (group for group in self.param_groups if group["params"]):
            group["step"] = step = group.get("step", 0) + 1
            first, second = group["betas"]
            for param in group["params"]:
                state, grad = self._get_state(param), param.decoupled_grad.float()
                master = join(param, state["master_param"])
                mean = state["exp_avg"].lerp_(grad, 1 - first) / (1 - first**step)
                square = state["exp_avg_sq"].lerp_(grad * grad, 1 - second) / (1 - second**step)
                master -= group["lr"] * (mean / (square.sqrt() + group["eps"]) + group["weight_decay"] * master)
                weight, remainder = split(master)
                param.copy_(weight)
                state["master_param"].copy_(remainder)


def install():
    from megatron.core import optimizer
    from megatron.core.optimizer import distrib_optimizer, optimizer_config

    sys.modules["transformer_engine.pytorch.optimizers"] = SimpleNamespace(FusedAdam=RemainderAdam)
    optimizer.Adam = distrib_optimizer.Adam = RemainderAdam
    optimizer.is_te_min_version = optimizer_config.is_te_min_version = lambda *_: True
