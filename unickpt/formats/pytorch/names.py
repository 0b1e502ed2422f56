"""What the files of these formats are called, and what unickpt's exports add to them."""

import os
import re

from unickpt.containers import safetensors
from unickpt.containers.torch_load import TORCH_SUFFIXES

METADATA, DCP_SUFFIX = ".metadata", ".distcp"
RANK_METADATA = re.compile(r"__([0-9]{1,6})\.metadata")  # in its place, after a save with use_collectives=False
INDEX_SUFFIX = ".index.json"
FILE_SUFFIXES = (*TORCH_SUFFIXES, safetensors.SUFFIX, INDEX_SUFFIX)
TRAINING_STATE = "unickpt"  # the key of what the format has no place for
INNER_NAME = "unickpt"  # of the zip's folder in an exported torch file; it marks one that --force may replace


def optimizer_path(model_path: str) -> str:
    stem, suffix = os.path.splitext(model_path)
    return f"{stem}_optimizer{suffix}"
