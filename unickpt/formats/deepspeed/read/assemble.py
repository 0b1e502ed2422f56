"""Join the ranks' shards into whole tensors, by the user's rules, the checkpoint's own records or the preset."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from unickpt.core.builder import IndexBuilder
from unickpt.core.geometry import Shape
from unickpt.core.objects import StoredTensor
from unickpt.core.placement import MASTER, VALUE, Placement
from unickpt.core.tensor import Tensor
from unickpt.core.view import Shard, Tiling, View
from unickpt.errors import PlacementError, UnsupportedCheckpointError, listed
from unickpt.formats.deepspeed.read.stage_shards import StageShards
from unickpt.frameworks.deepspeed import recorded
from unickpt.frameworks.deepspeed.names import TIED
from unickpt.frameworks.deepspeed.recorded import Recorded
from unickpt.frameworks.megatron.args import parse_megatron
from unickpt.frameworks.megatron.layers import is_trained_on_first_stage_only
from unickpt.frameworks.neox.settings import parse_neox
from unickpt.models import neox
from unickpt.models.tp_rules import has_gate, make_preset_rules
from unickpt.sharding.rules import Rules, make_rule_examples
from unickpt.transfer import compare
from unickpt.transfer.compare import are_near
from unickpt.transfer.reader import ViewReader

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
        self.megatron = parse_megatron(client_state)
        self._preset = make_preset_rules(self.megatron, self.recorded.vocab_size) if self.megatron else Rules()
        if settings := parse_neox(client_state):
            self._preset = neox.make_preset_rules(settings)
        self._knows_nothing = not (rules.rules or info or self._preset.rules)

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
                return Decision(recorded.find_simplest_placement(tiling), _BY_MAPS, Tiling.replicated(tiling.shape))
            if list(tiling.shard_shapes) != list(shard_shapes):
                raise ValueError("its shards do not have the shapes that its affine map records")
            return Decision(recorded.find_simplest_placement(tiling), _BY_MAPS, tiling)
        found = self.recorded.find(name, shard_shapes)
        if isinstance(found, Tiling):
            return Decision(recorded.find_simplest_placement(found), "the checkpoint's patterns", found)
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


_UNKNOWN = Decision(Placement(), "")
_FIRST_STAGE = (0,)
_SAME, _DRIFTED = 1e-3, 0.2  # shares of a tensor's size; unrelated ones are 1.4 times that apart
_WORKING = "/working"  # joined like a state, under a name that none can have


class Assembler:
    """Adds whole tensors to an index. Without a `reader`, no tensor data is looked at."""

    def __init__(self, index: IndexBuilder, placer: Placer, reader: ViewReader | None) -> None:
        self._index = index
        self._placer = placer
        self._reader = reader
        self._unplaced: dict[str, str] = {}

    def add(self, name: str, copies: list[StageShards], dtype: str, values: dict[int, Any] | None = None) -> None:
        """Adds one tensor.

        `copies` has the tensor as each stage holds it, and `values` the model's own weight on each TP rank.
        """
        held = self._choose_copy(name, copies)
        by_rank = _with_working_weights(held, values or {})
        try:
            placement, states = self._join(name, held, by_rank)
        except ValueError as error:
            self._unplaced[name] = str(error)
            placement, states = Placement(), {state: View.of(name, shard) for state, shard in by_rank[0].items()}
        stages = _FIRST_STAGE if held.stage == 0 and len(copies) == 1 else tuple(copy.stage for copy in copies)
        working = states.pop(_WORKING, None)
        working = None if working is None or working.is_computed else working  # it would be rounded twice
        self._index.tensors[name] = Tensor(
            name=name,
            role=held.role,
            states=states,
            placement=placement,
            dtype=dtype,
            scalars=held.scalars,
            stages=stages,
            working=working,
        )

    def finish(self) -> None:
        index = self._index
        unmatched = self._placer.rules.unmatched(index.tensors, index.aliases)
        if not self._unplaced:
            index.errors += [PlacementError(*unmatched)] if unmatched else []
            return
        cut = f"is sharded over TP{index.layout.tp}, but"
        problems = make_rule_examples(
            {name: f"{index.path}: {name} {cut} {cause}" for name, cause in self._unplaced.items()}
        )
        if len(self._unplaced) > len(problems):
            problems.append(f"In all, {len(self._unplaced)} tensors lack a placement: {listed([*self._unplaced], 30)}.")
        # A warning may be the cause, as when the settings that would have placed them could not be read.
        index.errors.append(PlacementError(*index.warnings, *problems, *unmatched))

    def _join(self, name: str, held: StageShards, by_rank: list[dict[str, Shard]]) -> tuple[Placement, dict[str, View]]:
        weights = [_weight(states) for states in by_rank]
        if held.expert_tiling:
            decision = Decision(Placement("experts"), "AutoEP's expert placement", held.expert_tiling)
        else:
            decision = self._decide(name, held, weights)
        placement, origin, tiling = decision
        if any(states.keys() != by_rank[0].keys() for states in by_rank):
            raise ValueError("its ranks have different optimizer states")
        tiling = tiling or (None if placement.kind == "first" else placement.tiling([each.shape for each in weights]))
        states = {
            state: placement.join(name, state, [states[state] for states in by_rank], tiling) for state in by_rank[0]
        }
        weight = next(iter(states.values()))
        if not weight.is_complete:
            raise ValueError("its shards do not cover it")
        if placement.vocab_size and placement.vocab_size > weight.shape[0]:
            if origin == self._placer.rules.origin:
                raise ValueError(f"it has {weight.shape[0]} rows, fewer than the rule's vocab_size")
            placement = replace(placement, vocab_size=None, vocab_multiple=None)
        if origin and origin not in self._index.rules_used:
            self._index.rules_used.append(origin)
        return placement, states

    def _decide(self, name: str, held: StageShards, weights: list[Shard]) -> Decision:
        if not held.is_whole and len(weights) != self._index.layout.tp:
            raise ValueError(f"only {len(weights)} of the ranks have it")
        decision = self._placer.decide(name, [shard.shape for shard in weights], held.role != "buffer")
        if decision is None:
            if len(weights) == 1:
                return _UNKNOWN
            if held.role == "buffer":  # the copies are compared when they are read
                return Decision(Placement("replicated"), "")
            raise ValueError("nothing says how")
        if decision.origin == BY_AUTOTP and len(weights) > 1 and self._reader:
            if compare.are_identical_and_varied(self._reader, weights):
                raise ValueError("the checkpoint's patterns omit it, and its shards are identical, unlike a split's")
        try:
            decision.tiling or decision.placement.tiling([shard.shape for shard in weights])
        except ValueError as error:
            if decision.placement.kind != "first":
                raise ValueError(f"{decision.origin} makes it '{decision.placement}', and {error}") from None
        return decision

    def _choose_copy(self, name: str, copies: list[StageShards]) -> StageShards:
        """A tied module is saved by every stage that uses it, but only its tied weights are kept the same."""
        first, index = copies[0], self._index
        if len(copies) == 1:
            return first
        if not name.startswith(TIED) and not self._placer.recorded.tied.find(name):
            index.errors.append(
                UnsupportedCheckpointError(
                    f"{index.path}: stages {listed([copy.stage for copy in copies])} each have a parameter {name}, "
                    "and it is not tied. Give the layers names that are unique in the whole model, and save again."
                )
            )
            return first
        reader = self._reader
        if not reader or (self._placer.megatron and is_trained_on_first_stage_only(name)):
            return first
        if _are_near(reader, copies, [MASTER], _SAME):
            return first
        states = [state for state in first.shards[0] if state != MASTER]
        moved = [copy for copy in copies if compare.any_nonzero(reader, _shards_of(copy, states))]
        if len(moved) == 1:  # the other stages never use it
            return moved[0]
        chosen, stages = (moved or copies)[0], listed([copy.stage for copy in copies])
        # Tied copies get the same gradients. Only the order of the sums differs, by which they can drift.
        if _are_near(reader, moved or copies, states or [MASTER], _DRIFTED):
            index.warnings.append(
                f"The copies of {name} on stages {stages} have drifted apart. Stage {chosen.stage}'s is taken for all."
            )
        else:
            index.suspects.append(
                f"{index.path}: the copies of {name} on stages {stages} differ, so the job did not keep them tied: "
                f"it is not in the layers' tied_weight_attr. Continuing would give stage {chosen.stage}'s to all."
            )
        return chosen


def _shards_of(copy: StageShards, states: list[str]) -> list[Shard]:
    return [by_state[state] for by_state in copy.shards.values() for state in states if state in by_state]


def _are_near(reader: ViewReader, copies: list[StageShards], states: list[str], share: float) -> bool:
    first, *others = (_shards_of(copy, states) for copy in copies)
    return all(are_near(reader, *pair, share) for other in others for pair in zip(first, other, strict=False))


def _with_working_weights(held: StageShards, values: dict[int, Any]) -> list[dict[str, Shard]]:
    if (
        held.role != "trained"
        or held.expert_tiling
        or not all(
            isinstance(values.get(rank), StoredTensor) and values[rank].shape == states[MASTER].shape
            for rank, states in held.shards.items()
        )
    ):
        return list(held.shards.values())
    return [states | {_WORKING: values[rank].shard} for rank, states in held.shards.items()]


def _weight(states: dict[str, Shard]) -> Shard:
    return states[MASTER if MASTER in states else VALUE]
