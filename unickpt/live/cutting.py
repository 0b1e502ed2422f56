"""Which part of a whole tensor this TP or EP rank holds."""

import re
from dataclasses import replace
from math import prod
from operator import ge

from unickpt.core.dtypes import FLOATS
from unickpt.core.geometry import Box, Shape, with_dim
from unickpt.core.placement import Placement
from unickpt.core.rearranging import stack, transpose, unstack
from unickpt.core.tensor import Tensor
from unickpt.core.view import Tiling
from unickpt.live.module import LiveTensor
from unickpt.sharding.patterns import Pattern
from unickpt.sharding.rules import Rule, Rules
from unickpt.sharding.slots import Cut
from unickpt.transforms.padding import with_rows


class Misshapen(ValueError):
    """The live tensor is no cut of the saved one."""


class Longer(Misshapen):
    """The live tensor has all of the saved one, and more."""


class Unplaced(ValueError):
    """Nothing says which cut it is."""


def keeping_shards(rules: Rules, shapes: dict[str, list[Shape]]) -> Rules:
    """Rules for an unchanged TP, where any join that the cut undoes gives each rank its own shard back."""
    origin = rules.origin or "the unchanged TP"
    placements = {}
    for name, shards in shapes.items():
        uneven = [dim for dim, sizes in enumerate(zip(*shards, strict=False)) if len(set(sizes)) > 1]
        if not shards[0]:
            placements[re.escape(name)] = Placement("replicated")
        elif uneven and uneven[0]:
            placements[re.escape(name)] = Placement("split", uneven[0])
    placements[".*"] = Placement("split")
    return Rules(origin, (*rules.rules, *(Rule(Pattern(text, origin), how) for text, how in placements.items())))


def cut_for(
    live: LiveTensor, tensor: Tensor, shapes: list[Shape], tp_rank: int, rules: Rules, preset: Rules, grow: bool
) -> Cut:
    """This rank's cut, given the tensor's `shapes` on every TP rank.

    The result leaves unfilled only what the tensor has grown by, and the optimizer's state for new padding rows.
    """
    try:
        cut = _choose(live, tensor, shapes, tp_rank, rules.find(live.name), preset.find(live.name))
    except Unplaced:
        raise
    except ValueError as error:
        raise Misshapen(f"{live.name} ({error})") from None
    if live.role != "buffer" and tensor.weight.dtype in FLOATS and not live.tensor.is_floating_point():
        if not live.tensor.is_complex():  # a cast would drop the fractions, where quantising scales them
            raise Misshapen(f"{live.name} (saved as {tensor.weight.dtype}; the model has {live.tensor.dtype})")
    whole, saved = cut.tiling.shape, tensor.weight.shape
    rows = cut.placement.vocab_size or tensor.placement.vocab_size
    is_repadded = rows and len(whole) == len(saved) and whole[1:] == saved[1:] and min(whole[0], saved[0]) >= rows
    misfit = f"{live.name} (saved as {list(saved)}; the model has {list(whole)})"
    if cut.tiling.shard_shapes[cut.rank] != live.shape:
        raise Misshapen(misfit)
    if whole != saved and not (is_repadded and not (grow and has_grown(cut))):
        if not has_grown(cut) or len(cut.placement.blocks) > 1:
            raise Misshapen(misfit)
        if not grow:
            raise Longer(misfit)
        states = {state: tensor.unpadded(state) for state in tensor.states}  # new tokens do not begin as old padding
        tensor, saved, is_repadded = replace(tensor, states=states), tensor.shape, False
        cut = Cut(tensor, cut.placement, cut.tiling, cut.rank)
    real = Box.whole(with_dim(saved, 0, min(whole[0], saved[0])) if is_repadded else saved)
    wanted = sum(part.numel for tile in cut.tiling.tiles[cut.rank] if (part := tile.box.overlap(real)))
    covered = sum(tile.box.numel for tile in cut.tiling.tiles[cut.rank]) == prod(live.shape)
    for state, view in tensor.states.items():
        held = sum(piece.box.numel for piece in cut.view(state).pieces)
        if not covered or held != wanted or view.shape != saved:
            raise Misshapen(f"{live.name} (the checkpoint has only {held:,} of this rank's {wanted:,} elements)")
    if rows and is_repadded and wanted < prod(live.shape):  # this rank has rows that the checkpoint lacks
        return Cut(_pad_with_mean(tensor, min(rows, saved[0]), whole[0]), cut.placement, cut.tiling, cut.rank)
    return cut


def _pad_with_mean(tensor: Tensor, tokens: int, rows: int) -> Tensor:
    """The tensor with so many rows. A bias is padded as a matrix of one column."""
    tensor = replace(tensor, placement=replace(tensor.placement, vocab_size=tensor.placement.vocab_size or tokens))
    if len(tensor.weight.shape) > 1:
        return with_rows(tensor, rows)
    columns = {state: transpose(stack([view])) for state, view in tensor.states.items()}
    padded = with_rows(replace(tensor, states=columns), rows)
    return replace(padded, states={state: unstack(transpose(view))[0] for state, view in padded.states.items()})


def has_grown(cut: Cut) -> bool:
    whole, saved = cut.tiling.shape, cut.tensor.weight.shape
    return whole != saved and len(whole) == len(saved) and all(map(ge, whole, saved))


def _choose(
    live: LiveTensor, tensor: Tensor, shapes: list[Shape], rank: int, rule: Placement | None, preset: Placement | None
) -> Cut:
    if live.tiling and live.declared == Placement("experts"):
        return Cut(tensor, live.declared, live.tiling(), 0)
    if len(shapes) == 1:
        return Cut(tensor, rule or tensor.placement, live.window or Tiling.replicated(live.shape), 0)
    if live.tiling and not rule:
        return Cut(tensor, Placement("mapped"), live.tiling(), rank)
    placement = rule or _placement(live, tensor, shapes, preset)
    may_be_whole = not (placement.vocab_size or live.is_declared_split)  # else a shard of the saved size is chance
    if placement.kind == "split" and not rule and may_be_whole and all(s == tensor.weight.shape for s in shapes):
        placement = Placement("replicated")
    described = [each.dim for each in (tensor.placement, preset) if each and each.kind == "split"]
    if placement.kind == "split" and not rule and live.may_be_fused and placement.dim not in described:
        raise Unplaced(
            f"its partition_dim={placement.dim} does not say whether it is fused. A fused weight's rule also needs "
            "`blocks`: 3 for [Q|K|V], 2 for gate and up"
        )
    return Cut(tensor, placement, placement.tiling(shapes), rank, is_repeat=rank > 0 and placement.kind != "split")


def _placement(live: LiveTensor, tensor: Tensor, shapes: list[Shape], preset: Placement | None) -> Placement:
    """A parameter's attributes give the dimension, but know nothing of blocks and padding."""
    declared, saved = live.declared, tensor.placement
    if live.why_not_placed:
        raise Unplaced(live.why_not_placed)
    known = saved if saved.kind not in ("unknown", "mapped", "experts") else preset
    if declared and declared.kind == "split":
        for described in filter(None, (saved, preset)):
            if described.kind == "split" and described.dim == declared.dim and declared.blocks == (1,):
                return described
        return replace(declared, vocab_size=saved.vocab_size if declared.dim == 0 else None)
    if known and known.kind != "split":
        return known
    if declared or all(shape == tensor.weight.shape for shape in shapes):
        return Placement("replicated")
    if known:
        return known
    if any(
        sum(shape[dim] for shape in shapes) == size for dim, size in enumerate(tensor.weight.shape[: len(live.shape)])
    ):
        raise Unplaced("nothing says how")
    return Placement("replicated")
