"""Resume a training run on any layout, exactly. The names here are public; everything below them is internal."""

from unickpt.api.checkpoint import Checkpoint, open
from unickpt.api.convert import convert
from unickpt.api.diff import diff
from unickpt.api.load import install, load, uninstall
from unickpt.api.reshape import reshape
from unickpt.api.verify import verify
from unickpt.errors import (
    AmbiguousCheckpointError,
    CheckpointNotFoundError,
    DamagedCheckpointError,
    ModelMismatchError,
    OutputError,
    PlacementError,
    UnickptError,
    UnknownTensorError,
    UnsafeCheckpointError,
    UnsupportedCheckpointError,
    UnsupportedEngineError,
    UsageError,
    WorkerLostError,
)

__version__ = "0.1.0"
__all__ = [
    "AmbiguousCheckpointError",
    "Checkpoint",
    "CheckpointNotFoundError",
    "DamagedCheckpointError",
    "ModelMismatchError",
    "OutputError",
    "PlacementError",
    "UnickptError",
    "UnknownTensorError",
    "UnsafeCheckpointError",
    "UnsupportedCheckpointError",
    "UnsupportedEngineError",
    "UsageError",
    "WorkerLostError",
    "convert",
    "diff",
    "install",
    "load",
    "open",
    "reshape",
    "uninstall",
    "verify",
]
