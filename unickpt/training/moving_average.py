"""An average of the weights that a run saved beside its model, such as an EMA."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from unickpt.core.edits import apply_transforms, with_only, without
from unickpt.core.index import Index
from unickpt.core.names import strip_wrappers
from unickpt.core.objects import StoredTensor
from unickpt.core.placement import MASTER, Placement
from unickpt.core.report import Report
from unickpt.core.tensor import Tensor
from unickpt.core.view import View
from unickpt.errors import UnsupportedCheckpointError, UsageError, listed

_WORDS = frozenset({"ema", "swa", "avg", "average", "averaged"})
_DEEPEST = 4
_OF_LIGHTNING, _LIGHTNINGS_AVERAGE = "current_model_state", "averaged_state_dict"


class MovingAverage(NamedTuple):
    """Also a detail, once it has been taken out of the index."""

    key: str
    views: dict[str, View]  # by their names under the key


def is_average(key: str) -> bool:
    return not _WORDS.isdisjoint(re.split("[._]", key.lower()))


def with_trained_model_first(saved: dict[Any, Any]) -> dict[Any, Any]:
    """Lightning's WeightAveraging puts the average where the model was."""
    if _OF_LIGHTNING not in saved or "state_dict" not in saved:
        return saved
    rest = {key: value for key, value in saved.items() if key != _OF_LIGHTNING}
    return rest | {"state_dict": saved[_OF_LIGHTNING], _LIGHTNINGS_AVERAGE: saved["state_dict"]}


def with_average_first(root: dict[Any, Any]) -> dict[Any, Any]:
    """The reverse, for a file that Lightning resumes from."""
    if _LIGHTNINGS_AVERAGE not in root:
        return root
    rest = {key: value for key, value in root.items() if key != _LIGHTNINGS_AVERAGE}
    return rest | {"state_dict": root[_LIGHTNINGS_AVERAGE], _OF_LIGHTNING: root["state_dict"]}


def _list_views(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, View]]:
    if isinstance(value, StoredTensor):
        yield (name := ".".join(path)), View.of(name, value.shard)
    elif isinstance(value, dict) and len(path) < _DEEPEST:
        yield from (found for key, inner in value.items() for found in _list_views(inner, (*path, str(key))))


def find_averages(index: Index) -> list[MovingAverage]:
    """In the client state, or among the buffers that a reader has made of sharded tensors outside the model."""
    found = {
        str(key): dict(_list_views(each)) for key, each in index.training.client_state.items() if is_average(str(key))
    }
    for name in index.model.outside:
        key, _, rest = name.partition(".")
        if is_average(key) and name in index.tensors:
            found.setdefault(key, {})[rest] = index.tensors[name].weight
    return [MovingAverage(key, views) for key, views in found.items() if views]


def require_average(index: Index) -> MovingAverage:
    if len(found := find_averages(index)) != 1:
        held = (
            f"several: {listed([each.key for each in found])}"
            if found
            else "none by the parameters' names, under a key such as `ema`"
        )
        raise UsageError(f"{index.path}: one average of the weights was asked for, and it holds {held}.")
    return found[0]


def set_aside(index: Index) -> Index:
    """Without the buffers of its average, which a job gets apart from its model."""
    found = [each for each in find_averages(index) if any(f"{each.key}.{name}" in index.tensors for name in each.views)]
    if len(found) != 1:
        return index
    names = [name for name in index.model.outside if name.startswith(f"{found[0].key}.")]
    return without(index, names).with_detail(found[0])


def only_average(index: Index) -> Index:
    """An index of just the average, under the names that it was saved with."""
    tensors = {
        name: Tensor(name, "trained", {MASTER: view}, Placement(), view.dtype)
        for name, view in require_average(index).views.items()
    }
    return apply_transforms(index, [lambda index: with_only(index, tensors)])


def as_the_model(index: Index) -> Index:
    """With the average in place of the trained weights. The others stay the model's, unless it has them too."""
    average, report = require_average(index), Report()
    views = {strip_wrappers(name): view for name, view in average.views.items()}
    own = {
        name: tensor
        for name in index.model.names
        if (tensor := index.model.find(name)) and name not in index.model.outside
    }
    needed = {
        strip_wrappers(name): tensor for name, tensor in own.items() if tensor.role == "trained" and tensor.name == name
    }
    prefixes = {
        name.removesuffix(first) for first in list(needed)[:1] for name in views if f".{name}".endswith(f".{first}")
    }
    # Some wrappers keep the trained model beside its average.
    fitting = [each for each in prefixes if all(each + name in views for name in needed)]
    fitting = [each for each in fitting if is_average(each)] or fitting
    if len(fitting) != 1 or any(views[fitting[0] + name].shape != each.shape for name, each in needed.items()):
        raise UnsupportedCheckpointError(
            f"{index.path}: {average.key} does not hold one tensor under the name and with the shape of each trained "
            "parameter. Load it into the object that saved it, and save that one's model."
        )
    new = {
        name: replace(tensor, states={tensor.weight_state: view}, placement=Placement(), working=None, scalars={})
        for name, tensor in index.tensors.items()
        if name in own and (view := views.get(fitting[0] + strip_wrappers(name))) and view.shape == tensor.shape
    }
    report.omit_tensors([index.tensors[name] for name in new], "asked", f"--ema takes {average.key} in their place")
    tensors = {name: new.get(tensor.name, tensor) for name, tensor in own.items()}
    model = replace(
        with_only(index, tensors).model, absent=index.model.absent, frozen_excluded=index.model.frozen_excluded
    )
    result = apply_transforms(index, [lambda index: replace(index, model=model).with_training(stage_groups=[])])
    return result.with_omissions(report.omissions)
