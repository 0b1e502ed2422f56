"""Every error that unickpt raises on purpose. A message gives the file, the cause and what to do."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from unickpt.terminal import printable_lines

RESTORE = "Copy the file again from where it was saved, or use an earlier checkpoint."
SALVAGE = "`unickpt convert --weights-only`"  # named in full, since jobs and other commands lack the flag
_LISTED = 12


class Problem(str):
    """A message with the parts that code may ask for, so that none has to read its text."""

    path: str  # the one file that is at fault, if that is known
    cause: str  # the message without its remedy

    def __new__(cls, cause: str, remedy: str = "", path: str = "") -> "Problem":
        problem = super().__new__(cls, f"{cause} {remedy}" if remedy else cause)
        problem.path, problem.cause = path, cause
        return problem


def as_problem(message: str) -> Problem:
    return message if isinstance(message, Problem) else Problem(message)


class UnickptError(Exception):
    """The base class. `problems` holds one message for each thing that is wrong."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    @property
    def shown(self) -> list[str]:
        hidden = len(self.problems) - _LISTED
        return [
            *self.problems[:_LISTED],
            *([f"... and {hidden} more; `unickpt verify` lists all."] if hidden > 0 else []),
        ]

    def __str__(self) -> str:
        return "\n".join(map(printable_lines, self.shown))


class CheckpointNotFoundError(UnickptError):
    """The path holds no checkpoint."""


class AmbiguousCheckpointError(UnickptError):
    """The path holds several checkpoints and nothing says which is meant."""


class DamagedCheckpointError(UnickptError):
    """Files are missing, corrupt, or do not belong together."""


class UnsupportedCheckpointError(UnickptError):
    """The checkpoint is intact, but cannot be read rightly."""


class UnsafeCheckpointError(UnickptError):
    """A file refers to code that is not trusted, or exceeds a limit."""


class PlacementError(UnickptError):
    """A rules file is wrong, or nothing says how a tensor is sharded across ranks."""


class ModelMismatchError(UnickptError):
    """The live model or optimizer is not the one that was saved."""


class UnsupportedEngineError(UnickptError):
    """The plugin does not know how this engine keeps its state."""


class OutputError(UnickptError):
    """The output cannot be written."""


class WorkerLostError(UnickptError):
    """Another process of the job died or cannot be reached."""


class UsageError(UnickptError, ValueError):
    """An argument is wrong."""


class UnknownTensorError(UnickptError, KeyError):
    """The checkpoint has no tensor or state of that name."""


class StorageFailure(UnickptError):
    """The storage did not answer. The data may be sound, so finished work is worth keeping."""


class StorageError(StorageFailure):
    """An object store refused a request or cannot be reached. That says nothing about the checkpoint."""


class ReadFailure(StorageFailure, DamagedCheckpointError):
    """A source could not be read."""


class WriteFailure(StorageFailure, OutputError):
    """An output could not be written, though its disk has room."""


def changed_error(path: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(
        f"{path}: changed while it was being read. Wait until the job has finished saving, and try again."
    )


def missing_error(path: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"{path}: is missing, or was deleted while it was being read. {RESTORE}")


def busy_error(destination: str) -> OutputError:
    return OutputError(f"{destination}: another conversion is writing it now. Wait for that, or choose another output.")


def raise_all(errors: Sequence[UnickptError]) -> None:
    """Raises any as one error, of the first one's class."""
    if errors:
        raise type(errors[0])(*dict.fromkeys(problem for error in errors for problem in error.problems))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(items: Sequence[object], most: int = 5) -> str:
    """Join the first few items for a message."""
    shown = ", ".join(str(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


class Malformed(ValueError):
    """What a file says contradicts itself. The code that knows the file's path reports it as damage."""


_SLIPS = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError)


@contextmanager
def interpreting(path: str, what: str) -> Iterator[None]:
    """Reports an unforeseen error in a whole reader or planner, where it is as likely ours as the checkpoint's."""
    try:
        yield
    except UnickptError:
        raise
    except Malformed:
        with parsing(path, what):
            raise
    except _SLIPS as error:
        raise UnsupportedCheckpointError(
            f"{path}: unickpt cannot make sense of it as {what} ({type(error).__name__}: {str(error)[:200]}). Either "
            "it holds something that this release does not know, or this is a bug in unickpt. Nothing was changed. "
            "Please report it."
        ) from error


@contextmanager
def blaming(path: str) -> Iterator[None]:
    """Records that any damage which is found inside is this file's alone."""
    try:
        yield
    except DamagedCheckpointError as error:
        error.args = error.problems = tuple(Problem(problem, path=path) for problem in error.problems)
        raise


@contextmanager
def parsing(path: str, what: str) -> Iterator[None]:
    """Reports contents of the wrong structure as damage. It goes around code that takes fields from one file."""
    try:
        yield
    except UnickptError:
        raise
    except _SLIPS as error:
        cause = str(error) if isinstance(error, Malformed) else f"{type(error).__name__}: {str(error)[:200]}"
        raise DamagedCheckpointError(f"{path}: is not laid out as {what} ({cause}). {RESTORE}") from error


def cannot_reshape(path: str, cause: str) -> UnsupportedCheckpointError:
    return UnsupportedCheckpointError(
        f"{path}: cannot be reshaped exactly: {cause}. In a DeepSpeed job the plugin reads the layout from the "
        "live engine instead: launch it with `python -m unickpt.run SCRIPT`, or call unickpt.load()."
    )
