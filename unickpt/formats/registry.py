"""The formats that can be read. The first that recognises a path reads it."""

import os
from collections.abc import Callable
from typing import NamedTuple

from unickpt.core.index import Index
from unickpt.formats.deepspeed.read import folder, native
from unickpt.formats.deepspeed.universal import converted, manifest
from unickpt.formats.deepspeed.universal import read as universal
from unickpt.formats.options import ReadOptions
from unickpt.formats.pytorch.read import folders
from unickpt.storage import source
from unickpt.storage.source import Listing


class Format(NamedTuple):
    recognises: Callable[[Listing], bool]
    read: Callable[[str, ReadOptions], Index]
    torch_files: Callable[[str], list[str]]  # what `verify` can check one by one, even if `read` fails
    is_universal: bool = False
    is_last_resort: bool = False  # such files also lie beside, or inside, a fuller checkpoint


def _deepspeed_files(path: str) -> list[str]:
    return [os.path.join(path, name) for name in source.list_folder(path).files if folder.is_checkpoint_file(name)]


def _no_files(path: str) -> list[str]:
    return []


def _has_zero_folder(listing: Listing) -> bool:
    return (
        "zero" in listing.folders
        and any(map(folder.is_checkpoint_file, listing.files))
        and not any(map(folder.is_shard_file, listing.files))
    )


FORMATS = (
    Format(
        lambda listing: manifest.NAME in listing.files or manifest.STATE_FILE in listing.files,
        universal.read,
        universal.listed_files,
        is_universal=True,
    ),
    Format(_has_zero_folder, converted.read, _deepspeed_files, is_universal=True),
    Format(lambda listing: any(map(folder.is_checkpoint_file, listing.files)), native.read, _deepspeed_files),
    Format(folders.is_dcp, folders.read_dcp, _no_files),
    Format(folders.has_dcp_inside, folders.read_dcp_inside, _no_files),
    Format(folders.has_flat_parameters, folders.read_flat_parameters, _no_files),
    Format(folders.has_rank_files, folders.read_rank_files, _no_files),
    Format(folders.has_model_file, folders.read_model_file, _no_files, is_last_resort=True),
)
SINGLE_FILE = Format(lambda listing: False, folders.read_file, _no_files)


def recognise(path: str) -> Format | None:
    if not source.is_folder(path):
        return SINGLE_FILE if path.endswith(folders.FILE_SUFFIXES) and source.exists(path) else None
    listing = source.list_folder(path)
    return next((candidate for candidate in FORMATS if candidate.recognises(listing)), None)
