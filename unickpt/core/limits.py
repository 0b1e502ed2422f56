"""Bounds on what a checkpoint may claim, far above real use."""

from collections.abc import Iterator
from contextlib import contextmanager

from unickpt.errors import UnsafeCheckpointError

PICKLE_BYTES = 1 << 33
PICKLE_OPERATIONS = 12_000_000  # or two for every three bytes, which no real pickle reaches
PICKLE_CONTAINERS = 2_000_000  # or one for every six bytes, likewise
RECORDS = 4_000_000
NESTING = 200
TENSORS = 500_000
RANKS = 131_072
LAYERS = 16_384  # or experts in a layer, by a configuration
DIMENSIONS = 32
NAME_LENGTH = 1024
BLOCKS = 4096
VOCABULARY_MULTIPLE = 1 << 20
TEXT_BYTES = 256 << 20


def check(path: str, what: str, amount: int, limit: int) -> None:
    if amount > limit:
        raise UnsafeCheckpointError(
            f"{path}: {what} is past unickpt's limit of {limit:,}, which guards against crafted files. If the job "
            "did save this much, its own framework still loads it; keep such data in a file of its own."
        )


@contextmanager
def bounded_nesting() -> Iterator[None]:
    """Reports recursion as the nesting limit. Data with cycles can be deeper from one entry than from its root."""
    try:
        yield
    except RecursionError:
        check("The checkpoint's training state", "its nesting", NESTING + 1, NESTING)
