"""`unickpt.json`, which describes a universal folder. docs/universal-format.md has the format."""

import json
import os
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
    return zlib_ng.crc32(json.dumps(contents, separators=(",", ":")).encode())


def dumps(contents: dict[str, Any]) -> bytes:
    """The manifest's text, with one line for each tensor and file."""
    manifest = {"format": FORMAT, "format_version": VERSION} | contents

    def entry(key: str, value: Any) -> str:
        if key not in ("tensors", "files") or not value:
            return f" {json.dumps(key)}: {json.dumps(value)}"
        lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(item)}" for name, item in value.items())
        return f" {json.dumps(key)}: {{\n{lines}\n }}"

    entries = [entry(*item) for item in (manifest | {"crc32": _checksum(manifest)}).items()]
    return ("{\n" + ",\n".join(entries) + "\n}\n").encode()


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
