"""`unickpt.json`, which describes a universal folder. docs/formats.md has the format."""

import io
import json
import os
from collections.abc import Iterator
from typing import Any

from zlib_ng import zlib_ng

from unickpt.errors import RESTORE, DamagedCheckpointError, UnsupportedCheckpointError, parsing
from unickpt.frameworks.deepspeed.names import FileNames
from unickpt.storage import source
from unickpt.storage.store import Listing

NAME = "unickpt.json"
FORMAT = "unickpt-universal"
VERSION = 1
STATE_FILE = "unickpt_state.pt"
OPTIMIZER_FILE = "zero/optimizer_state.pt"
_pack = json.JSONEncoder(separators=(",", ":")).encode


def is_in(listing: Listing) -> bool:
    return NAME in listing.files or STATE_FILE in listing.files


def tensor_file(name: str, state: str) -> str:
    return f"zero/{name}/{state}.pt"


def model_file(mp: int, is_stage3: bool = False) -> str:
    return FileNames(has_rank_models=is_stage3).model_name(mp, 0)


def client_file(mp: int, dp: int) -> str:
    return f"ranks/mp_{mp}_dp_{dp}.pt"


def _checksum(manifest: dict[str, Any]) -> int:
    """Of the contents, so that line endings and indentation may change."""
    contents = {key: value for key, value in manifest.items() if key != "crc32"}
    return zlib_ng.crc32(_pack(contents).encode())


def dumps(contents: dict[str, Any]) -> bytes:
    """The manifest's text, with one line for each tensor and file. Those come as iterators of names and entries."""
    text, crc = io.BytesIO(), 0

    def add(shown: str, summed: str) -> None:
        nonlocal crc
        text.write(shown.encode())
        crc = zlib_ng.crc32(summed.encode(), crc)

    for at, (key, value) in enumerate(({"format": FORMAT, "format_version": VERSION} | contents).items()):
        add(f"{',' if at else '{'}\n {json.dumps(key)}: ", f"{',' if at else '{'}{json.dumps(key)}:")
        if not isinstance(value, Iterator):
            add(json.dumps(value), _pack(value))
            continue
        mark = "{"
        for name, entry in value:
            add(f"{mark}\n  {json.dumps(name)}: {json.dumps(entry)}", f"{mark}{json.dumps(name)}:{_pack(entry)}")
            mark = ","
        add(*(("\n }", "}") if mark == "," else ("{}", "{}")))
    add("", "}")
    text.write(f',\n "crc32": {crc}\n}}\n'.encode())
    return text.getvalue()


def load(folder: str) -> dict[str, Any]:
    path = os.path.join(folder, NAME)
    with parsing(path, "a manifest"):
        manifest: dict[str, Any] = source.read_json(path)
        if manifest["format"] != FORMAT:
            raise ValueError("it names another format")
        if manifest["format_version"] > VERSION:
            raise UnsupportedCheckpointError(
                f"{path}: has format version {manifest['format_version']}, and this release reads up to {VERSION}. "
                "Upgrade unickpt."
            )
        if outside := [name for name in manifest["files"] if not source.stays_inside(name)]:
            raise DamagedCheckpointError(f"{path}: lists {outside[0]!r}, which leads out of its folder. {RESTORE}")
        if manifest["crc32"] != _checksum(manifest):
            raise DamagedCheckpointError(f"{path}: fails its checksum, so it was edited or is corrupt. {RESTORE}")
    return manifest
