"""Arrays in memory as shards, so that the arithmetic can be tested without files."""

import numpy as np

from unickpt.core.objects import StoredTensor
from unickpt.transfer.reader import ViewReader


def shard(array):
    return StoredTensor.of(np.array(array, order="C")).shard


def read(view, elements=None):
    with ViewReader() as reader:
        return reader.read(view, elements)


def counting(shape):
    return np.arange(1, 1 + int(np.prod(shape)), dtype="float32").reshape(shape)
