"""Sorts a tag folder's files. Ranks are numbers here, and are never ordered as text."""

import os
from dataclasses import dataclass, field

from unickpt.errors import DamagedCheckpointError
from unickpt.frameworks.deepspeed.names import (
    EXPERT_FILE,
    EXPERT_OPTIMIZER_FILE,
    LAYER_FILE,
    MODEL_FILE,
    RANK_MODEL_FILE,
    SHARD_FILE,
    FileNames,
)
from unickpt.storage import source

SWAP_FOLDER = "offloaded_tensors"


@dataclass
class Folder(FileNames):
    """The paths of a tag folder's files. Anything with another name is a stray."""

    path: str
    shards: dict[tuple[int, int], str] = field(default_factory=dict)  # by (mp, dp)
    models: dict[tuple[int, int], str] = field(default_factory=dict)  # by (mp, dp); dp is 0 below stage 3
    layers: dict[tuple[int, int], str] = field(default_factory=dict)  # by (layer, tp)
    experts: dict[tuple[int, int, int], str] = field(default_factory=dict)  # by (mp, layer, expert)
    expert_optimizers: dict[tuple[int, int], str] = field(default_factory=dict)  # by (mp, ep); empty files under ZeRO
    has_offloaded_tensors: bool = False

    @classmethod
    def scan(cls, path: str) -> "Folder":
        listing = source.list_folder(path)
        folder = cls(path, has_offloaded_tensors=SWAP_FOLDER in listing.folders)
        prefixes, model_kinds = set(), set()
        for name in listing.files:
            file = os.path.join(path, name)
            if match := SHARD_FILE.fullmatch(name):
                prefixes.add(match[1])
                folder.shards[int(match[3]), int(match[2])] = file
            elif match := MODEL_FILE.fullmatch(name):
                model_kinds.add(False)
                folder.models[int(match[1]), 0] = file
            elif match := RANK_MODEL_FILE.fullmatch(name):
                model_kinds.add(True)
                folder.models[int(match[2]), int(match[1])] = file
            elif match := LAYER_FILE.fullmatch(name):
                folder.has_tp_layers |= match[2] is not None
                folder.layers[int(match[1]), int(match[2] or 0)] = file
            elif match := EXPERT_FILE.fullmatch(name):
                folder.experts[int(match[3]), int(match[1]), int(match[2])] = file
            elif match := EXPERT_OPTIMIZER_FILE.fullmatch(name):
                folder.expert_optimizers[int(match[2]), int(match[1])] = file
        if len(prefixes) > 1 or len(model_kinds) > 1:
            kinds = (
                "bf16_zero_pp_rank_* and zero_pp_rank_* shards"
                if len(prefixes) > 1
                else ("mp_rank_* and zero_pp_rank_* model files")
            )
            raise DamagedCheckpointError(
                f"{path}: holds both {kinds}, so two different runs saved into it. Move the older files away."
            )
        folder.shard_prefix, folder.has_rank_models = min(prefixes, default=""), True in model_kinds
        return folder
