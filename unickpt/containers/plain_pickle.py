"""Writes what `pickle.dumps` does for data with tensors in it: each storage is a small legacy torch file."""

from typing import Any

from unickpt.containers import pickler
from unickpt.containers.torch_load import LEGACY_MAGIC, NESTED_STORAGE
from unickpt.containers.torch_save import make_storage_reference, make_tensor_call
from unickpt.core.objects import Inert, Storage, StoredTensor
from unickpt.core.records import Span

_PROTOCOL = 1001
_SYSTEM = {"protocol_version": _PROTOCOL, "little_endian": True, "type_sizes": {"short": 2, "int": 4, "long": 4}}


def dumps(root: Any) -> bytes:
    """Pickles inert data whose tensors are in memory."""
    return pickler.dumps(root, _substitute)


def _substitute(value: Any) -> Inert:
    if isinstance(value, StoredTensor):
        return make_tensor_call(value, _storage(value.span, value.dtype))
    if isinstance(value, Storage):
        return _storage(Span(value.record, 0, value.record.size), value.dtype)
    raise TypeError(f"cannot save a {type(value).__name__}")


def _storage(span: Span, dtype: str) -> Inert:
    record, start, size = span
    assert record.data is not None
    reference = make_storage_reference("0", dtype, size)
    pickles = map(dumps, (LEGACY_MAGIC, _PROTOCOL, _SYSTEM, pickler.Reference((*reference, None)), ["0"]))
    parts = (*pickles, reference[-1].to_bytes(8, "little"), record.data[start : start + size])
    return Inert(NESTED_STORAGE, (b"".join(parts),))
