"""ZeRO-3 with NVMe offload keeps masters and moments in swap files. Each is a rank's partition, with no checksum."""

import os
from collections.abc import Iterator
from math import prod
from typing import Any

from unickpt.containers.rebuild import SwappedTensor
from unickpt.core.checks import FileCheck
from unickpt.core.dtypes import itemsize
from unickpt.core.flat import Flat
from unickpt.core.objects import StoredTensor, fields
from unickpt.core.placement import MASTER
from unickpt.core.records import Record
from unickpt.core.report import Issue
from unickpt.errors import RESTORE, DamagedCheckpointError, UnsupportedCheckpointError
from unickpt.formats.deepspeed.read.folder import SWAP_FOLDER
from unickpt.formats.deepspeed.read.rank_files import RankFiles
from unickpt.formats.deepspeed.read.zero_shard import ZeroShard
from unickpt.storage import source


def is_on_nvme(save: RankFiles) -> bool:
    if not save.rank_models or not save.shards:
        return False
    device = fields(save.models[0].zero_config.get("offload_optimizer")).get("device")
    masters = [partition.states[MASTER] for partition in save.shards[0][0].header.partitions]
    return save.folder.has_offloaded_tensors or any(
        master.shape == (0,) and (device == "nvme" or (isinstance(master, SwappedTensor) and width > 0))
        for master, width in zip(masters, _widths_of(save, 0), strict=False)
    )


def names_its_files(save: RankFiles) -> bool:
    masters = [partition.states[MASTER] for partition in save.shards[0][0].header.partitions]
    pairs = zip(masters, _widths_of(save, 0), strict=False)
    return all(isinstance(master, SwappedTensor) or master.shape != (0,) or not width for master, width in pairs)


def nvme_error(save: RankFiles) -> UnsupportedCheckpointError:
    return UnsupportedCheckpointError(
        f"{save.folder.path}: was saved with NVMe offload, by a release whose shards do not name their swap files "
        f"({SWAP_FOLDER}/). Load it on the same layout with load_module_only=True, and write the weights with "
        "save_16bit_model()."
    )


class SwappedShard(ZeroShard):
    """A rank's optimizer file, with its swap files in the places of their tensors."""

    def __init__(self, path: str, folder: str, widths: list[int]) -> None:
        super().__init__(path)
        self._folder, self._widths = folder, widths

    def swap_in(self, saved: dict[str, Any]) -> None:
        base, masters = saved["optimizer_state_dict"], saved["fp32_flat_groups"]
        members = [member for group in base["param_groups"] for member in group["params"]]
        for at, (member, width) in enumerate(zip(members, self._widths, strict=False)):
            masters[at], state = self._open(masters[at], width), base["state"].get(member, {})
            state |= {name: self._open(value, width) for name, value in state.items()}

    def _open(self, value: Any, width: int) -> Any:
        if not isinstance(value, SwappedTensor) or not width:
            return value
        if not source.stays_inside(name := f"{value.swap_id}.tensor.swp"):
            raise ValueError("the name of a swap file leads out of its folder")
        path, size = os.path.join(self._folder, name), width * itemsize(value.dtype)
        return StoredTensor(Record(path, name, 0, size), value.dtype, (width,), (1,))

    def list_swap_files(self) -> dict[str, tuple[str, int]]:
        """The state in each, and its bytes."""
        records = ((name, each.record) for part in self.header.partitions for name, each in part.states.items())
        return {record.path: (name, record.size) for name, record in records if record.path != self.path}

    def check_swap_files(self) -> Iterator[Issue]:
        problems = []
        for path, (state, needed) in self.list_swap_files().items():
            contents = f"{state} that {self.path} has swapped out"
            if not source.exists(path):
                problems.append(f"{path}: is missing. It holds the {contents}. {RESTORE}")
            elif (size := source.stamp(path)[0]) < needed:
                problems.append(f"{path}: has {size:,} bytes, but the {contents} takes {needed:,}. {RESTORE}")
        if problems:
            raise DamagedCheckpointError(*problems)
        return iter(())


def swap_in(save: RankFiles) -> dict[str, FileCheck]:
    """Makes its shards read their swap files. Returns a check for each rank's."""
    root, checks = os.path.join(save.folder.path, SWAP_FOLDER), {}
    files, folders = source.list_folder(root) if save.folder.has_offloaded_tensors else ([], [])
    is_node_local = fields(save.models[0].config.get("checkpoint")).get("use_node_local_storage")
    if save.layout.dp * len(save.shards) > max(len(folders), 1) and (files or (is_node_local and folders)):
        raise UnsupportedCheckpointError(
            f"{root}: several ranks have their swap files under the same names, so nothing tells whose these are. "
            "Load it on the same layout with load_module_only=True, and write the weights with save_16bit_model()."
        )
    for mp, shards in enumerate(save.shards):
        widths = _widths_of(save, mp)
        for dp, shard in enumerate(shards):
            rank = dp * len(save.shards) + mp
            folder = root if files and not folders else os.path.join(root, f"rank{rank:02d}")
            shards[dp] = own = SwappedShard(shard.path, folder, widths)
            checks[f"{root}/{rank}"] = FileCheck(own.check_swap_files, [own])
    return checks


def _widths_of(save: RankFiles, mp: int) -> list[int]:
    """A rank's elements in each sub-group."""
    flats = save.models[mp].flats or ()
    return [Flat.stage3([prod(shape) for shape in flat.values()], save.layout.dp).width for flat in flats]


def list_swap_files(save: RankFiles) -> list[str]:
    """Those of the gradients too, which no load needs."""
    if not save.folder.has_offloaded_tensors:
        return []
    root = os.path.join(save.folder.path, SWAP_FOLDER)
    folders = [root, *(os.path.join(root, name) for name in source.list_folder(root).folders)]
    return [os.path.join(folder, name) for folder in folders for name in source.list_folder(folder).files]
