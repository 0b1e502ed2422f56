"""Checks that the files of a PyTorch checkpoint are at one step."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from unickpt.core.index import Index
from unickpt.core.objects import StoredTensor, as_count, number
from unickpt.core.optimizer_state import STEP
from unickpt.core.report import Issue
from unickpt.errors import RESTORE
from unickpt.formats.pytorch.names import TRAINING_STATE
from unickpt.formats.pytorch.read.state_dict import StateDict
from unickpt.training import step_checks
from unickpt.training.step_checks import SavedStep


def compare_files(index: Index, saved: StateDict) -> Iterator[Issue]:
    by_file: dict[str, list[int]] = defaultdict(list)
    for tensor in index.tensors.values():
        if isinstance(step := tensor.scalars.get(STEP), StoredTensor) and (count := as_count(step)) is not None:
            by_file[step.record.path].append(count)
    if TRAINING_STATE not in saved.tree:  # an export lays its steps out in the model's order
        yield from _compare_steps(by_file)
    count = as_count(index.training.value("global_steps"))
    if saved.counter_path and by_file and count is not None:
        path = max(by_file, key=lambda path: max(by_file[path]))
        own = SavedStep(
            path, index.optimizer_step, [number(group.options.get("lr")) for group in index.training.groups]
        )
        # fp16 skips steps, and nothing records how many.
        verdict = step_checks.compare_steps(own, {count}, index.training.scheduler)
        yield from step_checks.list_issues(
            verdict, step_checks.describe(own, saved.counter_path, count), may_be_torn=False
        )


def _compare_steps(by_file: dict[str, list[int]]) -> Iterator[Issue]:
    """Parameters can have taken different numbers of steps, but then not file by file."""
    if any(len(set(steps)) > 1 for steps in by_file.values()) or len({steps[0] for steps in by_file.values()}) < 2:
        return
    counts = Counter(step for steps in by_file.values() for step in steps)
    usual = max(counts, key=lambda step: (counts[step], step))
    odd = next(path for path, steps in by_file.items() if steps[0] != usual)
    other = next(path for path, steps in by_file.items() if steps[0] == usual)
    facts = f"{odd}: has its parameters at optimizer step {by_file[odd][0]}, but {other} at step {usual}."
    if len(by_file[odd]) > 1:
        yield Issue("suspect", (f"{facts} They are from different saves. {RESTORE}",))
    else:
        yield Issue(
            "warning", (f"{facts} They are from different saves, unless the job trained these parameters less.",)
        )
