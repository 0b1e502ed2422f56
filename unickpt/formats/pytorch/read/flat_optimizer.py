"""FSDP1's optimizer as each rank holds it, which is how verl saves it: one flat shard for each wrapped unit."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from unickpt.core.geometry import Box, ceil_div
from unickpt.core.objects import StoredTensor
from unickpt.core.optimizer_state import is_torch_form
from unickpt.core.view import View
from unickpt.core.view_ops import concat, unflatten
from unickpt.formats.pytorch.read.state_dict import StateDict

_LAYER = re.compile(r"(.*?\.[0-9]+)\.")


@dataclass(frozen=True)
class FlatOptimizer:
    """Its units are the layers and, first, the rest of the model. Their sizes bear that out."""

    units: list[dict[str, View]]  # the parameters of each
    flats: dict[int, dict[str, View]]  # the element-wise states of each that has any, joined and without padding

    def named(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Rank 0's state dict, as one with the parameters' names and whole tensors."""
        states = {}
        for number, state in saved["state"].items():
            start = 0
            for name, weight in self.units[number].items():
                own = {key: _fold_flat(flat, start, weight) for key, flat in self.flats.get(number, {}).items()}
                states[name], start = state | own, start + weight.numel
        groups = [
            group | {"params": [name for at in group["params"] for name in self.units[at]]}
            for group in saved["param_groups"]
        ]
        return saved | {"state": states, "param_groups": groups}


def _fold_flat(flat: View, start: int, like: View) -> View:
    parts = flat.crop(Box((start,), (like.numel,))).pieces
    pieces = tuple(piece for box, copies in parts for piece in unflatten(like.shape, box.origin[0], copies[0]))
    return View(like.name, like.shape, flat.dtype, pieces)


def find(model: dict[Any, Any], optimizer: StateDict) -> FlatOptimizer | None:
    """None unless the optimizer is of this kind, and just one reading of it fits."""
    tree = optimizer.tree
    if not is_torch_form(tree) or len(groups := tree["param_groups"]) != 1 or not isinstance(tree["state"], dict):
        return None
    sizes = {
        at: shapes for at, state in tree["state"].items() if (shapes := {t.shape for t in _shards(state).values()})
    }
    if not sizes or list(groups[0].get("params", ())) != list(range(len(groups[0].get("params", ())))):
        return None
    counts = [ranks for ranks in range(1, optimizer.ranks + 1) if optimizer.ranks % ranks == 0]  # HSDP has replicas
    fitting = [
        (units, ranks)
        for units in _readings(model)
        for ranks in counts
        if len(units) == len(groups[0]["params"])
        and all(at in range(len(units)) and own == {(ceil_div(_numel(units[at]), ranks),)} for at, own in sizes.items())
    ]
    if len(fitting) != 1:
        return None
    units, ranks = fitting[0]
    flats = {
        at: {key: _join_shards(optimizer, at, key, ranks, _numel(units[at])) for key in _shards(tree["state"][at])}
        for at in sizes
    }
    return FlatOptimizer(units, flats)


def _shards(state: Any) -> dict[str, StoredTensor]:
    entries = state.items() if isinstance(state, dict) else ()
    return {key: value for key, value in entries if isinstance(value, StoredTensor) and value.shape}


def _numel(unit: dict[str, View]) -> int:
    return sum(view.numel for view in unit.values())


def _readings(model: dict[Any, Any]) -> Iterator[list[dict[str, View]]]:
    """The parameters are the sharded entries. A tied matrix is saved under both names, and is in the unit once."""
    by_unit: dict[str, dict[str, View]] = {"": {}}
    for name, value in model.items():
        if isinstance(value, View):
            by_unit.setdefault(match[1] if (match := _LAYER.match(str(name))) else "", {})[name] = value
    root, *layers = by_unit.values()
    yield ([root] if root else []) + layers
    for at, (name, view) in enumerate(root.items()):
        if len(view.shape) > 1 and any(other.shape == view.shape for other in list(root.values())[:at]):
            yield [{key: value for key, value in root.items() if key != name}, *layers]


def _join_shards(optimizer: StateDict, number: int, key: str, ranks: int, numel: int) -> View:
    """A rank's own state lists only what differs from rank 0's."""
    first = optimizer.tree["state"][number][key]
    shards = [
        optimizer.rank_states.get(rank, {}).get("state", {}).get(number, {}).get(key, first) for rank in range(ranks)
    ]
    if any(not isinstance(shard, StoredTensor) or shard.shape != first.shape for shard in shards):
        raise ValueError(f"its ranks' shards of state {number} differ in size")
    return concat([View.of(key, shard.shard) for shard in shards], 0).crop(Box((0,), (numel,)))
