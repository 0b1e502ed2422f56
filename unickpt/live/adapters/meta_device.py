"""Give memory to a model on the meta device, and have its own code compute the tensors that no checkpoint holds.

Every tensor stays the same object, so ties and optimizers hold.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from unickpt.errors import UnsupportedEngineError, listed
from unickpt.live.model.tensors import to_local

_GRADIENT_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


class Computed(NamedTuple):
    name: str
    tensor: Any  # the model's, on the meta device
    values: Any


def compute_unsaved(root: Any) -> dict[int, Computed]:
    """The values of non-persistent buffers and of tensor attributes that are on the meta device, by their ids.

    The model's initialisers run twice on a copy, from other contents and another seed. A tensor that comes out the same
    was wholly written, and not at random. Raises for any other.
    """
    places = list(_list_unsaved(root))
    unknown = list(_list_nested(root))
    if not places and not unknown:
        return {}
    trials = [_Trial(root, places, number) for number in (0, 1)]
    computed: dict[int, Computed] = {}
    for name, owner, key in places:
        tensor, (first, second) = getattr(owner, key), (trial.read(owner, key) for trial in trials)
        if first is not None and second is not None and torch.equal(first, second):
            computed[id(tensor)] = Computed(name, tensor, first)
    unknown += [name for name, owner, key in places if id(getattr(owner, key)) not in computed]
    if unknown:
        raise UnsupportedEngineError(
            f"No checkpoint holds {listed(unknown)}, on the meta device, and neither a reset_parameters() nor "
            "transformers' _init_weights() computes the same values each time. Nothing was changed. Assign the real "
            "values before the load, or compute them in the module's reset_parameters()."
        )
    return computed


def _list_unsaved(root: Any) -> Iterator[tuple[str, Any, str]]:
    """Each one's name, module and key. Results of autograd, as weight_norm keeps, are made by each forward pass."""
    saved = {id(each) for each in root.parameters()}
    saved |= {id(each) for m in root.modules() for key, each in m._buffers.items() if _is_persistent(m, key)}
    for path, module in root.named_modules():
        for key, value in (*module._buffers.items(), *vars(module).items()):
            if torch.is_tensor(value) and value.is_meta and id(value) not in saved and value.grad_fn is None:
                yield f"{path}.{key}".lstrip("."), module, key


def _list_nested(root: Any) -> Iterator[str]:
    """The attributes that keep meta tensors of their own in a list or a dict."""
    known = {id(each) for each in (*root.parameters(), *root.buffers())}
    for path, module in root.named_modules():
        for key, value in vars(module).items():
            inner = tree_leaves(value) if isinstance(value, (list, tuple, dict)) else ()
            if any(torch.is_tensor(each) and each.is_meta and id(each) not in known for each in inner):
                yield f"{path}.{key}".lstrip(".")


def _is_persistent(module: Any, key: str) -> bool:
    return key in module._buffers and key not in module._non_persistent_buffers_set


class _Trial:
    """One run of the initialisers. The copy's saved tensors are on the meta device, so nothing can depend on them."""

    def __init__(self, root: Any, places: list[tuple[str, Any, str]], number: int) -> None:
        self._copies: dict[int, Any] = {}
        self._owners = {id(owner) for _, owner, _ in places}
        with torch.random.fork_rng([]), torch.device("cpu"), torch.no_grad():
            self._copy(root)
            for _, owner, key in places:
                like = getattr(owner, key)
                setattr(self._copies[id(owner)], key, torch.full(like.shape, number, dtype=like.dtype))
            torch.default_generator.manual_seed(number)
            self._initialise(root, None)

    def read(self, owner: Any, key: str) -> Any:
        """None unless the copy has values in that place."""
        like = getattr(owner, key)
        found: Any = getattr(self._copies[id(owner)], key, None)
        if not isinstance(found, torch.Tensor) or found.is_meta or found.shape != like.shape:
            return None
        return found.detach().to("cpu", like.dtype, copy=True)

    def _copy(self, module: Any) -> Any:
        if module is not None and id(module) not in self._copies:
            twin = self._copies[id(module)] = object.__new__(type(module))  # FSDP's __new__ gives another class
            vars(twin).update({key: _copy_value(value) for key, value in vars(module).items()})
            for key, value in (*module._parameters.items(), *module._buffers.items()):
                if value is not None and key in module._parameters:
                    twin._parameters[key] = torch.nn.Parameter(_make_meta(value), requires_grad=False)
                elif value is not None:
                    twin._buffers[key] = _make_meta(value) if _is_persistent(module, key) else value.clone()
            twin._modules.update({key: self._copy(child) for key, child in module._modules.items()})
        return self._copies.get(id(module))

    def _initialise(self, module: Any, model: Any) -> bool:
        """Children first, as transformers does it for the nearest `model`. Returns whether anything in it is wanted."""
        twin = self._copies[id(module)]
        if isinstance(module, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())):
            model = twin
        wanted_inside = [self._initialise(child, model) for child in module.children()]
        if id(module) not in self._owners and not any(wanted_inside):
            return False
        # Either may be absent, or need real weights. What it has not written by then is refused by name.
        with suppress(Exception):
            twin.reset_parameters()
        with suppress(Exception):
            model._init_weights(twin)
        return True


def _copy_value(value: Any) -> Any:
    if torch.is_tensor(value):
        return value.detach().clone()
    return value.copy() if isinstance(value, (dict, list, set)) else value


def _make_meta(like: Any) -> Any:
    return torch.empty(like.shape, dtype=like.dtype, device="meta")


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
    meshes = [torch.device(each.device_mesh.device_type) for each in tensors if to_local(each) is not each]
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
