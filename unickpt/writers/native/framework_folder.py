"""The folder that a Trainer, accelerate or Lightning saves around the tag folder."""

import os
from collections.abc import Iterator
from dataclasses import replace

from unickpt.errors import UsageError
from unickpt.files import source
from unickpt.files.output_file import OutputFile, PlainFile, copy_of
from unickpt.model.index import Index
from unickpt.readers.formats import recognise
from unickpt.readers.locate import POINTERS
from unickpt.transfer.output import Plan
from unickpt.writers.native import tag_folder

_UNIVERSAL_SUFFIX = "_universal"
_DEEPEST = 8


def tag_of(index: Index) -> str:
    """accelerate asks for its tag by name."""
    return os.path.basename(index.path).removesuffix(_UNIVERSAL_SUFFIX)


def around(index: Index, tag_plan: Plan, ranks: int) -> Plan:
    folder, tag = os.path.dirname(index.path), tag_of(index)
    if index.layout.zero_stage is None:
        raise UsageError(f"{index.path}: --keep-layout needs a DeepSpeed checkpoint inside the framework's folder.")
    files: dict[str, OutputFile] = {name: copy_of(os.path.join(folder, name)) for name in _other_files(folder, "")}
    # The Trainer numbers this file only if there are several ranks.
    old, new = ("rng_state.pth", "rng_state_0.pth")[:: 1 if ranks > 1 else -1]
    if old in files and new not in files:
        files[new] = files.pop(old)
    files |= {f"{tag}/{name}": file for name, file in tag_plan.files.items()}
    files |= {name: PlainFile(text.encode()) for name, text in tag_plan.pointers.items()}
    families = {f"{tag}/{name}": family for name, family in tag_plan.families.items()}
    return replace(tag_plan, files=files, pointers={}, families=families)


def _other_files(root: str, prefix: str) -> Iterator[str]:
    files, folders = source.list_folder(os.path.join(root, prefix))
    yield from (prefix + name for name in files if prefix or name not in POINTERS)
    for name in folders if prefix.count("/") < _DEEPEST else ():
        found = recognise(os.path.join(root, prefix, name))
        if not name.startswith(".") and (found is None or found.is_last_resort):
            yield from _other_files(root, f"{prefix}{name}/")


def is_output(path: str) -> bool:
    """Every checkpoint in it has to be one that was reshaped."""
    if not source.is_folder(path) or not source.exists(os.path.join(path, POINTERS[0])):
        return False
    folders = [os.path.join(path, name) for name in source.list_folder(path).folders]
    tags = [folder for folder in folders if (found := recognise(folder)) and not found.is_last_resort]
    return len(tags) == 1 and tag_folder.is_output(tags[0])
