"""What the files of these formats are called, and how the names in a folder tell the format."""

import os
import re
from collections import defaultdict

from unickpt.containers import safetensors
from unickpt.containers.torch_load import TORCH_SUFFIXES
from unickpt.frameworks.composer import saves as composer
from unickpt.storage.store import Listing

METADATA, DCP_SUFFIX = ".metadata", ".distcp"
RANK_METADATA = re.compile(r"__([0-9]{1,6})\.metadata")  # in its place, after a save with use_collectives=False
INDEX_SUFFIX = ".index.json"
FILE_SUFFIXES = (*TORCH_SUFFIXES, safetensors.SUFFIX, INDEX_SUFFIX)
TRAINING_STATE = "unickpt"  # the key of what the format has no place for
INNER_NAME = "unickpt"  # of the zip's folder in an exported torch file; it marks one that --force may replace
DCP_MODELS = ("model_and_optim", "pytorch_model_fsdp_0")
MODEL_FILES = (
    "model.safetensors.index.json model.safetensors model.pt pytorch_model.bin.index.json pytorch_model.bin "
    "pytorch_model_fsdp.bin adapter_model.safetensors"
).split()
OPTIMIZER_FILES = ("optim.safetensors", "optim.pt", "optimizer.bin", "optimizer.pt")
RANK_FILE = re.compile(r"((?:[\w-]*[_-])?)rank[_-]?([0-9]{1,6})\.(?:pt|pth|bin)")
_NOT_WEIGHTS = ("rng", "random", "extra", "data", "sched", "train")


def get_optimizer_path(model_path: str) -> str:
    stem, suffix = os.path.splitext(model_path)
    return f"{stem}_optimizer{suffix}"


def find_series(names: list[str]) -> dict[str, dict[int, str]]:
    """Files by what precedes `rank` in their names, then by rank."""
    series: dict[str, dict[int, str]] = defaultdict(dict)
    for name in names:
        if match := RANK_FILE.fullmatch(name):
            series[match[1]][int(match[2])] = name
    return dict(series)


def holds_weights(prefix: str) -> bool:
    return not any(word in prefix for word in ("optim", *_NOT_WEIGHTS))


def is_dcp(listing: Listing) -> bool:
    has_data = any(name.endswith(DCP_SUFFIX) and not name.startswith(".") for name in listing.files)
    return has_data or METADATA in listing.files or any(map(RANK_METADATA.fullmatch, listing.files))


def has_dcp_inside(listing: Listing) -> bool:
    return any(name in listing.folders for name in DCP_MODELS)


def has_rank_files(listing: Listing) -> bool:
    """Each of Composer's files for rank 0 alone is a whole save."""
    series = find_series(listing.files).items()
    return any(holds_weights(prefix) and not _is_composers([*files.values()]) for prefix, files in series)


def _is_composers(names: list[str]) -> bool:
    return all(name == composer.LINK or composer.SAVE_FILE.fullmatch(name) for name in names)


def has_flat_parameters(listing: Listing) -> bool:
    return "model" in listing.folders and "metadata.yaml" in listing.files


def has_model_file(listing: Listing) -> bool:
    return any(name in MODEL_FILES or is_safetensors(name) for name in listing.files)


def is_safetensors(name: str) -> bool:
    return name.endswith(safetensors.SUFFIX) and not name.startswith(".")
