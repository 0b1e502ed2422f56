"""Evaluate the sizes and conditions in a family's file. They are Python expressions that can only compute."""

import ast
from collections.abc import Mapping
from functools import cache
from typing import Any

from simpleeval import EvalWithCompoundTypes, InvalidExpression, NameNotDefined

from unickpt.core import limits


def _range(count: int) -> range:
    if count > limits.LAYERS:
        raise ValueError(f"{count} is more than {limits.LAYERS:,} layers")
    return range(count)


_FUNCTIONS = {each.__name__: each for each in (all, any, int, len, max, min, sum)} | {"range": _range}


@cache
def _parse(expression: str) -> ast.expr:
    try:
        return ast.parse(expression.strip(), mode="eval").body
    except SyntaxError:
        raise ValueError(f"{expression!r} is not an expression") from None


def list_variables(expression: str) -> set[str]:
    """Those that it reads. Raises ValueError unless it is an expression."""
    names = [node for node in ast.walk(_parse(expression)) if isinstance(node, ast.Name)]
    own = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    return {node.id for node in names} - own - _FUNCTIONS.keys()


def evaluate(expression: str, values: Mapping[str, Any]) -> Any:
    """Raises KeyError for a variable that has no value, and ValueError if the values do not suit it."""
    try:
        return EvalWithCompoundTypes(functions=dict(_FUNCTIONS), names=values).eval(expression, _parse(expression))
    except NameNotDefined as error:
        raise KeyError(error.name) from None
    except (InvalidExpression, TypeError, IndexError, ArithmeticError) as error:
        raise ValueError(f"`{expression}` cannot be evaluated ({error})") from None
