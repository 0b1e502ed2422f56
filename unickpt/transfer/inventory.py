"""Lists what unickpt wrote into an output folder, so that --force can tell it from what others added or changed."""

import io
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any

from zlib_ng import zlib_ng

from unickpt.containers import safetensors
from unickpt.containers.output_file import OutputFile
from unickpt.errors import DamagedCheckpointError, StorageFailure, UnsafeCheckpointError, UnsupportedCheckpointError
from unickpt.storage import source
from unickpt.storage.ahead import map_ahead
from unickpt.storage.store import UNFINISHED, FileStatus
from unickpt.storage.stores import get_own_store

INVENTORY = ".unickpt-files"  # hidden and without a suffix, so that no loader's glob finds it

_TENSOR_FILES = (".pt", ".distcp", safetensors.SUFFIX)  # too large to read again without a reason
_MANIFEST = "unickpt.json"
_OUR_ZIP = b"PK\x03\x04\x2d\x00\x08\x08\x00\x00\x00\x00\x21\x00"  # torch writes another version and date
_MARKS = {_MANIFEST: b'"format": "unickpt-universal"', ".metadata": b"written-by-unickpt"}
_HEAD_BYTES = 256


def compute_file_crc(file: OutputFile, crcs: Sequence[int]) -> int:
    """The CRC-32 of a whole planned file, from those of its sources. No data is read."""
    pieces = [(offset, len(data), zlib_ng.crc32(data)) for offset, data in file.frame(crcs)]
    pieces += [(offset, each.size, crc) for (offset, each), crc in zip(file.sources, crcs, strict=True)]
    whole = position = 0
    for offset, size, crc in sorted(pieces, key=itemgetter(0, 1)):
        if offset > position:
            whole = zlib_ng.crc32(bytes(offset - position), whole)
        whole, position = zlib_ng.crc32_combine(whole, crc, size), offset + size
    return zlib_ng.crc32(bytes(file.size - position), whole)


def render_inventory(
    files: Mapping[str, OutputFile], crcs: Callable[[str], Sequence[int]], last_files: Mapping[str, bytes]
) -> bytes:
    """A JSON object that gives each file's size and CRC-32, by its path in the folder."""

    def entries() -> Iterator[tuple[str, int, int]]:
        yield from ((name, file.size, compute_file_crc(file, crcs(name))) for name, file in files.items())
        yield from ((name, len(data), zlib_ng.crc32(data)) for name, data in last_files.items())

    text = io.BytesIO()
    for at, (name, size, crc) in enumerate(entries()):
        text.write(f"{',' if at else '{'}\n{json.dumps(os.path.normpath(name))}: [{size}, {crc}]".encode())
    text.write(b"\n}\n" if text.tell() else b"{}\n")
    return text.getvalue()


def find_foreign_files(folder: str, found: Mapping[str, FileStatus]) -> list[str]:
    """Those of a folder's files for which nothing shows that unickpt wrote them as they are."""
    store, inventory = get_own_store(folder), found.get(INVENTORY)
    listed = _read_object(folder, INVENTORY) if inventory else None
    is_marked = None if listed else _recognise_by_marks(folder, found)

    def is_ours(name: str) -> bool:
        path, status = f"{folder}/{name}", found[name]
        if not status.is_regular or name in (INVENTORY, UNFINISHED):
            return status.is_regular
        if is_marked:
            return is_marked(name)
        entry = listed and listed.get(name)
        if not isinstance(entry, list) or entry[:1] != [status.size]:
            return False
        if name.endswith(_TENSOR_FILES) and store.is_as_written(path, status, inventory):
            return True
        return entry[1:] == [source.compute_crc(path)]

    return sorted(name for name, verdict in zip(found, map_ahead(is_ours, found), strict=True) if not verdict)


def _read_object(folder: str, name: str) -> dict[str, Any] | None:
    with suppress(ValueError, RecursionError):
        if isinstance(contents := source.read_json(f"{folder}/{name}"), dict):
            return contents
    return None


def _recognise_by_marks(folder: str, found: Mapping[str, FileStatus]) -> Callable[[str], bool]:
    """For an output of release 0.1, or one whose inventory is lost. A file that another program saves loses these."""
    manifest = _read_object(folder, _MANIFEST) if _MANIFEST in found else None
    names = manifest.get("files") if manifest else None

    def is_marked(name: str) -> bool:
        path = f"{folder}/{name}"
        if isinstance(names, dict) and name != _MANIFEST and name not in names:
            return False
        if get_own_store(path).is_as_written(path, found[name], None):
            return True
        if name.endswith(safetensors.SUFFIX):
            return _has_our_checksums(path)
        with source.open_binary(path) as file:
            head = file.read(_HEAD_BYTES)
        return _MARKS[name] in head if name in _MARKS else head.startswith(_OUR_ZIP)

    return is_marked


def _has_our_checksums(path: str) -> bool:
    """Another program may keep the metadata around other values, so the data is read."""
    try:
        contents = safetensors.load(path)
    except StorageFailure:
        raise
    except (DamagedCheckpointError, UnsafeCheckpointError, UnsupportedCheckpointError):
        return False
    records = (tensor.record for tensor in contents.tensors.values())
    return safetensors.CHECKSUMS in contents.metadata and all(
        record.crc == source.compute_crc(path, record.offset, record.size) for record in records
    )
