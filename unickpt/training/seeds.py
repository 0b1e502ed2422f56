"""Seeds for new ranks, and the states that torch's generators have from a seed."""

import zlib
from typing import Any

import numpy as np

from unickpt.core.objects import StoredTensor
from unickpt.errors import cannot_reshape
from unickpt.transfer.values import read_values

_PHILOX_SIZES = (16, 816)  # both end with the seed and the offset
_MERSENNE_SIZE = 5056
_MERSENNE_WORDS = 624


def derive_seed(step: int, rank: int) -> int:
    """It differs between the ranks of a step. torch's CPU generator uses only 32 bits."""
    return (zlib.crc32(f"unickpt {step}".encode()) + rank) % 2**32


def seed_state(path: str, state: Any, seed: int) -> StoredTensor:
    """A generator's state after `manual_seed`."""
    size, seed = state.span.size if isinstance(state, StoredTensor) else 0, seed % 2**63
    if size in _PHILOX_SIZES:
        return StoredTensor.of(np.append(read_values(state)[:-16], np.array([seed, 0], "<u8").view(np.uint8)))
    if size != _MERSENNE_SIZE:
        raise cannot_reshape(path, "its random state is from a device whose generator unickpt does not know")
    words = np.random.RandomState(seed % 2**32).get_state(legacy=False)["state"]["key"].tolist()
    data = np.zeros(size // 8, "<u8")
    data[: 3 + _MERSENNE_WORDS] = seed, 1 + (1 << 32), 0, *words  # then: one word left, is seeded, at word 0
    return StoredTensor.of(data.view(np.uint8))
