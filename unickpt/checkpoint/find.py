"""Finds the checkpoint that a user means by a path."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from unickpt.checkpoint.session import read_pointer, with_copy_checks
from unickpt.core.edits import apply_transforms
from unickpt.core.index import Index
from unickpt.core.report import Issue
from unickpt.errors import (
    AmbiguousCheckpointError,
    CheckpointNotFoundError,
    DamagedCheckpointError,
    UsageError,
    listed,
)
from unickpt.formats.options import ReadOptions
from unickpt.formats.registry import DEEPSPEED, SINGLE_FILE, Format, recognise, refuse_unfinished
from unickpt.formats.unread import describe_unread_files
from unickpt.frameworks.composer import saves as composer
from unickpt.frameworks.deepspeed.names import LATEST, LATEST_UNIVERSAL, UNIVERSAL_SUFFIX
from unickpt.frameworks.huggingface import trainer_folder
from unickpt.frameworks.megatron.dist_checkpoint import ITERATION_FOLDER, TRACKER, get_folder_name
from unickpt.storage import source
from unickpt.storage.save_marks import PREVIOUS, SAVING
from unickpt.storage.source import PathLike, absolute
from unickpt.storage.store import UNFINISHED
from unickpt.training.steps import settle_steps

_ENGINE_TAG = re.compile(r"pytorch_model_[0-9]+|\D+")  # accelerate numbers them; other numbers count steps
_SAVED_BY_HAND = (".pt", ".pth", ".ckpt")
_BESIDE_A_MODEL = re.compile(r"\.|rng_state|random_states|scheduler|scaler|latest_train_state|.*optimizer\.")
_NUMBER = re.compile(r"([0-9]+)")
_DEPTH = 3  # output_dir/checkpoint-N/global_stepN, with one to spare


class Located(NamedTuple):
    """A checkpoint that has been found, and not yet read."""

    path: str
    format: Format
    others: Sequence[str] = ()  # the folders of other engines, if the path that was given does not choose among them

    def read(self, options: ReadOptions) -> Index:
        before = source.list_stamps(self.path)
        if source.exists(os.path.join(folder := os.path.dirname(self.path), UNFINISHED)):
            refuse_unfinished(folder, options)
        index = with_copy_checks(settle_steps(self.format.read(self.path, options)))
        warnings = describe_unread_files(index, options.read_by_caller)
        folders = dict.fromkeys([self.path, folder] if self.format is not SINGLE_FILE else ())
        index = index.with_issues(Issue.each("suspect", filter(None, map(describe_killed_save, folders))))
        if self.others:
            folder, tag = os.path.split(self.path)
            warnings.append(
                f"{folder}: holds several engines' checkpoints. This is {tag}, which `latest` names. For "
                f"{listed([*map(os.path.basename, self.others)])}, give its path or its tag."
            )
        index = index.with_origin(stamps={path: before.get(path) or source.stamp(path) for path in index.origin.files})
        return apply_transforms(
            index.with_issues(Issue.each("warning", warnings)), () if index.errors else options.transforms
        )


def describe_killed_save(folder: str) -> str | None:
    """A problem, if the plugin's marker is in a folder."""
    if not source.exists(os.path.join(folder, SAVING)):
        return None
    previous = os.path.join(folder, PREVIOUS, os.path.basename(folder))
    remedy = f"The save that it was to replace is {previous}." if source.exists(previous) else "Use an earlier save."
    return f"{folder}: is unfinished: a job is writing it, or was killed while it did ({SAVING} is in it). {remedy}"


def clean_tag(tag: str) -> str | None:
    """A tag as a folder's name; None if it leads out of its folder."""
    tag = tag.removeprefix("./").rstrip("/")
    return tag if source.stays_inside(tag) else None


def follow_pointer(folder: str, pointer: str) -> Located | None:
    """The checkpoint that a pointer names; None if there is no such pointer."""
    path = os.path.join(folder, pointer)
    if not source.exists(path) or source.is_folder(path):
        return None
    text = read_pointer(path)
    if (tag := clean_tag(text)) is None:
        cause = f"names {text!r}, which leads out of its folder" if text else "is empty"
    elif found := recognise(os.path.join(folder, tag)):
        return Located(os.path.join(folder, tag), found)
    else:
        cause = f"names {tag!r}, but there is no checkpoint in that folder"
    tags = [os.path.basename(path) for path in _subfolders(folder) if _recognise_quietly(path)]
    choice = (
        f"Give the path of one of its checkpoints, or its tag: {listed(tags, 20)}. "
        "`unickpt inspect --all` describes them."
        if tags
        else "Restore the folder that it should name."
    )
    raise DamagedCheckpointError(f"{path}: {cause}. {choice}{trainer_folder.describe_weights_file(folder)}")


def _follow_tracker(folder: str) -> Located | None:
    """What Megatron's tracker names. Megatron-DeepSpeed writes one too, beside folders of other names."""
    if not source.exists(path := os.path.join(folder, TRACKER)):
        return None
    text = read_pointer(path)
    if (name := get_folder_name(text)) and (found := recognise(os.path.join(folder, name))):
        return Located(os.path.join(folder, name), found)
    others = [name for name in source.list_folder(folder).folders if ITERATION_FOLDER.fullmatch(name)]
    if others:
        raise DamagedCheckpointError(
            f"{path}: names {text!r}, but there is no such checkpoint. Give the path of one of {listed(others, 20)}."
        )
    return None


def locate(path: PathLike, tag: str | None = None) -> Located:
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
    if len(candidates) == 1 and tag is None:
        candidates += _later_steps(path, candidates[0])
    if len(candidates) == 1:
        return candidates[0]._replace(
            others=() if tag or candidates[0].path == path else list_other_engines(candidates[0].path)
        )
    if candidates:
        names = sorted((os.path.relpath(candidate.path, path) for candidate in candidates), key=sort_key)
        raise AmbiguousCheckpointError(
            f"{path}: holds several checkpoints and no `latest` file: {listed(names, 50)}. Give the path of one, or "
            "its tag. `unickpt inspect --all` describes them."
        )
    if tag is not None:
        raise CheckpointNotFoundError(
            f"{path}: has no checkpoint with the tag {tag!r}. It has: {listed(_tags_under(path), 50) or 'none'}."
        )
    raise CheckpointNotFoundError(
        f"{path}: holds no checkpoint: no `latest` file, and no folder with files such as mp_rank_00_model_states.pt, "
        ".metadata or model.safetensors. For a file from torch.save, give the file itself."
    )


def find_all_checkpoints(path: str, depth: int = _DEPTH) -> list[Located]:
    """All that lie at or under a path, whatever its pointers say."""
    found = _recognise_quietly(path) if source.is_folder(path) else recognise(path)
    if (found and not found.is_last_resort) or not depth or not source.is_folder(path) or not source.may_list(path):
        return [Located(path, found)] if found else []
    inner = [each for child in _subfolders(path) for each in find_all_checkpoints(child, depth - 1)]
    if found:  # the weights that a Trainer saves beside its tag folder are no checkpoint of their own
        return inner if any(not each.format.is_last_resort for each in inner) else [Located(path, found), *inner]
    files = (
        source.list_folder(path).files if not source.exists(os.path.join(path, trainer_folder.TRAINER_STATE)) else []
    )
    names = [name for name in files if name.endswith(_SAVED_BY_HAND) and not _BESIDE_A_MODEL.match(name)]
    saves = [*inner, *(Located(os.path.join(path, name), SINGLE_FILE) for name in names)]
    link = os.path.join(path, composer.LINK)
    return saves if composer.follow_link(path) in (None, link) else [each for each in saves if each.path != link]


def sort_key(name: str) -> list[str]:
    """Orders names by the values of their numbers."""
    return [part.zfill(20) if part.isdigit() else part for part in _NUMBER.split(name)]


def get_series(folder: str) -> str:
    """It is the same for neighbouring folders whose names differ only in numbers."""
    parent, name = os.path.split(folder)
    return os.path.join(parent, _NUMBER.sub("0", name))


def list_other_steps(folder: str) -> list[str]:
    """The other folders of its series."""
    parent, name = os.path.split(folder)
    if not _NUMBER.search(name):
        return []
    series = get_series(folder)
    return [each for each in _subfolders(parent) if each != folder and get_series(each) == series]


def list_folders_between(path: str, inner: str) -> Iterator[str]:
    """`inner` and its parents, as far as they lie below `path`."""
    while len(inner) > len(path):
        yield inner
        inner = os.path.dirname(inner)


def _later_steps(path: str, chosen: Located) -> list[Located]:
    """The search prefers shallow and full formats, but a run may have changed its format, as with its back end."""
    later = [
        sibling
        for folder in list_folders_between(path, chosen.path)
        if not any(source.exists(os.path.join(os.path.dirname(folder), name)) for name in (LATEST, TRACKER))
        for sibling in list_other_steps(folder)
        if sort_key(sibling) > sort_key(folder)
    ]
    return [each for folder in later for each in find_all_checkpoints(folder) if not each.format.is_conversion]


def list_other_engines(path: str) -> list[str]:
    """The DeepSpeed checkpoints beside this one that are not other steps of it, as far as their tags tell."""
    folder, tag = os.path.split(path.removesuffix(UNIVERSAL_SUFFIX))
    if not _ENGINE_TAG.fullmatch(tag):
        return []
    siblings = [
        each for each in _subfolders(folder) if _ENGINE_TAG.fullmatch(name := os.path.basename(each)) and name != tag
    ]
    return [each for each in siblings if _recognise_quietly(each) is DEEPSPEED]


def _subfolders(path: str) -> list[str]:
    return [os.path.join(path, name) for name in source.list_folder(path).folders if not name.startswith(".")]


def _recognise_quietly(path: str) -> Format | None:
    """A folder that we may not list, such as lost+found, is not the one that is meant."""
    return recognise(path) if source.may_list(path) else None


def _tags_under(path: str) -> list[str]:
    """The shallowest, as --tag takes them."""
    level = [path]
    for _ in range(_DEPTH):
        level = [child for folder in level for child in _subfolders(folder) if source.may_list(child)]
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
        level = [child for folder in level for child in _subfolders(folder) if source.may_list(child)]
    return []


def _in_save_folder(folder: str, tag: str | None, last_resort: bool) -> list[Located]:
    if tag is not None:
        if not source.exists(os.path.join(folder, tag)):  # Megatron's iteration, as its tracker has it
            tag = get_folder_name(tag) or tag
        found = recognise(os.path.join(folder, tag))
        return [Located(os.path.join(folder, tag), found)] if found else []
    if latest := follow_pointer(folder, LATEST) or _follow_tracker(folder):
        return [latest]
    if (last := composer.follow_link(folder)) and (found := recognise(last)):
        return [Located(last, found)]
    files = [
        os.path.join(folder, name) for name in source.list_folder(folder).files if composer.SAVE_FILE.fullmatch(name)
    ]
    tags = [Located(child, found) for child in _subfolders(folder) if (found := _recognise_quietly(child))]
    tags += [Located(file, SINGLE_FILE) for file in files]
    tags = [located for located in tags if last_resort or not located.format.is_last_resort]
    if linked := [located for located in tags if os.path.basename(located.path) == "latest"]:  # OLMo's pointer
        return linked
    # A converted copy does not make its original ambiguous.
    copies = {f"{located.path}_dcp" for located in tags}
    if originals := [located for located in tags if not located.format.is_conversion and located.path not in copies]:
        return originals
    latest = follow_pointer(folder, LATEST_UNIVERSAL)
    return [latest] if latest else tags
