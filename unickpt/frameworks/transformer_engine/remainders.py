"""The masters of Transformer Engine's Adam with `store_param_remainders`.

The bf16 weight is an fp32 master's upper half, plus 1 if the lower half is negative as an int16. That is the remainder.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from unickpt.core.dtypes import Array
from unickpt.core.geometry import Box
from unickpt.core.view import Input, View


def round_half_away(masters: Array) -> Array:
    """Their weights, as fp32. Unlike torch's cast, it rounds a tie away from zero."""
    return ((masters.view(np.uint32) + np.uint32(0x8000)) & np.uint32(0xFFFF0000)).view(np.float32)


@dataclass(frozen=True)
class _Master:
    weight: View
    remainder: View

    def list_inputs(self, box: Box) -> list[Input]:
        return [Input(self.weight.crop(box), "float32"), Input(self.remainder.crop(box), "int32")]

    def compute(self, box: Box, values: Iterator[Array], dtype: str) -> Array:
        result: Array = next(values).view(np.int32) + next(values)
        return result.view(np.float32)


@dataclass(frozen=True)
class _Half:
    master: View
    is_weight: bool

    def list_inputs(self, box: Box) -> list[Input]:
        return [Input(self.master.crop(box), "float32")]

    def compute(self, box: Box, values: Iterator[Array], dtype: str) -> Array:
        masters = next(values)
        return round_half_away(masters) if self.is_weight else masters.view(np.int32).astype(np.int16)


def join_master(weight: View, remainder: View) -> View:
    """The remainders may be int16, or the same numbers as floats."""
    return View.computed(weight.name, weight.shape, "float32", _Master(weight, remainder))


def to_weight(master: View) -> View:
    return View.computed(master.name, master.shape, "bfloat16", _Half(master, is_weight=True))


def to_remainder(master: View) -> View:
    return View.computed(master.name, master.shape, "int16", _Half(master, is_weight=False))
