"""Give each of the model's tensors its optimizer state, once its masters round to the saved weights."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from unickpt.core.dtypes import FLOATS, to_numeric
from unickpt.core.geometry import Box, split_flat_range
from unickpt.core.placement import MASTER
from unickpt.core.report import Issue
from unickpt.core.view import Piece, View
from unickpt.errors import (
    RESTORE,
    SALVAGE,
    DamagedCheckpointError,
    Malformed,
    Problem,
    UnsupportedCheckpointError,
    listed,
)
from unickpt.formats.megatron_core.read.buckets import BucketEntry, Buckets, Degrees, Unplaced
from unickpt.formats.megatron_core.read.saved_optimizer import DistributedOptimizerState
from unickpt.formats.megatron_core.read.unflattening import States, unflatten_buckets, unflatten_grid
from unickpt.frameworks.megatron.dist_checkpoint import FULLY_RESHARDABLE, MASTERS
from unickpt.models.module_order import is_linear_weight, list_likely_specs
from unickpt.storage.ahead import map_ahead
from unickpt.transfer.reader import ViewReader

_SAMPLE = 256
_WEIGHTS_ONLY = f"{SALVAGE} takes the weights, and the job resets its optimizer."
_INTERLEAVED = ("moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size")


class Mismatch(NamedTuple):
    """A piece that is not what it should be."""

    key: str
    path: str


def find_mismatches(masters: Mapping[str, View], weights: Mapping[str, View]) -> Iterator[Mismatch]:
    """At most one for each tensor."""

    def differing(key: str) -> str | None:
        with ViewReader(checksums=False) as reader:  # the copy that follows checks them
            return _first_that_differs(masters[key], weights[key], reader)

    return (Mismatch(key, path) for key, path in zip(masters, map_ahead(differing, masters), strict=True) if path)


def _first_that_differs(master: View, weight: View, reader: ViewReader) -> str | None:
    # There can be thousands of pieces, but few for one layer and expert.
    thick = (dim for box, _ in weight.pieces for dim, size in enumerate(box.shape) if size > 1)
    depth, near = min(thick, default=0), defaultdict[tuple[int, ...], list[Piece]](list)
    for piece in weight.pieces:
        near[piece.box.origin[:depth]].append(piece)
    for box, (copy, *_) in master.pieces:
        sample = _sample_of(box, depth)
        found = reader.read_shard(copy.narrow(sample.moved(box.origin)), weight.dtype)
        expected = reader.read(replace(weight, pieces=tuple(near[sample.origin[:depth]])).crop(sample))
        if not np.array_equal(to_numeric(found), to_numeric(expected), equal_nan=True):
            return next(copy.runs()).record.path
    return None


def _sample_of(box: Box, depth: int) -> Box:
    """From the middle, in one layer."""
    shape = (1,) * depth + box.shape[depth:]
    numel = Box.whole(shape).numel
    start = max(numel - _SAMPLE, 0) // 2
    parts = split_flat_range(shape, start, min(start + _SAMPLE, numel), _SAMPLE)
    return max(parts, key=lambda part: part.numel).moved((0,) * len(shape), box.origin)


@dataclass
class Matcher:
    """`states` raises if it cannot vouch for them."""

    path: str
    weights: Mapping[str, View]
    saved: DistributedOptimizerState
    args: Mapping[str, Any]
    may_peek: bool
    issues: list[Issue] = field(default_factory=list)
    degrees: Degrees | None = None  # as the buckets show them

    def states(self) -> States:
        if cause := next((f"--{key.replace('_', '-')}" for key in _INTERLEAVED if self.args.get(key)), None):
            raise self._unsupported(f"with {cause}, its masters have their rows in another order than its weights")
        if self.saved.chain:
            return self._from_buckets()
        if not self.saved.states:
            raise self._unsupported("it is not Megatron's distributed one, and is saved by position")
        return self._from_tensors()

    def _unsupported(self, cause: str) -> UnsupportedCheckpointError:
        return UnsupportedCheckpointError(
            Problem(f"{self.path}: its optimizer cannot be read: {cause}.", _WEIGHTS_ONLY)
        )

    def _from_tensors(self) -> States:
        states: States = {}
        for key, own in self.saved.states.items():
            if weight := self.weights.get(key):
                is_grid = {name: len(view.shape) == len(weight.shape) + 1 for name, view in own.items()}
                states[key] = {
                    name: unflatten_grid(view, weight) if is_grid[name] else view for name, view in own.items()
                }
                if odd := [name for name, view in states[key].items() if view.shape != weight.shape]:
                    raise self._unsupported(f"{listed(odd)} of {key} does not have the shape of its weight")
        states = self._with_masters(states)
        if not (wrong := self._mismatches(states)):
            return states
        if self.saved.sharding == FULLY_RESHARDABLE:
            raise DamagedCheckpointError(
                Problem(
                    f"{self._facts(wrong)} The optimizer's state is corrupt. Megatron-Core 0.16.1 writes it so as "
                    f"{FULLY_RESHARDABLE} when it has several buckets, since it cuts unpadded data at padded "
                    "offsets; and it loads that without a word. The weights are right.",
                    _WEIGHTS_ONLY,
                )
            )
        self.issues += Issue.each("suspect", [f"{self._facts(wrong)} They are from different saves. {RESTORE}"])
        return states

    def _from_buckets(self) -> States:
        ranks = [buffers for member in self.saved.chain.values() for buffers in member.ranks.values()]
        if any("uint8" in buffer.dtype for buffers in ranks for buffer in buffers.values()):
            raise self._unsupported(
                "with FP8 or FP4 parameters (--fp8-param-gather) the saved weights are not the masters' roundings, so "
                "nothing can prove the order of the buckets"
            )
        failures: list[list[Mismatch]] = []
        for slots in self._predictions():
            main: dict[tuple[str, Box], BucketEntry] = {}
            spare = [slot for slot in slots if main.setdefault((slot.key, slot.box), slot) is not slot]
            states = self._with_masters(unflatten_buckets(main.values(), self.weights))
            if not (wrong := self._mismatches(states)):
                self._compare_replicas(spare, states)
                return states
            failures.append(wrong)
        raise DamagedCheckpointError(
            Problem(
                f"{self._facts(min(failures, key=len))} So the order of the parameters in the buckets cannot be "
                "proved. Either the file is corrupt or from another save, or the model lists its parameters in another "
                "order than Megatron-Core's GPT.",
                _WEIGHTS_ONLY,
            )
        )

    def _predictions(self) -> list[list[BucketEntry]]:
        """One for each kind of layers that the buckets' sizes allow."""
        found: dict[tuple[Any, ...], list[BucketEntry]] = {}
        causes = []
        for spec in list_likely_specs(self.args):
            try:
                buckets = Buckets(self.weights, self.saved.chain, self.args)
                self.degrees, slots = buckets.degrees, buckets.slots(spec)
                found.setdefault(tuple((slot.key, slot.box, slot.start) for slot in slots), slots)
            except Unplaced as error:
                causes.append(str(error))
        if not found:
            raise self._unsupported(f"its buckets do not name their parameters, and {causes[0]}")
        return list(found.values())

    def _with_masters(self, states: States) -> States:
        named: States = {}
        for key, own in states.items():
            named[key] = {MASTER: self.weights[key]}
            named[key] |= {MASTER if name in MASTERS else name: view for name, view in own.items()}
            if any(view.dtype not in FLOATS for view in own.values()):
                raise self._remainders()
            if not all(view.is_complete for view in own.values()):
                raise Malformed(f"the optimizer has only a part of {key}")
        return named

    def _remainders(self) -> UnsupportedCheckpointError:
        return self._unsupported(
            "the precision-aware optimizer (--use-precision-aware-optimizer) keeps 16-bit remainders or scaled values "
            "in place of fp32 masters"
        )

    def _mismatches(self, states: States) -> list[Mismatch]:
        masters = {key: own[MASTER] for key, own in states.items() if own[MASTER] is not self.weights[key]}
        if self.args.get("fp8_param_gather") or self.args.get("fp4_param_gather"):
            masters = {key: view for key, view in masters.items() if not is_linear_weight(key)}
        wrong = list(find_mismatches(masters, self.weights)) if self.may_peek else []
        if wrong and self.args.get("use_precision_aware_optimizer"):
            raise self._remainders()
        return wrong

    def _facts(self, wrong: list[Mismatch]) -> str:
        keys = listed([each.key for each in wrong], 3)
        return f"{wrong[0].path}: the fp32 masters of {keys} do not round to the saved weights."

    def _compare_replicas(self, spare: list[BucketEntry], states: States) -> None:
        """The ranks' copies can drift apart. Megatron keeps the first one too, in the formats that have only one."""
        masters = [slot._replace(bucket={MASTER: slot.bucket["param"]}) for slot in spare if self.may_peek]
        copies = {key: own[MASTER] for key, own in unflatten_buckets(masters, self.weights).items()}
        if drifted := [each.key for each in find_mismatches(copies, {key: states[key][MASTER] for key in copies})]:
            message = f"{self.path}: the ranks' copies of {listed(drifted, 3)} differ. The first rank's is taken."
            self.issues += Issue.each("warning", [message])
