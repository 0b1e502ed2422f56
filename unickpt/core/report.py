"""What a reader, a transform or a writer has to tell: issues, notes, and the items that it leaves out on purpose."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from unickpt.core.tensor import Tensor
from unickpt.core.view import View
from unickpt.errors import UnickptError, UnsupportedCheckpointError

Severity = Literal["warning", "suspect", "unread", "not_reshardable", "unusable"]
Item = Literal[
    "weights",
    "optimizer state",
    "optimizer step",
    "step",
    "samples",
    "loss scale",
    "schedule",
    "vocabulary size",
    "client state",
    "extra state",
]
# The only grounds for leaving something out: a flag, a target that has no such thing, or a consumer that has it anyway.
Reason = Literal["asked", "no place", "redundant"]
ITEMS: tuple[Item, ...] = get_args(Item)
TRAINING_ITEMS = frozenset(ITEMS[1:])
SMALL_ITEMS = frozenset(ITEMS[2:])  # those that are neither weights nor one value for each of their elements


class Issue(NamedTuple):
    """One finding.

    A `suspect` is a sign of damage that --no-strict overrules. `unread` is an optimizer that the index lacks, and an
    output would too. `not_reshardable` state holds only on the layout that saved it. An `unusable` checkpoint can
    still be described and verified.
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
    def not_reshardable(cls, path: str, cause: str) -> "Issue":
        return cls("not_reshardable", (f"{path}: {cause}, so it cannot be resharded.",))


@dataclass(frozen=True)
class Omission:
    """An item of the source that is left out."""

    item: Item
    reason: Reason
    cause: str  # for people
    names: Sequence[str] | None = None  # of its tensors or entries; None for all of its kind
    views: Sequence[View] = ()  # the named tensors' data, which no later change of names can hide


@dataclass
class Report:
    """Collects notes and omissions on the way."""

    strict: bool = True
    notes: list[str] = field(default_factory=list)
    omissions: list[Omission] = field(default_factory=list)

    def note(self, text: str) -> None:
        self.notes.append(text)

    def omit(self, item: Item, reason: Reason, cause: str, names: Sequence[str] | None = None) -> None:
        if names is None or names:
            self.omissions.append(Omission(item, reason, cause, names))

    def omit_tensors(self, tensors: Iterable[Tensor], reason: Reason, cause: str) -> None:
        if found := {tensor.name: tensor for tensor in tensors}:
            views = [view for tensor in found.values() for view in tensor.states.values()]
            self.omissions.append(Omission("weights", reason, cause, list(found), views))

    def refuse_if_strict(self, error_type: type[UnickptError], problem: str, condition: str) -> None:
        """Refuses what only the user can know to be right, unless they have said so."""
        if self.strict:
            raise error_type(f"{problem} If {condition}, --no-strict (strict=False) continues.")
        self.note(problem)
