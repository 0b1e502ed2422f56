"""What is wrong with a checkpoint, or worth knowing about it."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from unickpt.errors import UnickptError, UnsupportedCheckpointError

Severity = Literal["warning", "suspect", "unread", "uncuttable", "unusable"]


class Issue(NamedTuple):
    """One finding.

    A `suspect` is a sign of damage that --no-strict overrules. `unread` is an optimizer that the index lacks, and an
    output would too. `uncuttable` state holds only on the layout that saved it. An `unusable` checkpoint can still be
    described and verified.
    """

    severity: Severity
    problems: tuple[str, ...]
    error_type: type[UnickptError] = UnsupportedCheckpointError

    @classmethod
    def each(cls, severity: Severity, messages: Iterable[str]) -> list["Issue"]:
        return [cls(severity, (message,)) for message in messages]

    @classmethod
    def unusable(cls, error: UnickptError) -> "Issue":
        return cls("unusable", error.problems, type(error))

    @classmethod
    def uncuttable(cls, path: str, cause: str) -> "Issue":
        return cls("uncuttable", (f"{path}: {cause}, so it cannot be cut for another layout.",))
