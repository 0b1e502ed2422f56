"""Write into the buckets of a job, as one of its saves shows them.

A precision-aware optimizer with remainders loads no other format, since Megatron passes those through fp32 tensors.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from unickpt.core.edits import rename_tensors
from unickpt.core.geometry import Box, Shape
from unickpt.core.index import Index
from unickpt.core.objects import Inert
from unickpt.core.optimizer_state import STEP
from unickpt.core.payload import Fragment, Payload
from unickpt.core.view import View
from unickpt.errors import ModelMismatchError, listed
from unickpt.frameworks.megatron import dist_checkpoint as core
from unickpt.frameworks.megatron.args import get_megatron, parse_megatron
from unickpt.frameworks.megatron.run_config import SETTINGS_FILES
from unickpt.frameworks.transformer_engine.remainders import to_remainder, to_weight
from unickpt.models.catalog import get_built_in
from unickpt.models.core_keys import list_spellings
from unickpt.models.schemes import CORE, Naming
from unickpt.models.settings import compare_settings, derive_settings

_CHUNK_ELEMENTS = 1 << 24
_OF_ITS_RANKS = ("rng_state", "rerun_state_machine")
Chunks = list[tuple[Box, Payload]]


class Weight(NamedTuple):
    """One of the job's."""

    shape: Shape
    dtype: str
    boxes: list[Box]  # as its ranks save it


class Bucket(NamedTuple):
    """One state of one bucket."""

    state: str
    dtype: str
    numel: int
    entries: list[tuple[int, str, Box]]  # where each box of a tensor starts


@dataclass(frozen=True)
class Template:
    """A detail: all of a save but its values."""

    path: str
    common: dict[Any, Any]
    objects: dict[str, Any]  # the optimizer's, and the keys of the modules' extra state
    weights: dict[str, Weight]
    buckets: dict[str, Bucket]

    def adopt(self, index: Index) -> Index:
        """The index under the job's keys and with its arguments. Raises unless it is of the same model."""
        catalog, saved, job = get_built_in(), get_megatron(index), parse_megatron(self.common)
        keys = {list_spellings(key, catalog)[0]: key for key in self.weights}
        index = rename_tensors(
            index.with_model(aliases={}), lambda name: keys.get(list_spellings(name, catalog)[0], name)
        )
        shapes = {name: tensor.weight.shape for name, tensor in index.tensors.items()}
        problems = [
            key
            for key in {**shapes, **self.weights}
            if key not in self.weights or shapes.get(key) != self.weights[key].shape
        ]
        trained = {key for bucket in self.buckets.values() for _, key, _ in bucket.entries}
        problems += [key for key in shapes if (key in trained) != (len(index.tensors[key].states) > 1)]
        if saved and job:
            theirs, ours = (derive_settings(each, Naming(CORE), catalog) for each in (saved, job))
            problems += list(compare_settings(theirs, ours))
        if problems:
            raise ModelMismatchError(
                f"{self.path}: is not a save of the model and the optimizer in {index.path}, which differ in "
                f"{listed(list(dict.fromkeys(problems)), 3)}. Give --like a save of a job that trains the same."
            )
        rank, counters = (
            index.training.rank(),
            {key: saved.args[key] for key in core.COUNTERS if saved and key in saved.args},
        )
        client = {key: value for key, value in rank.client.items() if not is_of_the_old_job(key)}
        client |= {name: self.common[name] for name in SETTINGS_FILES if name in self.common}
        if isinstance(args := self.common.get("args"), Inert):
            client["args"] = replace(args, state=args.attributes | dict.fromkeys(core.COUNTERS, 0) | counters)
        return index.with_training(ranks=[replace(rank, client=client)])

    def list_tensors(self, index: Index) -> Iterator[tuple[str, Shape, Chunks]]:
        halved = {key for each in self.buckets.values() if each.dtype == "int16" for _, key, _ in each.entries}
        for key, (shape, dtype, boxes) in self.weights.items():
            view = to_weight(index.tensors[key].weight) if key in halved else index.tensors[key].weight
            yield key, shape, [(box, Payload.of(view.crop(box), dtype)) for box in boxes]
        for name, (state, dtype, numel, entries) in self.buckets.items():
            views = [(start, index.tensors[key].states[state].crop(box)) for start, key, box in entries]
            views = [(start, to_remainder(view) if dtype == "int16" else view) for start, view in views]
            runs = [range(at, min(at + _CHUNK_ELEMENTS, numel)) for at in range(0, numel, _CHUNK_ELEMENTS)]
            payloads = [Payload(dtype, len(run), partial(_list_fragments, views, run)) for run in runs]
            yield (
                name,
                (numel,),
                [(Box((run.start,), (len(run),)), each) for run, each in zip(runs, payloads, strict=True)],
            )

    def make_objects(self, entry: dict[Any, Any]) -> dict[str, Any]:
        """With the step, Adam's settings and the loss scale of `entry`, which is the optimizer's in a common state."""
        first = entry.get(0, entry)
        groups, objects = first["optimizer"]["param_groups"], dict(self.objects)
        shared = {key: groups[0][key] for key in (STEP, "betas", "eps") if key in groups[0]}
        for key, value in self.objects.items():
            if key.endswith(f".optimizer{core.SINGLE}"):
                objects[key] = [value[0] | {"param_groups": [own | shared for own in value[0]["param_groups"]]}]
            elif key.endswith(f".grad_scaler{core.SINGLE}") and "grad_scaler" in first:
                objects[key] = [first["grad_scaler"]]
        return objects


def is_of_the_old_job(key: Any) -> bool:
    """Whether an entry of the client state holds only for the ranks that saved it."""
    return str(key).startswith(_OF_ITS_RANKS) or key in ("args", *SETTINGS_FILES)


def _list_fragments(views: list[tuple[int, View]], run: range) -> Iterator[Fragment]:
    for start, view in views:
        if elements := range(max(run.start - start, 0), min(run.stop - start, view.numel)):
            yield Fragment(view, elements, start + elements.start - run.start)
