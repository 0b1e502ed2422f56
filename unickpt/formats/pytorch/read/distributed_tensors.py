"""Which boxes of a whole tensor a pickled ShardedTensor or DTensor holds."""

from dataclasses import dataclass
from math import prod
from typing import Any

from unickpt.containers.rebuild import DISTRIBUTED_TENSORS, get_tensor_class, quantised_error
from unickpt.core import limits
from unickpt.core.geometry import Box, Shape, as_shape
from unickpt.core.mesh import MeshCut, compute_window
from unickpt.core.objects import Global, Inert, StoredTensor, fields
from unickpt.core.view import Piece
from unickpt.errors import UnsupportedCheckpointError


@dataclass
class LocalPart:
    """The pieces that one rank holds of a whole tensor."""

    shape: Shape  # of the whole
    dtype: str
    pieces: list[Piece]
    ranks: int  # at least


def read_local_part(value: Any, path: str, name: str) -> LocalPart | None:
    """A distributed tensor's part; None for any other value."""
    if not isinstance(value, Inert) or not value.kind.endswith("._rebuild_from_type_v2"):
        return None
    _, kind, arguments, state = value.args
    if not isinstance(kind, Global) or kind.name not in DISTRIBUTED_TENSORS:
        return None
    dtype, shape = arguments[1:3]
    if kind.name == "ShardedTensor":
        shards, _, group = state[:3]
        pieces = [_shard_piece(fields(shard), path, name) for shard in shards]
        part = LocalPart(as_shape(shape), dtype.name, pieces, int(fields(group).get("global_world_size", 1)))
    else:
        part = _dtensor_part(Inert(None, state=state).attributes, as_shape(shape), dtype.name, path, name)
    if any(copy.dtype != part.dtype for piece in part.pieces for copy in piece.copies):
        raise ValueError(f"a shard of {name} has another type than the whole")
    return part


def _plain(value: Any, path: str, name: str) -> StoredTensor:
    if kind := get_tensor_class(value):
        raise quantised_error(path, name, kind)
    if not isinstance(value, StoredTensor):
        raise ValueError(f"a shard of {name} is not a tensor")
    return value


def _shard_piece(shard: dict[str, Any], path: str, name: str) -> Piece:
    tensor, metadata = _plain(shard["tensor"], path, name), fields(shard["metadata"])
    box = Box(as_shape(metadata["shard_offsets"]), as_shape(metadata["shard_sizes"]))
    if box.numel and box.shape != tensor.shape:
        raise ValueError(f"a shard of {name} does not have its recorded shape")
    return Piece(box, (tensor.shard,))


def read_mesh_shape(mesh: dict[str, Any]) -> Shape:
    """It was a tensor of ranks, and is a layout since torch 2.10."""
    if isinstance(ranks := mesh.get("mesh", mesh.get("_mesh")), StoredTensor):
        return ranks.shape
    layout = fields(mesh["_layout"])
    sizes = [fields(axis)["shape"] for axis in layout["axes"]] if "axes" in layout else layout["shape"]
    return as_shape([_product(size) for size in (sizes if isinstance(sizes, (list, tuple)) else [sizes])])


def _product(sizes: Any) -> int:
    return prod(map(_product, sizes)) if isinstance(sizes, tuple) else as_shape([sizes])[0]


def _dtensor_part(attributes: dict[str, Any], shape: Shape, dtype: str, path: str, name: str) -> LocalPart:
    local, spec = _plain(attributes["_local_tensor"], path, name), fields(attributes["_spec"])
    mesh = fields(spec["mesh"])
    sizes, coordinates = read_mesh_shape(mesh), mesh["_coordinate_on_dim"]
    limits.check(path, "the size of its device mesh", prod(sizes), limits.RANKS)
    if coordinates is None:
        return LocalPart(shape, dtype, [], prod(sizes))
    cuts = []
    for placement, count, number in zip(spec["placements"], sizes, as_shape(coordinates), strict=True):
        kind, options = placement.kind.rpartition(".")[2], fields(placement)
        if kind in ("Shard", "_StridedShard"):
            cuts.append(MeshCut(options["dim"], number, count, as_shape([options.get("split_factor", 1)])[0]))
        elif kind != "Replicate":
            raise UnsupportedCheckpointError(
                f"{path}: {name} is a DTensor with the placement {kind}, whose ranks hold no part of its values. "
                "Redistribute it to Shard or Replicate before saving."
            )
    own = compute_window(shape, cuts, path)
    if prod(held := own.shard_shapes[0]) and held != local.shape:
        raise ValueError(f"the shard of {name} has shape {local.shape}, and its placements give {held}")
    pieces = [Piece(box, (local.shard.narrow(Box(origin, box.shape)),)) for box, origin in own.tiles[0]]
    return LocalPart(shape, dtype, pieces, prod(sizes))
