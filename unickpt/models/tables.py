"""A mapping between two sets of names, as data. `split` applies it one way, and `fuse` the other."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from itertools import accumulate, product

from unickpt.core.dtypes import FLOATS
from unickpt.core.edits import rename_tensors, replace_tensors
from unickpt.core.formulas import alternate, shift
from unickpt.core.geometry import Shape
from unickpt.core.index import Index
from unickpt.core.objects import fingerprint
from unickpt.core.optimizer_state import merge_scalars
from unickpt.core.placement import Placement
from unickpt.core.tensor import Tensor
from unickpt.core.view import View
from unickpt.core.view_ops import concat, narrow, permute, reshape, stack, transpose, unstack
from unickpt.errors import SALVAGE, UnsupportedCheckpointError, listed

_NUMBER = "0|[1-9][0-9]{0,8}"
FIELDS = {"layer": _NUMBER, "expert": _NUMBER, "kind": "weight|bias", "path": ".+", "rest": ".+"}
_FIELD = re.compile(r"\{(\w*)\}")
_DIGITS = re.compile(r"(?<![^.])[0-9]+(?![^.])")
_Values = dict[str, str]


@dataclass(frozen=True)
class Row:
    """One tensor, and the parts that it is on the other side. Names are templates over `FIELDS`.

    The parts follow each other along the rows, in relative `sizes`. If their names have a number that the whole's
    lacks, the whole stacks them by it. With `groups`, the whole is so many runs, each with its share of every part.
    """

    whole: str
    parts: tuple[str, ...]
    sizes: tuple[int, ...] = ()
    transposed: bool = False  # each part is stored the other way round
    groups: int = 1
    is_whole_transposed: bool = False
    added: float = 0  # to the parts' weights, and not to their optimizer state

    @property
    def stacked_by(self) -> str | None:
        return next(iter(list_fields(self.parts[0]) - list_fields(self.whole)), None)

    @property
    def only_renames(self) -> bool:
        return len(self.parts) == 1 and not (
            self.transposed or self.is_whole_transposed or self.added or self.stacked_by
        )


@cache
def list_fields(template: str) -> frozenset[str]:
    return frozenset(_FIELD.findall(template))


@cache
def _pattern(template: str) -> re.Pattern[str]:
    words = _FIELD.split(template)
    return re.compile("".join(f"(?P<{w}>{FIELDS[w]})" if at % 2 else re.escape(w) for at, w in enumerate(words)))


def find_first_match(templates: Iterable[str], name: str) -> tuple[int, _Values] | None:
    """The position of the first template that fits, and the values of its fields."""
    templates = tuple(templates)
    for at in _list_candidates(templates, _DIGITS.sub("0", name)):
        if match := _pattern(templates[at]).fullmatch(name):
            return at, match.groupdict()
    return None


@lru_cache(maxsize=4096)
def _list_candidates(templates: tuple[str, ...], name: str) -> list[int]:
    """Those that fit but for the numbers, in which alone most of a mixture of experts' many names differ."""
    return [at for at, template in enumerate(templates) if _pattern(_DIGITS.sub("0", template)).fullmatch(name)]


def select_matching(templates: Sequence[str], names: Iterable[str]) -> list[str]:
    return [name for name in names if find_first_match(templates, name)]


def make_sort_key(templates: Sequence[str]) -> Callable[[str], tuple[int, ...]]:
    """A key that sorts names as a module lists them: as the templates do, layer by layer, a weight before its bias."""
    first_layered = next((at for at, template in enumerate(templates) if "layer" in list_fields(template)), 0)

    def key(name: str) -> tuple[int, ...]:
        at, values = find_first_match(templates, name) or (len(templates), {})
        place = (first_layered, int(values["layer"]), at) if "layer" in values else (at, 0, 0)
        return *place, int(values.get("expert", 0)), values.get("kind") == "bias"

    return key


def split(index: Index, rows: Sequence[Row]) -> Index:
    """Replaces each whole by its parts. Tensors that no row names stay as they are."""
    wholes, names, cut = tuple(row.whole for row in rows), dict[str, str](), dict[str, list[Tensor]]()
    for name in (*index.model.names, *index.model.absent):
        if found := find_first_match(wholes, name):
            if (row := rows[found[0]]).only_renames:
                names[name] = row.parts[0].format(**found[1])
            elif name in index.tensors:
                cut[name] = _parts_of(index, index.tensors[name], row, found[1])
    return _apply_changes(index, names, cut)


def fuse(index: Index, rows: Sequence[Row]) -> Index:
    """Replaces parts by their whole, which takes the first one's place."""
    owners = [(row, part) for row in rows for part in row.parts]
    templates, names = tuple(part for _, part in owners), dict[str, str]()
    wholes: dict[tuple[Row, str], list[_Values]] = defaultdict(list)
    for name in (*index.model.names, *index.model.absent):
        if found := find_first_match(templates, name):
            row, values = owners[found[0]][0], found[1]
            if row.only_renames:
                names[name] = row.whole.format(**values)
            elif name in index.tensors:
                wholes[row, row.whole.format(**values)].append(values)
    settings = list_group_settings(index)
    joined: dict[str, list[Tensor]] = {}
    for (row, whole), seen in wholes.items():
        parts = _all_parts(index, row, whole, seen)
        joined |= {part.name: [] for part in parts} | {parts[0].name: [_whole_of(index, row, whole, parts, settings)]}
    return _apply_changes(index, names, joined)


def _apply_changes(index: Index, names: Mapping[str, str], replacements: Mapping[str, list[Tensor]]) -> Index:
    kept = (names.get(name, name) for name in index.model.names if name not in replacements)
    counts = Counter([*kept, *(tensor.name for tensors in replacements.values() for tensor in tensors)])
    if twice := [name for name, count in counts.items() if count > 1]:
        raise UnsupportedCheckpointError(
            f"{index.path}: holds {listed(twice, 3)} twice, under the names of two implementations. Keep one of them."
        )
    index = rename_tensors(index, lambda name: names.get(name, name))
    return replace_tensors(index, replacements) if replacements else index


def _parts_of(index: Index, tensor: Tensor, row: Row, values: _Values) -> list[Tensor]:
    shape, sizes, field = tensor.weight.shape, row.sizes or (1,) * len(row.parts), row.stacked_by
    rows = shape[-1 if row.is_whole_transposed else bool(field)] if len(shape) > bool(field) else None
    if rows is None or rows % sum(sizes) or any(rows // sum(sizes) * size % row.groups for size in sizes):
        raise UnsupportedCheckpointError(
            f"{index.path}: {tensor.name} is {list(shape)}, which does not divide into {listed(row.parts)} in the "
            f"ratio {':'.join(map(str, sizes))}. Check the model's configuration."
        )
    shares, states = (
        [rows // sum(sizes) * size // row.groups for size in sizes],
        defaultdict[str, dict[str, View]](dict),
    )
    for state, view in tensor.states.items():
        view = shift(view, row.added) if row.added and state == tensor.weight_state else view
        for number, each in enumerate(unstack(view) if field else [view]):
            parts = take_apart(transpose(each) if row.is_whole_transposed else each, shares, row.groups)
            for template, part in zip(row.parts, parts, strict=True):
                name = template.format(**values, **{field: number} if field else {})
                states[name][state] = replace(transpose(part) if row.transposed else part, name=name)
    return [replace(tensor, name=name, states=own, placement=Placement()) for name, own in states.items()]


def take_apart(view: View, shares: list[int], groups: int) -> list[View]:
    """`shares` are the rows that each part has in a group."""
    runs = list(zip(accumulate(shares, initial=0), shares, strict=False))
    if groups > 1 and set(shares) == {1}:
        grid, rest = reshape(view, (groups, len(shares), *view.shape[1:])), range(2, len(view.shape) + 1)
        return [permute(narrow(grid, 1, start, 1), (0, *rest)) for start, _ in runs]
    return [concat([narrow(view, 0, n * sum(shares) + start, size) for n in range(groups)], 0) for start, size in runs]


def put_together(views: list[View], groups: int) -> View:
    if groups == 1:
        return concat(views, 0)
    if any(view.shape[0] % groups for view in views):
        raise ValueError("a part does not divide into the groups")
    if all(view.shape[0] == groups for view in views):
        return alternate(views)
    shares = [(view, view.shape[0] // groups) for view in views]
    return concat([narrow(view, 0, n * size, size) for n in range(groups) for view, size in shares], 0)


def split_shapes(shapes: Mapping[str, Shape], rows: Sequence[Row]) -> dict[str, Shape]:
    """The shapes that `split` gives, for rows that stack nothing."""
    wholes, result = tuple(row.whole for row in rows), dict[str, Shape]()
    for name, shape in shapes.items():
        if not (found := find_first_match(wholes, name)):
            result[name] = shape
            continue
        row = rows[found[0]]
        sizes = row.sizes or (1,) * len(row.parts)
        for part, size in zip(row.parts, sizes, strict=True):
            own = (shape[0] * size // sum(sizes), *shape[1:])
            result[part.format(**found[1])] = own[::-1] if row.transposed else own
    return result


def fuse_shapes(shapes: Mapping[str, Shape], rows: Sequence[Row]) -> dict[str, Shape]:
    """The shapes that `fuse` gives, for rows whose parts are not transposed."""
    owners, templates = [row for row in rows for _ in row.parts], tuple(part for row in rows for part in row.parts)
    wholes: dict[tuple[Row, str], list[Shape]] = defaultdict(list)
    result = {}
    for name, shape in shapes.items():
        if found := find_first_match(templates, name):
            wholes[owners[found[0]], owners[found[0]].whole.format(**found[1])].append(shape)
        else:
            result[name] = shape
    for (row, name), parts in wholes.items():
        count = len(parts) // len(row.parts) if row.stacked_by else 1
        own = (sum(part[0] for part in parts) // count, *parts[0][1:])
        result[name] = (*([count] if row.stacked_by else []), *(own[::-1] if row.is_whole_transposed else own))
    return result


def _all_parts(index: Index, row: Row, whole: str, seen: list[_Values]) -> list[Tensor]:
    """In the order in which the whole has them."""
    field = row.stacked_by
    count = min(1 + max(int(values[field]) for values in seen), len(seen) + 1) if field else 1
    names = [
        part.format(**seen[0] | ({field: str(n)} if field else {})) for n, part in product(range(count), row.parts)
    ]
    if missing := [name for name in names if name not in index.tensors]:
        raise UnsupportedCheckpointError(
            f"{index.path}: lacks {listed(missing, 3)}, a part of {whole}. Give a checkpoint of the whole model."
        )
    return [index.tensors[name] for name in names]


def list_group_settings(index: Index) -> dict[str, tuple[bytes, int | None]]:
    steps, groups = index.steps, [(fingerprint(group.options), group.names) for group in index.training.groups]
    return {name: (options, steps.get(name)) for options, names in groups for name in names}


def require_alike(index: Index, parts: list[Tensor], settings: Mapping[str, object]) -> Tensor:
    """Raises unless the parts can be one parameter. Returns the one whose role and states that has."""
    has_optimizer = any(len(part.states) > 1 or part.scalars for part in parts)
    kinds = {(frozenset(part.states), settings.get(part.name)) for part in parts}
    if has_optimizer and (len(kinds) > 1 or merge_scalars([part.scalars for part in parts])[1]):
        raise UnsupportedCheckpointError(
            f"{index.path}: {listed([part.name for part in parts], 3)} become one parameter, but were not trained "
            "alike: their groups or steps differ, or only some are frozen. To reset the optimizer, use "
            f"{SALVAGE}, or load_optimizer_states=False in the job."
        )
    return next((part for part in parts if part.role == "trained"), parts[0])


def to_one_type(views: list[View]) -> list[View]:
    """Frozen parts of a tensor have no fp32 masters."""
    types = {view.dtype for view in views}
    return (
        [replace(view, dtype="float32") for view in views]
        if len(types) > 1 and types <= FLOATS - {"float64"}
        else views
    )


def _whole_of(index: Index, row: Row, name: str, parts: list[Tensor], settings: Mapping[str, object]) -> Tensor:
    like, join = require_alike(index, parts, settings), partial(_join_parts, row, name)
    try:
        states = {state: join([part.states.get(state, part.weight) for part in parts]) for state in like.states}
    except ValueError:
        kinds_of = [f"{part.name} ({part.weight.dtype} {list(part.shape)})" for part in parts]
        raise UnsupportedCheckpointError(
            f"{index.path}: the shapes or types of {listed(kinds_of, 3)} do not fit together as {name}. Check the "
            "model's configuration."
        ) from None
    if row.added:
        states[like.weight_state] = shift(states[like.weight_state], -row.added)
    return replace(like, name=name, states=states, placement=Placement())


def _join_parts(row: Row, name: str, views: list[View]) -> View:
    views, count = to_one_type([transpose(view) if row.transposed else view for view in views]), len(row.parts)
    if not all(view.shape for view in views):
        raise ValueError("a part has no rows")
    sizes = row.sizes or (1,) * count
    if len({view.shape[0] / sizes[at % count] for at, view in enumerate(views)}) > 1:
        raise ValueError("the parts are not in their ratio")
    wholes = [put_together(views[at : at + count], row.groups) for at in range(0, len(views), count)]
    wholes = [transpose(whole) for whole in wholes] if row.is_whole_transposed else wholes
    return replace(stack(wholes) if row.stacked_by else wholes[0], name=name)
