"""Formulas that turn quantised codes and their scales into weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np

from unickpt.core.dtypes import NUMPY, Array, assign, itemsize, to_numeric
from unickpt.core.geometry import Box, Shape, ceil_div
from unickpt.core.view import Input, View

_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
_BYTES = np.arange(256, dtype=np.uint8)


def _cover(box: Box, block: Shape) -> Box:
    """The blocks that a box meets."""
    origin = tuple(start // size for start, size in zip(box.origin, block, strict=True))
    ends = (ceil_div(start + count, size) for start, count, size in zip(*box, block, strict=True))
    return Box(origin, tuple(end - start for start, end in zip(origin, ends, strict=True)))


def _cast(values: Array, dtype: str) -> Array:
    assign(result := np.empty(values.shape, NUMPY[dtype]), values)
    return result


@cache
def _list_values(dtype: str) -> Array:
    """Of each byte."""
    return to_numeric(_BYTES.view(NUMPY[dtype])).astype(np.float32)


@dataclass(frozen=True)
class BlockScaled:
    """One-byte codes, times one scale for each block of a matrix. The last blocks may be short."""

    codes: View
    scales: View
    block: Shape  # 1 for the dimensions of a stack

    def list_inputs(self, box: Box) -> list[Input]:
        return [Input(self.codes.crop(box), self.codes.dtype), Input(self.scales, "float32", _cover(box, self.block))]

    def compute(self, box: Box, values: Iterator[Array], dtype: str) -> Array:
        """A block has far more elements than codes, so those are scaled and rounded, and then looked up."""
        codes, scales = values
        scales = np.exp2(scales - 127) if self.scales.dtype == "uint8" else scales
        (height, width), result = self.block[-2:], np.empty(box.shape, NUMPY[dtype])
        top, left = box.origin[-2] % height, box.origin[-1] % width
        starts = (np.arange(left, left + box.shape[-1]) // width) * 256
        for *stack, at in np.ndindex(scales.shape[:-1]):
            rows = (*stack, slice(max(at * height - top, 0), (at + 1) * height - top))
            table = _cast(scales[(*stack, at)][:, None] * _list_values(self.codes.dtype), dtype)
            table.take(codes[rows].view(np.uint8) + starts, out=result[rows], mode="clip")
        return result


@cache
def _list_microscaled(dtype: str) -> tuple[Array, Array]:
    """The values of a byte's low and high half, by its exponent and the byte."""
    with np.errstate(over="ignore"):
        low, high = (np.ldexp(_E2M1[half], np.arange(-127, 129)[:, None]) for half in (_BYTES & 15, _BYTES >> 4))
    return _cast(low, dtype), _cast(high, dtype)


@dataclass(frozen=True)
class Microscaled:
    """A stack of MXFP4 matrices, transposed. A byte has two E2M1 values, and a group of bytes a biased exponent."""

    blocks: View  # [stack, columns, groups, bytes]
    exponents: View  # [stack, columns, groups]

    def list_inputs(self, box: Box) -> list[Input]:
        size = self.blocks.shape[-1]
        groups = _cover(Box(*((each[0], each[2], each[1]) for each in box)), (1, 1, 2 * size))
        whole = Box((*groups.origin, 0), (*groups.shape, size))
        return [Input(self.blocks.crop(whole), "uint8"), Input(self.exponents.crop(groups), "uint8")]

    def compute(self, box: Box, values: Iterator[Array], dtype: str) -> Array:
        blocks, exponents = (np.ascontiguousarray(np.moveaxis(each, 1, -1)) for each in values)
        result = np.empty((*blocks.shape[:3], 2, blocks.shape[3]), NUMPY[dtype])
        for group in np.ndindex(blocks.shape[:2]):
            codes = blocks[group] + (exponents[group].astype(np.intp) << 8)
            for half, table in enumerate(_list_microscaled(dtype)):
                result[group][:, half] = table.take(codes, mode="clip")
        first = box.origin[1] % (2 * blocks.shape[2])
        return result.reshape(box.shape[0], -1, box.shape[2])[:, first : first + box.shape[1]]


@dataclass(frozen=True)
class TableScaled:
    """bitsandbytes' blocks of a flat tensor: each code's entry in a table, times its block's scale, plus an offset.

    The `source` has `bits` for each code, the high half of a byte first, in any type. With 0 bits it is the weights
    from before they were quantised, which get the nearest entry again.
    """

    source: View
    bits: int
    table: View
    scales: View
    block: int
    dtype: str  # of the quantised model, to which the result is rounded
    offset: float = 0.0

    def list_inputs(self, box: Box) -> list[Input]:
        blocks = _cover(box, (self.block,))
        size = self.block * self.bits // (8 * itemsize(self.source.dtype)) or self.block
        start = blocks.origin[0] * size
        part = self.source.crop(Box((start,), (min(blocks.shape[0] * size, self.source.numel - start),)))
        return [
            Input(part, part.dtype if self.bits else self.dtype),
            Input(self.table, "float32", Box.whole(self.table.shape)),
            Input(self.scales.crop(blocks), "float32"),
        ]

    def compute(self, box: Box, values: Iterator[Array], dtype: str) -> Array:
        codes, table, scales = values
        codes = codes.view(np.uint8) if self.bits else to_numeric(codes)
        codes = np.stack([codes >> 4, codes & 15], -1) if self.bits == 4 else codes
        codes = np.pad(codes.reshape(-1), (0, scales.size * self.block - codes.size)).reshape(-1, self.block)
        if not self.bits:
            table, weights = np.sort(table), codes.astype(np.float32)
            weights *= 1 / np.abs(weights).max(1, keepdims=True).clip(min=1e-38)
            codes = np.searchsorted((table[1:] + table[:-1]) / 2, weights)
        first, result = box.origin[0] % self.block, table[codes] * scales[:, None] + np.float32(self.offset)
        return _cast(result.reshape(-1)[first : first + box.shape[0]], self.dtype)


@dataclass(frozen=True)
class RowScaled:
    """bitsandbytes' int8: codes times their row's largest value, over 127. Weights in place of codes are quantised."""

    source: View
    largest: View

    def list_inputs(self, box: Box) -> list[Input]:
        dtype = "int8" if self.source.dtype == "int8" else "float16"
        return [Input(self.source.crop(box), dtype), Input(self.largest, "float32", Box(*(x[:1] for x in box)))]

    def compute(self, box: Box, values: Iterator[Array], dtype: str) -> Array:
        codes, largest = next(values).astype(np.float32), next(values)[:, None]
        if self.source.dtype != "int8":
            codes = np.rint(codes * (127 / largest.clip(min=1e-30)))
        result: Array = codes * largest * np.float32(1 / 127)
        return result
