"""What lies where in a decoded state. The first releases kept a list, and later ones a dict."""

from collections.abc import Iterator
from typing import Any

from unickpt.core.objects import Inert, StoredTensor

GLOBAL_BUFFER = "global_fp8_buffer"
VARIABLES = "extra_fp8_variables"
_LIST_KEYS = ("scale_fwd", "amax_history_fwd", "scale_bwd", "amax_history_bwd", GLOBAL_BUFFER)
_LIST_LENGTH = 10
_DEEPEST = 3


def by_name(state: Any) -> dict[Any, Any]:
    if isinstance(state, list) and len(state) == _LIST_LENGTH and all(isinstance(s, StoredTensor) for s in state[:4]):
        return dict(zip(_LIST_KEYS, state, strict=False))
    return state if isinstance(state, dict) else {}


def with_changes(state: Any, changes: dict[Any, Any]) -> Any:
    if isinstance(state, list):
        return [*(by_name(state) | changes).values(), *state[len(_LIST_KEYS) :]]
    return state | changes


def directions(state: Any) -> list[str]:
    """The directions, forward and backward, for which it has a scale and a history."""
    entries = by_name(state)
    return [
        direction
        for direction in ("fwd", "bwd")
        if all(isinstance(entries.get(f"{kind}_{direction}"), StoredTensor) for kind in ("scale", "amax_history"))
    ]


def parts(state: Any, depth: int = 0) -> Iterator[Any]:
    """The state, and those that `te.ops` modules nest in it."""
    yield state
    if isinstance(state, dict) and not directions(state) and depth < _DEEPEST:
        for inner in state.values():
            yield from parts(inner, depth + 1)


def recipe_of(state: Any) -> str | None:
    """The recipe's name. Before 2.0 it was not saved, and was always delayed scaling."""
    for part in parts(state):
        if isinstance(recipe := by_name(part).get("recipe"), Inert):
            return recipe.kind.rpartition(".")[2]
        if directions(part):
            return "DelayedScaling"
    return None


def longest_buffer(state: Any) -> int:
    buffer = by_name(state).get(GLOBAL_BUFFER)
    return max((len(amaxes) for amaxes in by_name(buffer).values() if isinstance(amaxes, list)), default=0)
