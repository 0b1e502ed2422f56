"""Finds the checkpoint that a user means by a path."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from unickpt.core.index import Index
from unickpt.errors import (
    SALVAGE,
    AmbiguousCheckpointError,
    CheckpointNotFoundError,
    DamagedCheckpointError,
    UsageError,
    listed,
)
from unickpt.formats.deepspeed.read import native
from unickpt.formats.options import ReadOptions
from unickpt.formats.registry import SINGLE_FILE, Format, recognise
from unickpt.formats.unread import warn_of_unread_files
from unickpt.storage import source
from unickpt.transforms.steps import settle_steps

POINTERS = ("latest", "latest_universal")
_ENGINE_TAG = re.compile(r"pytorch_model_[0-9]+|\D+")  # accelerate numbers them; other numbers count steps
_DEPTH = 3  # output_dir/checkpoint-N/global_stepN, with one to spare
_LONGEST_POINTER = 4096
_URL = re.compile(r"[A-Za-z][\w+.:-]*:/")  # pathlib makes one slash of the two


class Located(NamedTuple):
    path: str
    format: Format
    others: Sequence[str] = ()  # the folders of other engines, if the path that was given does not choose among them

    def read(self, options: ReadOptions) -> Index:
        before = source.stamps_in(self.path)
        index = self.format.read(self.path, options)
        _admit_left_out(index, options)
        settle_steps(index)
        warn_of_unread_files(index)
        if self.others:
            folder, tag = os.path.split(self.path)
            index.warnings.append(
                f"{folder}: holds several engines' checkpoints. This is {tag}, which `latest` names. For "
                f"{listed([*map(os.path.basename, self.others)])}, give its path or its tag."
            )
        index.stamps = {path: before.get(path) or source.stamp(path) for path in index.files}
        return index


def _admit_left_out(index: Index, options: ReadOptions) -> None:
    errors = list(index.left_out.values())
    if errors and not options.salvage:
        raise type(errors[0])(f"{errors[0].problems[0]} {SALVAGE} takes the weights without that client state.")
    index.warnings += [
        f"The client state {key!r} is left out. {error.problems[0]}" for key, error in index.left_out.items()
    ]


def clean_tag(tag: str) -> str | None:
    """None if it leads out of its folder."""
    tag = tag.removeprefix("./").rstrip("/")
    return tag if source.stays_inside(tag) else None


def follow_pointer(folder: str, pointer: str) -> Located | None:
    """None if there is no such pointer."""
    path = os.path.join(folder, pointer)
    if not source.exists(path) or source.is_folder(path):
        return None
    text = source.read_text(path, _LONGEST_POINTER).strip()
    if (tag := clean_tag(text)) is None:
        cause = f"names {text!r}, which leads out of its folder" if text else "is empty"
    elif found := recognise(os.path.join(folder, tag)):
        return Located(os.path.join(folder, tag), found)
    else:
        cause = f"names {tag!r}, but there is no checkpoint in that folder"
    tags = [os.path.basename(path) for path in _subfolders(folder) if _recognise_quietly(path)]
    choice = (
        f"Give the path of one of its checkpoints, or its tag: {listed(tags, 20)}."
        if tags
        else "Restore the folder that it should name."
    )
    raise DamagedCheckpointError(f"{path}: {cause}. {choice}")


def locate(path: str | os.PathLike[str], tag: str | None = None) -> Located:
    path = absolute(path)
    if not source.exists(path):
        raise CheckpointNotFoundError(f"{path}: does not exist.")
    source.stamp(path)
    if tag is not None and (tag := clean_tag(original := str(tag))) is None:
        raise UsageError(f"The tag {original!r} leads out of its folder. Give a folder's name.")
    found = recognise(path) if tag in (None, os.path.basename(path)) else None
    if found and not found.is_last_resort:
        return Located(path, found)
    if not source.is_folder(path):
        if tag is None and _begins_as_torch_file(path):
            return Located(path, SINGLE_FILE)
        raise CheckpointNotFoundError(f"{path}: is a file, not a checkpoint. Give the folder that holds it.")
    candidates = _search(path, tag, last_resort=False)
    candidates = candidates or ([Located(path, found)] if found else _search(path, tag, last_resort=True))
    if len(candidates) == 1:
        return candidates[0]._replace(
            others=() if tag or candidates[0].path == path else other_engines(candidates[0].path)
        )
    if candidates:
        names = [os.path.relpath(candidate.path, path) for candidate in candidates]
        raise AmbiguousCheckpointError(
            f"{path}: holds several checkpoints and no `latest` file: {listed(names, 50)}. Give the path of one, or "
            "its tag."
        )
    if tag is not None:
        raise CheckpointNotFoundError(
            f"{path}: has no checkpoint with the tag {tag!r}. It has: {listed(_tags_under(path), 50) or 'none'}."
        )
    raise CheckpointNotFoundError(
        f"{path}: holds no checkpoint: no `latest` file, and no folder with files such as mp_rank_00_model_states.pt, "
        ".metadata or model.safetensors. For a file from torch.save, give the file itself."
    )


def other_engines(path: str) -> list[str]:
    """The DeepSpeed checkpoints beside this one that are not other steps of it, as far as their tags tell."""
    folder, tag = os.path.split(path.removesuffix("_universal"))
    if not _ENGINE_TAG.fullmatch(tag):
        return []
    siblings = [
        each for each in _subfolders(folder) if _ENGINE_TAG.fullmatch(name := os.path.basename(each)) and name != tag
    ]
    return [each for each in siblings if (found := _recognise_quietly(each)) and found.read is native.read]


def absolute(path: str | os.PathLike[str]) -> str:
    """Links keep their names, unless `..` follows one, where only the file system knows the way."""
    path = os.fspath(path)
    if "\0" in path:
        raise UsageError(f"The path {path!r} contains a null character.")
    if _URL.match(path):
        raise UsageError(
            f"{path}: is a URL, and unickpt reads and writes only mounted file systems. Give the path of a mount or of "
            f"a copy. If you do mean a local folder named {path.partition('/')[0]!r}, put ./ before it."
        )
    return os.path.realpath(path) if ".." in path.split(os.sep) else os.path.abspath(path)


def _subfolders(path: str) -> list[str]:
    return [os.path.join(path, name) for name in source.list_folder(path).folders if not name.startswith(".")]


def _recognise_quietly(path: str) -> Format | None:
    """A folder that we may not list, such as lost+found, is not the one that is meant."""
    return recognise(path) if os.access(path, os.R_OK | os.X_OK) else None


def _tags_under(path: str) -> list[str]:
    """The shallowest, as --tag takes them."""
    level = [path]
    for _ in range(_DEPTH):
        level = [child for folder in level for child in _subfolders(folder) if os.access(child, os.R_OK | os.X_OK)]
        if tags := [os.path.relpath(child, path) for child in level if recognise(child)]:
            return tags
    return []


def _begins_as_torch_file(path: str) -> bool:
    with source.open_binary(path) as file:
        return file.read(4) in (b"PK\x03\x04", b"\x80\x02\x8a\n")


def _search(path: str, tag: str | None, last_resort: bool) -> list[Located]:
    """The shallowest checkpoints under `path`."""
    level = [path]
    for _ in range(_DEPTH):
        if found := [located for folder in level for located in _in_save_folder(folder, tag, last_resort)]:
            return found
        level = [child for folder in level for child in _subfolders(folder) if os.access(child, os.R_OK | os.X_OK)]
    return []


def _in_save_folder(folder: str, tag: str | None, last_resort: bool) -> list[Located]:
    if tag is not None:
        found = recognise(os.path.join(folder, tag))
        return [Located(os.path.join(folder, tag), found)] if found else []
    if latest := follow_pointer(folder, "latest"):
        return [latest]
    tags = [Located(child, found) for child in _subfolders(folder) if (found := _recognise_quietly(child))]
    tags = [located for located in tags if last_resort or not located.format.is_last_resort]
    if linked := [located for located in tags if os.path.basename(located.path) == "latest"]:  # OLMo's pointer
        return linked
    # A converted copy does not make its original ambiguous.
    copies = {f"{located.path}_dcp" for located in tags}
    if originals := [located for located in tags if not located.format.is_universal and located.path not in copies]:
        return originals
    latest = follow_pointer(folder, "latest_universal")
    return [latest] if latest else tags
