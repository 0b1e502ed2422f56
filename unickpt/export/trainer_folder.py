"""The folder that a Trainer, accelerate or Lightning saves around the tag folder."""

import os
from collections.abc import Iterator

from unickpt.checkpoint.find import list_other_engines
from unickpt.containers.output_file import OutputFile, PlainFile, copy_of
from unickpt.core.index import Framework, Index
from unickpt.core.report import SMALL_ITEMS, Report
from unickpt.errors import UnsupportedCheckpointError, UsageError, listed
from unickpt.formats.deepspeed.write import tag_folder
from unickpt.formats.deepspeed.write.target import ReshapeOptions, resolve
from unickpt.formats.registry import recognise
from unickpt.frameworks.deepspeed.info import Wrapper, get_deepspeed_info, is_pipeline
from unickpt.frameworks.deepspeed.names import LATEST, POINTERS, UNIVERSAL_SUFFIX, is_shard_file
from unickpt.frameworks.huggingface.trainer_folder import check_pace
from unickpt.storage import source
from unickpt.storage.save_marks import MIRRORED
from unickpt.transfer.plan import Plan

_DEEPEST = 8


class OtherEngines(list[Index]):
    """A detail: the checkpoints beside this one, which are written along with it."""


def get_tag(index: Index) -> str:
    """The source's tag, which the output keeps, since accelerate asks for it by name."""
    return os.path.basename(index.path).removesuffix(UNIVERSAL_SUFFIX)


def loads_as_it_is(index: Index, wanted: ReshapeOptions) -> bool:
    """Whether an engine's checkpoint suits any DP: one without ZeRO, as a frozen teacher's often is."""
    saved = index.layout
    changes = zip((wanted.tp, wanted.pp, wanted.ep), (saved.tp, saved.pp, saved.ep), strict=True)
    return (
        get_deepspeed_info(index).wrapper in (Wrapper.NONE, Wrapper.NO_ZERO)
        and saved.zero_stage == 0
        and all(n in (None, o) for n, o in changes)
        and not (wanted.pp_cuts and is_pipeline(index))
    )


def _engine_plan(index: Index, wanted: ReshapeOptions) -> Plan:
    if loads_as_it_is(index, wanted) and index.origin.format == "deepspeed":
        return Plan({os.path.basename(path): copy_of(path) for path in index.origin.files}, holds=SMALL_ITEMS)
    return tag_folder.plan(index, resolve(index, wanted), get_tag(index), is_alone=False)


def plan(index: Index, wanted: ReshapeOptions, ranks: int, strict: bool) -> Plan:
    if index.origin.framework is not Framework.DEEPSPEED:
        raise UsageError(f"{index.path}: --keep-layout needs a DeepSpeed checkpoint inside the framework's folder.")
    folder, left_out = os.path.dirname(index.path), list[str]()
    engines = [index, *(index.detail(OtherEngines) or ())]
    plans = {get_tag(each): _engine_plan(each, wanted) for each in engines}
    files: dict[str, OutputFile] = {
        name: copy_of(os.path.join(folder, name)) for name in _other_files(folder, "", left_out)
    }
    # The Trainer numbers this file only if there are several ranks.
    old, new = ("rng_state.pth", "rng_state_0.pth")[:: 1 if ranks > 1 else -1]
    if old in files and new not in files:
        files[new] = files.pop(old)
    files |= {f"{tag}/{name}": file for tag, each in plans.items() for name, file in each.files.items()}
    files |= {name: PlainFile(text.encode()) for name, text in plans[get_tag(index)].pointers.items()}
    families = {
        f"{tag}/{name}": (tag, *family) for tag, each in plans.items() for name, family in each.families.items()
    }
    notes = [f"{tag}: {note}" if len(plans) > 1 else note for tag, each in plans.items() for note in each.notes]
    for change in check_pace(index, ranks):
        problem = f"{folder}: its learning rate schedule would change, since {change}"
        Report(strict, notes).refuse_if_strict(UnsupportedCheckpointError, problem, "you have seen to that")
    if others := [name for name in left_out if name.removesuffix(UNIVERSAL_SUFFIX) not in plans]:
        notes.append(f"Other checkpoints in the folder are left out: {listed(others, 20)}.")
    own = plans[get_tag(index)]
    return Plan(files, notes=notes, holds=own.holds, omissions=own.omissions, families=families)


def _other_files(root: str, prefix: str, left_out: list[str]) -> Iterator[str]:
    files, folders = source.list_folder(os.path.join(root, prefix))
    yield from (prefix + name for name in files if prefix or name not in (*POINTERS, MIRRORED))
    for name in (name for name in folders if not name.startswith(".")):
        found = recognise(os.path.join(root, prefix, name))
        if (found is None or found.is_last_resort) and prefix.count("/") < _DEEPEST:
            yield from _other_files(root, f"{prefix}{name}/", left_out)
        else:
            left_out.append(prefix + name)


def is_output(path: str) -> bool:
    """Whether the checkpoints in a folder were reshaped, except for engines without shards, which are copied."""
    if not source.is_folder(path) or not source.exists(os.path.join(path, LATEST)):
        return False
    folders = [os.path.join(path, name) for name in source.list_folder(path).folders]
    tags = [folder for folder in folders if (found := recognise(folder)) and not found.is_last_resort]
    copied = [tag for tag in tags if not tag_folder.is_output(tag)]
    if len(copied) == len(tags) or any(is_shard_file(name) for tag in copied for name in source.list_folder(tag).files):
        return False
    return set(copied) <= set(list_other_engines(next(tag for tag in tags if tag not in copied)))
