"""Make tensors from others by recipes, which only move elements. So they serve weights and optimizer states alike.

A recipe is a source's name, or a list, as in JSON:

["narrow", recipe, dim, start, size]    ["permute", recipe, dims]    ["reshape", recipe, shape]
["concat", recipes, dim]                ["zeros", recipe, shape]     ["unknown", recipes, what is computed]
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from unickpt.core import view_ops
from unickpt.core.edits import rename_tensors, replace_tensors
from unickpt.core.geometry import Box, Shape, row_major
from unickpt.core.index import Index
from unickpt.core.placement import Placement
from unickpt.core.records import StripedBytes
from unickpt.core.tensor import Tensor
from unickpt.core.view import Shard, View
from unickpt.errors import UnsupportedCheckpointError, listed
from unickpt.models.tables import list_group_settings, require_alike, to_one_type

Recipe = Any
Recipes = Mapping[str, Recipe]  # by the name of the result


def list_sources(recipe: Recipe) -> Iterator[str]:
    if isinstance(recipe, str):
        yield recipe
        return
    for part in recipe[1] if recipe[0] in ("concat", "unknown") else recipe[1:2]:
        yield from list_sources(part)


def follow(recipe: Recipe, view_of: Callable[[str], View]) -> View:
    """Raises ValueError if the sources do not fit it, or if it computes."""
    if isinstance(recipe, str):
        return view_of(recipe)
    kind, inner, *arguments = recipe
    if kind == "unknown":
        raise ValueError(f"transformers computes it ({arguments[0]})")
    if kind == "concat":
        return view_ops.concat(to_one_type([follow(part, view_of) for part in inner]), *arguments)
    view = follow(inner, view_of)
    if kind == "narrow":
        return view_ops.narrow(view, *arguments)
    if kind == "zeros":
        return replace(view, shape=tuple(arguments[0]), pieces=())
    return (view_ops.permute if kind == "permute" else view_ops.reshape)(view, tuple(arguments[0]))


def apply_recipes(index: Index, recipes: Recipes) -> Index:
    """Each result takes the place of its first source. Tensors that no recipe uses stay as they are."""
    names = {recipe: name for name, recipe in recipes.items() if isinstance(recipe, str)}
    made: dict[str, list[Tensor]] = {}
    settings = list_group_settings(index) if len(names) < len(recipes) else {}
    for name, recipe in recipes.items():
        if not isinstance(recipe, str):
            sources = {source: index.model.find(source) for source in list_sources(recipe)}
            parts = {source: tensor for source, tensor in sources.items() if tensor}
            made |= {source: made.get(source, []) for source in parts}
            made[next(iter(parts))].append(_make(index, name, recipe, parts, settings))
    kept = [names.get(name, name) for name in index.model.names if name not in made]
    counts = Counter([*kept, *(tensor.name for tensors in made.values() for tensor in tensors)])
    if twice := [name for name, count in counts.items() if count > 1]:
        raise UnsupportedCheckpointError(f"{index.path}: holds {listed(twice, 3)} twice, under two names. Keep one.")
    # A source steps aside first, since a result may have its name.
    index = rename_tensors(index, lambda name: f"\0{name}" if name in made else names.get(name, name))
    return replace_tensors(index, {f"\0{name}": tensors for name, tensors in made.items()}) if made else index


def _make(
    index: Index, name: str, recipe: Recipe, parts: Mapping[str, Tensor], settings: Mapping[str, object]
) -> Tensor:
    if tied := [source for source in parts if source in index.model.aliases]:
        raise UnsupportedCheckpointError(f"{index.path}: {listed(tied)} is tied, so it cannot be split or fused.")
    like = require_alike(index, list(parts.values()), settings)

    def make(state: str) -> View:
        return replace(follow(recipe, lambda part: parts[part].states.get(state, parts[part].weight)), name=name)

    try:
        return replace(like, name=name, states={state: make(state) for state in like.states}, placement=Placement())
    except ValueError as error:
        raise UnsupportedCheckpointError(
            f"{index.path}: {name} cannot be made from {listed(list(parts), 3)}: {error}. Load this model with "
            "from_pretrained. --to safetensors writes the tensors under their own names."
        ) from None


def list_changed(shapes: Mapping[str, Shape], there: Recipes, back: Recipes) -> list[str]:
    """The tensors in which some element is elsewhere after both sets of recipes."""
    shards = {name: Shard.dense(StripedBytes((), 1), "float32", shape) for name, shape in shapes.items()}

    def is_same(name: str) -> bool:
        if isinstance(between := back.get(name), str) and isinstance(there.get(between), str):
            return bool(there[between] == name)
        try:
            view = follow(back[name], lambda part: follow(there[part], lambda own: View.of(own, shards[own])))
        except (KeyError, ValueError):
            return False
        is_whole = view.shape == shapes[name] and view.is_complete
        return is_whole and all(_is_at(piece.copies[0].resolve(), piece.box, shards[name]) for piece in view.pieces)

    return [name for name in shapes if not is_same(name)]


def _is_at(found: Shard, box: Box, whole: Shard) -> bool:
    strides = zip(found.strides, row_major(whole.shape), box.shape, strict=True)
    is_in_order = all(one == other for one, other, size in strides if size > 1)
    return found.stream is whole.stream and found.offset == whole.narrow(box).offset and is_in_order
