"""Reshard a checkpoint to any world size or layout. The names here are public; everything below them is internal."""

import importlib
from typing import TYPE_CHECKING

from unickpt.errors import (
    AmbiguousCheckpointError,
    CheckpointNotFoundError,
    DamagedCheckpointError,
    ModelMismatchError,
    OutputError,
    PlacementError,
    StorageError,
    UnickptError,
    UnknownTensorError,
    UnsafeCheckpointError,
    UnsupportedCheckpointError,
    UnsupportedEngineError,
    UsageError,
    WorkerLostError,
)

if TYPE_CHECKING:
    from unickpt.api.average import average
    from unickpt.api.checkpoint import Checkpoint, TensorInfo, open
    from unickpt.api.convert import convert
    from unickpt.api.diff import Comparison, Difference, diff
    from unickpt.api.load import install, load, storage_reader, uninstall
    from unickpt.api.reshape import reshape
    from unickpt.api.verify import verify
    from unickpt.api.writing import Result
    from unickpt.checkpoint.verify import Verification
    from unickpt.core.account import AccountEntry
    from unickpt.core.layout import Layout

__version__ = "0.2.0"
__all__ = [
    "AccountEntry",
    "AmbiguousCheckpointError",
    "Checkpoint",
    "CheckpointNotFoundError",
    "Comparison",
    "DamagedCheckpointError",
    "Difference",
    "Layout",
    "ModelMismatchError",
    "OutputError",
    "PlacementError",
    "Result",
    "StorageError",
    "TensorInfo",
    "UnickptError",
    "UnknownTensorError",
    "UnsafeCheckpointError",
    "UnsupportedCheckpointError",
    "UnsupportedEngineError",
    "UsageError",
    "Verification",
    "WorkerLostError",
    "average",
    "convert",
    "diff",
    "install",
    "load",
    "open",
    "reshape",
    "storage_reader",
    "uninstall",
    "verify",
]

# A command imports only what it uses, since the start is a good part of a small conversion's time.
_MODULES = {
    "api.average": "average",
    "api.checkpoint": "Checkpoint TensorInfo open",
    "api.convert": "convert",
    "api.diff": "Comparison Difference diff",
    "api.load": "install load storage_reader uninstall",
    "api.reshape": "reshape",
    "api.verify": "verify",
    "api.writing": "Result",
    "core.account": "AccountEntry",
    "core.layout": "Layout",
    "checkpoint.verify": "Verification",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names.split():
                return getattr(importlib.import_module(f"unickpt.{module}"), name)
        raise AttributeError(f"module 'unickpt' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *__all__]
