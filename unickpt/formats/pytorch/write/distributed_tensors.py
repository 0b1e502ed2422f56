"""Pickled DTensors for another device mesh. They are copies of saved ones, so they suit the torch that saved those."""

from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from unickpt.containers.torch_save import NewTensor
from unickpt.core.geometry import Shape, row_major
from unickpt.core.mesh import MeshCut, window
from unickpt.core.objects import Global, Inert, StoredTensor, fields
from unickpt.core.view import View

_ON_CPU = Inert(Global("torch", "device"), ("cpu",))
_DEVICE_ARGUMENT = 6


def spec_of(template: Inert) -> Any:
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
        spec = spec_of(template)
        placements = tuple(fields(spec)["placements"])[-len(self.shape) :]
        dim, last = fields(placements[-1]).get("dim"), len(self.shape) - 1
        cuts = [] if dim is None else [MeshCut(dim, self.coordinates[-1], self.shape[-1])]
        self._mesh = self._mesh or self._mesh_like(fields(spec)["mesh"])
        changes = {"mesh": self._mesh, "placements": placements, "_hash": None}
        if order := fields(spec).get("shard_order"):
            changes["shard_order"] = tuple(replace(each, args=(each.args[0], (last,))) for each in order)
        own = {"_local_tensor": NewTensor.of(whole.cut(window(whole.shape, cuts, whole.name), 0))}
        own_state = _changed(Inert(None, state=state), own | {"_spec": _changed(spec, changes)}).state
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
        return _changed(mesh, changes)

    def _layout_like(self, layout: Inert) -> Inert:
        strides = row_major(self.shape)
        if axes := fields(layout).get("axes"):
            pairs = [((n,), (s,)) if n > 1 else ((), ()) for n, s in zip(self.shape, strides, strict=True)]
            return _changed(layout, {"axes": tuple(_changed(axes[-1], {"shape": n, "stride": s}) for n, s in pairs)})
        return _changed(layout, {"shape": self.shape, "stride": strides})

    def _group_names(self, of_rank_0: list[str]) -> list[str]:
        """torch numbers the groups as it makes them. The default group has all ranks."""
        if len(self.shape) == 1:
            return list(of_rank_0) if len(of_rank_0) == 1 else ["0"]
        if not of_rank_0[0].isdecimal():
            return list(of_rank_0)
        first, (row, column) = int(of_rank_0[0]), self.coordinates
        return [str(first + column), str(first + self.shape[1] + row)]


def _changed(value: Inert, changes: dict[str, Any]) -> Inert:
    """A copy in which those attributes that it has are replaced."""

    def changed(part: Any) -> Any:
        return {key: changes.get(key, item) for key, item in part.items()} if isinstance(part, dict) else part

    return replace(
        value, state=tuple(map(changed, value.state)) if isinstance(value.state, tuple) else changed(value.state)
    )
