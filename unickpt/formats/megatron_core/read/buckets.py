"""Predicts where each parameter is in the distributed optimizer's flat buckets, which name none."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from unickpt.core.geometry import Box, round_up
from unickpt.core.view import View
from unickpt.errors import listed
from unickpt.formats.megatron_core.read.saved_optimizer import Buffer, Chained
from unickpt.models.catalog import Catalog
from unickpt.models.core_keys import count_stacked_dims, find_sharding, is_expert
from unickpt.models.module_order import Parameter, Spec, list_modules, list_unknown_keys
from unickpt.models.schemes import EMBEDDING, HEAD

_ALIGNMENT = 64  # of a parameter's start
_LEAST_DEFAULT_BUCKET, _DEFAULT_BUCKET_BY_RANK = 40_000_000, 1_000_000
_Ranks = list[list[Buffer]]  # each model-parallel rank's buffers


class Unplaced(Exception):
    """The buckets are not those of this model. The text says why."""


class BucketEntry(NamedTuple):
    """A box of a saved tensor, and where its elements start in a bucket."""

    key: str
    box: Box
    bucket: dict[str, View]
    start: int


class Degrees(NamedTuple):
    """The layout, as the files show it. Saves without `args` exist."""

    tp: int
    pp: int
    virtual_stages: int
    expert_tp: int
    ep: int


class Buckets:
    """A model's weights, and its optimizer's buffers. It raises `Unplaced` if they do not go together."""

    def __init__(
        self,
        weights: Mapping[str, View],
        chain: Mapping[str, Chained],
        args: Mapping[str, Any],
        catalog: Catalog,
        has_shards: bool,
    ) -> None:
        if unknown := list_unknown_keys(weights, catalog):
            raise Unplaced(f"unickpt does not know where Megatron-Core's GPT lists {listed(unknown, 3)}")
        if EMBEDDING not in weights:
            raise Unplaced(f"it has no {EMBEDDING}, so it is not a GPT")
        self._weights, self._args, self._catalog = weights, args, catalog
        self._cuts = {
            key: _cuts_of(view, count_stacked_dims(key)) if has_shards else _predict_cuts(key, view, args, catalog)
            for key, view in weights.items()
        }
        members = [chain[prefix] for prefix in sorted(chain)]
        self._dense = _by_rank([member for member in members if not member.is_for_experts])
        self._experts = _by_rank([member for member in members if member.is_for_experts])
        self._has_predictions = any(key.startswith("mtp.") for key in weights)
        self.degrees = self._degrees()

    def _degrees(self) -> Degrees:
        tp = len(self._cuts[EMBEDDING])
        expert_tp = next((len(cuts) for key, cuts in self._cuts.items() if is_expert(key) and "fc2.w" in key), tp)
        pp, rest = divmod(len(self._dense), tp)
        if rest or not pp or not self._dense[0]:
            raise Unplaced(f"its weights are sharded for TP{tp}, but it has the buckets of {len(self._dense)} ranks")
        # A stage that has no layer with experts saves nothing for them.
        ep = self._args.get("expert_model_parallel_size") or len(self._experts) // (pp * expert_tp)
        stages = sum(buffer.dtype == self._dense[0][0].dtype for buffer in self._dense[0])
        return Degrees(tp, pp, stages, expert_tp, max(ep, 1) if self._experts else 1)

    def slots(self, spec: Spec) -> list[BucketEntry]:
        """The first one for a box is the copy that Megatron itself takes for the main one."""
        shapes = {key: view.shape for key, view in self._weights.items()}
        first, layers, norm, predictions, last = list_modules(shapes, spec, self._catalog)
        tp, pp, virtual_stages, expert_tp, ep = self.degrees
        if predictions:  # they may have a stage of their own, so the norm goes with the last layer
            layers = [*layers[:-1], layers[-1] + norm, *predictions]
        else:
            last = norm + last
        is_tied = pp > 1 and HEAD not in self._weights
        dense, experts = ([list(buffers) for buffers in ranks] for ranks in (self._dense, self._experts))
        experts += [[] for _ in range(pp * ep * expert_tp - len(experts))]
        slots, chunks = list[BucketEntry](), pp * virtual_stages
        for chunk in range(chunks):
            stage, is_last = chunk % pp, chunk == chunks - 1
            # Their number follows from the buckets' sizes, whichever of its many flags has spread the layers.
            others = () if is_last else (*range(len(layers) + 1), 0)
            for count in (len(layers) // (chunks - chunk), *others):
                predicts = count > 0 and len(layers) - count < len(predictions)  # then it has the embedding too
                held = [*(first if chunk == 0 or predicts else ()), *(each for own in layers[:count] for each in own)]
                held += [*last, *([Parameter((EMBEDDING,))] if is_tied and not predicts else ())] if is_last else []
                own = [parameter for parameter in held if parameter.expert is None or not self._experts]
                if own and self._in_buffers(own, list(dense[stage * tp]), 0) is not None:  # else it ends as empty
                    break
            layers = layers[count:]
            for rank in range(tp):
                slots += self._required(own, dense[stage * tp + rank], rank, stage)
            by_rank: dict[int | None, list[Parameter]] = defaultdict(list)
            for parameter in held:
                by_rank[self._expert_rank(parameter)].append(parameter)
            for rank in range(ep * expert_tp if self._experts else 0):
                slots += self._required(by_rank[rank // expert_tp], experts[stage * ep * expert_tp + rank], rank, stage)
        if any(dense) or any(experts):
            raise Unplaced("it has more buckets than its parameters fill")
        return slots

    def _expert_rank(self, parameter: Parameter) -> int | None:
        if parameter.expert is None:
            return None
        return parameter.expert * self.degrees.ep // self._weights[parameter.key].shape[len(parameter.at) - 1]

    def _required(self, parameters: list[Parameter], buffers: list[Buffer], rank: int, stage: int) -> list[BucketEntry]:
        if (slots := self._in_buffers(parameters, buffers, rank)) is None:
            raise Unplaced(
                f"the sizes of the buckets of pipeline stage {stage} are not those of its parameters, as when some are "
                "frozen or have an optimizer of their own"
            )
        return slots

    def _in_buffers(self, parameters: list[Parameter], buffers: list[Buffer], rank: int) -> list[BucketEntry] | None:
        """Takes a buffer for each type from the front of the list."""
        by_dtype: dict[str, list[Parameter]] = defaultdict(list)
        for parameter in parameters:
            by_dtype[self._weights[parameter.key].dtype].append(parameter)
        slots = []
        for alike in by_dtype.values():
            if not buffers or (found := self._in_buffer(alike[::-1], buffers.pop(0), rank)) is None:
                return None
            slots += found
        return slots

    def _in_buffer(self, parameters: list[Parameter], buffer: Buffer, rank: int) -> list[BucketEntry] | None:
        boxes = [self._boxes(parameter, rank) for parameter in parameters]
        numels = [sum(box.numel for _, box in own) for own in boxes]
        buckets = [buffer.buckets[number] for number in sorted(buffer.buckets)]
        if any(len({view.shape for view in bucket.values()}) != 1 for bucket in buckets):
            return None
        lengths = [next(iter(bucket.values())).numel for bucket in buckets]
        if buffer.is_joined:
            is_shared = self.degrees.pp > 1 and (HEAD not in self._weights or self._has_predictions)
            alone = [is_shared and parameter.key == EMBEDDING for parameter in parameters]
            choices = (_closed_at(size, numels, alone) for size in (*self._bucket_sizes(sum(numels)), None))
            lengths = next((choice for choice in choices if sum(choice) == lengths[0]), [])
        if (places := _places(numels, lengths)) is None:
            return None
        slots = []
        for own, (number, start) in zip(boxes, places, strict=True):
            number, start = (0, start + sum(lengths[:number])) if buffer.is_joined else (number, start)
            for key, box in own:
                slots.append(BucketEntry(key, box, buckets[number], start))
                start += box.numel
        return slots

    def _boxes(self, parameter: Parameter, rank: int) -> list[tuple[str, Box]]:
        """What a rank holds: all of a replica, or its part of each block, such as the gate's and the up's."""
        boxes, at = [], parameter.at
        ranks = self.degrees.tp if parameter.expert is None else self.degrees.expert_tp
        for key in parameter.keys:
            cuts = self._cuts[key]
            own = cuts if len(cuts) % ranks else cuts[rank % ranks :: ranks]
            boxes += [(key, Box((*at, *box.origin[len(at) :]), box.shape)) for box in own]
        return boxes

    def _bucket_sizes(self, numel: int) -> Iterator[int]:
        args = self._args
        if args.get("ddp_num_buckets"):
            yield numel // args["ddp_num_buckets"]
        if args.get("overlap_grad_reduce"):
            ranks = (args.get("data_parallel_size") or 1) * (args.get("context_parallel_size") or 1)
            yield args.get("ddp_bucket_size") or max(_LEAST_DEFAULT_BUCKET, _DEFAULT_BUCKET_BY_RANK * ranks)


def _cuts_of(view: View, stacked: int) -> list[Box]:
    """The boxes in which the ranks saved its first layer's first expert."""
    return sorted(box for box, _ in view.pieces if not any(box.origin[:stacked]))


def _predict_cuts(key: str, view: View, args: Mapping[str, Any], catalog: Catalog) -> list[Box]:
    """`_cuts_of` for a tensor that was saved whole. The masters then prove them."""
    stacked, sharding, ranks = (
        count_stacked_dims(key),
        find_sharding(key, catalog),
        args.get("tensor_model_parallel_size"),
    )
    ranks = (args.get("expert_tensor_parallel_size") if is_expert(key) else None) or ranks or 1
    whole = Box.whole((1,) * stacked + view.shape[stacked:])
    if sharding in (None, "replicated"):
        return [whole]
    dim, count = stacked + (sharding == "columns"), ranks * (2 if sharding == "gated" else 1)
    size = whole.shape[dim] // count
    return [whole.along(dim, at * size, size) for at in range(count)]


def _by_rank(members: Sequence[Chained]) -> _Ranks:
    """A job that overlaps its gathers with the step has a second optimizer for all its chunks but the first."""
    count = max((rank + 1 for member in members for rank in member.ranks), default=0)
    held = ([member.ranks.get(rank, {}) for member in members] for rank in range(count))
    return [[buffers[number] for buffers in each for number in sorted(buffers)] for each in held]


def _closed_at(size: int | None, numels: Sequence[int], alone: Sequence[bool]) -> list[int]:
    """The buckets' lengths, if each closes once it has `size` elements."""
    lengths, end = [], 0
    for numel, is_alone in zip(numels, alone, strict=True):
        if is_alone and end:
            lengths.append(round_up(end, _ALIGNMENT))
        end = numel if is_alone else round_up(end, _ALIGNMENT) + numel
        if is_alone or (size and end >= size):
            lengths.append(end)
            end = 0
    return [*lengths, end] if end else lengths


def _places(numels: Sequence[int], lengths: Sequence[int]) -> list[tuple[int, int]] | None:
    """Each parameter's bucket and start; None unless they fill the buckets exactly."""
    places, bucket, end = [], 0, 0
    for numel in numels:
        if bucket == len(lengths) or (end := round_up(end, _ALIGNMENT) + numel) > lengths[bucket]:
            return None
        places.append((bucket, end - numel))
        if lengths[bucket] in (end, round_up(end, _ALIGNMENT)):
            bucket, end = bucket + 1, 0
    return places if bucket == len(lengths) else None
