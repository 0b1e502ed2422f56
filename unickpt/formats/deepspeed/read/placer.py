"""Asks each source of placements in turn: the user's rules, the checkpoint, the preset."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from unickpt.core.geometry import Shape
from unickpt.core.placement import Placement
from unickpt.core.view import Tiling
from unickpt.frameworks.deepspeed import affine
from unickpt.frameworks.deepspeed.recorded import Recorded
from unickpt.frameworks.megatron import preset as megatron
from unickpt.sharding.rules import Rules

_SHOWN_RULES = 6
BY_CONVENTION = "dim 0 for what the checkpoint's patterns leave out"


class Decision(NamedTuple):
    placement: Placement
    origin: str
    tiling: Tiling | None = None


class Placer:
    def __init__(self, rules: Rules, info: dict[str, Any], client_state: dict[Any, Any], path: str) -> None:
        self.rules = rules
        self.recorded = Recorded(info, path)
        self.megatron_args = megatron.saved_args(client_state)
        self._preset = megatron.preset(self.megatron_args, self.recorded.vocab_size) if self.megatron_args else Rules()

    def decide(self, name: str, shard_shapes: Sequence[Shape], is_parameter: bool = True) -> Decision | None:
        """Raises ValueError if what the checkpoint records does not fit the shards."""
        preset = self._preset.find(name)
        if preset and megatron.has_gate(name, sum(sum(shape[:1]) for shape in shard_shapes), self.megatron_args or {}):
            preset = replace(preset, blocks=(1, 1))
        if placement := self.rules.find(name):
            return Decision(self._with_vocabulary(name, placement, preset), self.rules.origin)
        if tiling := self.recorded.find_map(name):
            if list(tiling.shard_shapes) != list(shard_shapes):
                raise ValueError("its shards do not have the shapes that its affine map records")
            return Decision(affine.simplest_placement(tiling), "the checkpoint's affine maps", tiling)
        found = self.recorded.find(name, shard_shapes)
        if isinstance(found, Tiling):
            return Decision(affine.simplest_placement(found), "the checkpoint's patterns", found)
        if found and found != preset:
            return Decision(found, "the checkpoint's patterns")
        if preset:
            return Decision(preset, self._preset.origin)
        if self.recorded.vocabulary.find(name):
            return Decision(self._with_vocabulary(name, Placement("split"), None), "the checkpoint's patterns")
        if is_parameter and self.recorded.lists_exceptions and not self.megatron_args:
            return Decision(Placement("split"), BY_CONVENTION)
        return None

    def _with_vocabulary(self, name: str, placement: Placement, preset: Placement | None) -> Placement:
        """A plain split keeps the padding that the checkpoint is known to have."""
        if placement != Placement("split"):
            return placement
        if preset and preset.vocab_size:
            return preset
        return replace(placement, vocab_size=self.recorded.vocab_size if self.recorded.vocabulary.find(name) else None)


def rule_examples(problems: dict[str, str]) -> list[str]:
    """The first few of these problems, given by tensor name, that need different rules, each with its rule."""
    firsts: dict[str, str] = {}
    for name, problem in problems.items():
        firsts.setdefault(_rule_for(name), problem)
    return [f"{problem}. Say how in a file for --rules:\n{rule}" for rule, problem in firsts.items()][:_SHOWN_RULES]


def _rule_for(name: str) -> str:
    """A rule for the user to complete, which covers the tensor in every layer."""
    pattern = re.sub(r"(?<![^.])\d+(?=\\\.|$)", r"\\d+", re.escape(name))
    return (
        f"    [[rule]]\n    match = '{pattern}'\n"
        '    placement = "split"  # or "replicated", "average", "sum", "first"\n'
        "    dim = 0  # for a split: 0 if column-parallel, 1 if row-parallel"
    )
