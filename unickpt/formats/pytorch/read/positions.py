"""Names the positions of optimizers by the order of the model's file."""

from collections import Counter
from collections.abc import Hashable
from typing import Any

from unickpt.core.dtypes import FLOATS
from unickpt.core.geometry import Shape
from unickpt.core.names import first_holders, is_extra_state, is_parameter_name
from unickpt.core.objects import StoredTensor
from unickpt.core.positions import Names, Positional, Unmatched, by_order, by_shapes, named_in
from unickpt.formats.pytorch.tree import is_tensor

_BUFFERS = ("running_mean", "running_var", "inv_freq", "masked_bias", "cos_cached", "sin_cached")


def name_positions(
    model: dict[str, Any], is_ordered: bool, has_rivals: bool, optimizers: dict[str, Positional], taken: set[str]
) -> dict[str, Names | str]:
    """The names of each, or why it has none. With `has_rivals` the file holds other models too."""
    parameters = (
        {name: shape for name, shape in _parameters(model, is_ordered).items() if name not in taken}
        if optimizers
        else {}
    )
    found: dict[str, Names | str] = {}
    for key, optimizer in optimizers.items():
        try:
            found[key] = (by_order if is_ordered else by_shapes)(optimizer, parameters)
        except Unmatched as error:
            found[key] = str(error)
    claims = Counter(name for names in found.values() if not isinstance(names, str) for name in named_in(names))
    is_partial = has_rivals and any(is_parameter_name(name) and name not in claims for name in parameters)
    for key, names in found.items():
        if not isinstance(names, str) and (is_partial or any(claims[name] > 1 for name in named_in(names))):
            found[key] = "more than one match fits: it may be another model's"
    return found


def _parameters(model: dict[str, Any], is_ordered: bool) -> dict[str, Shape]:
    """A state dict does not tell parameters from buffers, and lists a tied one under each of its names."""
    tensors = {
        name: value
        for name, value in model.items()
        if is_tensor(value) and (value.dtype in FLOATS or "complex" in value.dtype)
        if not is_extra_state(name) and not name.endswith(_BUFFERS)
    }
    tied = dict(first_holders({name: _address(value) or name for name, value in tensors.items() if is_ordered}))
    return {name: value.shape for name, value in tensors.items() if name not in tied}


def _address(value: Any) -> Hashable:
    if isinstance(value, StoredTensor):
        return value.span.size and (value.span, value.shape)
    return value.pieces and (next(value.pieces[0].copies[0].runs()), value.shape)
