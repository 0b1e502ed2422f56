"""What a checkpoint's own `universal_checkpoint_info` says about placement."""

from collections.abc import Sequence
from math import prod
from typing import Any

from unickpt.core import limits
from unickpt.core.geometry import Shape
from unickpt.core.objects import fields
from unickpt.core.placement import Placement
from unickpt.core.view import Tiling
from unickpt.errors import Malformed
from unickpt.frameworks.deepspeed import affine
from unickpt.sharding.patterns import PatternSet
from unickpt.sharding.rules import ratios

_VERSION = 0.2
INFO_KEY = "universal_checkpoint_info"

_PLAIN = {
    "tp_replicated_parameter_patterns": Placement("replicated"),
    "parameter_to_average_patterns": Placement("average"),
    "parameter_with_2_sub_params_cat_dim_0": Placement("split", blocks=(1, 1)),
    "parameter_with_row_parallelism_patterns": Placement("split", dim=1),
}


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
        self._map_version = maps.get("version", affine.NEWEST_VERSION)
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
            raise ValueError(f"AutoTP could not describe how it cut it ({self._reasons[reason]})")
        if not (pattern := self._mapped.find(name)):
            return None
        if self._map_version > affine.NEWEST_VERSION:
            raise ValueError(f"its affine map has version {self._map_version}, which needs a newer unickpt")
        return affine.tiling_of(self._maps[pattern])

    def find(self, name: str, shard_shapes: Sequence[Shape]) -> Placement | Tiling | None:
        if pattern := self._blocked.find(name):
            spec = self._specs[pattern]
            is_whole = len(shard_shapes) == 1  # the widths may be from before it was joined
            if pattern in self._widths and len(spec["shape"]) == len(shard_shapes[0]) and not is_whole:
                return affine.blocked_tiling(shard_shapes, spec["partition_dim"], self._widths[pattern])
            return sub_param_placement(spec["shape"], spec["partition_dim"], shard_shapes)
        default = Placement("replicated") if name.startswith(self._autoep_modules) else None
        return next((placement for patterns, placement in self._plain if patterns.find(name)), default)


def sub_param_placement(view: Sequence[Any], dim: int, shard_shapes: Sequence[Shape]) -> Placement:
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
        return Placement("split", dim, ratios(blocks))
    sizes = [numel // -prod(sizes) if size == -1 else size for size in sizes]
    outer, inner = prod(sizes[:dim]), prod(sizes[dim + 1 :])
    for own_dim in range(len(shape)):
        if prod(sizes) == numel and outer % prod(shape[:own_dim]) == 0 and inner % prod(shape[own_dim + 1 :]) == 0:
            return Placement("split", own_dim, ratios(blocks * min(outer // prod(shape[:own_dim]), limits.BLOCKS + 1)))
    raise ValueError(f"its recorded sub-parameter shape {tuple(view)} does not fit it")


def vocabulary_info(info: Any) -> dict[str, Any]:
    """The part of it that names no parameter."""
    sizes = {key: value for key, value in fields(info).items() if key in ("original_vocab_size", "padded_vocab_size")}
    return {"universal_checkpoint_version": _VERSION} | sizes
