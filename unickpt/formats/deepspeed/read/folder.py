"""The names of DeepSpeed's files. Ranks are numbers here, and are never ordered as text."""

import os
import re
from dataclasses import dataclass, field

from unickpt.containers.torch_load import TorchFile
from unickpt.errors import DamagedCheckpointError
from unickpt.storage import source

_NUMBER = "([0-9]{1,9})"
_SHARD = re.compile(rf"(bf16_|fp16_|)zero_pp_rank_{_NUMBER}_mp_rank_{_NUMBER}_?optim_states\.pt")
_MODEL = re.compile(rf"mp_rank_{_NUMBER}_model_states\.pt")
_RANK_MODEL = re.compile(rf"zero_pp_rank_{_NUMBER}_mp_rank_{_NUMBER}_model_states\.pt")
_LAYER = re.compile(rf"layer_{_NUMBER}(?:-model_{_NUMBER})?-model_states\.pt")
_EXPERT = re.compile(rf"layer_{_NUMBER}_expert_{_NUMBER}_mp_rank_{_NUMBER}_model_states\.pt")
_EXPERT_OPTIMIZER = re.compile(rf"expp_rank_{_NUMBER}_mp_rank_{_NUMBER}_optim_states\.pt")
_NUMBERED_PART = re.compile(r"(?:rank|layer|model|expert)_([0-9]{1,9})")


def is_checkpoint_file(name: str) -> bool:
    return any(kind.fullmatch(name) for kind in (_SHARD, _MODEL, _RANK_MODEL, _LAYER, _EXPERT, _EXPERT_OPTIMIZER))


def is_shard_file(name: str) -> bool:
    return _SHARD.fullmatch(name) is not None


def misnamed(file: TorchFile) -> list[str]:
    """A file records no rank, but the folder inside its zip bears the name under which it was saved."""
    saved_as, named = (
        [int(number) for number in _NUMBERED_PART.findall(name)]
        for name in (file.inner_name or "", os.path.basename(file.path))
    )
    if saved_as and named and saved_as != named:
        return [
            f"{file.path}: was saved as {file.inner_name}, so it was swapped or copied over. Restore the right file."
        ]
    return []


@dataclass
class Folder:
    """The paths of a tag folder's files. Anything with another name is a stray."""

    path: str
    shards: dict[tuple[int, int], str] = field(default_factory=dict)  # by (mp, dp)
    models: dict[tuple[int, int], str] = field(default_factory=dict)  # by (mp, dp); dp is 0 below stage 3
    layers: dict[tuple[int, int], str] = field(default_factory=dict)  # by (layer, tp)
    experts: dict[tuple[int, int, int], str] = field(default_factory=dict)  # by (mp, layer, expert)
    expert_optimizers: dict[tuple[int, int], str] = field(default_factory=dict)  # by (mp, ep); empty files under ZeRO
    shard_prefix: str = ""
    has_rank_models: bool = False
    has_tp_layers: bool = False
    has_offloaded_tensors: bool = False

    @classmethod
    def scan(cls, path: str) -> "Folder":
        listing = source.list_folder(path)
        folder = cls(path, has_offloaded_tensors="offloaded_tensors" in listing.folders)
        prefixes, model_kinds = set(), set()
        for name in listing.files:
            file = os.path.join(path, name)
            if match := _SHARD.fullmatch(name):
                prefixes.add(match[1])
                folder.shards[int(match[3]), int(match[2])] = file
            elif match := _MODEL.fullmatch(name):
                model_kinds.add(False)
                folder.models[int(match[1]), 0] = file
            elif match := _RANK_MODEL.fullmatch(name):
                model_kinds.add(True)
                folder.models[int(match[2]), int(match[1])] = file
            elif match := _LAYER.fullmatch(name):
                folder.has_tp_layers |= match[2] is not None
                folder.layers[int(match[1]), int(match[2] or 0)] = file
            elif match := _EXPERT.fullmatch(name):
                folder.experts[int(match[3]), int(match[1]), int(match[2])] = file
            elif match := _EXPERT_OPTIMIZER.fullmatch(name):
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

    def shard_name(self, mp: int, dp: int) -> str:
        return f"{self.shard_prefix}zero_pp_rank_{dp}_mp_rank_{mp:02d}_optim_states.pt"

    def model_name(self, mp: int, dp: int) -> str:
        return f"{f'zero_pp_rank_{dp}_' if self.has_rank_models else ''}mp_rank_{mp:02d}_model_states.pt"

    def layer_name(self, layer: int, tp: int) -> str:
        return f"layer_{layer:02d}{f'-model_{tp:02d}' if self.has_tp_layers else ''}-model_states.pt"

    @staticmethod
    def expert_optimizer_name(mp: int, ep: int) -> str:
        return f"expp_rank_{ep}_mp_rank_{mp:02d}_optim_states.pt"

    @staticmethod
    def expert_name(mp: int, layer: int, expert: int) -> str:
        return f"layer_{layer}_expert_{expert}_mp_rank_{mp:02d}_model_states.pt"
