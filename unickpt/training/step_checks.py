"""Sets an optimizer's step against the trainer's count of steps, where they are in different files."""

from collections.abc import Collection
from typing import Any, Literal, NamedTuple

from unickpt.core.objects import fields, number
from unickpt.core.report import Issue
from unickpt.errors import RESTORE

Verdict = Literal["same step", "other step", "optimizer ahead", "optimizer behind"]


class SavedStep(NamedTuple):
    """How far the optimizer in one file has come."""

    path: str
    step: int | None
    learning_rates: list[Any]


def compare_steps(optimizer: SavedStep, counts: Collection[int], scheduler: Any) -> Verdict:
    """Whether an optimizer fits the trainer's file, which gives the fitting `counts` of steps and the `scheduler`.

    An optimizer that was reset in mid-run is behind as well. Only a moving learning rate tells it apart.
    """
    if optimizer.step in counts:
        return "same step"
    last, first = (_rates(fields(scheduler).get(key)) for key in ("_last_lr", "base_lrs"))
    own = _rates(optimizer.learning_rates)
    if last and own and own.isdisjoint(last):
        return "other step"
    if optimizer.step is None or not counts or (last and own and last != first and _moves_every_step(scheduler)):
        return "same step"
    return "optimizer ahead" if optimizer.step > max(counts) else "optimizer behind"


def _rates(values: Any) -> set[float]:
    return {rate for rate in map(number, values) if isinstance(rate, float)} if isinstance(values, list) else set()


def _moves_every_step(scheduler: Any) -> bool:
    """These stay at one rate for many steps."""
    return fields(scheduler).keys().isdisjoint(("step_size", "milestones", "patience", "total_iters"))


def describe(optimizer: SavedStep, counter_path: str, count: int) -> str:
    step = "has another learning rate" if optimizer.step is None else f"has taken {optimizer.step} steps"
    return f"{counter_path}: is at step {count}, but the optimizer in {optimizer.path} {step}."


def list_issues(verdict: Verdict, facts: str, may_be_torn: bool) -> list[Issue]:
    """A verdict's issue. `may_be_torn` is for a folder that saves overwrite, where a cut one leaves old shards."""
    if verdict == "same step":
        return []
    unless = ", unless the job reset its optimizer in mid-run" if verdict == "optimizer behind" else ""
    unless = ", unless the job set the count itself" if verdict == "optimizer ahead" else unless
    message = f"{facts} They are from different saves{unless}."
    if verdict == "optimizer behind" and not may_be_torn:
        return Issue.each("warning", [message])
    return Issue.each("suspect", [f"{message} {RESTORE}"])
