"""Record what transformers does to a model's tensors as it loads and saves them, as recipes.

Its own code runs on tensors that have no data and note each operation, so no rule of its is repeated here.
"""

import copy
import re
from collections.abc import Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import PreTrainedModel, conversion_mapping, core_model_loading, modeling_utils

from unickpt.models.recipes import Recipe, list_sources

_SAME = {"alias", "clone", "detach", "_to_copy", "lift_fresh", "contiguous", "to"}
_RESHAPES = {"view", "_unsafe_view", "reshape", "squeeze", "unsqueeze", "flatten", "unflatten"}
_SPLITS = {"split", "split_with_sizes", "chunk", "unbind"}
Described = Mapping[str, Sequence[Any]]  # each tensor's type and shape


class _Traced(torch.Tensor):  # type: ignore[misc]
    """It only has a shape, a type, and the recipe that made it."""

    recipe: Recipe
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, recipe: Recipe, shape: Sequence[int], dtype: Any) -> Any:
        tensor = torch.Tensor._make_wrapper_subclass(cls, tuple(shape), dtype=dtype, device="cpu")
        tensor.recipe = recipe
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operation.overloadpacket.__name__, kwargs or {}
        if name in _SAME:
            return cls(args[0].recipe, args[0].shape, kwargs.get("dtype") or args[0].dtype)
        empty = tree_map_only(torch.Tensor, lambda each: torch.empty(each.shape, dtype=each.dtype, device="meta"), args)
        result = operation(*empty, **{key: "meta" if key == "device" else value for key, value in kwargs.items()})
        results = tree_leaves(result)
        recipes = _describe(name, args, kwargs, results) or [
            ["unknown", [each.recipe for each in tree_leaves(args) if isinstance(each, cls)], name]
        ] * len(results)
        traced = [cls(recipe, each.shape, each.dtype) for recipe, each in zip(recipes, results, strict=True)]
        if name.endswith("_") and isinstance(args[0], cls):  # in place
            args[0].recipe = traced[0].recipe
            return args[0]
        return traced if isinstance(result, (list, tuple)) else traced[0]


def _describe(name: str, args: Any, kwargs: Any, results: list[Any]) -> list[Recipe] | None:
    """A recipe for each result. None unless the operation only moves elements."""
    first, shape = args[0], list(results[0].shape)
    if name in ("cat", "stack"):
        dim = [*args[1:], kwargs.get("dim", 0)][0] % len(shape)
        if not all(isinstance(each, _Traced) for each in first):
            return None
        dims = [*range(dim), None, *range(dim, len(shape) - 1)]
        return [["concat", [each.recipe if name == "cat" else ["permute", each.recipe, dims] for each in first], dim]]
    if not isinstance(first, _Traced):
        return None
    recipe, dims = first.recipe, list(range(first.dim()))
    if name in _RESHAPES and results[0].dtype == first.dtype:
        return [recipe if shape == list(first.shape) else ["reshape", recipe, shape]]
    if name in ("transpose", "t") and dims:
        one, other = args[1:] or (0, -1)
        dims[one], dims[other] = dims[other], dims[one]
        return [["permute", recipe, dims]]
    if name == "permute":
        return [["permute", recipe, [dims[dim] for dim in args[1]]]]
    if name == "new_zeros":
        return [["zeros", recipe, shape]]
    return _describe_parts(name, first, args[1:], results)


def _describe_parts(name: str, whole: _Traced, args: Any, results: list[Any]) -> list[Recipe] | None:
    def take(dim: int, start: int, size: int) -> Recipe:
        return whole.recipe if size == whole.shape[dim] else ["narrow", whole.recipe, dim, start, size]

    def select(dim: int, at: int) -> Recipe:
        return ["permute", take(dim, at % whole.shape[dim], 1), [each for each in range(whole.dim()) if each != dim]]

    if name == "slice" and tuple(args[3:]) in ((), (1,)):
        dim = (args[0] if args else 0) % whole.dim()
        return [
            take(
                dim,
                slice(*args[1:3], *[None] * (2 - len(args[1:3]))).indices(whole.shape[dim])[0],
                results[0].shape[dim],
            )
        ]
    if name == "select":
        return [select(args[0] % whole.dim(), args[1])]
    if name in _SPLITS:
        dim, recipes, start = [*args[name != "unbind" :], 0][0] % whole.dim(), [], 0
        for at, part in enumerate(results):
            recipes.append(select(dim, at) if name == "unbind" else take(dim, start, part.shape[dim]))
            start += name != "unbind" and part.shape[dim]
        return recipes
    if name == "index" and all(each is None for each in args[0][:-1]) and type(chosen := args[0][-1]) is torch.Tensor:
        if chosen.dim() == 1 and chosen.dtype == torch.int64:
            dim = len(args[0]) - 1
            return [["concat", [take(dim, at % whole.shape[dim], 1) for at in chosen.tolist()], dim]]
    return None


def _trace(tensors: Described) -> dict[str, Any]:
    return {name: _Traced(name, shape, getattr(torch, dtype)) for name, (dtype, shape) in tensors.items()}


def build_empty(kind: Any, config: Any) -> Any:
    """Under ZeRO-3 transformers would partition the parts of a composite model, and wait for the other ranks."""
    without_zero = mock.patch("transformers.integrations.deepspeed._hf_deepspeed_config_weak_ref", None)
    with torch.random.fork_rng(devices=[]), torch.device("meta"), without_zero:
        return kind(copy.deepcopy(config))


def build_twin(model: Any) -> Any:
    """A live model without data, wrappers or shards. A subclass that takes other arguments gets its parent's."""
    for kind in type(model).__mro__:
        if issubclass(kind, PreTrainedModel) and not kind.__name__.startswith("FSDP") and kind is not PreTrainedModel:
            try:
                return build_empty(kind, model.config)
            except Exception:  # the script's own constructor
                continue
    return None


def is_saved_otherwise(model: Any) -> bool:
    """Whether its files may have other names or shapes than it has."""
    return bool(conversion_mapping.get_model_conversion_mapping(model, add_legacy=False))


def describe_class(model: Any) -> dict[str, Any]:
    """The fields of a `ModelClass`."""
    state = model.state_dict(keep_vars=True)
    saved = modeling_utils.remove_tied_weights_from_state_dict(model.state_dict(), model)
    owners = {id(state[name]): name for name in saved}
    ignored = [name for name in model._keys_to_ignore_on_save or () if name in state]
    precise = model._get_dtype_plan(torch.bfloat16)
    return {
        "name": type(model).__name__,
        "shapes": {name: list(tensor.shape) for name, tensor in state.items() if isinstance(tensor, torch.Tensor)},
        "ties": {name: owners[id(tensor)] for name, tensor in state.items() if name not in saved},
        "precise": [name for name in state if any(re.search(each.replace("*", ".*"), name) for each in precise)],
        "unsaved": [name for name in ignored if not state[name].requires_grad],
    }


def trace_load(model: Any, tensors: Described) -> dict[str, Any]:
    """The fields of a `Loading`. The model then saves in the layout of these tensors."""
    recipes, rules = {}, conversion_mapping.get_model_conversion_mapping(model)

    def note(model: Any, name: str, tensor: Any, *args: Any, **kwargs: Any) -> None:
        recipes[name] = getattr(tensor, "recipe", None)

    config = modeling_utils.LoadStateDictConfig(weight_mapping=rules)
    with mock.patch.multiple(core_model_loading, set_param_for_module=note, tqdm=lambda items, **_: items):
        found = core_model_loading.convert_and_load_state_dict_in_model(model, _trace(tensors), config)[0]
    state, recipes = model.state_dict(), {name: recipe for name, recipe in recipes.items() if recipe}
    used = {source for recipe in recipes.values() for source in list_sources(recipe)}
    kinds = [
        [rule for rule in rules if isinstance(rule, kind)]
        for kind in (core_model_loading.WeightRenaming, core_model_loading.WeightConverter)
    ]
    unused = {
        name: core_model_loading.rename_source_key(name, *kinds, model.base_model_prefix, state)[0]
        for name in tensors
        if name not in used
    }
    found.missing_keys, found.unexpected_keys = state.keys() - recipes.keys(), set(unused.values())
    model._adjust_missing_and_unexpected_keys(found)  # it takes out what the class declares ignorable
    return {
        "recipes": recipes,
        "ignored": [name for name, own in unused.items() if own not in found.unexpected_keys and own not in state],
        "optional": sorted(state.keys() - recipes.keys() - found.missing_keys),
    }


def trace_save(model: Any, tensors: Described, layout: Described | None) -> dict[str, Recipe]:
    """As `save_pretrained` writes a new model, or one that was loaded from the tensors in `layout`."""
    model._weight_conversions = None
    if layout:
        trace_load(model, layout)
    saved = core_model_loading.revert_weight_conversion(model, _trace(tensors))
    return {name: getattr(tensor, "recipe", ["unknown", [], "a constant"]) for name, tensor in saved.items()}
