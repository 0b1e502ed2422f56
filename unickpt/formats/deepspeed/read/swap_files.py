"""ZeRO-3 with NVMe offload keeps masters and moments in swap files. They are not read, but have to be there."""

import os
from collections.abc import Iterator
from functools import partial
from math import prod

from unickpt.containers.rebuild import SwappedTensor
from unickpt.core.checks import FileCheck
from unickpt.core.dtypes import itemsize
from unickpt.core.flat import Flat
from unickpt.core.objects import fields
from unickpt.core.placement import MASTER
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


def nvme_error(save: RankFiles) -> UnsupportedCheckpointError:
    return UnsupportedCheckpointError(
        f"{save.folder.path}: was saved with NVMe offload, which keeps the state in swap files ({SWAP_FOLDER}/) that "
        "unickpt does not read. Load it on the same layout with load_module_only=True and write the weights with "
        'save_16bit_model(), or train with "device": "cpu", whose checkpoints can be read.'
    )


def plan_checks(save: RankFiles) -> dict[str, FileCheck]:
    """One for each rank's swap files."""
    root, checks = os.path.join(save.folder.path, SWAP_FOLDER), {}
    files, folders = source.list_folder(root) if save.folder.has_offloaded_tensors else ([], [])
    is_node_local = fields(save.models[0].config.get("checkpoint")).get("use_node_local_storage")
    for mp, shards in enumerate(save.shards):
        widths = _widths_of(save, mp)
        for dp, shard in enumerate(shards):
            rank = dp * len(save.shards) + mp
            own = f"rank{rank % len(folders) if is_node_local and folders else rank:02d}"  # there: its rank on the node
            folder = root if files and not folders else os.path.join(root, own)  # early releases have one for all
            checks[f"{root}/{rank}"] = FileCheck(partial(_check_rank, shard, folder, widths), [shard])
    return checks


def _widths_of(save: RankFiles, mp: int) -> list[int]:
    """A rank's elements in each sub-group."""
    flats = save.models[mp].flats or ()
    return [Flat.stage3([prod(shape) for shape in flat.values()], save.layout.dp).width for flat in flats]


def _check_rank(shard: ZeroShard, folder: str, widths: list[int]) -> Iterator[Issue]:
    problems = []
    for partition, width in zip(shard.header.partitions, widths, strict=False):
        for state, tensor in partition.states.items() if width else ():
            if not isinstance(tensor, SwappedTensor):
                continue
            name, needed = f"{tensor.swap_id}.tensor.swp", width * itemsize(tensor.dtype)
            path, contents = os.path.join(folder, name), f"{state} that {shard.path} has swapped out"
            if not source.stays_inside(name) or not source.exists(path):
                problems.append(f"{path}: is missing. It holds the {contents}. {RESTORE}")
            elif (size := source.stamp(path)[0]) < needed:
                problems.append(f"{path}: has {size:,} bytes, but the {contents} takes {needed:,}. {RESTORE}")
    if problems:
        raise DamagedCheckpointError(*problems)
    return iter(())
