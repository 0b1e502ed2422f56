"""Take FP8 state out of its encoding, find what lies where in it, and put it back."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from unickpt.containers import plain_pickle, torch_load
from unickpt.containers.torch_save import TorchSave
from unickpt.core import limits
from unickpt.core.objects import Global, Inert, StoredTensor
from unickpt.errors import DamagedCheckpointError
from unickpt.transfer.rendering import render
from unickpt.transfer.values import read_values

GLOBAL_BUFFER = "global_fp8_buffer"
VARIABLES = "extra_fp8_variables"
_LIST_KEYS = ("scale_fwd", "amax_history_fwd", "scale_bwd", "amax_history_bwd", GLOBAL_BUFFER)
_LIST_LENGTH = 10
_DEEPEST = 3
Encoding = Literal["None", "list", "dict", "pickled uint8 tensor", "empty tensor", "BytesIO", "other"]

_BYTES_IO = Global("_io", "BytesIO")


def to_dict(state: Any) -> dict[Any, Any]:
    if isinstance(state, list) and len(state) == _LIST_LENGTH and all(isinstance(s, StoredTensor) for s in state[:4]):
        return dict(zip(_LIST_KEYS, state, strict=False))
    return state if isinstance(state, dict) else {}


def with_changes(state: Any, changes: dict[Any, Any]) -> Any:
    if isinstance(state, list):
        return [*(to_dict(state) | changes).values(), *state[len(_LIST_KEYS) :]]
    return state | changes


def list_directions(state: Any) -> list[str]:
    """The directions, forward and backward, for which it has a scale and a history."""
    entries = to_dict(state)
    return [
        direction
        for direction in ("fwd", "bwd")
        if all(isinstance(entries.get(f"{kind}_{direction}"), StoredTensor) for kind in ("scale", "amax_history"))
    ]


def parts(state: Any, depth: int = 0) -> Iterator[Any]:
    """The state, and those that `te.ops` modules nest in it."""
    yield state
    if isinstance(state, dict) and not list_directions(state) and depth < _DEEPEST:
        for inner in state.values():
            yield from parts(inner, depth + 1)


def get_recipe(state: Any) -> str | None:
    """The recipe's name. Before 2.0 it was not saved, and was always delayed scaling."""
    for part in parts(state):
        if isinstance(recipe := to_dict(part).get("recipe"), Inert):
            return recipe.kind.rpartition(".")[2]
        if list_directions(part):
            return "DelayedScaling"
    return None


def measure_buffer(state: Any) -> int:
    buffer = to_dict(state).get(GLOBAL_BUFFER)
    return max((len(amaxes) for amaxes in to_dict(buffer).values() if isinstance(amaxes, list)), default=0)


@dataclass(frozen=True)
class Decoded:
    """A module's state, with the encoding that it came in."""

    encoding: Encoding
    state: Any
    is_listed: bool = False  # Megatron-Core saves it in a list of one

    def encode(self, state: Any) -> Any:
        if self.encoding == "pickled uint8 tensor":
            state = StoredTensor.of(np.frombuffer(plain_pickle.dumps(state), np.uint8))
        elif self.encoding == "BytesIO":
            data = render(TorchSave(state))
            state = Inert(_BYTES_IO, new=True, state=(data, len(data), None))
        return [state] if self.is_listed else state


def is_byte_tensor(value: Any) -> bool:
    return isinstance(value, StoredTensor) and value.dtype == "uint8" and len(value.shape) == 1


def get_bytes(value: Any) -> bytes | None:
    """All that a BytesIO holds, wherever its position is."""
    if isinstance(value, Inert) and value.maker == _BYTES_IO and isinstance(value.state, tuple) and value.state:
        return value.state[0] if isinstance(value.state[0], bytes) else None
    return None


def unwrap_list(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def decode(value: Any, path: str) -> Decoded:
    """The state in a value. Raises for dangerous code in it. Bytes that are no pickle are some other module's."""
    if (inner := unwrap_list(value)) is not value:
        return replace(_decode(inner, path), is_listed=True)
    return _decode(value, path)


def _decode(value: Any, path: str) -> Decoded:
    if isinstance(value, StoredTensor) and value.shape == (0,):
        return Decoded("empty tensor", value)
    data = get_bytes(value)
    if is_byte_tensor(value) and value.span.size <= limits.PICKLE_BYTES:
        data = read_values(value).tobytes()
    try:
        if data and isinstance(value, Inert):
            return Decoded("BytesIO", torch_load.load_bytes(data, path))
        if data:
            return Decoded("pickled uint8 tensor", torch_load.load_pickle(data, path))
    except DamagedCheckpointError:
        pass
    plain: Encoding = "dict" if isinstance(value, dict) else "list" if isinstance(value, list) else "other"
    return Decoded("None" if value is None else plain, value)
