"""AutoTP's affine maps, as tilings."""

from collections.abc import Sequence
from typing import Any

from unickpt.core import limits
from unickpt.core.geometry import Box, Shape, as_shape, row_major
from unickpt.core.placement import Placement
from unickpt.core.view import Tile, Tiling
from unickpt.sharding.rules import ratios

NEWEST_VERSION = 1


def tiling_of(affine_map: dict[str, Any]) -> Tiling:
    """A map as a tiling. Raises ValueError for one that is more than a set of boxes."""
    shape = as_shape(affine_map["logical_shape"])
    ranks = {int(rank): entry for rank, entry in affine_map["ranks"].items()}
    shard_shapes, tiles = [], []
    for rank in range(len(ranks)):
        shard_shape = as_shape(ranks[rank]["shard_shape"])
        pieces = [piece for piece in ranks[rank]["pieces"] if 0 not in piece["shape"]]
        if any(piece.get("scale", 1.0) != 1.0 for piece in pieces):
            raise ValueError("its affine map scales the values")
        shard_shapes.append(shard_shape)
        tiles.append([Tile(_box(p, "source", shape), _box(p, "dest", shard_shape).origin) for p in pieces])
        if sum(tile.box.numel for tile in tiles[-1]) != Box.whole(shard_shape).numel:
            raise ValueError("its affine map does not account for the whole shard")
    return Tiling(shape, shard_shapes, tiles)


def _box(piece: dict[str, Any], side: str, within: Shape) -> Box:
    offset, strides = piece[side]
    shape, expected = as_shape(piece["shape"]), row_major(within)
    box = Box(tuple(offset // stride % size for size, stride in zip(within, expected, strict=True)), shape)
    is_box = len(shape) == len(within) and all(
        size == 1 or found == stride for size, found, stride in zip(shape, strides, expected, strict=True)
    )
    if not is_box or not 0 <= offset < Box.whole(within).numel or Box.whole(within).overlap(box) != box:
        raise ValueError("its affine map is not made of boxes")
    return box


def blocked_tiling(shard_shapes: Sequence[Shape], dim: int, widths: list[list[int]]) -> Tiling:
    """Blocks along `dim`, of which rank r holds `widths[block][r]`."""
    if type(dim) is not int or dim < 0:
        raise ValueError("its recorded dimension is no dimension")
    whole = Placement("split", dim).tiling(shard_shapes).shape
    tiles: list[list[Tile]] = [[] for _ in shard_shapes]
    position, used = 0, [0] * len(shard_shapes)
    for block in widths:
        for rank, width in enumerate(as_shape(block)):
            local = Box.whole(whole).along(dim, used[rank], width)
            tiles[rank].append(Tile(Box.whole(whole).along(dim, position, width), local.origin))
            position += width
            used[rank] += width
    if used != [shape[dim] for shape in shard_shapes]:
        raise ValueError("its recorded widths do not add up to its shards")
    return Tiling(whole, shard_shapes, tiles)


def simplest_placement(tiling: Tiling) -> Placement:
    """A placement that holds for any degree, if one gives this tiling."""
    blocks = [[tile.box.shape[dim] for tile in tiling.tiles[0]] or [1] for dim in range(len(tiling.shape))]
    splits = [Placement("split", dim, ratios(sizes)) for dim, sizes in enumerate(blocks) if _are_blocks(sizes)]
    for candidate in (Placement("replicated"), *splits):
        try:
            if _without_empty(candidate.tiling(tiling.shard_shapes)) == _without_empty(tiling):
                return candidate
        except ValueError:
            continue
    return Placement("mapped")


def _are_blocks(sizes: list[int]) -> bool:
    return 0 not in sizes and len(sizes) <= limits.BLOCKS


def _without_empty(tiling: Tiling) -> tuple[Shape, list[list[Tile]]]:
    return tiling.shape, [[tile for tile in tiles if tile.box.numel] for tiles in tiling.tiles]
