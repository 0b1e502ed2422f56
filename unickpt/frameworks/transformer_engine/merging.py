"""Extra state on another number of TP ranks. Scales and amaxes are bounds, so they are never cut or averaged."""

from typing import Any

import numpy as np

from unickpt.core.dtypes import NUMPY, Array, assign, to_numeric
from unickpt.core.geometry import ceil_div
from unickpt.core.objects import StoredTensor, fingerprint
from unickpt.frameworks.transformer_engine import encodings
from unickpt.frameworks.transformer_engine.encodings import decode
from unickpt.transfer.values import read_values


def reshard_state(values: list[Any], rank: int, ranks: int, path: str) -> tuple[Any, bool]:
    """The state of one of `ranks` ranks, and whether it stands for all that the old ranks in its place saved.

    It is the very value that was saved, unless something had to be merged.
    """
    merged = values[rank * len(values) // ranks : ceil_div((rank + 1) * len(values), ranks)]
    if len(merged) == 1 or len(set(map(fingerprint, merged))) == 1:
        return merged[0], True
    decoded = [decode(value, path) for value in merged]
    states = [each.state for each in decoded]
    if len(set(map(digest_state, states))) == 1:
        return merged[0], True
    try:
        state = _join(states, 0)
    except ValueError:
        return merged[0], False
    is_fp8 = any(map(encodings.get_recipe, states))
    return (merged[0] if digest_state(state) == digest_state(states[0]) else decoded[0].encode(state)), is_fp8


def join_states(values: list[Any], path: str) -> Any:
    return reshard_state(values, 0, 1, path)[0]


def digest_state(state: Any) -> bytes:
    """A digest of the values. A pickle names each storage by its address, so equal states have other bytes."""
    return fingerprint(state, lambda tensor: _values(tensor).tobytes())


def _values(tensor: StoredTensor) -> Array:
    record, start, size = tensor.span
    if record.data is not None and len(tensor.shape) == 1 and tensor.strides == (1,):  # there can be millions
        return np.frombuffer(record.data[start : start + size], NUMPY[tensor.dtype])
    return read_values(tensor)


def _stack_tensors(tensors: list[Any]) -> Array:
    if not all(isinstance(tensor, StoredTensor) and tensor.shape == tensors[0].shape for tensor in tensors):
        raise ValueError("the ranks' states have different shapes")
    return np.stack([to_numeric(_values(tensor)) for tensor in tensors])


def _like(tensor: StoredTensor, values: Array) -> StoredTensor:
    out = np.empty(tensor.shape, NUMPY[tensor.dtype])
    assign(out, np.asarray(values))
    return StoredTensor.of(out)


def _join(states: list[Any], depth: int) -> Any:
    first, entries = states[0], [encodings.to_dict(state) for state in states]
    if not entries[0] or depth > 3:
        return first
    if not encodings.list_directions(first):
        return first | {key: _join([each.get(key) for each in entries], depth + 1) for key in entries[0]}
    changes: dict[str, Any] = {}
    for direction in encodings.list_directions(first):
        scale, history, inverse = (f"{kind}_{direction}" for kind in ("scale", "amax_history", "scale_inv"))
        scales, histories = (_stack_tensors([each.get(key) for each in entries]) for key in (scale, history))
        # A rank that has seen nothing in a column still has the initial scale of 1 there, which bounds nothing.
        is_used = histories.reshape(len(states), -1, scales[0].size).any(axis=1).reshape(scales.shape)
        smallest = np.where(is_used | ~is_used.any(axis=0), scales, np.inf).min(axis=0)
        changes[history] = _like(entries[0][history], histories.max(axis=0))
        changes[scale] = _like(entries[0][scale], smallest)
        if isinstance(entries[0].get(inverse), StoredTensor):
            with np.errstate(divide="ignore"):
                own = to_numeric(_values(entries[0][inverse]))
                changes[inverse] = _like(entries[0][inverse], np.where(smallest == scales[0], own, 1 / smallest))
    if encodings.measure_buffer(first):
        changes[encodings.GLOBAL_BUFFER] = _join_buffers(
            [encodings.to_dict(e.get(encodings.GLOBAL_BUFFER)) for e in entries]
        )
    return encodings.with_changes(first, changes)


def _join_buffers(buffers: list[dict[Any, Any]]) -> dict[Any, Any]:
    """They hold the last step's amaxes."""
    result = dict(buffers[0])
    for key in buffers[0]:
        lists: list[Any] = [buffer.get(key) for buffer in buffers]
        if all(isinstance(amaxes, list) for amaxes in lists):
            result[key] = [_like(same[0], _stack_tensors(list(same)).max(axis=0)) for same in zip(*lists, strict=True)]
    return result
