"""Merge a LoRA run into its base. The merged weights are views, so they are computed as they are written."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from itertools import permutations
from typing import NamedTuple

from unickpt.core.dtypes import FLOATS
from unickpt.core.formulas import RowsOfLength, add_up, multiply
from unickpt.core.placement import MASTER, Placement
from unickpt.core.tensor import Tensor
from unickpt.core.view import View
from unickpt.core.view_ops import permute, reshape, transpose
from unickpt.errors import ModelMismatchError, UsageError, listed
from unickpt.export.lora import LoraRun, make_merge_error
from unickpt.frameworks.huggingface import peft
from unickpt.frameworks.huggingface.config import is_vocabulary

_NUMBER = re.compile(r"(?<![^.])[0-9]+(?![^.])")


class _Update(NamedTuple):
    """One pair of factors."""

    factor: peft.Factor
    down: View
    up: View
    lengths: View | None  # DoRA's


def merge_lora(
    adapter: LoraRun, weights: Mapping[str, Tensor], is_transposed: Callable[[str], bool | None]
) -> dict[str, Tensor]:
    """The adapted ones of `weights`, which have the names in memory. `is_transposed` is what their class tells."""
    by_module = defaultdict(list)
    for update in _list_updates(adapter):
        by_module[update.factor.module].append(update)
    layers = {f"{module}.weight": own[0] for module, own in by_module.items() if f"{module}.weight" in weights}
    try:
        merged = dict(_merge_layers(adapter, layers, weights, is_transposed))
        for module in (module for module in by_module if f"{module}.weight" not in layers):
            merged |= _merge_stacks(adapter, module, by_module[module], weights)
    except ValueError as error:
        if isinstance(error, UsageError):
            raise
        raise ModelMismatchError(
            f"{adapter.index.path}: was not trained on this base: {error}. Give the one that the run began with."
        ) from None
    _check_layers(adapter, merged, weights)
    return {
        name: replace(
            weights[name], name=name, role="trained", states={MASTER: view}, placement=Placement(), working=None
        )
        for name, view in merged.items()
    }


def _list_updates(adapter: LoraRun) -> Iterator[_Update]:
    views = {peft.parse_factor(key): tensor.weight for key, tensor in adapter.learned.items()}
    for factor in (factor for factor in views if factor and factor.side == "A"):
        lengths = views.get(factor._replace(side=peft.LENGTHS, is_of_embedding=False))
        if adapter.config.get("use_dora") and (lengths is None or factor.is_of_embedding):
            raise make_merge_error(adapter, [f"use_dora on {factor.module}, which is no linear layer with magnitudes"])
        yield _Update(factor, views[factor], views[factor._replace(side="B")], lengths)


def _get_weight(adapter: LoraRun, tensor: Tensor) -> View:
    if (weight := tensor.unpadded(tensor.weight_state)).dtype not in FLOATS:
        raise make_merge_error(adapter, [f"{tensor.name}, which is quantised"])
    return weight


def _add(weight: View, product: View) -> View:
    if weight.shape != product.shape:
        raise ValueError(f"{weight.name} is {list(weight.shape)}, and its update {list(product.shape)}")
    return add_up([weight, product], dtype="float32")


def _merge_layers(
    adapter: LoraRun,
    layers: Mapping[str, _Update],
    weights: Mapping[str, Tensor],
    is_transposed: Callable[[str], bool | None],
) -> Iterator[tuple[str, View]]:
    if others := [name for name, update in layers.items() if len(update.down.shape) != 2]:
        raise make_merge_error(adapter, [f"{others[0]}, which is no matrix"])
    shapes = {name: (update.up.shape[0], update.down.shape[1]) for name, update in layers.items()}
    # PEFT sets `fan_in_fan_out` layer by layer, and saves only its last choice. Layers that are not square show theirs.
    shown = {weights[n].shape != own for n, own in shapes.items() if own[0] != own[1] and not is_vocabulary(n)}
    usual = shown.pop() if len(shown) == 1 else bool(adapter.config.get("fan_in_fan_out"))
    for name, (factor, down, up, lengths) in layers.items():
        weight, target = _get_weight(adapter, weights[name]), _name_target(adapter, name)
        scale = peft.compute_scaling(adapter.config, target)
        is_flipped = factor.is_of_embedding or _is_flipped(weight, shapes[name], is_transposed(name), usual)
        view = _add(
            weight, multiply(transpose(down), transpose(up), scale) if is_flipped else multiply(up, down, scale)
        )
        if lengths:
            rows = transpose(view) if is_flipped else view
            rows = View.computed(name, rows.shape, "float32", RowsOfLength(rows, reshape(lengths, rows.shape[:1])))
            view = transpose(rows) if is_flipped else rows
        yield name, view


def _is_flipped(weight: View, update: tuple[int, int], by_class: bool | None, usual: bool) -> bool:
    if update[0] != update[1]:
        return weight.shape == update[::-1] and by_class is not False
    return usual if by_class is None else by_class


def _is_target(adapter: LoraRun, name: str) -> bool:
    return any(f".{name}".endswith(f".{target}") for target in adapter.config.get("target_parameters") or ())


def _name_target(adapter: LoraRun, name: str) -> str:
    """The name by which PEFT's patterns know a weight."""
    return name if _is_target(adapter, name) else name.rpartition(".")[0]


def _merge_stacks(
    adapter: LoraRun, module: str, updates: list[_Update], weights: Mapping[str, Tensor]
) -> dict[str, View]:
    """No key says which of a module's parameters its factors are for, nor which way round. Only the shapes can."""
    names = [name for name in weights if name.rpartition(".")[0] == module and _is_target(adapter, name)]
    if len(names) != len(updates) or any(len(weights[name].shape) != 3 for name in names):
        raise UsageError(
            f"{adapter.index.path}: adapts {module}, which neither it nor a base holds in that form. Give --base, the "
            "folder of the model that the run began with, or use --to peft."
        )

    def fits(name: str, update: _Update, is_flipped: bool) -> bool:
        count, *sizes = weights[name].shape
        rank = count * peft.get_rank(adapter.config, name)
        rows, columns = sizes[::-1] if is_flipped else sizes
        return (update.up.shape, update.down.shape) == ((rows, rank), (rank, columns))

    ways = [
        (order, is_flipped)
        for order in permutations(names[:4])
        for is_flipped in (False, True)
        if all(fits(name, update, is_flipped) for name, update in zip(order, updates, strict=True))
    ]
    if not ways:
        raise ValueError(f"its factors for {module} do not fit {listed(names)}")
    if ways[1:]:
        raise make_merge_error(adapter, [f"its factors for {module}, whose shapes fit in more than one way"])
    result = {}
    for name, (_, down, up, _) in zip(ways[0][0], updates, strict=True):
        count, scale = weights[name].shape[0], peft.compute_scaling(adapter.config, name)
        down = reshape(down, (count, down.shape[0] // count, down.shape[1]))
        up = permute(reshape(up, (up.shape[0], up.shape[1] // count, count)), (2, 0, 1))
        left, right = (permute(down, (0, 2, 1)), permute(up, (0, 2, 1))) if ways[0][1] else (up, down)
        result[name] = _add(_get_weight(adapter, weights[name]), multiply(left, right, scale))
    return result


def _check_layers(adapter: LoraRun, adapted: Collection[str], weights: Collection[str]) -> None:
    config, kinds = adapter.config, {_NUMBER.sub("", name) for name in adapted}
    targets = config.get("target_modules")
    is_everywhere = isinstance(targets, list) and not any(_NUMBER.search(f".{target}") for target in targets)
    is_everywhere &= not any(_NUMBER.search(f".{target}") for target in config.get("target_parameters") or ())
    if is_everywhere and config.get("layers_to_transform") is None and not config.get("exclude_modules"):
        if others := [name for name in weights if name not in adapted and _NUMBER.sub("", name) in kinds]:
            raise ModelMismatchError(
                f"{adapter.index.path}: was not trained on this base: it adapts every layer, but has nothing for "
                f"{listed(others, 3)}. Give the one that the run began with."
            )
