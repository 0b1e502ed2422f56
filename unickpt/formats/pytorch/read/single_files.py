"""A `torch.save` or safetensors file, or several that a Hugging Face index joins."""

import base64
import binascii
import json
import os
import re
from typing import Any

from unickpt.containers import safetensors, torch_load
from unickpt.core import limits
from unickpt.core.objects import StoredTensor, fields
from unickpt.core.optimizer_state import is_torch_form
from unickpt.errors import RESTORE, DamagedCheckpointError, UnsupportedCheckpointError, listed, parsing
from unickpt.formats.pytorch.names import INDEX_SUFFIX, INNER_NAME, TRAINING_STATE
from unickpt.formats.pytorch.read import rank_safetensors
from unickpt.formats.pytorch.read.distributed_tensors import read_local_part
from unickpt.formats.pytorch.read.state_dict import StateDict, join_pieces
from unickpt.formats.pytorch.tree import Path, join_path, list_leaves, nest_entries
from unickpt.frameworks.deepspeed.names import is_checkpoint_file
from unickpt.storage import source
from unickpt.storage.ahead import map_ahead
from unickpt.transfer.values import read_values

NUMBERED = re.compile(r"(.*)-([0-9]{1,6})-of-([0-9]{1,6})\.safetensors")


def read(path: str) -> StateDict:
    if path.endswith(INDEX_SUFFIX):
        return _read_indexed(path)
    if path.endswith(safetensors.SUFFIX):
        contents = safetensors.load(path)
        with parsing(path, "a safetensors file"):
            rank_safetensors.require_whole(path, contents)
            # Our checksums no longer apply once another program has rewritten the file, and nor do our aliases.
            is_ours = any(tensor.record.crc is not None for tensor in contents.tensors.values())
            aliases = json.loads(contents.metadata.get(safetensors.ALIASES, "{}")) if is_ours else {}
            aliases = {alias: str.__str__(name) for alias, name in aliases.items()}
            tree = _olmo_tree(contents.tensors, path) or contents.tensors
        is_by_dcp = rank_safetensors.OFFSETS in contents.metadata
        return StateDict("safetensors", "safetensors", tree, files=[path], aliases=aliases, is_by_dcp=is_by_dcp)
    if is_checkpoint_file(os.path.basename(path)):
        raise UnsupportedCheckpointError(
            f"{path}: is one file of a DeepSpeed checkpoint, and has only a part of it. Give the folder that holds it."
        )
    saved = StateDict("torch", "torch.save", is_ordered=True)
    file = saved.open(path)
    root, saved.is_export = file.root, file.inner_name == INNER_NAME
    if not isinstance(root, dict) and not getattr(root, "entries", None):
        raise UnsupportedCheckpointError(f"{path}: holds no state dict. Save `model.state_dict()`, not the model.")
    if saved.is_export and isinstance(fields(root).get(TRAINING_STATE), bytes) and is_torch_form(root):
        raise UnsupportedCheckpointError(f"{path}: is an export's optimizer. Give the model's file beside it.")
    entries = dict(list_leaves(fields(root), path))
    with parsing(path, "a state dict"):
        for key, value in entries.items():
            if part := read_local_part(value, path, join_path(key)):
                entries[key] = join_pieces(path, join_path(key), part.shape, part.dtype, part.pieces)
    saved.tree = nest_entries(entries)
    return saved


def _olmo_tree(tensors: dict[str, StoredTensor], path: str) -> dict[Any, Any] | None:
    """OLMo's keys are pickles, in base64, of a path and of whether the value is a pickle too."""
    if not all(key.startswith("gA") and "." not in key for key in tensors):
        return None
    entries: dict[Path, Any] = {}
    for key, tensor in tensors.items():
        try:
            keys, is_pickled = torch_load.load_pickle(base64.urlsafe_b64decode(key), path)
        except (binascii.Error, DamagedCheckpointError):
            return None
        if is_pickled:
            limits.check(path, "the size of a pickle", tensor.span.size, limits.PICKLE_BYTES)
        entries[tuple(keys)] = torch_load.load_pickle(read_values(tensor).tobytes(), path) if is_pickled else tensor
    return nest_entries(entries)


def _read_indexed(path: str) -> StateDict:
    with parsing(path, "an index of shards"):
        contents = source.read_json(path)
        owners: dict[str, str] = contents["weight_map"]
        names = list(dict.fromkeys(owners.values()))
        if outside := [name for name in names if not source.stays_inside(name) or name.endswith(INDEX_SUFFIX)]:
            raise ValueError(f"{outside[0]!r} is not a shard inside its folder")
    saved = read_shards(os.path.dirname(path), names)
    saved.files.insert(0, path)
    if strays := sorted(owners.keys() ^ saved.tree.keys(), key=str):
        raise DamagedCheckpointError(
            f"{path}: and its shards do not list the same tensors ({listed(strays)}), so they are from different "
            f"saves. {RESTORE}"
        )
    saved.tree = {name: saved.tree[name] for name in owners}
    if saved.is_by_dcp:
        _require_all_bytes(path, fields(contents.get("metadata")).get("total_size"), saved)
    return saved


def _require_all_bytes(path: str, total: Any, saved: StateDict) -> None:
    """Without save_distributed=True all ranks write to the same files. The index still counts what each wrote."""
    held = sum(tensor.span.size for tensor in saved.tree.values() if isinstance(tensor, StoredTensor))
    if isinstance(total, int) and held < total:
        raise DamagedCheckpointError(
            f"{path}: lists {total:,} bytes, but its files hold {held:,}, so the ranks have overwritten each other's "
            "parts. Save again with HuggingFaceStorageWriter(save_distributed=True)."
        )


def read_shards(folder: str, names: list[str]) -> StateDict:
    paths = [os.path.join(folder, name) for name in names]
    if missing := [f"{path}: is missing. {RESTORE}" for path in paths if not source.exists(path)]:
        raise DamagedCheckpointError(*missing)
    saved = StateDict("safetensors", "safetensors")
    for path, shard in zip(paths, map_ahead(read, paths), strict=True):
        saved.format, saved.producer, saved.is_by_dcp = shard.format, shard.producer, shard.is_by_dcp
        if twice := saved.tree.keys() & shard.tree.keys():
            raise DamagedCheckpointError(f"{path}: holds {listed([*twice])}, as another shard does. {RESTORE}")
        saved.tree |= saved.take_files_of(shard)
    return saved
