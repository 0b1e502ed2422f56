"""The table of readers. The first that recognises a folder reads it."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

from unickpt.core.index import Index
from unickpt.errors import DamagedCheckpointError
from unickpt.formats.deepspeed.read import native
from unickpt.formats.deepspeed.universal import converted, manifest
from unickpt.formats.deepspeed.universal import read as universal
from unickpt.formats.options import ReadOptions
from unickpt.formats.pytorch.names import (
    FILE_SUFFIXES,
    has_dcp_inside,
    has_flat_parameters,
    has_model_file,
    has_rank_files,
    is_dcp,
)
from unickpt.frameworks.deepspeed.names import is_checkpoint_file, is_shard_file
from unickpt.frameworks.megatron import dist_checkpoint
from unickpt.storage import source
from unickpt.storage.store import UNFINISHED, Listing


class Format(NamedTuple):
    """How to tell and read one format."""

    name: str
    recognises: Callable[[Listing], bool]
    read: Callable[[str, ReadOptions], Index]
    torch_files: Callable[[str], list[str]] = lambda path: []  # what `verify` can check even if `read` fails
    is_conversion: bool = False  # it does not make the original beside it ambiguous
    is_last_resort: bool = False  # such files also are beside, or inside, a fuller checkpoint


def _import_pytorch_readers() -> Any:
    """They take long to import, so that waits until one is needed. So do Megatron-Core's."""
    from unickpt.formats.pytorch.read import folders

    return folders


def _read_core_dcp(path: str, options: ReadOptions) -> Index:
    from unickpt.formats.megatron_core.read import dist

    return dist.read(path, options)


def _read_core_rank_folders(path: str, options: ReadOptions) -> Index:
    from unickpt.formats.megatron_core.read import legacy

    return legacy.read(path, options)


def _read_verl_megatron(path: str, options: ReadOptions) -> Index:
    from unickpt.formats.megatron_core.read import verl

    return verl.read(path, options)


def refuse_unfinished(path: str, options: ReadOptions) -> Index:
    raise DamagedCheckpointError(
        f"{path}: is an output that unickpt has not finished ({UNFINISHED} is in it). Wait for the command that "
        "writes it, or run that again."
    )


def _is_core_dcp(listing: Listing) -> bool:
    return is_dcp(listing) and not set(dist_checkpoint.SIDE_FILES).isdisjoint(listing.files)


def _has_rank_folders(listing: Listing) -> bool:
    return any(map(dist_checkpoint.RANK_FOLDER.fullmatch, listing.folders))


def _deepspeed_files(path: str) -> list[str]:
    return [os.path.join(path, name) for name in source.list_folder(path).files if is_checkpoint_file(name)]


def _has_zero_folder(listing: Listing) -> bool:
    return (
        "zero" in listing.folders
        and any(map(is_checkpoint_file, listing.files))
        and not any(map(is_shard_file, listing.files))
    )


DEEPSPEED = Format("deepspeed", lambda has: any(map(is_checkpoint_file, has.files)), native.read, _deepspeed_files)
SINGLE_FILE = Format("torch", lambda listing: False, lambda *args: _import_pytorch_readers().read_file(*args))
MODEL_FOLDER = Format(
    "safetensors", has_model_file, lambda *args: _import_pytorch_readers().read_model_file(*args), is_last_resort=True
)
FORMATS = [
    Format("unfinished", lambda has: UNFINISHED in has.files, refuse_unfinished, is_conversion=True),
    Format("universal", manifest.is_in, universal.read, universal.list_files, is_conversion=True),
    Format("ds_to_universal", _has_zero_folder, converted.read, _deepspeed_files, is_conversion=True),
    DEEPSPEED,
    Format("megatron-core", _is_core_dcp, _read_core_dcp),
    Format("verl megatron", lambda has: dist_checkpoint.VERL_MANIFEST in has.files, _read_verl_megatron),
    Format("rank folders", _has_rank_folders, _read_core_rank_folders),
    Format("dcp", is_dcp, lambda *args: _import_pytorch_readers().read_dcp(*args)),
    Format("dcp inside", has_dcp_inside, lambda *args: _import_pytorch_readers().read_dcp_inside(*args)),
    Format("flat parameters", has_flat_parameters, lambda *args: _import_pytorch_readers().read_flat_parameters(*args)),
    Format("rank files", has_rank_files, lambda *args: _import_pytorch_readers().read_rank_files(*args)),
    MODEL_FOLDER,
]


def recognise(path: str) -> Format | None:
    if not source.is_folder(path):
        return SINGLE_FILE if path.endswith(FILE_SUFFIXES) and source.exists(path) else None
    listing = source.list_folder(path)
    return next((candidate for candidate in FORMATS if candidate.recognises(listing)), None)
