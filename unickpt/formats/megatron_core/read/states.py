"""Give each of the model's tensors its optimizer state, once its masters round to the saved weights."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from unickpt.core.dtypes import FLOATS
from unickpt.core.geometry import Box
from unickpt.core.placement import MASTER
from unickpt.core.report import Issue
from unickpt.core.view import View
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
from unickpt.formats.megatron_core.read.proof import Mismatch, find_mismatches, is_anywhere, read_sample
from unickpt.formats.megatron_core.read.saved_optimizer import DistributedOptimizerState
from unickpt.formats.megatron_core.read.unflattening import States, unflatten_buckets, unflatten_grid
from unickpt.frameworks.megatron.dist_checkpoint import FULLY_RESHARDABLE, MASTERS
from unickpt.frameworks.transformer_engine.remainders import join_master
from unickpt.models.catalog import Catalog
from unickpt.models.core_keys import is_linear_weight
from unickpt.models.module_order import list_likely_specs

_WEIGHTS_ONLY = f"{SALVAGE} takes the weights, and the job resets its optimizer."
_INTERLEAVED = ("moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size")


def _only_masters(slot: BucketEntry) -> BucketEntry:
    return slot._replace(bucket={name: view for name, view in slot.bucket.items() if name in MASTERS})


@dataclass
class Matcher:
    """`states` raises if it cannot vouch for them."""

    path: str
    weights: Mapping[str, View]
    saved: DistributedOptimizerState
    args: Mapping[str, Any]
    may_peek: bool
    catalog: Catalog
    has_shards: bool = True
    masters_only: bool = False
    issues: list[Issue] = field(default_factory=list)
    degrees: Degrees | None = None  # as the buckets show them
    slots: list[BucketEntry] = field(default_factory=list)  # of every rank, in the order that holds
    _has_remainders: bool = False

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
        failures: list[tuple[list[Mismatch], list[BucketEntry]]] = []
        predictions = self._predict()
        for slots in predictions:
            main: dict[tuple[str, Box], BucketEntry] = {}
            spare = [slot for slot in slots if main.setdefault((slot.key, slot.box), slot) is not slot]
            wanted = map(_only_masters, main.values()) if self.masters_only else main.values()
            states = self._with_masters(unflatten_buckets(wanted, self.weights))
            if wrong := self._mismatches(states):
                failures.append((wrong, slots))
                continue
            if self._has_remainders:
                self._require_told_order(predictions)
            else:
                self._compare_replicas(spare, states)
            self.slots = slots
            return states
        wrong, slots = min(failures, key=lambda failure: len(failure[0]))
        if self._is_in_another_order(wrong, slots):
            raise self._unsupported(
                f"its buckets have {listed([each.key for each in wrong], 3)} in another order than any layers of "
                "Megatron-Core's that unickpt knows"
            )
        raise DamagedCheckpointError(
            Problem(
                f"{self._facts(wrong)} Nor are these anywhere else in the buckets, so the file is corrupt or from "
                "another save.",
                _WEIGHTS_ONLY,
            )
        )

    def _predict(self) -> Iterator[list[BucketEntry]]:
        """One order for each kind of layers that the buckets' sizes allow, the likeliest first."""
        seen, causes = set[int](), []
        try:
            buckets = Buckets(self.weights, self.saved.chain, self.args, self.catalog, self.has_shards)
        except Unplaced as error:
            raise self._unsupported(f"its buckets do not name their parameters, and {error}") from None
        self.degrees = buckets.degrees
        for spec in list_likely_specs(self.args):
            try:
                slots = buckets.slots(spec)
            except Unplaced as error:
                causes.append(str(error))
                continue
            if (order := hash(tuple((slot.key, slot.box, slot.start) for slot in slots))) not in seen:
                seen.add(order)
                yield slots
        if not seen:
            raise self._unsupported(f"its buckets do not name their parameters, and {causes[0]}")

    def _require_told_order(self, others: Iterator[list[BucketEntry]]) -> None:
        """Any remainder fits any weight, so only the sizes and the run's own settings can tell the order."""
        is_told = {"transformer_impl", "moe_grouped_gemm"} <= self.args.keys() and not self.args.get("spec")
        if not is_told and next(others, None):
            raise self._unsupported(
                "it keeps remainders (--use-precision-aware-optimizer), which cannot prove the order of the buckets, "
                "and its settings do not say which layers it was built of"
            )

    def _is_in_another_order(self, wrong: list[Mismatch], slots: list[BucketEntry]) -> bool:
        """Whether the weights that tell the most are elsewhere in their rank's buckets."""
        ranks = [buffers for member in self.saved.chain.values() for buffers in member.ranks.values()]
        held = [[bucket for buffer in buffers.values() for bucket in buffer.buckets.values()] for buffers in ranks]
        for key, _, box, expected in sorted(wrong, key=lambda each: -np.unique(each.expected).size)[:3]:
            slot = next(slot for slot in slots if slot.key == key and slot.box.overlap(box))
            own = next(buckets for buckets in held if any(bucket is slot.bucket for bucket in buckets))
            if not is_anywhere(expected, self.weights[key].dtype, (bucket["param"] for bucket in own)):
                return False
        return True

    def _with_masters(self, states: States) -> States:
        named: States = {}
        for key, own in states.items():
            if not all(view.is_complete for view in own.values()):
                raise Malformed(f"the optimizer has only a part of {key}")
            named[key] = {MASTER: self.weights[key]}
            named[key] |= {MASTER if name in MASTERS else name: view for name, view in own.items()}
        are_floats = self._has_remainders_as_floats(named)
        for key, own in named.items():
            weight = self.weights[key]
            if (
                weight.dtype == "bfloat16"
                and own[MASTER] is not weight
                and (are_floats or own[MASTER].dtype == "int16")
            ):
                own[MASTER], self._has_remainders = join_master(weight, own[MASTER]), True
            if any(view.dtype not in FLOATS for view in own.values()):
                raise self._scaled_values()
        return named

    def _has_remainders_as_floats(self, states: States) -> bool:
        """The formats that gather the ranks' states put them in fp32 tensors. Real masters are no whole numbers."""
        masters = [own[MASTER] for key, own in states.items() if self.weights[key].dtype == "bfloat16"]
        if not (self.args.get("use_precision_aware_optimizer") and masters and self.may_peek):
            return False
        largest = max(masters, key=lambda view: view.numel)
        values = read_sample(largest) if largest.dtype == "float32" else None
        return values is not None and bool((values == np.round(values.clip(-(2**15), 2**15 - 1))).all())

    def _scaled_values(self) -> UnsupportedCheckpointError:
        return self._unsupported(
            "the precision-aware optimizer (--use-precision-aware-optimizer) keeps scaled 16-bit or 8-bit values in "
            "place of fp32 masters"
        )

    def _mismatches(self, states: States) -> list[Mismatch]:
        masters = {key: own[MASTER] for key, own in states.items() if own[MASTER] is not self.weights[key]}
        masters = {key: view for key, view in masters.items() if not view.is_computed}
        if self.args.get("fp8_param_gather") or self.args.get("fp4_param_gather"):
            masters = {key: view for key, view in masters.items() if not is_linear_weight(key)}
        wrong = list(find_mismatches(masters, self.weights)) if self.may_peek else []
        if wrong and self.args.get("use_precision_aware_optimizer") and "16" in str(self.args.get("main_params_dtype")):
            raise self._scaled_values()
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
