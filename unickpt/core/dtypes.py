"""Element types, under torch's names.

Types that numpy lacks travel as unsigned integers that are labelled with their name. `ml_dtypes` has the real
types, but can take two seconds to import, so it is used only for arrays that users get.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

STORAGE_CLASSES = {
    "float64": "DoubleStorage",
    "float32": "FloatStorage",
    "float16": "HalfStorage",
    "bfloat16": "BFloat16Storage",
    "int64": "LongStorage",
    "int32": "IntStorage",
    "int16": "ShortStorage",
    "int8": "CharStorage",
    "uint8": "ByteStorage",
    "bool": "BoolStorage",
    "complex64": "ComplexFloatStorage",
    "complex128": "ComplexDoubleStorage",
}
_CARRIERS = {"bfloat16": "uint16"} | dict.fromkeys(
    ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"), "uint8"
)

NUMPY: dict[str, np.dtype[Any]] = {
    name: np.dtype(_CARRIERS[name], metadata={"name": name}) if name in _CARRIERS else np.dtype(name)
    for name in (*STORAGE_CLASSES, *_CARRIERS, "uint16", "uint32", "uint64")
}
_BY_RANGE = ("float16", "bfloat16", "float32", "float64")
FLOATS = frozenset(_BY_RANGE)
_INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80}


def itemsize(dtype: str) -> int:
    return NUMPY[dtype].itemsize


def same_type(first: np.dtype[Any], second: np.dtype[Any]) -> bool:
    return first == second and first.metadata == second.metadata


def name_of(array: Array) -> str:
    return _get_carried_dtype(array) or array.dtype.name


def _get_carried_dtype(array: Array) -> str | None:
    """Far quicker than numpy's own name of a type."""
    return array.dtype.metadata["name"] if array.dtype.metadata else None


def raw_bytes(array: Array) -> memoryview:
    """A contiguous array's memory."""
    return array.reshape(-1).view(np.uint8).data


def to_user_array(array: Array) -> Array:
    """The same memory under its real type."""
    if not array.dtype.metadata:
        return array
    import ml_dtypes

    typed: Array = array.view(getattr(ml_dtypes, name_of(array)))
    return typed


def to_numeric(array: Array) -> Array:
    """The same values in a type that numpy computes with."""
    if _get_carried_dtype(array) == "bfloat16":
        bits = array.astype(np.uint32)
        bits <<= 16
        return bits.view(np.float32)
    return to_user_array(array).astype(np.float32) if array.dtype.metadata else array


def may_overflow(stored: str, wanted: str) -> bool:
    return stored != wanted and {stored, wanted} <= FLOATS and _BY_RANGE.index(wanted) < _BY_RANGE.index(stored)


def is_all_finite(array: Array) -> bool:
    """Two maxima over the bits, one for each sign, are far quicker than arithmetic in a 16-bit type."""
    if (infinity := _INFINITY_BITS.get(name_of(array))) is None:
        return bool(np.isfinite(array).all())
    positive, negative = array.view(np.int16).max(initial=0), array.view(np.uint16).max(initial=0)
    return bool(positive < infinity and negative < 0x8000 | infinity)


def assign(out: Array, values: Array) -> None:
    """Copy with a cast that rounds as torch's does."""
    with np.errstate(over="ignore", invalid="ignore"):
        if same_type(out.dtype, values.dtype):
            out[...] = values
        elif _get_carried_dtype(out) == "bfloat16":
            _round_to_bfloat16(out, to_numeric(values).astype(np.float32, copy=False))
        else:
            to_user_array(out)[...] = to_numeric(values)


def _round_to_bfloat16(out: Array, values: Array) -> None:
    bits = values.view(np.uint32)
    rounded = np.asarray(bits >> np.uint32(16))
    rounded &= np.uint32(1)  # ties go to even
    rounded += np.uint32(0x7FFF)
    rounded += bits
    rounded >>= np.uint32(16)
    out[...] = rounded
    if np.isnan(values.max(initial=0)):
        out[np.isnan(values)] = 0x7FC0
