"""Views made from views. They only move elements, so they serve a weight and its optimizer states alike."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from unickpt.core.geometry import Box, Shape, flat_boxes, with_dim
from unickpt.core.view import Piece, Shard, View


def narrow(view: View, dim: int, start: int, size: int) -> View:
    """`size` indices of one dimension, from `start` on. Raises ValueError unless the view has them."""
    if dim not in range(len(view.shape)) or not 0 <= start <= start + size <= view.shape[dim]:
        raise ValueError(f"{view.name} has no {size} indices from {start} on in dimension {dim}")
    return view.crop(Box.whole(view.shape).along(dim, start, size))


def concat(views: Sequence[View], dim: int) -> View:
    """The views end to end, under the first one's name. Raises ValueError if they do not fit together."""
    if len({(view.dtype, view.summed, view.divisor, with_dim(view.shape, dim, 0)) for view in views}) > 1:
        raise ValueError(f"{views[0].name} and its fellows differ outside dimension {dim}")
    pieces, end = [], 0
    for view in views:
        pieces += [Piece(box.along(dim, end, box.shape[dim]), copies) for box, copies in view.pieces]
        end += view.shape[dim]
    return replace(views[0], shape=with_dim(views[0].shape, dim, end), pieces=tuple(pieces))


def unflatten(shape: Shape, start: int, flat: Shard) -> Iterator[Piece]:
    """The pieces of a tensor whose flattened elements, from `start` on, lie in `flat`."""
    if start + flat.shape[0] > Box.whole(shape).numel:
        raise ValueError("a slice reaches past its parameter")
    position = 0
    for box in flat_boxes(shape, start, start + flat.shape[0], flat.shape[0]):
        dense = Shard.dense(flat.stream, flat.dtype, box.shape)
        strides = tuple(stride * flat.strides[0] for stride in dense.strides)
        yield Piece(
            box, (Shard(flat.stream, flat.dtype, box.shape, strides, flat.offset + position * flat.strides[0]),)
        )
        position += box.numel
