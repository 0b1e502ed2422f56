"""Judges files that several nodes hold under one name, and that differ."""

import os
import re
from collections.abc import Iterator
from functools import partial

from unickpt.core.checks import FileCheck
from unickpt.core.index import Index
from unickpt.core.issues import Issue
from unickpt.errors import AmbiguousCheckpointError, listed
from unickpt.formats.deepspeed.read.model_file import ModelFile
from unickpt.formats.notices import log
from unickpt.formats.trainer_folder import TRAINER_STATE, step_in
from unickpt.frameworks.deepspeed.names import MODEL_FILE
from unickpt.storage import source

_LONGEST_POINTER = 4096
_REMEDY = "The nodes hold different saves under one name. Move the older files away, or resume from another tag."


def read_pointer(path: str) -> str:
    """What a pointer names. Only rank 0's node writes one, so a node that led an earlier launch has an old one."""
    texts = {copy: source.read_text(copy, _LONGEST_POINTER).strip() for copy in (path, *source.other_copies(path))}
    if len(names := sorted(set(texts.values()))) == 1:
        return names[0]
    newest = texts[max(texts, key=lambda copy: source.stamp(copy)[1])]
    steps = {name: int(digits[-1]) for name in names if (digits := re.findall("[0-9]+", name))}
    if len(set(steps.values())) < len(names) or steps[newest] < max(steps.values()):
        raise AmbiguousCheckpointError(
            f"{os.path.dirname(path)}: the nodes' `{os.path.basename(path)}` files name {listed(names, 20)}, and "
            "nothing shows which is meant. Give the tag."
        )
    log.warning(f"{path}: the nodes' copies name {listed(names, 20)}. {newest} is the latest, and is taken.")
    return newest


def with_copy_checks(index: Index) -> Index:
    checks = {
        copy: FileCheck(partial(_compare, path, copy), [])
        for path in index.origin.files
        for copy in source.other_copies(path)
    }
    return index.with_origin(checks={**index.origin.checks, **checks}) if checks else index


def _compare(path: str, copy: str) -> Iterator[Issue]:
    """Each node saves the model's file itself, with its own random state and buffers. Shards are saved once."""
    folder, name = os.path.split(path)
    if MODEL_FILE.fullmatch(name):
        one, other = (ModelFile.open(each).counters for each in (path, copy))
    elif name == TRAINER_STATE:
        one, other = ({"global_step": step_in(each)} for each in (path, copy))
    elif re.search("rank|distcp|metadata", name) or not source.exists(os.path.join(folder, TRAINER_STATE)):
        yield Issue("suspect", (f"{copy}: differs from {path}. {_REMEDY}",))
        return
    else:
        return
    for key in [key for key in one if one[key] != other[key]][:1]:
        yield Issue("suspect", (f"{copy}: has {key} {other[key]}, but {path} has {one[key]}. {_REMEDY}",))
