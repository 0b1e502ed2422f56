"""The live module's tensors: their names in a checkpoint, and which shard of each this rank holds."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch

from unickpt.core.geometry import Shape
from unickpt.core.mesh import MeshCut, compute_window
from unickpt.core.names import EXTRA_STATE
from unickpt.core.placement import Placement
from unickpt.core.tensor import Role
from unickpt.core.view import Tiling
from unickpt.errors import UnsupportedEngineError


def to_local(tensor: Any) -> Any:
    """The elements that are on this rank."""
    return getattr(tensor, "_local_tensor", tensor)


def find_window(tensor: Any, name: str) -> Tiling | None:
    """Where this rank's elements are in the whole; None for a plain tensor."""
    if to_local(tensor) is tensor:
        return None
    mesh, shape, held, cuts = tensor.device_mesh, tuple(tensor.shape), tuple(to_local(tensor).shape), []
    if (coordinates := mesh.get_coordinate()) is None:
        return Tiling(shape, [held], [[]])
    for placement, ranks, number in zip(tensor.placements, mesh.shape, coordinates, strict=True):
        if type(placement).__name__ in ("Shard", "_StridedShard"):
            cuts.append(MeshCut(placement.dim, number, ranks, int(getattr(placement, "split_factor", 1))))
        elif not placement.is_replicate():
            raise _unknown(name, f"has the placement {placement}")
    order = getattr(tensor._spec, "shard_order", None) or ()
    if any(list(entry.mesh_dims) != sorted(entry.mesh_dims) for entry in order):
        raise _unknown(name, "is sharded in another order than that of its mesh")
    own = compute_window(shape, cuts, name)
    if own.shard_shapes[0] != held and (prod(held) or prod(own.shard_shapes[0])):
        raise _unknown(name, f"has a shard of {list(held)}, where its placements give {list(own.shard_shapes[0])}")
    return Tiling(shape, [held], own.tiles)


def _unknown(name: str, cause: str) -> UnsupportedEngineError:
    return UnsupportedEngineError(
        f"unickpt cannot load into this model: the DTensor {name} {cause}. Nothing was changed. Load before the model "
        "is distributed in this way."
    )


@dataclass(eq=False)
class LiveTensor:
    """A parameter or buffer of the running job, on this rank."""

    tensor: Any
    role: Role
    local_name: str  # the same on every EP rank
    names: list[str] = field(default_factory=list)  # all that it may have in a checkpoint
    unsliced_shape: Shape | None = None  # if the job keeps only this DP rank's slice of it between steps
    window: Tiling | None = None  # if it is a DTensor: where this rank's shard is in the whole
    declared: Placement | None = None
    tiling: Callable[[], Tiling] | None = None  # if the job knows it; for stacked experts, of this rank alone
    may_be_fused: bool = False  # `declared` gives the dimension, but cannot tell one block from several
    may_be_whole: bool = False  # `declared` comes from attributes that its module does not bear out
    why_not_placed: str | None = None
    is_never_saved: bool = False

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def shape(self) -> Shape:
        return tuple(to_local(self.tensor).shape if self.unsliced_shape is None else self.unsliced_shape)

    @property
    def is_declared_split(self) -> bool:
        return self.declared is not None and self.declared.kind == "split" and not self.may_be_whole


@dataclass
class LiveModule:
    """All that a module puts in its state dict."""

    root: Any
    tensors: dict[int, LiveTensor] = field(default_factory=dict)  # by the id of the torch tensor
    stateful: list[tuple[list[str], Any]] = field(default_factory=list)  # the keys of each module with extra state
    custom_keys: list[str] = field(default_factory=list)  # what else the module puts in its state dict
    tied_names: dict[str, str] = field(default_factory=dict)  # a pipeline's layer names for its tied tensors
    slots: dict[tuple[int, str], LiveTensor] = field(default_factory=dict)  # by the id of a module and its key
    local_key: Callable[[str], str | None] = str  # what this rank calls a saved key; None for other ranks' experts


def survey(
    module: Any,
    names: Callable[[str], list[str]] = lambda key: [key],
    describe: Callable[[LiveTensor, Any], None] = lambda tensor, owner: None,
) -> LiveModule:
    """Lists a module's tensors. `names` gives a key's names in a checkpoint; `describe` adds the trainer's facts."""
    live = LiveModule(module)
    stateful: dict[int, tuple[list[str], Any]] = {}
    known_keys = set()
    for path, owner in module.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        buffers = {key: value for key, value in owner._buffers.items() if key not in owner._non_persistent_buffers_set}
        for key, tensor in (*owner._parameters.items(), *buffers.items()):
            if tensor is not None:
                if id(tensor) not in live.tensors:
                    role: Role = "buffer" if key in buffers else "trained" if tensor.requires_grad else "frozen"
                    live.tensors[id(tensor)] = LiveTensor(tensor, role, prefix + key)
                    describe(live.tensors[id(tensor)], owner)
                live.tensors[id(tensor)].names += names(prefix + key)
                live.slots[id(owner), key] = live.tensors[id(tensor)]
                known_keys.add(prefix + key)
        if type(owner).set_extra_state is not torch.nn.Module.set_extra_state:
            stateful.setdefault(id(owner), ([], owner))[0].extend(names(prefix + EXTRA_STATE))
    live.stateful = list(stateful.values())
    # Hooks can rename keys or add their own.
    for key, value in module.state_dict(keep_vars=True).items():
        if key in known_keys or key.endswith(EXTRA_STATE):
            continue
        if id(value) in live.tensors:
            live.tensors[id(value)].names += names(key)
        else:
            live.custom_keys.append(key)
    return live
