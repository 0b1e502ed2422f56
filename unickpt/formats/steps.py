"""Reads the step of the checkpoint that a pointer names, before an output takes the pointer over."""

from unickpt.core.index import Index
from unickpt.errors import StorageFailure, UnickptError
from unickpt.formats.locate import Located
from unickpt.formats.options import ReadOptions
from unickpt.formats.registry import recognise
from unickpt.frameworks.megatron.args import iteration_of


def find_step(index: Index) -> int | None:
    """Megatron's own count, else the trainer's, else the optimizer's."""
    iteration = iteration_of(index) if "args" in index.training.client_state else None
    return next((step for step in (iteration, index.training.steps, index.optimizer_step) if step is not None), None)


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
        if (step := find_step(index)) is not None:
            return step
    return None if index.obstacles else 0
