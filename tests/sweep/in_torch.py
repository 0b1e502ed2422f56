"""Judges by the loaders of torch, safetensors, Lightning, transformers and PEFT."""

import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import get_model_state_dict, get_state_dict, set_state_dict

from tests.support import hub
from tests.support.optimizers import ELEMENT_WISE
from tests.support.snapshot import Snapshot
from tests.sweep.architectures import CountingNode
from tests.sweep.truth import assert_logits, assert_resumed, assert_weights
from tools.ranks import torch


def _weights(model):
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    return {name: tensor.detach().numpy().copy() for name, tensor in tensors.items() if name in model.state_dict()}


def _snapshot(model, optimizer):
    taken, steps, names = Snapshot(), set(), {parameter: name for name, parameter in model.named_parameters()}
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            states = {"fp32": parameter} | optimizer.state[parameter]
            steps.add(int(states.pop("step", -1)))
            taken.tensors |= {(names[parameter], key): each.detach().numpy().copy() for key, each in states.items()}
            taken.options[names[parameter]] = dict(group)
    taken.state["steps"] = sorted(steps)
    return taken


def _load_dcp(path, model, optimizer):
    """As docs/formats.md has it."""
    state = {"model": get_model_state_dict(model)}
    if optimizer:
        state["optim"] = get_state_dict(model, optimizer)[1]
    dcp.load(state, checkpoint_id=path, no_dist=True)
    model.load_state_dict(state["model"])
    if optimizer:
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"])


def _load_torch(path, model, optimizer):
    model.load_state_dict(torch.load(path))
    if optimizer:
        optimizer.load_state_dict(torch.load(path.replace("model.pt", "model_optimizer.pt")))


def _load_lightning(path, model, optimizer):
    import lightning  # it takes seconds

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self._modules, self._parameters, self._buffers = model._modules, model._parameters, model._buffers

    Module.load_from_checkpoint(path, weights_only=False)
    if optimizer:
        optimizer.load_state_dict(torch.load(path, weights_only=False)["optimizer_states"][0])


def _load_safetensors(path, model, optimizer):
    """The format has no extra state, and needs only one name of a tied tensor."""
    outcome = model.load_state_dict(load_file(f"{path}/model.safetensors"), strict=False)
    own = {name: each for name, each in model.state_dict(keep_vars=True).items() if torch.is_tensor(each)}
    loaded = {each for name, each in own.items() if name not in outcome.missing_keys}
    assert not outcome.unexpected_keys and loaded == set(own.values()), outcome


_LOADERS = {"dcp": _load_dcp, "torch": _load_torch, "lightning": _load_lightning, "safetensors": _load_safetensors}


def judge(chain, result):
    step, truth = chain.last, chain.truth
    architecture = chain.architecture
    model = architecture.build()
    kind = step.job.optimizer.replace("fused", "adamw")  # a job without DeepSpeed has torch's
    optimizer = ELEMENT_WISE[kind](architecture.groups(model)) if step.has_optimizer else None
    _LOADERS[step.to](result.destination, model, optimizer)
    if not chain.is_merged:
        assert_weights(_weights(model), truth)
    if truth.logits is not None:
        assert_logits(hub.logits(model, truth.tokens), truth)
    if optimizer:
        counting = {name: node for name, node in model.named_modules() if isinstance(node, CountingNode)}
        assert {f"{name}._extra_state": node.calls for name, node in counting.items()} == truth.calls
        before = _snapshot(model, optimizer)
        architecture.loss(model).backward()
        optimizer.step()
        assert_resumed(before, _snapshot(model, optimizer), truth)


def judge_pretrained(chain, result):
    truth, model = chain.truth, hub.load(result.destination)
    assert model.config.model_type == chain.sample.config.model_type
    assert_logits(hub.logits(model, truth.tokens), truth)
    if not chain.is_merged:
        assert_weights(_weights(model), truth)


def judge_adapter(chain, result):
    import peft  # it takes seconds

    model = peft.PeftModel.from_pretrained(hub.load(chain.architecture.pretrained), result.destination)
    assert_logits(hub.logits(model, chain.truth.tokens), chain.truth)
