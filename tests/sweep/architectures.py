"""The model of each sample's job, as a consumer builds it: from other weights, whole or on a `Job`'s layout."""

import copy

from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from transformers import AutoModelForCausalLM

from tests.support import hub, jobs, models
from tools.ranks import torch

nn = torch.nn


class Node(nn.Module):
    """Holds tensors, and gives each parameter a gradient."""

    def forward(self, total):
        total = total + sum(parameter.float().square().sum() for parameter in self.parameters(recurse=False)) / 100
        for child in self.children():
            total = child(total)
        return total

    def at(self, path):
        if not path:
            return self
        if path[0] not in self._modules:
            self.add_module(path[0], Node())
        return self._modules[path[0]].at(path[1:])


class CountingNode(Node):
    calls = None

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


class Experts(MoE):
    def forward(self, total):
        return total + sum(parameter.float().square().sum() for parameter in self.parameters()) / 100


class StandIn:
    """Has a stored sample's names, shapes, ties and groups. The code of its model was not kept."""

    def __init__(self, truth, groups, aliases, frozen=()):
        self.truth, self.names, self.aliases, self.frozen = truth, groups, aliases, frozen

    def build(self, job=None):
        return self._tree(self.aliases)

    def _tree(self, aliases, prefix=""):
        root, made = Node(), {}
        for name, values in self.truth.weights.items():
            if name.startswith(prefix):
                is_float = values.dtype.kind not in "biu"
                made[name] = torch.randn(values.shape) if is_float else torch.zeros_like(torch.tensor(values))
                is_trained = any(name in names for names in self.names)
                if is_trained or name in self.frozen:
                    made[name] = nn.Parameter(made[name], requires_grad=is_trained)
        for name, tensor in (made | {alias: made[name] for alias, name in aliases.items()}).items():
            *path, last = name.removeprefix(prefix).split(".")
            node = root.at(path)
            (node.register_parameter if isinstance(tensor, nn.Parameter) else node.register_buffer)(last, tensor)
        for name in self.truth.calls:
            root.at(name.split(".")[:-1]).__class__ = CountingNode
        return root

    def groups(self, model):
        own = dict(model.named_parameters(remove_duplicate=False))
        return [{"params": [own[name] for name in names if name in own]} for names in self.names]

    def loss(self, model):
        return model(torch.zeros(()))

    def step(self, engine, job):
        engine.backward(self.loss(engine))
        engine.step()


class Pipeline(StandIn):
    """Eight layers, of which the last calls the first."""

    def build(self, job=None):
        if job is None:
            return super().build()
        tied = {"key": "embed", "typename": Node}
        specs = [TiedLayerSpec(**tied), *(LayerSpec(Node) for _ in range(6))]
        specs.append(TiedLayerSpec(**tied, forward_fn=lambda node, total: node(total)))
        for at, spec in enumerate(specs):
            prefix = "tied_modules.embed." if at in (0, 7) else f"{at}."
            spec.build = lambda prefix=prefix: self._tree({}, prefix)
        return PipelineModule(specs, job.pp, loss_fn=lambda total, _: total.mean(), partition_method="uniform")

    def step(self, engine, job):
        engine.train_batch(iter([(torch.zeros(4), torch.zeros(4))]))


class Mixture(StandIn):
    """With DeepSpeed's own layer of four experts."""

    def build(self, job=None):
        model = super().build()
        if job:
            expert = nn.Sequential(nn.Linear(19, 7), nn.Tanh(), nn.Linear(7, 19))
            model.moe = Experts(19, expert, num_experts=4, ep_size=job.ep)
        return model

    def groups(self, model):
        groups = super().groups(model)
        if isinstance(model.moe, MoE):
            both = [groups[at]["params"] + groups[at + 2]["params"] for at in (0, 1)]
            named = [{"params": params, "name": f"g{at}"} for at, params in enumerate(both)]
            return split_params_into_different_moe_groups_for_optimizer(named)
        return groups


class DemoGpt(StandIn):
    """The GPT of tools/gpt.py, which runs on any TP and PP."""

    def build(self, job=None):
        return models.build(job, seed=2) if job else super().build()

    def step(self, engine, job):
        jobs.train(engine, job, 1)


class Hub(StandIn):
    """A class of transformers, with the groups that a Trainer builds."""

    def __init__(self, truth, config):
        self.truth, self.config, self.aliases = truth, config, {}

    def build(self, job=None):
        return AutoModelForCausalLM.from_config(copy.deepcopy(self.config), dtype=torch.float32)

    def groups(self, model):
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return [{"params": [p for p in trained if (p.dim() > 1) == is_matrix]} for is_matrix in (True, False)]

    def loss(self, model):
        return model(self.truth.tokens, labels=self.truth.tokens).loss

    def logits(self, weights):
        model = self.build()
        for name, parameter in model.named_parameters():
            parameter.data = torch.tensor(weights[name])
        return hub.logits(model, self.truth.tokens)


class Lora(Hub):
    pretrained = None  # the folder of the model that it adapts

    def build(self, job=None):
        import peft  # only this sample needs it

        modules = {"target_modules": ["q_proj", "down_proj"], "modules_to_save": ["input_layernorm"]}
        return peft.get_peft_model(super().build(), peft.LoraConfig(r=3, lora_alpha=7, **modules))
