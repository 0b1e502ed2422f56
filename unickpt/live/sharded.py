"""A live tensor may be a DTensor, of which this rank holds a part."""

from math import prod
from typing import Any

from unickpt.core.mesh import MeshCut, window
from unickpt.core.view import Tiling
from unickpt.errors import UnsupportedEngineError


def local(tensor: Any) -> Any:
    """The elements that lie on this rank."""
    return getattr(tensor, "_local_tensor", tensor)


def window_of(tensor: Any, name: str) -> Tiling | None:
    """Where this rank's elements lie in the whole; None for a plain tensor."""
    if local(tensor) is tensor:
        return None
    mesh, shape, held, cuts = tensor.device_mesh, tuple(tensor.shape), tuple(local(tensor).shape), []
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
    own = window(shape, cuts, name)
    if own.shard_shapes[0] != held and (prod(held) or prod(own.shard_shapes[0])):
        raise _unknown(name, f"has a shard of {list(held)}, where its placements give {list(own.shard_shapes[0])}")
    return Tiling(shape, [held], own.tiles)


def _unknown(name: str, cause: str) -> UnsupportedEngineError:
    return UnsupportedEngineError(
        f"unickpt cannot load into this model: the DTensor {name} {cause}. Nothing was changed. Load before the model "
        "is distributed in this way."
    )
