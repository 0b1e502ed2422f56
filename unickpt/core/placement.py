"""How a tensor is sharded across tensor-parallel ranks, whatever their number."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from unickpt.core.formulas import add_up
from unickpt.core.geometry import Box, Shape, by_shape, round_up, with_dim
from unickpt.core.view import Piece, Shard, Tile, Tiling, View

Kind = Literal["unknown", "replicated", "first", "average", "sum", "split", "mapped", "experts"]
MASTER = "fp32"
VALUE = "value"


@dataclass(frozen=True)
class Placement:
    """How TP shards a tensor.

    `mapped` follows a map that the checkpoint or the live parameter carries; `experts` stacks experts on dim 0.
    A `split` tensor is made of `blocks` (relative sizes) along `dim`, and each block is split on its own.
    Rows from `vocab_size` on are padding, up to a multiple of `vocab_multiple` times the number of ranks.
    """

    kind: Kind = "unknown"
    dim: int = 0
    blocks: tuple[int, ...] = (1,)
    vocab_size: int | None = None
    vocab_multiple: int | None = None

    def __str__(self) -> str:
        if self.kind != "split":
            return self.kind
        blocks = f" in blocks {':'.join(map(str, self.blocks))}" if len(self.blocks) > 1 else ""
        return f"split on dim {self.dim}{blocks}" + (f", vocabulary {self.vocab_size}" if self.vocab_size else "")

    def padded_vocab(self, ranks: int) -> int:
        assert self.vocab_size is not None
        return round_up(self.vocab_size, (self.vocab_multiple or 1) * ranks)

    def tiling(self, shard_shapes: Sequence[Shape]) -> Tiling:
        """The boxes of shards with these shapes. Raises ValueError if they contradict the placement."""
        return _make_tiling(self, tuple(shard_shapes))

    def _tile(self, shard_shapes: list[Shape]) -> Tiling:
        first = shard_shapes[0]
        if self.kind != "split":
            if any(shape != first for shape in shard_shapes):
                raise ValueError("its shards have different shapes")
            return Tiling.replicated(first, len(shard_shapes))
        if self.dim >= len(first):
            raise ValueError(f"it has no dimension {self.dim}")
        if len({with_dim(shape, self.dim, 0) for shape in shard_shapes}) > 1:
            raise ValueError(f"its shards differ outside dimension {self.dim}")
        units = sum(self.blocks)
        if any(shape[self.dim] % units for shape in shard_shapes):
            raise ValueError(f"dimension {self.dim} of its shards does not divide into those blocks")
        whole = Box.whole(with_dim(first, self.dim, sum(shape[self.dim] for shape in shard_shapes)))
        tiles: list[list[Tile]] = [[] for _ in shard_shapes]
        position = units_before = 0
        for block in self.blocks:
            for rank, shape in enumerate(shard_shapes):
                unit = shape[self.dim] // units
                local_origin = with_dim(whole.origin, self.dim, units_before * unit)
                tiles[rank].append(Tile(whole.along(self.dim, position, block * unit), local_origin))
                position += block * unit
            units_before += block
        return Tiling(whole.shape, shard_shapes, tiles)

    def join(self, name: str, state: str, shards: Sequence[Shard], tiling: Tiling | None = None) -> View:
        if self.kind == "first":
            return View.of(name, shards[0])
        view = View.join(name, tiling or self.tiling([shard.shape for shard in shards]), shards)
        if self.kind in ("average", "sum") and len(shards) > 1:
            # Every summand gets the gradient of the sum, so only the weights add up, not their moments.
            adds_up = self.kind == "sum" and state in (MASTER, VALUE)
            return replace(view, pieces=tuple(_add_copies(view, piece, adds_up, len(shards)) for piece in view.pieces))
        return view

    def cut(self, view: View, state: str, tiling: Tiling, rank: int) -> View:
        local = view.cut(tiling, rank)
        if self.kind == "sum" and state in (MASTER, VALUE):
            return add_up([local], len(tiling.tiles))
        return local


@by_shape
def _make_tiling(placement: Placement, shard_shapes: tuple[Shape, ...]) -> Tiling:
    return placement._tile(list(shard_shapes))


def _add_copies(view: View, piece: Piece, adds_up: bool, ranks: int) -> Piece:
    box = Box.whole(piece.box.shape)
    copies = [View(view.name, box.shape, view.dtype, (Piece(box, (copy,)),)) for copy in piece.copies]
    return Piece(piece.box, add_up(copies, 1 if adds_up else ranks).pieces[0].copies) if box.numel else piece


def fits_shape(placement: Placement, shape: tuple[int, ...]) -> bool:
    """Whether a whole tensor of this shape can have the placement."""
    if placement.kind != "split":
        return placement.vocab_size is None
    sizes = (*placement.blocks, placement.vocab_size or 1, placement.vocab_multiple or 1)
    return (
        placement.dim in range(len(shape))
        and all(type(size) is int and 0 < size < 2**40 for size in sizes)
        and shape[placement.dim] % sum(placement.blocks) == 0
        and (placement.vocab_size or 0) <= shape[0]
    )
