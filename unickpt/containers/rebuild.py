"""The calls in a pickle that stand for plain data or for tensors."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from unickpt.containers.unpickler import make_hashable
from unickpt.core import limits
from unickpt.core.dtypes import FLOATS, NUMPY, STORAGE_CLASSES, itemsize
from unickpt.core.geometry import as_shape, extent
from unickpt.core.objects import Global, Inert, LargeBytes, Size, Storage, StoredTensor, walk
from unickpt.errors import UnsupportedCheckpointError

QUANTISED_STORAGES = dict.fromkeys(("QUInt8Storage", "QUInt4x2Storage", "QUInt2x4Storage"), "uint8") | {
    "QInt8Storage": "int8",
    "QInt32Storage": "int32",
}
_STORAGE_DTYPES = {name: dtype for dtype, name in STORAGE_CLASSES.items()} | QUANTISED_STORAGES
_STORAGE_DTYPES["UntypedStorage"] = "uint8"
_PLAIN_TENSOR_TYPES = (Global("torch", "Tensor"), Global("torch.nn.parameter", "Parameter"))
DISTRIBUTED_TENSORS = ("DTensor", "ShardedTensor")
_LARGEST_BROADCAST = 1 << 31


@dataclass(frozen=True, eq=False, slots=True)
class SwappedTensor(StoredTensor):
    """The empty tensor that DeepSpeed's NVMe offload leaves of one whose values are in a swap file."""

    swap_id: str = ""


def get_storage_dtype(storage_class: Global) -> str:
    return _STORAGE_DTYPES[storage_class.name]


def _tensor(storage: Storage, offset: Any, shape: Any, strides: Any, grad: Any, dtype: str, flags: Any) -> Any:
    if flags:  # lazy conjugation or negation changes what the bytes mean
        return NotImplemented
    tensor = StoredTensor(storage.record, dtype, as_shape(shape), as_shape(strides), as_shape((offset,))[0], bool(grad))
    size = extent(tensor.shape, tensor.strides) * (width := itemsize(dtype))
    if (size and offset * width + size > storage.record.size) or prod(filter(None, shape)) > max(
        size, _LARGEST_BROADCAST
    ):
        raise ValueError(f"a tensor of shape {tensor.shape} claims more bytes than its storage has")
    return tensor


def _tensor_v2(
    storage: Storage, offset: Any, shape: Any, strides: Any, grad: Any = False, hooks: Any = None, flags: Any = None
) -> Any:
    return _tensor(
        storage=storage, offset=offset, shape=shape, strides=strides, grad=grad, dtype=storage.dtype, flags=flags
    )


def _tensor_v3(
    storage: Storage, offset: Any, shape: Any, strides: Any, grad: Any, hooks: Any, dtype: Global, flags: Any = None
) -> Any:
    return (
        _tensor(storage=storage, offset=offset, shape=shape, strides=strides, grad=grad, dtype=dtype.name, flags=flags)
        if dtype.name in NUMPY
        else NotImplemented
    )


def _parameter(data: Any, grad: Any, *_: Any) -> Any:
    if not isinstance(data, StoredTensor):
        return NotImplemented
    return replace(data, requires_grad=bool(grad), is_parameter=True)


def _with_attributes(maker: Any, tensor_type: Any, args: Any, attributes: Any) -> Any:
    """A tensor that had attributes set on it, which are bookkeeping of the job that saved it, or a wrapper."""
    if not isinstance(maker, Global) or not isinstance(tensor_type, Global):
        return NotImplemented
    if maker.name == "_rebuild_wrapper_subclass":
        return NotImplemented if tensor_type.name in DISTRIBUTED_TENSORS else _unwrap(args, attributes)
    tensor = call(maker, tuple(args)) if maker.name.startswith("_rebuild_tensor") else None
    swap_id = attributes.get("ds_id") if isinstance(attributes, dict) else None
    if isinstance(tensor, StoredTensor) and tensor.shape == (0,) and isinstance(swap_id, str):
        tensor = SwappedTensor(tensor.record, tensor.dtype, tensor.shape, tensor.strides, swap_id=swap_id)
    is_exact = isinstance(tensor, StoredTensor) and tensor.dtype in FLOATS and not _tensors_in(attributes)
    return tensor if tensor is not None and (tensor_type in _PLAIN_TENSOR_TYPES or is_exact) else NotImplemented


def _tensors_in(value: Any) -> list[StoredTensor]:
    return [found for found, _ in walk(value) if isinstance(found, StoredTensor)]


def _unwrap(args: Any, attributes: Any) -> Any:
    """Beside `_tensor`, torchao keeps only scales for casting it later. In other classes a scale may apply to it."""
    tensors = _tensors_in(attributes)
    inner = Inert(None, state=attributes).attributes.get("_tensor", tensors[0] if len(tensors) == 1 else None)
    if isinstance(inner, StoredTensor) and inner.dtype in FLOATS and inner.shape == tuple(args[2]):
        return inner
    return NotImplemented


def get_tensor_class(value: Any) -> Global | None:
    """The class, if this is a tensor of a kind whose values cannot be told from its bytes alone."""
    while isinstance(value, Inert) and value.kind.startswith("torch._utils._rebuild_parameter") and value.args:
        value = value.args[0]
    if not isinstance(value, Inert) or (not _tensors_in(value) and not value.kind.startswith("torch._utils._rebuild")):
        return None
    names = [found for found, _ in walk((value.maker, value.args)) if isinstance(found, Global)]
    own = [name for name in names if not name.module.startswith(("torch._utils", "torch._tensor", "builtins"))]
    return own[0] if own and value.kind != "torch._utils._rebuild_qtensor" else next(iter(names), None)


class LowBitStateError(UnsupportedCheckpointError):
    """Only the optimizer's state is quantised."""


def quantised_error(path: str, name: str, kind: Global) -> UnsupportedCheckpointError:
    return UnsupportedCheckpointError(
        f"{path}: {name} is a {kind}, which holds quantised or otherwise encoded data, not the high-precision values. "
        "Save the model before it is quantised, or dequantise it with the package that made it."
    )


def _from_accelerator(data: Any, *_: Any) -> Any:
    return data if isinstance(data, StoredTensor) else NotImplemented


def _latin1(text: str | LargeBytes, encoding: str) -> Any:
    if isinstance(text, LargeBytes):
        return text
    return text.encode("latin1") if encoding == "latin1" else NotImplemented


def _bytearray(data: Any = b"", *more: Any) -> Any:
    return bytearray(data) if isinstance(data, bytes) and not more else NotImplemented


_BUILDERS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": lambda pairs=(): OrderedDict(
        [(make_hashable(key), value) for key, value in pairs] if pairs else ()
    ),
    "builtins.set": lambda values=(): set(map(make_hashable, values)),
    "builtins.frozenset": lambda values=(): frozenset(map(make_hashable, values)),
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
    builder = _BUILDERS.get(f"{maker.module}.{maker.name}") if isinstance(maker, Global) else None
    built = builder(*args) if builder else NotImplemented
    return Inert(maker, args) if built is NotImplemented else built
