"""Read the files of families: ours, a user's, and the parts that they share."""

import os
from collections.abc import Iterator
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

from unickpt.errors import listed
from unickpt.sharding.rules import parse_toml
from unickpt.storage import source

Document = dict[str, Any]
BASE = "gpt"  # the part with Megatron's plain GPT
_SUFFIX, _PARTS = ".toml", "parts"
_MAY_DROP = ("config", "from_config", "to_config", "requires", "notes")
# The keys of a setting's source, and of a key's meaning. A file that fills one drops what it inherits in the others.
_SOURCES = ("settings", "from_config")


class File(NamedTuple):
    """One of them, as it is written."""

    name: str  # a path, for a user's
    document: Document
    is_built_in: bool = True


@cache
def _read_built_in(*folder: str) -> dict[str, File]:
    root = resources.files(__package__) / "families"
    paths = [path for path in (root / folder[0] if folder else root).iterdir() if path.name.endswith(_SUFFIX)]
    files = [File(path.name.removesuffix(_SUFFIX), parse_toml(path.read_text("utf-8"))) for path in paths]
    return {file.name: file for file in sorted(files, key=lambda file: file.name)}


def list_families() -> list[File]:
    """The built-in ones, each before those that are `like` it."""
    files = _read_built_in()

    def depth(file: File) -> int:
        return 1 + depth(files[like]) if (like := file.document.get("like")) else 0

    return sorted(files.values(), key=depth)


def list_built_in() -> list[File]:
    """All families and parts, each after those that it builds on."""
    parts = _read_built_in(_PARTS)
    found = (each for file in (parts[BASE], *parts.values(), *list_families()) for each in list_sources(file))
    return list({id(file): file for file in found}.values())


def read_own(path: str) -> File:
    return File(path, parse_toml(source.read_text(path)), is_built_in=False)


def list_sources(file: File) -> Iterator[File]:
    """What it is `like`, the parts that it uses, and itself. Raises ValueError for one that does not exist."""
    like, used = file.document.get("like"), file.document.get("use", [])
    if like is not None:
        yield from list_sources(_find_built_in("like", like, _read_built_in()))
    for name in used if isinstance(used, list) else [used]:
        if isinstance(name, str) and name.endswith(_SUFFIX) and not file.is_built_in:
            if not source.exists(path := os.path.join(os.path.dirname(file.name), name)):
                raise ValueError(f"it uses {path}, which does not exist")
            yield from list_sources(read_own(path))
        else:
            yield from list_sources(_find_built_in("use", name, _read_built_in(_PARTS)))
    yield file


def _find_built_in(key: str, name: Any, files: dict[str, File]) -> File:
    if not isinstance(name, str) or name not in files:
        raise ValueError(f"{key} is {name!r}, not one of {listed(list(files), len(files))}")
    return files[name]


def merge(files: list[File]) -> Document:
    """The class's side of a family, with each file's tables laid over those before it."""
    merged: Document = {}
    for file in files:
        own = {key: value for key, value in file.document.items() if key not in ("like", "use", "modules", "arguments")}
        tables = {key: value for key, value in own.items() if isinstance(value, dict)}
        _drop_overruled(merged, tables)
        merged |= own | {key: merged[key] | table for key, table in tables.items() if isinstance(merged.get(key), dict)}
    for key in (key for key in _MAY_DROP if isinstance(merged.get(key), dict)):
        merged[key] = {name: value for name, value in merged[key].items() if value is not False}
    return merged


def _drop_overruled(merged: Document, tables: dict[str, Document]) -> None:
    """What a file says about a setting or a key replaces what it inherits about it in another table."""
    if "embedding.word_embeddings" in tables.get("tensors", ()):  # a whole table, in an order of its own
        merged.pop("tensors", None)
    config = {key: setting for key, setting in tables.get("config", {}).items() if isinstance(setting, str)}
    settings = {*config.values(), *(name for key in _SOURCES for name in tables.get(key, ()))}
    keys = {*config, *tables.get("to_config", ())}
    for key, overruled in (("settings", settings), ("from_config", settings), ("fixed", keys), ("to_config", keys)):
        if isinstance(merged.get(key), dict):
            merged[key] = {name: value for name, value in merged[key].items() if name not in overruled}
