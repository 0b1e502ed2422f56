"""What DeepSpeed calls its files, its tags, and a pipeline's parameters."""

import os
import re
from dataclasses import dataclass

from unickpt.containers.torch_load import TorchFile
from unickpt.errors import OutputError

LATEST, LATEST_UNIVERSAL = "latest", "latest_universal"
POINTERS = (LATEST, LATEST_UNIVERSAL)
UNIVERSAL_SUFFIX = "_universal"
_COUNTED_TAG = re.compile(r"global_step([0-9]{1,18})")
TIED = "tied_modules."
_LAYER_NAME = re.compile(r"([0-9]{1,9})\.")
_QUANTISATION_STATE = re.compile(r"\.((nested_)?(absmax|quant_map)|quant_state\.bitsandbytes__\w+|SCB|weight_format)$")
_NUMBER = "([0-9]{1,9})"
SHARD_FILE = re.compile(rf"(bf16_|fp16_|)zero_pp_rank_{_NUMBER}_mp_rank_{_NUMBER}_?optim_states\.pt")
MODEL_FILE = re.compile(rf"mp_rank_{_NUMBER}_model_states\.pt")
RANK_MODEL_FILE = re.compile(rf"zero_pp_rank_{_NUMBER}_mp_rank_{_NUMBER}_model_states\.pt")
LAYER_FILE = re.compile(rf"layer_{_NUMBER}(?:-model_{_NUMBER})?-model_states\.pt")
EXPERT_FILE = re.compile(rf"layer_{_NUMBER}_expert_{_NUMBER}_mp_rank_{_NUMBER}_model_states\.pt")
EXPERT_OPTIMIZER_FILE = re.compile(rf"expp_rank_{_NUMBER}_mp_rank_{_NUMBER}_optim_states\.pt")
_NUMBERED_PART = re.compile(r"(?:rank|layer|model|expert)_([0-9]{1,9})")


@dataclass(kw_only=True)
class FileNames:
    """The spelling of one save's files."""

    shard_prefix: str = ""
    has_rank_models: bool = False
    has_tp_layers: bool = False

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


def is_checkpoint_file(name: str) -> bool:
    return any(
        kind.fullmatch(name)
        for kind in (SHARD_FILE, MODEL_FILE, RANK_MODEL_FILE, LAYER_FILE, EXPERT_FILE, EXPERT_OPTIMIZER_FILE)
    )


def is_shard_file(name: str) -> bool:
    return SHARD_FILE.fullmatch(name) is not None


def check_inner_name(file: TorchFile) -> list[str]:
    """A doubt if the folder inside a file's zip, which bears the name that it was saved under, has another rank."""
    saved_as, named = (
        [int(number) for number in _NUMBERED_PART.findall(name)]
        for name in (file.inner_name or "", os.path.basename(file.path))
    )
    if saved_as and named and saved_as != named:
        return [
            f"{file.path}: was saved as {file.inner_name}, so it was swapped or copied over. Restore the right file."
        ]
    return []


def parse_step(tag: str) -> int | None:
    match = _COUNTED_TAG.fullmatch(tag)
    return int(match[1]) if match else None


def check_tag_name(destination: str) -> None:
    """Raises unless a pointer can name it. A pointer needs its own name, and its readers strip what it holds."""
    tag = os.path.basename(destination)
    if tag in POINTERS or tag != tag.strip():
        raise OutputError(
            f"{destination}: a `latest` or `latest_universal` file cannot point to that name. Choose another."
        )


def parse_layer(name: str) -> int | None:
    """The number of the pipeline layer that a parameter is in."""
    match = _LAYER_NAME.match(name)
    return int(match[1]) if match else None


def is_quantisation_state(name: str) -> bool:
    """Whether bitsandbytes put this key into the state dict. It is neither a parameter nor a buffer of the job."""
    return _QUANTISATION_STATE.search(name) is not None


def parse_tied_module(name: str) -> str | None:
    return ".".join(name.split(".")[:2]) if name.startswith(TIED) else None
