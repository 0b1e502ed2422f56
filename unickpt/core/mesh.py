"""Which boxes of a whole tensor one rank of a device mesh holds."""

from collections.abc import Iterable
from itertools import accumulate, product
from math import prod
from operator import mul
from typing import NamedTuple

from unickpt.core import limits
from unickpt.core.geometry import Box, Shape, ceil_div
from unickpt.core.view import Tile, Tiling


class MeshCut(NamedTuple):
    """One mesh dimension's cut of `dim`: part `number` of `ranks`, taken from each of `blocks` blocks."""

    dim: int
    number: int
    ranks: int
    blocks: int = 1


def compute_window(shape: Shape, cuts: Iterable[MeshCut], where: str) -> Tiling:
    """The tiling of one rank, whose shard is what the cuts leave, one after the other."""
    indices = [[range(size)] for size in shape]
    for dim, number, ranks, blocks in _order_cuts(cuts):
        limits.check(where, "the number of its shards", blocks * len(indices[dim]), limits.RANKS)
        outer = [_chunk(indices[dim], at, blocks) for at in range(blocks)]
        indices[dim] = [run for part in outer for run in _chunk(part, number, ranks)]
    limits.check(where, "the number of its shards", prod(map(len, indices)), limits.RANKS)
    placed = [list(zip(runs, accumulate(map(len, runs), initial=0), strict=False)) for runs in indices]
    tiles = [
        Tile(Box(tuple(run.start for run, _ in cell), tuple(len(run) for run, _ in cell)), tuple(at for _, at in cell))
        for cell in product(*placed)
    ]
    return Tiling(shape, [tuple(sum(map(len, runs)) for runs in indices)], [tiles])


def _order_cuts(cuts: Iterable[MeshCut]) -> list[MeshCut]:
    """The cuts in the order in which they were made.

    `fully_shard` cuts each TP shard by itself, and records that as a strided cut ahead of TP's, with a block for each
    TP shard. Taking them in the recorded order gives the same rows only if the shards are even.
    """
    ordered: list[MeshCut] = []
    for cut in reversed(list(cuts)):
        shards = list(accumulate((each.ranks if each.dim == cut.dim else 1 for each in ordered), mul, initial=1))
        if cut.blocks in shards:
            ordered.insert(shards.index(cut.blocks), cut._replace(blocks=1))
        else:
            ordered.insert(0, cut)
    return ordered


def _chunk(indices: list[range], number: int, count: int) -> list[range]:
    """As `torch.chunk` cuts them."""
    width = ceil_div(sum(map(len, indices)), count)
    placed = zip(indices, accumulate(map(len, indices), initial=0), strict=False)
    parts = (run[max(number * width - at, 0) : max((number + 1) * width - at, 0)] for run, at in placed)
    return [part for part in parts if part]
