"""Between transformers' names for a mixture of experts and those that DeepSpeed's AutoEP gives it."""

import re
from collections.abc import Collection

from unickpt.core.index import Index
from unickpt.models.recipes import Recipe, apply_recipes

_GATE = ".experts.w1"
_ROUTER = re.compile(r"\.router\.(gate\.)?")


def _list_blocks(names: Collection[str]) -> set[str]:
    return {name.removesuffix(_GATE) for name in names if name.endswith(_GATE)}


def _rename(names: Collection[str]) -> dict[str, str]:
    """transformers' names for AutoEP's routers and shared experts. One with a gate of its own is in the singular."""
    blocks, found = _list_blocks(names), {}
    for name in names:
        if (match := _ROUTER.search(name)) and name[: match.start()] in blocks:
            found[name] = _ROUTER.sub(".gate.", name, count=1)
        elif (
            block := name.partition(".shared_experts")[0]
        ) in blocks and f"{block}.shared_experts_gate.weight" in names:
            found[name] = name.replace(".shared_experts", ".shared_expert", 1)
    return found


def from_autoep(index: Index) -> Index:
    if not (
        blocks := {block for block in _list_blocks(index.tensors) if f"{block}.router.gate.weight" in index.model.names}
    ):
        return index
    names = _rename(dict.fromkeys(index.model.names))
    aliases = {
        alias: name for alias, name in index.model.aliases.items() if name not in names
    }  # it lists routers twice
    recipes: dict[str, Recipe] = {new: old for old, new in names.items() if old in index.tensors}
    for block in blocks:
        recipes[f"{block}.experts.gate_up_proj"] = ["concat", [f"{block}{_GATE}", f"{block}.experts.w3"], 1]
        recipes[f"{block}.experts.down_proj"] = f"{block}.experts.w2"
    return apply_recipes(index.with_model(aliases=aliases), recipes)


def to_autoep(index: Index, names: Collection[str]) -> Index:
    """For a job that has these `names`."""
    recipes: dict[str, Recipe] = {}
    for block in _list_blocks(names):
        if (both := index.tensors.get(f"{block}.experts.gate_up_proj")) and len(both.shape) == 3:
            rows = both.shape[1] // 2
            recipes |= {
                f"{block}.experts.{w}": ["narrow", both.name, 1, at * rows, rows] for at, w in enumerate(("w1", "w3"))
            }
            recipes[f"{block}.experts.w2"] = f"{block}.experts.down_proj"
    recipes |= {own: name for own, name in _rename(names).items() if recipes and name in index.tensors}
    return apply_recipes(index, recipes) if recipes else index
