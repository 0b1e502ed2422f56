"""Gives memory to a model on the meta device. Every tensor stays the same object, so ties and optimizers hold."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from unickpt.errors import UnsupportedEngineError
from unickpt.live.pytorch.buffers import compute_unsaved
from unickpt.live.sharded import local

_GRADIENT_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


@contextmanager
def allocating(root: Any) -> Iterator[None]:
    """Tensors that no checkpoint holds get their values, and the others only memory. An error undoes both."""
    computed = compute_unsaved(root)
    tensors = dict([*root.named_parameters(), *root.named_buffers()])
    saved = {name: each for name, each in tensors.items() if each.is_meta and id(each) not in computed}
    with ExitStack() as undo:
        if saved or computed:
            device, offloaded = _choose_device(list(tensors.values())), _find_offloaded(root)
            storages: dict[int, Any] = {}
            for name, tensor in saved.items():
                new = _allocate_like(tensor, torch.device("cpu") if id(tensor) in offloaded else device, storages)
                _swap(name, tensor, new)
                undo.callback(_swap, name, tensor, new)
            for name, tensor, values in computed.values():
                _swap(name, tensor, new := values.to(device))
                undo.callback(_swap, name, tensor, new)
        yield
        undo.pop_all()


def _choose_device(tensors: list[Any]) -> Any:
    """That of the model's mesh, or else of its other tensors, or else torch's default."""
    meshes = [torch.device(each.device_mesh.device_type) for each in tensors if local(each) is not each]
    devices = [*meshes, *(each.device for each in tensors), torch.get_default_device(), torch.device("cpu")]
    return next(device for device in devices if device.type != "meta")


def _find_offloaded(root: Any) -> set[int]:
    """The ids of the parameters that FSDP2 keeps on the CPU between steps."""
    states = [module._get_fsdp_state() for module in root.modules() if hasattr(module, "_get_fsdp_state")]
    groups = [
        group for state in states for group in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    ]
    return {
        id(each.sharded_param) for group in filter(None, groups) for each in group.fsdp_params if each.offload_to_cpu
    }


def _allocate_like(tensor: Any, device: Any, storages: dict[int, Any]) -> Any:
    """Tensors that are views of one storage stay so. `storages` has the new ones, by the address of the old."""
    if tensor._python_dispatch:  # a DTensor, or a quantised weight
        new = torch.empty_like(tensor.detach(), device=device)
        return torch.nn.Parameter(new, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else new
    old = tensor.untyped_storage()
    if old._cdata not in storages:
        storages[old._cdata] = torch.UntypedStorage(old.nbytes(), device=device)
    new = torch.empty(0, dtype=tensor.dtype, device=device)
    new.set_(storages[old._cdata], tensor.storage_offset(), tensor.shape, tensor.stride())
    return torch.Tensor._make_subclass(type(tensor), new, tensor.requires_grad)


def _swap(name: str, tensor: Any, other: Any) -> None:
    """Exchanges their contents. `tensor` keeps the attributes and the hooks that the job has put on it."""
    hooks = {key: getattr(tensor, key) for key in _GRADIENT_HOOKS if getattr(tensor, key)}
    vars(other).update(vars(tensor) | vars(other))
    try:
        torch.utils.swap_tensors(tensor, other)
    except RuntimeError as error:
        raise UnsupportedEngineError(
            f"{name} is on the meta device, and cannot be given memory ({error}). Nothing was changed. Load before "
            "anything runs or traces the model."
        ) from error
    for key, registered in hooks.items():
        setattr(tensor, key, registered)
