"""Builds the index of a universal folder that unickpt wrote. Its manifest says all, so tensor files open on demand."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from math import prod
from typing import Any

from unickpt.containers import torch_load
from unickpt.containers.rebuild import as_shape
from unickpt.core import limits
from unickpt.core.dtypes import itemsize
from unickpt.core.index import FileCheck, Group, Index, Layout, Tensor
from unickpt.core.placement import MASTER, VALUE, Placement
from unickpt.core.records import Span, StripedBytes
from unickpt.core.view import Shard, View
from unickpt.errors import RESTORE, DamagedCheckpointError, parsing
from unickpt.formats.deepspeed.read.model_file import rank_state
from unickpt.formats.deepspeed.universal import manifest
from unickpt.formats.options import ReadOptions
from unickpt.storage import source
from unickpt.transforms.placing import apply_rules, fits

DATA_RECORD = "data/0"
_KINDS = ("unknown", "replicated", "first", "average", "sum", "split", "mapped", "experts")


class _Listed:
    """A file that the manifest lists. As `RankSpans`, it gives its tensor's bytes."""

    def __init__(self, path: str, entry: dict[str, Any]) -> None:
        self.path = path
        self.size = entry["bytes"]
        self.crcs = dict(entry["crc32"])
        self.data_size = 0

    def open(self) -> torch_load.TorchFile:
        file = torch_load.load(self.path)
        if {name: record.crc for name, record in file.records.items()} != self.crcs:
            raise DamagedCheckpointError(
                f"{self.path}: does not have the checksums that {manifest.NAME} lists for it, so it is corrupt, or was "
                f"swapped or replaced. {RESTORE}"
            )
        return file

    def read_root(self) -> Any:
        return self.open().root

    @cached_property
    def _span(self) -> Span:
        record = self.open().records.get(DATA_RECORD)
        if record is None or record.size != self.data_size:
            raise DamagedCheckpointError(f"{self.path}: does not hold the tensor that {manifest.NAME} lists. {RESTORE}")
        return Span(record, 0, record.size)

    def __getitem__(self, rank: int) -> Span:
        return self._span

    def _check(self) -> Iterator[str]:
        _ = self._span if self.data_size else self.open()
        return iter(())

    def check(self) -> FileCheck:
        return FileCheck(self._check, [self] if self.data_size else [], "_span")


def listed_files(path: str) -> list[str]:
    return [os.path.join(path, name) for name in manifest.load(path)["files"]]


def read(path: str, options: ReadOptions) -> Index:
    saved = manifest.load(path)
    with parsing(os.path.join(path, manifest.NAME), "a manifest"):
        limits.check(path, "the number of its tensors", len(saved["tensors"]), limits.TENSORS)
        files = {name: _Listed(os.path.join(path, name), entry) for name, entry in saved["files"].items()}
        if missing := [
            f"{file.path}: is missing. {RESTORE}" for file in files.values() if not source.exists(file.path)
        ]:
            raise DamagedCheckpointError(*missing)
        origin, state = saved["source"], files[manifest.STATE_FILE].read_root()
        layout = Layout(**{key: int(origin["layout"][key]) for key in ("tp", "pp", "dp", "ep")})
        layout = replace(layout, zero_stage=origin["layout"]["zero_stage"] and int(origin["layout"]["zero_stage"]))
        limits.check(
            path, "its number of ranks", max(layout.tp * layout.pp, layout.tp, layout.pp, layout.dp), limits.RANKS
        )
        index = Index(
            path,
            "universal",
            str(origin["producer"]),
            origin["deepspeed_version"] and str(origin["deepspeed_version"]),
            layout,
            str(origin["precision"]),
            str(origin["optimizer"]),
            aliases={str(alias): str(name) for alias, name in saved["aliases"].items()},
            absent=[str(name) for name in saved["absent"]],
            frozen_excluded=bool(saved["frozen_excluded"]),
            extra_state={str(name): list(values) for name, values in state["extra_state"].items()},
            optimizer_state=dict(state["optimizer_state"]),
            inferred_options=dict(state.get("observed_options", {})),
            module_versions=dict(state.get("module_versions", {})),
            layer_files={int(layer): int(stage) for layer, stage in state.get("layer_files", {}).items()},
            ranks=[rank_state(files[manifest.model_file(mp)].read_root()) for mp in range(saved["model_files"])],
            rules_used=[str(origin) for origin in saved["rules_used"]],
            files=[os.path.join(path, manifest.NAME), *(file.path for file in files.values())],
        )
        for rank, saved_keys in zip(index.ranks, state["engine_keys"], strict=True):
            rank.engine = {key: value for key, value in rank.engine.items() if key in saved_keys}
        for mp, dp in saved["dp_clients"]:
            index.dp_clients[mp, dp] = partial(_Listed.read_root, files[manifest.client_file(mp, dp)])
        for name, entry in saved["tensors"].items():
            index.tensors[name] = _tensor(
                name, entry, files, dict(state["scalars"].get(name, {})), options.weights_only
            )
        for names_by_group, options_by_group in zip(saved["groups"], state["group_options"], strict=True):
            pairs = zip(options_by_group, names_by_group, strict=True)
            index.stage_groups.append([Group(dict(group), [str(name) for name in names]) for group, names in pairs])
        index.checks = {file.path: file.check() for file in files.values()}
        apply_rules(index, options.rules)
    return index


def _placement(saved: dict[str, Any], shape: tuple[int, ...]) -> Placement:
    placement = Placement(**saved)
    placement = replace(placement, blocks=as_shape(placement.blocks[:1]) + tuple(map(int, placement.blocks[1:])))
    if placement.kind not in _KINDS or not fits(placement, shape):
        raise ValueError("a placement does not fit its tensor")
    return placement


def _tensor(name: str, entry: dict[str, Any], files: dict[str, _Listed], scalars: dict[str, Any], bare: bool) -> Tensor:
    shape = as_shape(entry["shape"])
    weight = {"trained": MASTER, "frozen": VALUE, "buffer": VALUE}[entry["role"]]
    states = {}
    for state in [weight] if bare else dict.fromkeys([weight, *entry["states"]]):
        file, dtype = files[manifest.tensor_file(name, state)], entry["states"][state]
        file.data_size = prod(shape) * itemsize(dtype)
        if prod(size or 1 for size in shape) > max(source.stamp(file.path)[0], 0 if file.data_size else 1 << 31):
            file.open()
            raise ValueError(f"{name} claims more bytes than its file has")
        states[state] = View.of(name, Shard.dense(StripedBytes(file, file.data_size), dtype, shape))
    itemsize(entry["dtype"])
    placement, stages = _placement(entry["placement"], shape), tuple(map(int, entry["stages"]))
    return Tensor(name, entry["role"], states, placement, entry["dtype"], {} if bare else scalars, stages)
