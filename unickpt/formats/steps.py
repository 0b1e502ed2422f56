"""Reads the step of the checkpoint that a pointer names, before an output takes the pointer over."""

from unickpt.errors import StorageFailure, UnickptError
from unickpt.formats.locate import Located
from unickpt.formats.options import ReadOptions
from unickpt.formats.registry import recognise


def read_step(folder: str) -> int | None:
    """0 for weights that have no step. None if the folder cannot be read as a checkpoint."""
    if (found := recognise(folder)) is None:
        return None
    for weights_only in (True, False):  # the quick way first; only the optimizer may have a count
        try:
            index = Located(folder, found).read(ReadOptions(weights_only=weights_only, salvage=weights_only))
        except StorageFailure:
            raise
        except UnickptError:
            return None
        if (step := index.progress.recorded_step) is not None:
            return step
    return None if index.obstacles else 0
