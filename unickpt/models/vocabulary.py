"""The rows that pad a vocabulary. Megatron pads it to a multiple that grows with TP."""

from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from unickpt.core.dtypes import FLOATS, NUMPY, Array, assign
from unickpt.core.geometry import Box, ceil_div, row_major, with_dim
from unickpt.core.index import Index
from unickpt.core.objects import StoredTensor
from unickpt.core.tensor import Tensor
from unickpt.core.view import Piece, View
from unickpt.core.view_ops import narrow
from unickpt.frameworks.megatron.args import OWN_MULTIPLE, get_megatron
from unickpt.transfer.reader import CHUNK_BYTES, ViewReader

_LANES = 4  # not the number of cores: the order of the sums, and so every bit of the mean, is the same everywhere
_MULTIPLE = "make_vocab_size_divisible_by"


def with_rows(tensor: Tensor, rows: int) -> Tensor:
    """The tensor cut or padded to so many rows. New weights are the mean row, and their optimizer state is zero.

    Padding takes part in Megatron's softmax. A row of zeros can outweigh every real token there; the mean never does.
    """
    box, before = Box.whole(with_dim(tensor.weight.shape, 0, rows)), tensor.weight.shape[0]
    states = {state: view.crop(box) for state, view in tensor.states.items()}
    working = tensor.working and tensor.working.crop(box)
    if rows > before and tensor.weight.numel and tensor.weight.dtype in FLOATS:
        mean = _mean_row(narrow(tensor.weight, 0, 0, tensor.shape[0]))
        states[tensor.weight_state] = _fill_rows(states[tensor.weight_state], before, mean)
        working = working and _fill_rows(working, before, mean)
    return replace(tensor, states=states, working=working)


def _fill_rows(view: View, first: int, row: Array) -> View:
    """The view with this row from `first` on. It is held once, however often it is repeated."""
    assign(rounded := np.empty(row.shape, NUMPY[view.dtype]), row)
    box = Box.whole(view.shape).along(0, first, view.shape[0] - first)
    shard = replace(StoredTensor.of(rounded).shard, shape=box.shape, strides=(0, *row_major(box.shape[1:])))
    return replace(view, pieces=(*view.pieces, Piece(box, (shard,))))


def _mean_row(view: View) -> Array:
    rows, width = view.shape[0], prod(view.shape[1:])
    block = max(CHUNK_BYTES // 4 // width, 1)
    lane = ceil_div(rows, block * _LANES) * block
    with ThreadPoolExecutor(_LANES) as threads:
        sums = [
            threads.submit(copy_context().run, _sum_rows, view, range(start, min(start + lane, rows)), block)
            for start in range(0, rows, lane)
        ]
    mean = np.empty(width, NUMPY[view.dtype])
    assign(mean, np.sum([each.result() for each in sums], axis=0) / rows)
    return mean


def _sum_rows(view: View, rows: range, block: int) -> Array:
    width = prod(view.shape[1:])
    total, buffer = np.zeros(width), np.empty(min(block, len(rows)) * width, np.float32)
    with ViewReader(checksums=False) as reader:  # the copy that follows checks them
        for start in rows[::block]:
            values = buffer[: min(block, rows.stop - start) * width]
            reader.read_into(view, start * width, values)
            total += values.reshape(-1, width).sum(axis=0)
    return total


def count_padded_rows(index: Index, tensor: Tensor) -> int:
    """The rows that the saving job had. A universal folder may store more."""
    return megatron.padded_vocab_size if (megatron := get_megatron(index)) else tensor.weight.shape[0]


def describe_padding_change(name: str, before: int, rows: int, remedy: str) -> str:
    effect = "the trained rows past that are left out" if rows < before else "each new one is the mean row"
    return (
        f"The padded vocabulary of {name} changes from {before} to {rows} rows, and {effect}. Where padding takes part "
        f"in the softmax, the loss shifts slightly. {remedy}"
    ).rstrip()


def describe_lacking_padding(name: str) -> str:
    return f"The checkpoint lacks the padding rows of {name}. Each is the mean row now."


def describe_live_padding(index: Index, tensor: Tensor, rows: int, tp: int) -> str | None:
    """A note if a job that has `rows` in all pads differently."""
    if (before := count_padded_rows(index, tensor)) == rows:
        return None if tensor.weight.shape[0] >= rows else describe_lacking_padding(tensor.name)
    if before % tp:
        remedy = f"No --make-vocab-size-divisible-by keeps that size at TP{tp}; a TP that divides {before} can."
    else:
        remedy = f"To keep the size, launch Megatron with --make-vocab-size-divisible-by {before // tp}."
    return describe_padding_change(tensor.name, before, rows, remedy)


def with_multiple(args: dict[str, Any], multiple: int | None, is_resharded: bool) -> dict[str, Any]:
    """The arguments with a new multiple. It would blow the size up at another TP, so the job's own is remembered."""
    if _MULTIPLE not in args:
        return args
    own = args.get(OWN_MULTIPLE, args[_MULTIPLE])
    if multiple:
        return args | {_MULTIPLE: multiple, OWN_MULTIPLE: own}
    return (
        {key: value for key, value in args.items() if key != OWN_MULTIPLE} | {_MULTIPLE: own} if is_resharded else args
    )
