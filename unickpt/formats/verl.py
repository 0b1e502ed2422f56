"""Reshard verl's FSDP folder to another world size. Its state dicts stay, with DTensors for the new mesh."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from unickpt.containers import torch_load
from unickpt.containers.output_file import OutputFile, PlainFile, copy_of
from unickpt.containers.torch_save import NewTensor, TorchSave
from unickpt.core.geometry import Box, Shape, ceil_div, row_major
from unickpt.core.index import Index
from unickpt.core.mesh import MeshCut, compute_window
from unickpt.core.objects import Global, Inert, StoredTensor, fields
from unickpt.core.report import SMALL_ITEMS, TRAINING_ITEMS
from unickpt.core.view import View
from unickpt.errors import UnickptError, UnsupportedCheckpointError, UsageError, parsing
from unickpt.formats.pytorch.names import INNER_NAME
from unickpt.formats.pytorch.read import flat_optimizer, rank_files
from unickpt.formats.pytorch.read.distributed_tensors import read_mesh_shape
from unickpt.formats.pytorch.read.state_dict import StateDict
from unickpt.formats.pytorch.tree import list_leaves
from unickpt.frameworks.verl.rank_state import DATA_FILE, reseed, reshard_data_states
from unickpt.storage import source
from unickpt.transfer.plan import Plan

_ON_CPU = Inert(Global("torch", "device"), ("cpu",))
_DEVICE_ARGUMENT = 6
_FILE = re.compile(r"(\w+?)_world_size_([0-9]+)_rank_([0-9]+)\.pt")
_CONFIG = "fsdp_config.json"
_DEEPEST = 8


def get_spec(template: Inert) -> Any:
    return Inert(None, state=template.args[3]).attributes["_spec"]


@dataclass
class MeshRank:
    """One rank of a mesh over all ranks, whose last dimension shards. Any before it replicates."""

    shape: Shape
    rank: int
    _mesh: Inert | None = None  # one for all tensors of a file

    @property
    def coordinates(self) -> Shape:
        return tuple(self.rank // stride % size for size, stride in zip(self.shape, row_major(self.shape), strict=True))

    def tensor(self, template: Inert, whole: View) -> Inert:
        """This rank's part of `whole`, which is sharded as `template` was."""
        rebuild, kind, arguments, state = template.args
        spec = get_spec(template)
        placements = tuple(fields(spec)["placements"])[-len(self.shape) :]
        dim, last = fields(placements[-1]).get("dim"), len(self.shape) - 1
        cuts = [] if dim is None else [MeshCut(dim, self.coordinates[-1], self.shape[-1])]
        self._mesh = self._mesh or self._mesh_like(fields(spec)["mesh"])
        changes = {"mesh": self._mesh, "placements": placements, "_hash": None}
        if order := fields(spec).get("shard_order"):
            changes["shard_order"] = tuple(replace(each, args=(each.args[0], (last,))) for each in order)
        own = {"_local_tensor": NewTensor.of(whole.cut(compute_window(whole.shape, cuts, whole.name), 0))}
        own_state = _change_fields(Inert(None, state=state), own | {"_spec": _change_fields(spec, changes)}).state
        arguments = (*arguments[:_DEVICE_ARGUMENT], _ON_CPU, *arguments[_DEVICE_ARGUMENT + 1 :])
        return replace(template, args=(rebuild, kind, arguments, own_state))

    def _mesh_like(self, mesh: Inert) -> Inert:
        """Its attributes have changed with torch's releases."""
        old, ranks, dims = fields(mesh), tuple(range(prod(self.shape))), len(self.shape)
        table, names = np.arange(len(ranks), dtype=np.int32), old.get("_mesh_dim_names", old.get("mesh_dim_names"))
        changes = {
            "_rank_map": StoredTensor.of(table),
            "_rank": self.rank,
            "_hash": None,
            "_coordinate_on_dim": type(old["_coordinate_on_dim"])(self.coordinates),
            **dict.fromkeys(("mesh", "_mesh"), StoredTensor.of(table.reshape(self.shape))),
            **dict.fromkeys(("_flatten_rank_map", "_flatten_mesh_list"), ranks),
            **dict.fromkeys(("_mesh_dim_names", "mesh_dim_names"), names and names[-dims:]),
        }
        if "_layout" in old:
            changes["_layout"] = self._layout_like(old["_layout"])
        if "_dim_group_names" in old:
            changes["_dim_group_names"] = self._group_names(old["_dim_group_names"])
        if infos := old.get("_dim_group_infos"):
            grid, (*row, column) = table.reshape(self.shape), self.coordinates
            members = [grid[:, column].tolist(), grid[row[0]].tolist()] if row else [list(ranks)]
            names = self._group_names([name for _, _, name in infos])
            changes["_dim_group_infos"] = [(f"ptd:{name}", own, name) for name, own in zip(names, members, strict=True)]
        return _change_fields(mesh, changes)

    def _layout_like(self, layout: Inert) -> Inert:
        strides = row_major(self.shape)
        if axes := fields(layout).get("axes"):
            pairs = [((n,), (s,)) if n > 1 else ((), ()) for n, s in zip(self.shape, strides, strict=True)]
            return _change_fields(
                layout, {"axes": tuple(_change_fields(axes[-1], {"shape": n, "stride": s}) for n, s in pairs)}
            )
        return _change_fields(layout, {"shape": self.shape, "stride": strides})

    def _group_names(self, of_rank_0: list[str]) -> list[str]:
        """torch numbers the groups as it makes them. The default group has all ranks."""
        if len(self.shape) == 1:
            return list(of_rank_0) if len(of_rank_0) == 1 else ["0"]
        if not of_rank_0[0].isdecimal():
            return list(of_rank_0)
        first, (row, column) = int(of_rank_0[0]), self.coordinates
        return [str(first + column), str(first + self.shape[1] + row)]


def _change_fields(value: Inert, changes: dict[str, Any]) -> Inert:
    """A copy in which those attributes that it has are replaced."""

    def changed(part: Any) -> Any:
        return {key: changes.get(key, item) for key, item in part.items()} if isinstance(part, dict) else part

    return replace(
        value, state=tuple(map(changed, value.state)) if isinstance(value.state, tuple) else changed(value.state)
    )


def is_verls(index: Index) -> bool:
    return index.origin.format == "rank files" and bool(_FILE.fullmatch(os.path.basename(index.origin.files[0])))


def _name(kind: str, ranks: int, rank: int) -> str:
    return f"{kind}_world_size_{ranks}_rank_{rank}.pt"


@dataclass
class _Series:
    """One kind of file."""

    template: Any  # rank 0's contents
    joined: StateDict

    @classmethod
    def read(cls, index: Index, kind: str) -> "_Series":
        joined = rank_files.read(index.path, _name(kind, index.layout.dp, 0).removesuffix("rank_0.pt"))
        return cls(torch_load.load(joined.files[0]).root, joined)

    def templates(self) -> Iterator[Any]:
        joined = dict(list_leaves(self.joined.tree, ""))
        return (value for path, value in list_leaves(self.template, "") if isinstance(joined.get(path), View))


def plan(index: Index, ranks: int, with_optimizer: bool, destination: str) -> Plan:
    if index.origin.rules_used:
        raise UsageError(f"{index.path}: verl's folder has no TP, so --rules applies only with --zero-stage.")
    matches = filter(None, (_FILE.fullmatch(os.path.basename(path)) for path in index.origin.files))
    kinds = list(dict.fromkeys(str(match[1]) for match in matches))  # the model's comes first
    model, old, notes = _Series.read(index, kinds[0]), index.layout.dp, list[str]()
    mesh = _new_mesh(index, model, ranks)
    files: dict[str, OutputFile] = {}
    for at, kind in enumerate(kinds):
        if "optim" in kind and not with_optimizer:
            notes.append("The optimizer is left out, so take it out of the job's checkpoint.load_contents.")
            continue
        if "optim" in kind or not at:
            roots = _sharded_roots(index, _Series.read(index, kind) if at else model, model, mesh, ranks)
        else:
            roots = (_rank_state(index, kind, rank) for rank in range(ranks))
            notes += (
                [f"Ranks from {old} on repeat the {kind} of the first, with new random states."] if ranks > old else []
            )
        files |= {
            _name(kind, ranks, rank): TorchSave(root, f"{INNER_NAME}_rank_{rank}") for rank, root in enumerate(roots)
        }
    files |= {name: copy_of(os.path.join(index.path, name)) for name in _other_files(index.path, "")}
    if data := reshard_data_states(index.path, old, ranks):
        files = {name: file for name, file in files.items() if not DATA_FILE.fullmatch(name)}
        files |= {name: TorchSave(root, INNER_NAME) for name, root in data.items()}
    if _CONFIG in files:
        with parsing(path := os.path.join(index.path, _CONFIG), "verl's FSDP configuration"):
            config = source.read_json(path) | {"world_size": ranks}
        files[_CONFIG] = PlainFile(json.dumps(config, indent=4).encode())
    size = f"fsdp_size={mesh[-1]}" if len(mesh) > 1 else "fsdp_size=-1"
    launch = f"launch on {ranks} ranks with {size}"
    advice = [
        f"To resume, give {destination} as resume_from_path, under a name such as global_step_N, and {launch}."
        if any(map(DATA_FILE.fullmatch, files))
        else f"To resume, put {destination} in the place of {os.path.basename(index.path)} in a copy of its "
        f"global_step folder, and {launch}. A critic's folder takes a reshape of its own."
    ]
    holds = TRAINING_ITEMS if with_optimizer else SMALL_ITEMS - {"optimizer step"}
    return Plan(files, advice=advice, notes=notes, holds=holds)


def _rank_state(index: Index, kind: str, rank: int) -> Any:
    old = index.layout.dp
    root = torch_load.load(path := os.path.join(index.path, _name(kind, old, rank % old))).root
    return root if rank < old else reseed(root, path, index.progress.step, rank)


def _refusal(index: Index, cause: str) -> UnsupportedCheckpointError:
    return UnsupportedCheckpointError(f"{index.path}: cannot be written for another number of ranks: {cause}.")


def _new_mesh(index: Index, model: _Series, ranks: int) -> Shape:
    """verl shards over `fsdp_size` ranks if there are more, and else over all."""
    meshes = set()
    for template in model.templates():
        if not template.args[1].name == "DTensor":
            raise _refusal(index, "it holds ShardedTensors. Resume once with a verl that gives FSDP a device mesh")
        spec = fields(get_spec(template))
        kinds = [placement.kind.rpartition(".")[2] for placement in spec["placements"]]
        if kinds[:-1] not in ([], ["Replicate"]) or kinds[-1] not in ("Shard", "Replicate"):
            raise _refusal(index, "it is sharded by more than FSDP. unickpt.load() resumes it in a live job")
        meshes.add(read_mesh_shape(fields(spec["mesh"])))
    if len(meshes) != 1:
        raise _refusal(index, "its tensors are not on one device mesh. unickpt.load() resumes it in a live job")
    *replicas, shards = meshes.pop()
    if replicas and ranks > shards and ranks % shards:
        raise UsageError(
            f"{index.path}: was saved with fsdp_size={shards}, so --dp is at most that, or a multiple of it."
        )
    return (ranks // shards, shards) if replicas and ranks > shards else (ranks,)


def _sharded_roots(index: Index, series: _Series, model: _Series, mesh: Shape, ranks: int) -> Iterator[Any]:
    flat = None if series is model else flat_optimizer.find(model.joined.tree, series.joined)
    states = list_leaves(fields(series.joined.tree.get("state")), index.path)
    if series is not model and not flat and any(isinstance(each, StoredTensor) and each.shape for _, each in states):
        raise _refusal(
            index,
            "its optimizer is FSDP1's, in other units than the model's layers (as with LoRA, min_num_params or "
            "use_orig_params). --weights-only leaves the optimizer out",
        )
    for rank in range(ranks):
        root = _cut(series.template, series.joined.tree, MeshRank(mesh, rank))
        for number, whole in flat.flats.items() if flat else ():
            root["state"][number] |= {key: _flat_shard(view, rank % mesh[-1], mesh[-1]) for key, view in whole.items()}
        yield root


def _cut(template: Any, joined: Any, rank: MeshRank) -> Any:
    if isinstance(joined, View) and isinstance(template, Inert):
        return rank.tensor(template, joined)
    if not isinstance(template, dict) or not isinstance(joined, dict):
        return template
    result = template.copy()
    result.update({key: _cut(value, joined.get(key), rank) for key, value in template.items()})
    if hasattr(template, "__dict__"):  # a state dict's `_metadata`
        vars(result).update(vars(template))
    return result


def _flat_shard(flat: View, number: int, shards: int) -> NewTensor:
    """The last are padded with zeros."""
    width = ceil_div(flat.numel, shards)
    return NewTensor.of(flat.crop(Box((number * width,), (width,))))


def _other_files(root: str, prefix: str) -> Iterator[str]:
    files, folders = source.list_folder(os.path.join(root, prefix))
    yield from (prefix + name for name in files if prefix or not _FILE.fullmatch(name))
    for name in (name for name in folders if not name.startswith(".") and prefix.count("/") < _DEEPEST):
        yield from _other_files(root, f"{prefix}{name}/")


def is_output(path: str) -> bool:
    names = list(filter(_FILE.fullmatch, source.list_folder(path).files)) if source.is_folder(path) else []
    with suppress(UnickptError):
        inner = (torch_load.load(os.path.join(path, name)).inner_name or "" for name in names)
        return bool(names) and all(name.startswith(INNER_NAME) for name in inner)
    return False
