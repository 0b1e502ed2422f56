"""Optimizers whose state is unlike Adam's, and stand-ins for those that need a GPU."""

from tools.ranks import torch


class GroupCountingAdam(torch.optim.Optimizer):
    """As apex's FusedAdam: it counts in the group, and never looks for a step in a parameter's state."""

    __module__ = "apex.optimizers.fused_adam"

    def __init__(self, params):
        settings = {"lr": 0.01, "bias_correction": True, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.0}
        super().__init__(params, settings)

    def count(self, group):
        group["step"] = group.get("step", 0) + 1
        return group["step"]

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            stepped = [parameter for parameter in group["params"] if parameter.grad is not None]
            for parameter in stepped:
                if "exp_avg" not in self.state[parameter]:
                    self.state[parameter] |= {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
            count, (fast, slow) = stepped and self.count(group), group["betas"]
            for parameter in stepped:
                mean = self.state[parameter]["exp_avg"].lerp_(parameter.grad, 1 - fast) / (1 - fast**count)
                square = self.state[parameter]["exp_avg_sq"].lerp_(parameter.grad**2, 1 - slow) / (1 - slow**count)
                parameter -= group["lr"] * mean / (square.sqrt() + 1e-8)


class StrictGroupCountingAdam(GroupCountingAdam):
    """As Transformer Engine's FusedAdam, which cannot save a state that it does not know."""

    __module__ = "transformer_engine.pytorch.optimizers.fused_adam"

    def state_dict(self):
        assert all(state.keys() <= {"exp_avg", "exp_avg_sq"} for state in self.state.values())
        return super().state_dict()


class LastCountingAdam(GroupCountingAdam):
    """As DeepSpeed's FusedAdam: every state has a step, and only that of a group's last parameter moves."""

    __module__ = "deepspeed.ops.adam.fused_adam"

    def count(self, group):
        states = [self.state[parameter] for parameter in group["params"] if parameter.grad is not None]
        for state in states:
            state.setdefault("step", 0)
        states[-1]["step"] += 1
        return states[-1]["step"]


class NormScaled(torch.optim.Optimizer):
    """As NovoGrad, it keeps one running norm for each tensor."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.01, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in (each for each in group["params"] if each.grad is not None):
                state = self.state[parameter]
                state["norm"] = 0.5 * state.get("norm", 1.0) + float(parameter.grad.norm())
                velocity = state.setdefault("velocity", torch.zeros_like(parameter))
                parameter -= group["lr"] * velocity.mul_(0.9).add_(parameter.grad / state["norm"])


class SelfCounting(torch.optim.SGD):
    """It keeps a count outside its groups and states, under a key of its own."""

    calls = 0

    def step(self, closure=None):
        self.calls += 1
        for parameter in (each for group in self.param_groups for each in group["params"] if each.grad is not None):
            parameter.grad /= self.calls
        return super().step(closure)

    def state_dict(self):
        return super().state_dict() | {"calls": self.calls}

    def load_state_dict(self, state_dict):
        self.calls = state_dict["calls"]
        super().load_state_dict(state_dict)


class WithBlankEntry(torch.optim.Adam):
    """Its loader looks up a key under which it saves nothing."""

    def state_dict(self):
        return super().state_dict() | {"averages": None}

    def load_state_dict(self, state_dict):
        self.averages = state_dict["averages"]
        super().load_state_dict(state_dict)


class SavedOnlyWithState(torch.optim.Adam):
    """It has a loader of its own, and cannot be saved before its first step."""

    def state_dict(self):
        for parameter in (each for group in self.param_groups for each in group["params"]):
            self.state[parameter]["exp_avg"] = self.state[parameter]["exp_avg"].contiguous()
        return super().state_dict()

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)


class SignMomentum(torch.optim.Optimizer):
    """Element-wise, but from no package that unickpt knows."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.01, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in (each for each in group["params"] if each.grad is not None):
                if not (state := self.state[parameter]):
                    state |= {"step": 0, "drift": torch.zeros_like(parameter)}
                state["step"] += 1
                parameter -= group["lr"] * state["drift"].lerp_(parameter.grad, 0.3).tanh() / state["step"]


def eight_bit_adam(groups):
    import bitsandbytes

    return bitsandbytes.optim.AdamW8bit(groups, min_8bit_size=64)


def prodigy(groups):
    import prodigyopt

    return prodigyopt.Prodigy([group | {"lr": 1.0} for group in groups], d0=1e-2)


def factored(groups):
    from transformers.optimization import Adafactor

    return Adafactor(groups, lr=0.01, relative_step=False, scale_parameter=False)


ELEMENT_WISE = {
    "adamw": torch.optim.AdamW,
    "amsgrad": lambda groups: torch.optim.Adam(groups, amsgrad=True),
    "sgd": lambda groups: torch.optim.SGD(groups, momentum=0.9),
    "plain sgd": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
    "nadam": torch.optim.NAdam,
    "rmsprop": lambda groups: torch.optim.RMSprop(groups, centered=True, momentum=0.5),
    "adamax": torch.optim.Adamax,
    "apex": GroupCountingAdam,
    "te": StrictGroupCountingAdam,
    "fused": LastCountingAdam,
    "unknown": SignMomentum,
}
BOUND_TO_LAYOUT = {
    "8-bit": eight_bit_adam,
    "prodigy": prodigy,
    "adafactor": torch.optim.Adafactor,
    "hf adafactor": factored,
    "norms": NormScaled,
    "own key": SelfCounting,
}
