"""The rows that pad a vocabulary."""

from dataclasses import replace

import numpy as np

from unickpt.core.dtypes import NUMPY, assign
from unickpt.core.geometry import Box, with_dim
from unickpt.core.objects import StoredTensor
from unickpt.core.rearranging import narrow
from unickpt.core.tensor import Tensor
from unickpt.core.view import Piece, View
from unickpt.transfer.reader import CHUNK_BYTES, ViewReader


def with_rows(tensor: Tensor, rows: int) -> Tensor:
    """The tensor cut or padded to so many rows. New weights are the mean row, and their optimizer state is zero.

    Padding takes part in Megatron's softmax. A row of zeros can outweigh every real token there; the mean never does.
    """
    shape = with_dim(tensor.weight.shape, 0, rows)
    states = {state: view.crop(Box.whole(shape)) for state, view in tensor.states.items()}
    if (extra := rows - tensor.weight.shape[0]) > 0:
        mean = StoredTensor.of(_mean_row(narrow(tensor.weight, 0, 0, tensor.shape[0]))).shard
        box = Box((rows - extra, 0), (extra, shape[1]))
        padding = Piece(box, (replace(mean, shape=box.shape, strides=(0, 1)),))
        weight = states[tensor.weight_state]
        states[tensor.weight_state] = replace(weight, pieces=(*weight.pieces, padding))
    return replace(tensor, states=states, working=None)


def _mean_row(view: View) -> np.ndarray:
    rows, width = view.shape
    total, step = np.zeros(width), max(CHUNK_BYTES // 4 // width, 1) * width
    with ViewReader(checksums=False) as reader:  # the copy that follows checks them
        for start in range(0, view.numel, step):
            block = reader.read(view, range(start, min(start + step, view.numel)), "float32")
            total += block.reshape(-1, width).sum(axis=0)
    mean = np.empty(width, NUMPY[view.dtype])
    assign(mean, total / rows)
    return mean
