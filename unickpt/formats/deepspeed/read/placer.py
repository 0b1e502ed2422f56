"""Asks each source of placements in turn: the user's rules, the checkpoint, the preset."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from unickpt.core.geometry import Shape
from unickpt.core.placement import Placement
from unickpt.core.view import Tiling
from unickpt.frameworks.deepspeed import affine
from unickpt.frameworks.deepspeed.recorded import Recorded
from unickpt.frameworks.megatron.args import megatron_in
from unickpt.frameworks.megatron.preset import has_gate, preset_rules
from unickpt.sharding.rules import Rules

BY_AUTOTP = "dim 0 for what AutoTP's patterns leave out"
_BY_MAPS = "the checkpoint's affine maps"


class Decision(NamedTuple):
    """A placement, what gave it, and the exact boxes where those are recorded."""

    placement: Placement
    origin: str
    tiling: Tiling | None = None


class Placer:
    """Decides the placements of one checkpoint's tensors."""

    def __init__(self, rules: Rules, info: dict[str, Any], client_state: dict[Any, Any], path: str) -> None:
        self.rules = rules
        self.recorded = Recorded(info, path)
        self.megatron = megatron_in(client_state)
        self._preset = preset_rules(self.megatron, self.recorded.vocab_size) if self.megatron else Rules()
        self._knows_nothing = not (rules.rules or info or self.megatron)

    def decide(self, name: str, shard_shapes: Sequence[Shape], is_parameter: bool = True) -> Decision | None:
        """The first source's answer. Raises ValueError if what the checkpoint records does not fit the shards."""
        if self._knows_nothing:
            return None
        preset = self._preset.find(name)
        if preset and self.megatron and has_gate(name, sum(sum(shape[:1]) for shape in shard_shapes), self.megatron):
            preset = replace(preset, blocks=(1, 1))
        if placement := self.rules.find(name):
            return Decision(self._with_vocabulary(name, placement, preset), self.rules.origin)
        if tiling := self.recorded.find_map(name):
            if list(shard_shapes) == [tiling.shape] != list(tiling.shard_shapes):  # joined since the map was made
                return Decision(affine.simplest_placement(tiling), _BY_MAPS, Tiling.replicated(tiling.shape))
            if list(tiling.shard_shapes) != list(shard_shapes):
                raise ValueError("its shards do not have the shapes that its affine map records")
            return Decision(affine.simplest_placement(tiling), _BY_MAPS, tiling)
        found = self.recorded.find(name, shard_shapes)
        if isinstance(found, Tiling):
            return Decision(affine.simplest_placement(found), "the checkpoint's patterns", found)
        if found and found != preset:
            return Decision(found, "the checkpoint's patterns")
        if preset:
            return Decision(preset, self._preset.origin)
        if self.recorded.vocabulary.find(name):
            return Decision(self._with_vocabulary(name, Placement("split"), None), "the checkpoint's patterns")
        if is_parameter and self.recorded.omits_only_columns and not self.megatron:
            return Decision(Placement("split"), BY_AUTOTP)
        return None

    def _with_vocabulary(self, name: str, placement: Placement, preset: Placement | None) -> Placement:
        """A plain split keeps the padding that the checkpoint is known to have."""
        if placement != Placement("split"):
            return placement
        if preset and preset.vocab_size:
            return preset
        return replace(placement, vocab_size=self.recorded.vocab_size if self.recorded.vocabulary.find(name) else None)
