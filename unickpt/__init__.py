"""Resume a training run on any layout, exactly. The names here are public; everything below them is internal."""

from unickpt.api.checkpoint import Checkpoint, TensorInfo, open
from unickpt.api.convert import convert
from unickpt.api.diff import Comparison, Difference, diff
from unickpt.api.load import install, load, uninstall
from unickpt.api.reshape import reshape
from unickpt.api.verify import verify
from unickpt.api.writing import Result
from unickpt.core.layout import Layout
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
from unickpt.formats.verification import Verification

__version__ = "0.1.0"
__all__ = [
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
    "TensorInfo",
    "UnickptError",
    "UnknownTensorError",
    "UnsafeCheckpointError",
    "UnsupportedCheckpointError",
    "UnsupportedEngineError",
    "UsageError",
    "Verification",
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
