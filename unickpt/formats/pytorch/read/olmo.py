"""OLMo's local layout: each rank's slice of FSDP's flat parameters, and of their optimizer state."""

import os
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from unickpt.core.geometry import Box, Shape, as_shape
from unickpt.core.names import strip_wrappers
from unickpt.core.objects import StoredTensor
from unickpt.core.view import Piece, Shard, View
from unickpt.core.view_ops import unflatten
from unickpt.errors import parsing
from unickpt.formats.pytorch.read.rank_files import list_disagreements, list_rank_paths, open_ranks
from unickpt.formats.pytorch.read.state_dict import StateDict, join_pieces
from unickpt.formats.pytorch.tree import Path, nest_entries
from unickpt.storage import source

Slice = tuple[str, Shape, int, Shard]  # a parameter's name and shape, its first element here, and those elements


def read(folder: str, ranks: int) -> StateDict:
    models = list_rank_paths(os.path.join(folder, "model"), count=ranks)
    has_optimizer = source.is_folder(os.path.join(folder, "optim"))
    optimizers = list_rank_paths(os.path.join(folder, "optim"), count=len(models)) if has_optimizer else []
    saved = StateDict("rank files", "FSDP flat parameters", ranks=len(models))
    shapes: dict[str, Shape] = {}
    pieces: dict[Path, list[Piece]] = defaultdict(list)
    scalars: dict[Path, Any] = {}
    model_roots, optimizer_roots = open_ranks(models, saved), open_ranks(optimizers, saved)
    for rank, path in enumerate(models):
        held: dict[str, tuple[int, int]] = {}
        with parsing(path, "FSDP's flat parameters"):
            for name, shape, start, shard in _slices(next(model_roots)):
                if shapes.setdefault(name, shape) != shape:
                    raise ValueError(f"its {name} has another shape than rank 0's")
                held[name] = start, shard.shape[0]
                pieces["model", name] += unflatten(shape, start, shard)
        if optimizers:
            with parsing(optimizers[rank], "an optimizer's state"):
                own = _add_states(next(optimizer_roots), held, shapes, pieces)
            saved.suspects += list_disagreements(optimizers[rank], own, optimizers[0], scalars)
            scalars = own | scalars
    views: dict[Path, View] = {}
    for key, found in pieces.items():
        name = key[1] if key[0] == "model" else key[2]
        views[key] = join_pieces(folder, name, shapes[name], found[0].copies[0].dtype if found else "float32", found)
    saved.tree = nest_entries(views | scalars)
    return saved


def _slices(root: dict[str, Any]) -> Iterator[Slice]:
    for module in root["modules"]:
        for handle in module["handles"]:
            flat = {key.removeprefix("flat_param."): value for key, value in handle.items()}
            data: StoredTensor = flat["data"]
            for name, shape, (offset, start, count) in zip(flat["_fqns"], flat["_shapes"], _ranges(flat), strict=True):
                if len(data.shape) != 1 or sum(as_shape((offset, count, start))[:2]) > data.shape[0]:
                    raise ValueError(f"{name} is outside its flat parameter")
                whole_name = strip_wrappers(f"{module['name']}.{name}".lstrip("."))
                yield whole_name, as_shape(shape), start, data.shard.narrow(Box((offset,), (count,)))


def _ranges(flat: dict[str, Any]) -> list[tuple[int, int, int]]:
    """For each parameter: where it starts in this rank's data, its first element there, and how many there are."""
    if "_shard_param_infos" in flat:
        infos = [info.args for info in flat["_shard_param_infos"]]
        return [(offset, start, count) if is_here else (0, 0, 0) for is_here, offset, count, start, _ in infos]
    ranges, offset = [(0, 0, 0)] * len(flat["_fqns"]), 0  # up to torch 2.0 there is no padding between them
    for at, (first, last) in enumerate(flat["_shard_param_offsets"], start=flat["_shard_indices"][0]):
        ranges[at] = offset, first, last + 1 - first
        offset += last + 1 - first
    return ranges


def _add_states(
    root: dict[str, Any], held: dict[str, tuple[int, int]], shapes: dict[str, Shape], pieces: dict[Path, list[Piece]]
) -> dict[Path, Any]:
    """Returns what is not element-wise."""
    groups = [group | {"params": list(map(strip_wrappers, group["param_names"]))} for group in root["param_groups"]]
    scalars: dict[Path, Any] = {("optim", "param_groups"): groups}
    for group, named in zip(root["param_groups"], groups, strict=True):
        for number, name in zip(group["params"], named["params"], strict=True):
            for state, value in root["state"].get(number, {}).items():
                if not isinstance(value, StoredTensor) or not value.shape:
                    scalars["optim", "state", name, state] = value
                elif value.shape == (held[name][1],):
                    pieces["optim", "state", name, state] += unflatten(shapes[name], held[name][0], value.shard)
                else:
                    raise ValueError(f"the {state} of {name} does not have the size of its slice")
    return scalars
