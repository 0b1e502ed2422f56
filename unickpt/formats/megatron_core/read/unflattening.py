"""Optimizer states in the shapes of the model's tensors, from the flat runs in which they are saved."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from operator import floordiv, mul

from unickpt.core.geometry import Box
from unickpt.core.view import Piece, View
from unickpt.core.view_ops import unflatten, unstack
from unickpt.errors import Malformed
from unickpt.formats.megatron_core.read.buckets import BucketEntry

States = dict[str, dict[str, View]]  # by the model's key, then by the state's name


def unflatten_buckets(slots: Iterable[BucketEntry], weights: Mapping[str, View]) -> States:
    """No piece reaches into the gaps between parameters, which hold whatever the memory held."""
    ordered: dict[int, tuple[list[int], list[Piece]]] = {}
    found: dict[tuple[str, str, str], list[Piece]] = defaultdict(list)
    for slot in slots:
        for state, bucket in slot.bucket.items():
            if id(bucket) not in ordered:
                pieces = sorted(bucket.pieces, key=lambda piece: piece.box.origin)
                ordered[id(bucket)] = [piece.box.origin[0] for piece in pieces], pieces
            starts, pieces = ordered[id(bucket)]
            first, stop = (bisect_right(starts, slot.start + within) for within in (0, slot.box.numel - 1))
            near = replace(bucket, pieces=tuple(pieces[first - 1 : stop]))
            run = near.crop(Box((slot.start,), (slot.box.numel,)))
            found[slot.key, state, bucket.dtype] += _into(slot.box, run)
    states: States = defaultdict(dict)
    for (key, state, dtype), pieces in found.items():
        states[key][state] = View(key, weights[key].shape, dtype, tuple(pieces))
    return states


def unflatten_grid(saved: View, weight: View) -> View:
    """The old format's shape is the number of pieces along each axis, and then the elements of one piece."""
    grid = saved.shape[:-1]
    size = tuple(map(floordiv, weight.shape, grid))
    if tuple(map(mul, size, grid)) != weight.shape or saved.numel != weight.numel:
        raise Malformed(f"{saved.name} is {list(saved.shape)}, and its weight {list(weight.shape)}")
    pieces: list[Piece] = []

    def descend(view: View, cell: tuple[int, ...]) -> None:
        if len(cell) == len(grid):
            pieces.extend(_into(Box(tuple(map(mul, cell, size)), size), view))
            return
        for at, part in enumerate(unstack(view)):
            descend(part, (*cell, at))

    descend(saved, ())
    return View(weight.name, weight.shape, saved.dtype, tuple(pieces))


def _into(box: Box, run: View) -> Iterator[Piece]:
    zero = (0,) * len(box.shape)
    for ((start,), _), (copy, *_) in run.pieces:
        yield from (Piece(part.moved(zero, box.origin), copies) for part, copies in unflatten(box.shape, start, copy))
