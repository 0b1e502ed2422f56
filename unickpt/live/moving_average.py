"""Where a job's average of its weights is loaded to."""

from collections.abc import Mapping
from typing import Any

import torch

from unickpt.core.names import strip_wrappers
from unickpt.errors import UsageError
from unickpt.training.moving_average import MovingAverage


def allocate_like(model: Any, average: MovingAverage) -> dict[str, Any]:
    """Each tensor lies where the model's own does, and is sharded as that is."""
    own = {strip_wrappers(name): tensor for name, tensor in model.state_dict().items()}
    tensors = {}
    for name, view in average.views.items():
        words, dtype = strip_wrappers(name).split("."), getattr(torch, view.dtype)
        like = next((own[key] for at in range(len(words)) if (key := ".".join(words[at:])) in own), None)
        is_alike = tuple(getattr(like, "shape", [-1])) == view.shape
        tensors[name] = torch.empty_like(like, dtype=dtype) if is_alike else torch.empty(view.shape, dtype=dtype)
    return tensors


def as_module(target: Any) -> Any:
    """A module whose buffers are a dict's very tensors."""
    if isinstance(target, torch.nn.Module):
        return target
    if not isinstance(target, Mapping) or not all(isinstance(each, torch.Tensor) for each in target.values()):
        raise UsageError(f"ema= takes a module or a dict of tensors, not this {type(target).__name__}.")
    root = torch.nn.Module()
    for name, tensor in target.items():
        owner, (*path, key) = root, name.split(".")
        for word in path:
            owner = owner._modules.setdefault(word, torch.nn.Module())
        owner._buffers[key] = tensor.detach()
    return root
