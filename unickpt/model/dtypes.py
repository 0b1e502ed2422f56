"""Element types, under torch's names."""

from typing import Any

import ml_dtypes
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
_FLOAT8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu")

NUMPY: dict[str, np.dtype[Any]] = {
    name: np.dtype(getattr(ml_dtypes, name, name))
    for name in (*STORAGE_CLASSES, *_FLOAT8, "uint16", "uint32", "uint64")
}
FLOATS = frozenset({"float64", "float32", "float16", "bfloat16"})


def itemsize(dtype: str) -> int:
    return NUMPY[dtype].itemsize


def raw_bytes(array: Array) -> memoryview:
    """A contiguous array's memory. The detour serves bfloat16, which the buffer protocol lacks."""
    return array.reshape(-1).view(np.uint8).data
