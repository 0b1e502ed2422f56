"""The calls in a pickle that stand for plain data or for tensors."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from math import prod
from typing import Any

from unickpt.files.unpickler import hashable
from unickpt.model import limits
from unickpt.model.dtypes import NUMPY, STORAGE_CLASSES
from unickpt.model.geometry import Shape
from unickpt.model.objects import Global, Inert, Size, Storage, StoredTensor

_STORAGE_DTYPES = {name: dtype for dtype, name in STORAGE_CLASSES.items()} | {
    "UntypedStorage": "uint8",
    "QUInt8Storage": "uint8",
    "QInt8Storage": "int8",
    "QInt32Storage": "int32",
}
_PLAIN_TENSOR_TYPES = (Global("torch", "Tensor"), Global("torch.nn.parameter", "Parameter"))
_LARGEST_BROADCAST = 1 << 31


def storage_dtype(storage_class: Global) -> str:
    return _STORAGE_DTYPES[storage_class.name]


def as_shape(values: Any) -> Shape:
    """Raises ValueError unless these are a tensor's sizes."""
    if len(values) > limits.DIMENSIONS or not all(type(size) is int and 0 <= size < 2**62 for size in values):
        raise ValueError("a shape is not a short list of sizes")
    return tuple(values)


def _tensor(storage: Storage, offset: Any, shape: Any, strides: Any, grad: Any, dtype: str, flags: Any) -> Any:
    if flags:  # lazy conjugation or negation changes what the bytes mean
        return NotImplemented
    tensor = StoredTensor(storage.record, dtype, as_shape(shape), as_shape(strides), as_shape([offset])[0], bool(grad))
    _, start, size = tensor.span
    if start + size > storage.record.size or prod(n or 1 for n in tensor.shape) > max(size, _LARGEST_BROADCAST):
        raise ValueError(f"a tensor of shape {tensor.shape} claims more bytes than its storage has")
    return tensor


def _tensor_v2(
    storage: Storage, offset: Any, shape: Any, strides: Any, grad: Any = False, hooks: Any = None, flags: Any = None
) -> Any:
    return _tensor(storage, offset, shape, strides, grad, storage.dtype, flags)


def _tensor_v3(
    storage: Storage, offset: Any, shape: Any, strides: Any, grad: Any, hooks: Any, dtype: Global, flags: Any = None
) -> Any:
    return _tensor(storage, offset, shape, strides, grad, dtype.name, flags) if dtype.name in NUMPY else NotImplemented


def _parameter(data: Any, grad: Any, *_: Any) -> Any:
    if not isinstance(data, StoredTensor):
        return NotImplemented
    return replace(data, requires_grad=bool(grad), is_parameter=True)


def _with_attributes(maker: Any, tensor_type: Any, args: Any, attributes: Any) -> Any:
    """A plain tensor that had attributes set on it. They are bookkeeping of the job that saved it."""
    plain = (
        tensor_type in _PLAIN_TENSOR_TYPES and isinstance(maker, Global) and maker.name.startswith("_rebuild_tensor")
    )
    return call(maker, tuple(args)) if plain else NotImplemented


def _from_accelerator(data: Any, *_: Any) -> Any:
    return data if isinstance(data, StoredTensor) else NotImplemented


def _latin1(text: str, encoding: str) -> Any:
    return text.encode("latin1") if encoding == "latin1" else NotImplemented


def _bytearray(data: Any = b"", *more: Any) -> Any:
    return bytearray(data) if isinstance(data, bytes) and not more else NotImplemented


_BUILDERS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": lambda pairs=(): OrderedDict((hashable(key), value) for key, value in pairs),
    "builtins.set": lambda values=(): set(map(hashable, values)),
    "builtins.frozenset": lambda values=(): frozenset(map(hashable, values)),
    "builtins.bytes": lambda *args: NotImplemented if args else b"",
    "builtins.bytearray": _bytearray,
    "_codecs.encode": _latin1,
    "torch.Size": lambda sizes=(): Size(sizes) if len(sizes) <= limits.DIMENSIONS else NotImplemented,
    "torch._utils._rebuild_tensor": _tensor_v2,
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _from_accelerator,
    "torch._tensor._rebuild_from_type_v2": _with_attributes,
}


def call(maker: Any, args: tuple[Any, ...]) -> Any:
    builder = _BUILDERS.get(str(maker)) if isinstance(maker, Global) else None
    built = builder(*args) if builder else NotImplemented
    return Inert(maker, args) if built is NotImplemented else built
