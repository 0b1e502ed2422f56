"""Builds the index of a universal folder that unickpt wrote. Its manifest says all, so tensor files open on demand."""

import os
from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import Any

from unickpt.containers import torch_load
from unickpt.core import limits
from unickpt.core.checks import FileCheck, Lazy
from unickpt.core.dtypes import itemsize
from unickpt.core.geometry import as_shape
from unickpt.core.index import Framework, Index, Model, Origin
from unickpt.core.layout import Layout
from unickpt.core.placement import MASTER, VALUE, Placement, fits_shape
from unickpt.core.records import Span, StripedBytes
from unickpt.core.report import Issue
from unickpt.core.tensor import Tensor
from unickpt.core.training import Group, RankState, Training
from unickpt.core.view import Shard, View
from unickpt.errors import RESTORE, DamagedCheckpointError, parsing
from unickpt.formats.deepspeed.universal import manifest
from unickpt.formats.options import ReadOptions
from unickpt.frameworks.deepspeed.engine_state import split_rank_state
from unickpt.frameworks.deepspeed.info import DeepSpeedInfo, Wrapper
from unickpt.sharding.rules import apply_rules
from unickpt.storage import source

DATA_RECORD = "data/0"
_KINDS = ("unknown", "replicated", "first", "average", "sum", "split", "mapped", "experts")


class _Listed(Lazy[Span]):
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

    def parse(self) -> Span:
        record = self.open().records.get(DATA_RECORD)
        if record is None or record.size != self.data_size:
            raise DamagedCheckpointError(f"{self.path}: does not hold the tensor that {manifest.NAME} lists. {RESTORE}")
        return Span(record, 0, record.size)

    def __getitem__(self, rank: int) -> Span:
        return self.get()

    def _check(self) -> Iterator[Issue]:
        _ = self.get() if self.data_size else self.open()
        return iter(())

    def check(self) -> FileCheck:
        return FileCheck(self._check, [self] if self.data_size else [])


def list_files(path: str) -> list[str]:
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
        state, version = files[manifest.STATE_FILE].read_root(), saved["source"]["deepspeed_version"]
        model, training = _model(saved, state, files, options.weights_only), _training(saved, state, files)
        layer_files = {int(layer): int(stage) for layer, stage in state.get("layer_files", {}).items()}
        inferred = dict(state.get("observed_options", {}))
        info = DeepSpeedInfo(version and str(version), Wrapper(training.optimizer), inferred, layer_files)
        return apply_rules(Index(_origin(path, saved, files), model, training).with_detail(info), options.rules)


def _origin(path: str, saved: dict[str, Any], files: dict[str, _Listed]) -> Origin:
    degrees = saved["source"]["layout"]
    layout = Layout(**{key: int(degrees[key]) for key in ("tp", "pp", "dp", "ep")})
    limits.check(path, "its number of ranks", max(layout.tp * layout.pp, layout.tp, layout.pp, layout.dp), limits.RANKS)
    return Origin(
        path=path,
        format="universal",
        framework=Framework.PYTORCH if (stage := degrees["zero_stage"]) is None else Framework.DEEPSPEED,
        producer=str(saved["source"]["producer"]),
        layout=replace(layout, zero_stage=stage and int(stage)),
        precision=str(saved["source"]["precision"]),
        files=[os.path.join(path, manifest.NAME), *(file.path for file in files.values())],
        checks={file.path: file.check() for file in files.values()},
        rules_used=[str(origin) for origin in saved["rules_used"]],
    )


def _model(saved: dict[str, Any], state: dict[str, Any], files: dict[str, _Listed], bare: bool) -> Model:
    scalars = state["scalars"]
    return Model(
        {
            name: _tensor(name, each, files, dict(scalars.get(name, {})), bare)
            for name, each in saved["tensors"].items()
        },
        {str(alias): str(name) for alias, name in saved["aliases"].items()},
        [str(name) for name in saved["absent"]],
        bool(saved["frozen_excluded"]),
        {str(name): list(values) for name, values in state["extra_state"].items()},
        dict(state.get("module_versions", {})),
    )


def _training(saved: dict[str, Any], state: dict[str, Any], files: dict[str, _Listed]) -> Training:
    ranks = []
    for mp, keys in zip(range(saved["model_files"]), state["engine_keys"], strict=True):
        rank = split_rank_state(files[manifest.model_file(mp)].read_root())
        ranks.append(RankState({key: value for key, value in rank.engine.items() if key in keys}, rank.client))
    stage_groups = [
        [Group(dict(options), list(map(str, names))) for names, options in zip(*stage, strict=True)]
        for stage in zip(saved["groups"], state["group_options"], strict=True)
    ]
    clients = {(mp, dp): files[manifest.client_file(mp, dp)].read_root for mp, dp in saved["dp_clients"]}
    return Training(str(saved["source"]["optimizer"]), stage_groups, dict(state["optimizer_state"]), ranks, clients)


def _placement(saved: dict[str, Any], shape: tuple[int, ...]) -> Placement:
    placement = Placement(**saved)
    placement = replace(placement, blocks=as_shape(placement.blocks[:1]) + tuple(map(int, placement.blocks[1:])))
    if placement.kind not in _KINDS or not fits_shape(placement, shape):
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
    return Tensor(
        name=name,
        role=entry["role"],
        states=states,
        placement=placement,
        dtype=entry["dtype"],
        scalars={} if bare else scalars,
        stages=stages,
    )
