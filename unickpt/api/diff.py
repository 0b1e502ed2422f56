"""`unickpt.diff`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from unickpt.api import training_state
from unickpt.checkpoint.find import locate
from unickpt.checkpoint.open import make_read_options, open_index
from unickpt.checkpoint.session import Also, storage_session
from unickpt.core.dtypes import Array, to_numeric
from unickpt.core.edits import rename_tensors
from unickpt.core.geometry import Box, split_flat_range, with_dim
from unickpt.core.index import Index
from unickpt.core.names import strip_wrappers
from unickpt.core.tensor import Tensor
from unickpt.core.view import View
from unickpt.errors import ModelMismatchError, UnsupportedCheckpointError, UsageError
from unickpt.formats.notices import Notices, check_carried_data, without_checksums
from unickpt.frameworks.megatron.args import get_megatron
from unickpt.models.canonical import Translated
from unickpt.storage import source
from unickpt.storage.source import PathLike
from unickpt.storage.stores import get_access
from unickpt.transfer.pool import Pool
from unickpt.transfer.reader import ViewReader

_CHUNK_ELEMENTS = 1 << 17


@dataclass(frozen=True)
class Difference:
    """One thing in which two checkpoints differ."""

    name: str  # a tensor, or a part of the training state
    state: str | None
    detail: str
    max_abs: float | None = None
    relative: float | None = None  # the norm of the difference, over the larger of the two tensors' norms

    def __str__(self) -> str:
        return f"{self.name}{f' [{self.state}]' if self.state else ''}: {self.detail}"


@dataclass(frozen=True)
class Comparison:
    """What `diff` found."""

    a: str
    b: str
    tensors: int
    differences: list[Difference]  # those of the tensors' values come by their relative size, the largest first
    notes: list[str]  # differences that come with a change of layout or launch, and do not count

    @property
    def same(self) -> bool:
        return not self.differences

    def __bool__(self) -> bool:
        raise TypeError("Ask for .same or .differences: a comparison is neither true nor false.")


def diff(
    a: PathLike,
    b: PathLike,
    *,
    atol: float = 0.0,
    rules: PathLike | None = None,
    strict: bool = True,
    weights_only: bool = False,
    family: PathLike | None = None,
    workers: int | None = None,
    progress: bool = False,
    also: Also = (),
) -> Comparison:
    """Compare two checkpoints of any layouts and formats, tensor by tensor and in their training state.

    Args:
        a, b: The checkpoints, or folders above them.
        atol: How far tensors' elements may differ. The training state is always compared exactly.
        rules: A TOML file that says how TP shards the tensors, where the checkpoint does not.
        strict: False only warns where files do not seem to belong together.
        weights_only: Compare no optimizer or training state.
        family: A TOML file that describes a model of none of the built-in families.
        workers: The number of threads. By default from 4 to 8, or 24 for a bucket.
        progress: Show a progress bar.
        also: Other nodes' folders with the rest of `a`.

    Returns:
        A `Comparison`, with `same` and the `differences`, the largest first.

    Raises:
        CheckpointNotFoundError, AmbiguousCheckpointError: The path holds no checkpoint, or several.
        DamagedCheckpointError: Files are missing or corrupt, or do not belong together.
        UnsupportedCheckpointError: The files are intact, but the result would not be right.
        PlacementError: A rule is wrong, or a tensor has no TP sharding rule.
    """
    if not atol >= 0:
        raise UsageError(f"atol must be 0 or more, not {atol}.")
    options = make_read_options(rules, weights_only, family)
    with storage_session(a, also, beside=[b]) as folder:
        opened = [open_index(locate(path), options, strict, workers) for path in (folder, b)]
        pool = Pool(workers, "Comparing" if progress else None)
        return _compare_all(opened, atol, family, weights_only, Notices(strict), pool)


def _compare_all(
    opened: list[Index], atol: float, family: PathLike | None, weights_only: bool, notices: Notices, pool: Pool
) -> Comparison:
    keys = {job_name: name for index in opened for name, job_name in index.model.job_names.items()}
    first, second = (rename_tensors(index, lambda name: strip_wrappers(keys.get(name, name))) for index in opened)
    if first.tensors.keys() != second.tensors.keys() or get_megatron(first):
        first, second = _under_one_scheme(first, second, family, notices)
    notices.warn([*check_carried_data(first), *check_carried_data(second)])
    differences: list[Difference] = []
    pairs: list[tuple[str, View, View]] = []
    padding: list[tuple[str, View, View]] = []
    seen = set()
    for name in dict.fromkeys([*first.tensors, *second.tensors]):
        one, other = first.model.find(name), second.model.find(name)
        if one is None or other is None:
            differences.append(Difference(name, None, f"only in {'A' if other is None else 'B'}"))
        elif one.shape != other.shape:
            differences.append(Difference(name, None, f"shape {one.shape} in A, {other.shape} in B"))
        elif (one.name, other.name) not in seen:
            seen.add((one.name, other.name))
            differences += _pair_states(one, other, pairs, padding)
    found: dict[int, Difference] = {}

    def compare(number: int, reader: ViewReader) -> None:
        state, one, other = jobs[number]
        if difference := _compare(state, one, other, atol, reader, pool):
            found[number] = difference

    jobs = pairs + padding
    pool.run(range(len(jobs)), compare, sum(view.numel * 4 for _, view, _ in jobs))
    sized = [found[number] for number in sorted(found) if number < len(pairs)]
    differences += sorted(sized, key=lambda each: -(each.relative or 0))
    notes = [f"Vocabulary padding differs: {found[number]}" for number in sorted(found) if number >= len(pairs)]
    notes += [
        f"Names: {each.source} as {each.target}" for index in (first, second) if (each := index.detail(Translated))
    ]
    if not weights_only:
        differences += _compare_training_state(first, second, pool, notes)
    pool.check()
    source.require_unchanged({**second.origin.stamps, **first.origin.stamps})
    notices.check(pool.suspects.values())
    notices.warn(without_checksums(pool.tracker.unchecked_files()))
    return Comparison(first.path, second.path, len(seen), differences, notes)


def _under_one_scheme(first: Index, second: Index, family: PathLike | None, notices: Notices) -> tuple[Index, Index]:
    from unickpt.models.compare import bring_to_one_scheme
    from unickpt.models.family_loading import load_families

    families = load_families(family)
    try:
        return bring_to_one_scheme(first, second, families)
    except (ModelMismatchError, UnsupportedCheckpointError, UsageError) as error:
        notices.warn([f"{error.problems[0]} So the two are compared under their own names."])
        return first, second


def _compare_training_state(first: Index, second: Index, pool: Pool, notes: list[str]) -> Iterator[Difference]:
    with ViewReader() as reader:
        for name, detail, counts in training_state.compare_training_state(first, second, reader):
            if counts:
                yield Difference(name, None, detail)
            else:
                notes.append(f"{name}: {detail}")
    pool.tracker.merge(reader.tracker)


def _pair_states(
    one: Tensor, other: Tensor, pairs: list[tuple[str, View, View]], padding: list[tuple[str, View, View]]
) -> Iterator[Difference]:
    states = {one.weight_state: other.weight_state}
    for state in dict.fromkeys([*one.states, *other.states]):
        if state not in (one.weight_state, other.weight_state):
            if state in one.states and state in other.states:
                states[state] = state
            else:
                yield Difference(one.name, state, f"only in {'A' if state in one.states else 'B'}")
    for state, other_state in states.items():
        view = one.unpadded(state)
        pairs.append(
            (state, view if view.name == one.name else replace(view, name=one.name), other.unpadded(other_state))
        )
    if one.placement.vocab_size and (rows := min(one.weight.shape[0], other.weight.shape[0]) - one.shape[0]):
        box = Box(with_dim(Box.whole(one.shape).origin, 0, one.shape[0]), with_dim(one.shape, 0, rows))
        padding.append((one.weight_state, one.weight.crop(box), other.weight.crop(box)))


def _chunks(one: View, other: View, reader: ViewReader) -> Iterator[tuple[Array, Array]]:
    start = 0
    for box in split_flat_range(one.shape, 0, one.numel, _CHUNK_ELEMENTS * (8 if get_access().is_remote else 1)):
        elements = range(start, start := start + box.numel)
        yield reader.read(one, elements), reader.read(other, elements)


def _compare(state: str, one: View, other: View, atol: float, reader: ViewReader, pool: Pool) -> Difference | None:
    """Equal bytes need no arithmetic, so a tensor is measured only once it is seen to differ."""
    passed = 0
    for left, right in _chunks(one, other, reader):
        if one.dtype != other.dtype or left.tobytes() != right.tobytes():
            break
        passed += left.size
        pool.advance(4 * left.size)
    else:
        return None
    count, largest, norms, nans = 0, 0.0, [0.0] * 3, {"A": 0, "B": 0}
    for left, right in _chunks(one, other, reader):
        distances = _distances(left := to_numeric(left), right := to_numeric(right))
        count, largest = count + int((distances > atol).sum()), max(largest, float(distances.max()))
        norms = [math.hypot(norm, _norm(values)) for norm, values in zip(norms, (distances, left, right), strict=True)]
        nans = {"A": nans["A"] + int(np.isnan(left).sum()), "B": nans["B"] + int(np.isnan(right).sum())}
        pool.advance(4 * max(min(left.size, -(passed := passed - left.size)), 0))
    if not count:
        return None
    relative = math.inf if largest == math.inf else norms[0] / (max(norms[1:]) or 1)
    detail = f"{count:,} of {one.numel:,} elements differ, by up to {largest:.3g}; relative {relative:.2g}"
    detail += "".join(f"; {amount:,} NaN in {side}" for side, amount in nans.items() if amount)
    return Difference(one.name, state, detail, largest, relative)


def _norm(values: Array) -> float:
    """Of the finite ones. Scaling keeps the squares in range."""
    sizes = np.abs(values[np.isfinite(values)].astype(np.complex128 if values.dtype.kind == "c" else np.float64))
    largest = float(sizes.max(initial=0))
    return largest and largest * float(np.linalg.norm(sizes / largest))


def _distances(left: Array, right: Array) -> Array:
    """NaN equals NaN, and is infinitely far from any number."""
    if left.dtype.kind in "iu" and right.dtype.kind in "iu":  # float64 cannot tell large integers apart
        return np.asarray(np.maximum(np.abs(left.astype(np.float64) - right), left != right))
    wide = np.complex128 if "c" in (left.dtype.kind, right.dtype.kind) else np.float64
    with np.errstate(invalid="ignore", over="ignore"):
        left, right = left.astype(wide), right.astype(wide)
        distances: Array = np.abs(left - right)
    distances[np.isnan(distances)] = np.inf
    distances[(left == right) | (np.isnan(left) & np.isnan(right))] = 0
    return distances
