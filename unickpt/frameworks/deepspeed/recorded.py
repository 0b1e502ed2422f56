"""What a checkpoint's own `universal_checkpoint_info` says about TP: patterns, and AutoTP's affine maps."""

from collections.abc import Sequence
from math import prod
from typing import Any

from unickpt.core import limits
from unickpt.core.geometry import Box, Shape, as_shape, row_major
from unickpt.core.objects import fields
from unickpt.core.placement import Placement
from unickpt.core.view import Tile, Tiling
from unickpt.errors import Malformed
from unickpt.sharding.patterns import PatternSet
from unickpt.sharding.rules import reduce_ratios

NEWEST_VERSION = 1
_VERSION = 0.2
INFO_KEY = "universal_checkpoint_info"

_PLAIN = {
    "tp_replicated_parameter_patterns": Placement("replicated"),
    "parameter_to_average_patterns": Placement("average"),
    "parameter_with_2_sub_params_cat_dim_0": Placement("split", blocks=(1, 1)),
    "parameter_with_row_parallelism_patterns": Placement("split", dim=1),
}


def parse_affine_map(affine_map: dict[str, Any]) -> Tiling:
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


def tile_blocks(shard_shapes: Sequence[Shape], dim: int, widths: list[list[int]]) -> Tiling:
    """Blocks along `dim`, of which rank r holds `widths[block][r]`."""
    if type(dim) is not int or dim < 0:
        raise ValueError("its recorded dimension is not a dimension")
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


def find_simplest_placement(tiling: Tiling) -> Placement:
    """A placement that holds for any degree, if one gives this tiling."""
    blocks = [[tile.box.shape[dim] for tile in tiling.tiles[0]] or [1] for dim in range(len(tiling.shape))]
    splits = [Placement("split", dim, reduce_ratios(sizes)) for dim, sizes in enumerate(blocks) if _are_blocks(sizes)]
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


def is_from_client(info: Any) -> bool:
    """Whether the job wrote it. DeepSpeed does for AutoTP and AutoEP, and otherwise adds only a version."""
    own_keys = {"affine_map", "autotp_unsupported_parameter_patterns", "ds_autoep_layers"}
    return isinstance(info, dict) and len(info) > 1 and not own_keys & info.keys()


class Recorded:
    """The maps and patterns of one checkpoint."""

    def __init__(self, info: dict[str, Any], path: str) -> None:
        def patterns(texts: Any) -> PatternSet:
            return PatternSet(list(texts or ()), path)

        maps = info.get("affine_map") or {}
        self._map_version = maps.get("version", NEWEST_VERSION)
        self._maps = maps.get("params") or {}
        self._mapped = patterns(self._maps)
        self._reasons = info.get("autotp_unsupported_parameter_patterns") or {}
        self._unsupported = patterns(self._reasons)
        self._plain = [(patterns(info.get(key)), placement) for key, placement in _PLAIN.items()]
        self._specs = {text: spec for spec in info.get("parameter_with_sub_params") or () for text in spec["patterns"]}
        self._blocked = patterns(self._specs)
        self._widths = info.get("sub_param_shard_widths") or {}
        self.vocabulary = patterns(info.get("vocabulary_parameter_patterns"))
        self.tied = patterns(info.get("pipeline_replicated_parameter_patterns"))
        # AutoTP describes the model before AutoEP replaces its MoE layers, whose routers no rank cuts.
        self._autoep_modules = tuple(f"{layer['module_path']}." for layer in info.get("ds_autoep_layers") or ())
        self.vocab_size: int | None = int(info.get("original_vocab_size") or 0) or None
        if (self.vocab_size or 0) < 0:
            raise Malformed("the vocabulary's size is negative")
        # AutoTP goes through the model, and names every parameter but the plain column-parallel ones. What a person's
        # patterns leave out may as well be fused, or forgotten.
        listed = [self._blocked, *(each for each, _ in self._plain)]
        is_generated = not is_from_client(info) or all(each.has_only_names for each in listed)
        self.omits_only_columns = is_generated and (bool(self._specs) or any(info.get(key) for key in _PLAIN))

    def find_map(self, name: str) -> Tiling | None:
        """A tensor's affine map. Raises ValueError where the checkpoint says that it cannot be put together."""
        if reason := self._unsupported.find(name):
            raise ValueError(f"AutoTP could not describe how it sharded it ({self._reasons[reason]})")
        if not (pattern := self._mapped.find(name)):
            return None
        if self._map_version > NEWEST_VERSION:
            raise ValueError(f"its affine map has version {self._map_version}, which needs a newer unickpt")
        return parse_affine_map(self._maps[pattern])

    def find(self, name: str, shard_shapes: Sequence[Shape]) -> Placement | Tiling | None:
        if pattern := self._blocked.find(name):
            spec = self._specs[pattern]
            is_whole = len(shard_shapes) == 1  # the widths may be from before it was joined
            if pattern in self._widths and len(spec["shape"]) == len(shard_shapes[0]) and not is_whole:
                return tile_blocks(shard_shapes, spec["partition_dim"], self._widths[pattern])
            return place_sub_params(spec["shape"], spec["partition_dim"], shard_shapes)
        default = Placement("replicated") if name.startswith(self._autoep_modules) else None
        return next((placement for patterns, placement in self._plain if patterns.find(name)), default)


def place_sub_params(view: Sequence[Any], dim: int, shard_shapes: Sequence[Shape]) -> Placement:
    """A fused tensor's placement. `view` is a shape for it whose entry `dim` lists the blocks, or counts them."""
    if len(view) > limits.DIMENSIONS or type(dim) is not int or dim not in range(len(view)):
        raise ValueError("its recorded sub-parameter shape has no such dimension")
    shape, numel = shard_shapes[0], sum(map(prod, shard_shapes))
    sizes = [sum(size) if isinstance(size, (tuple, list)) else size for size in view]
    if not all(type(size) is int and -1 <= size < 2**62 for size in sizes):
        raise ValueError("its recorded sub-parameter shape is not made of sizes")
    if isinstance(view[dim], (tuple, list)):
        blocks = list(view[dim])
    else:
        blocks = [1] if view[dim] == -1 or prod(sizes) == numel else [1] * min(view[dim], numel, limits.BLOCKS + 1)
    if len(view) == len(shape):
        return Placement("split", dim, reduce_ratios(blocks))
    sizes = [numel // -prod(sizes) if size == -1 else size for size in sizes]
    outer, inner = prod(sizes[:dim]), prod(sizes[dim + 1 :])
    for own_dim in range(len(shape)):
        if prod(sizes) == numel and outer % prod(shape[:own_dim]) == 0 and inner % prod(shape[own_dim + 1 :]) == 0:
            return Placement(
                "split", own_dim, reduce_ratios(blocks * min(outer // prod(shape[:own_dim]), limits.BLOCKS + 1))
            )
    raise ValueError(f"its recorded sub-parameter shape {tuple(view)} does not fit it")


def select_vocabulary_info(info: Any) -> dict[str, Any]:
    """The part of it that names no parameter."""
    sizes = {key: value for key, value in fields(info).items() if key in ("original_vocab_size", "padded_vocab_size")}
    return {"universal_checkpoint_version": _VERSION} | sizes
