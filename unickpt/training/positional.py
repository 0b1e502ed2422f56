"""An optimizer that was saved by position names no parameter. Its shapes and an order of the parameters may."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from unickpt.core.geometry import Shape
from unickpt.core.objects import StoredTensor
from unickpt.core.view import View

Names = list[list[str | None]]  # for each position of each group; None for one without state whose name is open
_BY_ROWS = (-1,)  # among shapes, it tells a square matrix's factored state from a vector's


class Unmatched(ValueError):
    """No match fits, or more than one. The text says which."""


@dataclass(frozen=True)
class Positional:
    """One such optimizer."""

    key: str  # for people
    options: list[dict[str, Any]]  # of each group
    states: list[list[dict[Any, Any]]]  # for each position of each group


def list_shapes(state: Mapping[Any, Any]) -> set[Shape]:
    tensors = {key: value for key, value in state.items() if isinstance(value, (StoredTensor, View)) and value.shape}
    return {value.shape for value in tensors.values()} | {_BY_ROWS for key in tensors if "row" in str(key)}


def fits(shapes: set[Shape], parameter: Shape) -> bool:
    """Whether state with tensors of these shapes can be this parameter's: element-wise, or by rows and columns."""
    if not shapes or (parameter in shapes and (len(parameter) > 1 or _BY_ROWS not in shapes)):
        return True
    if len(parameter) < 2 or len(shapes) < 2:
        return False
    rows, columns = parameter[:-1], (*parameter[:-2], *parameter[-1:])
    return shapes - {_BY_ROWS} in ({rows, columns}, {(*rows, 1), (*parameter[:-2], 1, parameter[-1])})


def match_by_order(optimizer: Positional, parameters: Mapping[str, Shape]) -> Names:
    """The one way in which each group is a selection of `parameters`, in their order. Raises Unmatched otherwise."""
    groups, free = [list(map(list_shapes, states)) for states in optimizer.states], dict(parameters)
    names: dict[int, list[str | None]] = {}
    while len(names) < len(groups):
        doubt, before = "", len(names)
        for at in (at for at in range(len(groups)) if at not in names):
            first, last = _earliest(groups[at], free.items()), _earliest(groups[at][::-1], reversed(free.items()))[::-1]
            if len(first) < len(groups[at]):
                raise Unmatched(f"the shapes in its group {at} are not those of the model's parameters in their order")
            pairs = zip(first, last, optimizer.states[at], strict=True)
            if rivals := next(((one, other) for one, other, state in pairs if state and one != other), None):
                doubt = doubt or f"more than one match fits: a state in group {at} may be {' or '.join(rivals)}'s"
                continue
            names[at] = [one if one == other else None for one, other in zip(first, last, strict=True)]
            for name in filter(None, names[at]):
                del free[name]
        if len(names) == before:
            raise Unmatched(doubt)
    return _check_match(optimizer, [names[at] for at in range(len(groups))])


def _earliest(group: Sequence[set[Shape]], parameters: Iterable[tuple[str, Shape]]) -> list[str]:
    found: list[str] = []
    for name, shape in parameters:
        if len(found) < len(group) and fits(group[len(found)], shape):
            found.append(name)
    return found


def match_by_shapes(optimizer: Positional, parameters: Mapping[str, Shape]) -> Names:
    """The names, where no two parameters could have the same state. Raises Unmatched otherwise."""

    def owner(state: dict[Any, Any]) -> str:
        shapes = list_shapes(state)
        if len(found := [name for name, shape in parameters.items() if fits(shapes, shape)]) > 1:
            raise Unmatched(f"the model's file keeps no order, and a state may be {found[0]} or {found[1]}'s")
        if not found:
            raise Unmatched("its shapes are not those of the model's parameters")
        return found[0]

    names: Names = [[owner(state) if state else None for state in states] for states in optimizer.states]
    if len(set(named := list_matched(names))) < len(named):
        raise Unmatched("it has more states of one shape than the model has parameters")
    return _check_match(optimizer, names)


def _check_match(optimizer: Positional, names: Names) -> Names:
    """Beside others that have state, a parameter without any is frozen or unused, and its group does not matter."""
    if not any(map(any, optimizer.states)) and any(None in group for group in names):
        raise Unmatched("more than one match fits: it has no state whose shapes would tell the parameters")
    return names


def list_matched(names: Names) -> list[str]:
    return [name for group in names for name in group if name]
