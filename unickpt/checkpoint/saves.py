"""List a run's saves, and tell one that a kill left unfinished from one that was finished."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from unickpt.checkpoint.find import Located, clean_tag, find_all_checkpoints, get_series, list_other_steps, sort_key
from unickpt.checkpoint.resume_point import is_log_or_config
from unickpt.checkpoint.session import read_pointer
from unickpt.containers.torch_load import TORCH_SUFFIXES, is_cut_short
from unickpt.core.index import Index
from unickpt.errors import DamagedCheckpointError, StorageFailure, UnickptError, listed
from unickpt.formats.options import ReadOptions
from unickpt.formats.pytorch.names import FILE_SUFFIXES, METADATA, RANK_METADATA, is_dcp
from unickpt.formats.registry import DEEPSPEED, recognise
from unickpt.frameworks.deepspeed.names import LATEST, LATEST_UNIVERSAL
from unickpt.frameworks.huggingface import trainer_save
from unickpt.frameworks.huggingface.trainer_folder import RANDOM_STATE, TRAINER_STATE
from unickpt.frameworks.megatron.dist_checkpoint import TRACKER, get_folder_name
from unickpt.storage import source
from unickpt.storage.ahead import map_ahead
from unickpt.storage.save_marks import FIRST, JOB, MIRRORED, PREVIOUS, SAVING, MirroredSave

_COUNT = r"(?<![a-z])(checkpoint|ckpt|chkpt|steps?|iter(ation)?|it|epoch|ep|ba|batch|update)[-_=]?[0-9]+"
_STEP_NAME = re.compile(rf"(?i)[0-9]+(\.[a-z]+)?|(?!\.)\D*?({_COUNT}\D*?)+((?<![a-z])rank0\D*)?")
_ONE_STEP = re.compile(r"(checkpoint[-_]|global_step_?|(step|iter)[-_])[0-9]+")
_OF_THE_RUN = re.compile(r"(?i)((checkpoint|ckpt|model)[-_])?(last|latest|final|best)([-_.][a-z]+)*")
_FSDP_PART = re.compile(r"(pytorch_model_fsdp|optimizer)_[0-9]+")
_DEEPEST = 2  # as in project/checkpoints/checkpoint_3


@dataclass
class Run:
    """A folder of saves."""

    folder: str
    saves: list[str] = field(default_factory=list)  # paths, the newest first
    pointed: str | None = None  # the one that `latest` or Megatron's tracker names
    is_trainers: bool = False

    def explain_unfinished(self, save: str) -> str | None:
        """What shows that a save was never finished. One that was may still be damaged."""
        if not source.exists(save):
            return None
        if source.is_folder(save) and source.exists(f"{save}/{SAVING}"):
            return "its job was killed while it saved"
        if self.pointed in self.saves and save in self.saves[self.saves.index(str(self.pointed)) :]:
            return None
        if source.is_folder(save):
            if kind := "trainer" if self.is_trainers else trainer_save.detect_writer(save, self.saves):
                return trainer_save.explain_unfinished(save, kind)
            if is_dcp(listing := source.list_folder(save)) and not any(map(RANK_METADATA.fullmatch, listing.files)):
                return None if METADATA in listing.files else f"it lacks {METADATA}, which DCP writes last"
        return self._explain_gaps(save)

    def _explain_gaps(self, save: str) -> str | None:
        """Where the format marks no end, a save is finished once all its files are there."""
        if problems := find_gaps(save):
            return problems[0].splitlines()[0].rstrip(".")
        if not source.is_folder(save):
            return None
        older = self.saves[self.saves.index(save) + 1 :] if save in self.saves else []
        own, usual = _list_kinds(save), _list_kinds(older[0]) if older and source.is_folder(older[0]) else set()
        if own < usual and self.pointed is None:
            return f"it lacks {listed(sorted(usual - own))}, which the save before it has"
        return None if own else "it is empty"


def _list_kinds(folder: str) -> set[str]:
    """Its files of state and its folders, without their numbers."""
    files, folders = source.list_folder(folder)
    names = [*(name for name in files if name.endswith((*FILE_SUFFIXES, ".pkl", ".distcp"))), *folders]
    return {re.sub("[0-9]+", "N", name) for name in names if not name.startswith(".")}


def find_gaps(save: str) -> list[str]:
    """The files that are missing or cut short. It reads no tensor data."""
    problems: list[str] = []
    for located in find_all_checkpoints(save):
        try:
            index = located.read(ReadOptions(peek=False))
            problems += [error.problems[0] for error in index.errors if isinstance(error, DamagedCheckpointError)]
            problems += list_cut_short(index)
        except StorageFailure:
            raise
        except DamagedCheckpointError as error:
            problems += error.problems
        except UnickptError:  # it is intact, and the load says what stands in its way
            continue
    return problems


def list_cut_short(index: Index) -> list[str]:
    """The index opens only a few of the shards."""
    paths = [path for path in index.origin.files if path.endswith(TORCH_SUFFIXES)]
    return [
        f"{path}: is empty or truncated, as after a save that was cut short."
        for path, is_cut in zip(paths, map_ahead(is_cut_short, paths), strict=True)
        if is_cut
    ]


class TrainersFolder(NamedTuple):
    """The save of the Trainer's or accelerate's that a checkpoint is, or is a part of."""

    path: str
    writer: trainer_save.Writer

    def check(self, index: Index | None) -> list[str]:
        """Why that could not resume from it."""
        has_scheduler = index is None or index.training.scheduler is not None
        return list(trainer_save.check_save(self.path, self.writer, has_scheduler))


def find_trainers_folder(located: Located) -> TrainersFolder | None:
    name = os.path.basename(located.path)
    is_part = located.format is DEEPSPEED or bool(_FSDP_PART.fullmatch(name))
    folder = os.path.dirname(located.path) if is_part else located.path
    if located.format.is_conversion or not source.is_folder(folder) or not source.may_list(folder):
        return None
    is_step = _STEP_NAME.fullmatch(os.path.basename(folder)) and source.may_list(os.path.dirname(folder))
    writer = trainer_save.detect_writer(folder, list_other_steps(folder) if is_step else ())
    if writer is None and located.format is DEEPSPEED and name == "pytorch_model":
        writer = "accelerate"
    if writer is None and is_part and source.exists(f"{folder}/{TRAINER_STATE}"):
        writer = "trainer"
    return writer and TrainersFolder(folder, writer)


def is_one_save(path: str) -> bool:
    """Whether a path names one save, and not a run."""
    if not source.is_folder(path):
        return source.exists(path) or bool(_ONE_STEP.fullmatch(os.path.basename(path)))
    files = source.list_folder(path).files
    is_marked = not {SAVING, JOB, MIRRORED}.isdisjoint(files) or any(map(RANDOM_STATE.fullmatch, files))
    found = recognise(path)
    return is_marked or bool(_ONE_STEP.fullmatch(os.path.basename(path)) or (found and not found.is_last_resort))


def read_mirrored(save: str) -> MirroredSave | None:
    is_there = source.is_folder(save) and source.exists(path := f"{save}/{MIRRORED}")
    return MirroredSave.from_json(source.read_text(path), path) if is_there else None


def find_previous(save: str) -> str | None:
    """The save that a killed one was about to replace."""
    previous = f"{save}/{PREVIOUS}/{os.path.basename(save)}"
    return (
        previous if source.is_folder(save) and source.exists(f"{save}/{SAVING}") and source.exists(previous) else None
    )


def is_first_save(save: str) -> bool | None:
    """Whether an unfinished save was its run's first. None if it does not say."""
    is_marked = source.is_folder(save) and source.exists(f"{save}/{SAVING}")
    return FIRST in source.read_text(f"{save}/{SAVING}") if is_marked else None


def list_saves(folder: str, is_trainers: bool = False, depth: int = _DEEPEST, follows_pointer: bool = True) -> Run:
    """It lists none where their names do not tell their order."""
    if not source.is_folder(folder) or not source.may_list(folder):
        return Run(folder)
    files, folders = source.list_folder(folder)
    if is_trainers:
        return Run(
            folder, _newest_first(folder, list(filter(trainer_save.FOLDER.fullmatch, folders))), is_trainers=True
        )
    if LATEST in folders or (LATEST_UNIVERSAL in files and LATEST not in files):  # a link, or a conversion
        return Run(folder)
    visible = [name for name in folders if not name.startswith(".") and source.may_list(f"{folder}/{name}")]
    names = [*visible, *(name for name in files if name.endswith(FILE_SUFFIXES) and not is_log_or_config(name))]
    series = _group_by_series(folder, names)
    if follows_pointer and (pointed := _read_pointers(folder, files)):
        if not source.exists(pointed) and LATEST_UNIVERSAL in files:
            return Run(folder)
        if own := series.get(get_series(pointed)):
            saves = sorted({pointed, *own}, key=sort_key, reverse=True)
        else:
            saves = [pointed, *(next(iter(series.values())) if len(series) == 1 else ())]
        return Run(folder, saves, pointed)
    if series:
        return Run(folder, _with_named_saves(next(iter(series.values())), names) if len(series) == 1 else [])
    tags = [path for name in visible if _is_tag(path := f"{folder}/{name}")]
    if tags or not depth:
        return Run(folder, tags if len(tags) == 1 else [])
    inner = [list_saves(path, depth=depth - 1) for name in visible if not is_one_save(path := f"{folder}/{name}")]
    inner = [run for run in inner if run.saves]
    others = [
        each for each in find_all_checkpoints(folder) if inner and not each.path.startswith(f"{inner[0].folder}/")
    ]
    return inner[0] if len(inner) == 1 and all(each.format.is_last_resort for each in others) else Run(folder)


def _with_named_saves(saves: list[str], names: list[str]) -> list[str]:
    """A save such as `last` may be later than all that have a number. Nothing shows whose any other name is."""
    folder = os.path.dirname(saves[0])
    others = [f"{folder}/{name}" for name in names if not _STEP_NAME.fullmatch(name)]
    if not (steps := {path: step for path in others if (step := _read_resumable_step(path))}):
        return saves
    newest = next(filter(None, map(_read_resumable_step, saves)), 0)
    later = sorted((path for path in steps if steps[path] > newest), key=steps.__getitem__, reverse=True)
    return [*later, *saves] if all(_OF_THE_RUN.fullmatch(os.path.basename(path)) for path in later) else []


def _read_resumable_step(path: str) -> int | None:
    """None for weights alone, a conversion, and what cannot be read."""
    found = recognise(path)
    if found is None or found.is_conversion:
        return None
    try:
        index = Located(path, found).read(ReadOptions(peek=False))
    except StorageFailure:
        raise
    except UnickptError:
        return None
    return index.progress.recorded_step if index.training.groups or index.training.is_by_position else None


def _is_tag(path: str) -> bool:
    return not {SAVING, JOB}.isdisjoint(source.list_folder(path).files) or recognise(path) is DEEPSPEED


def _newest_first(folder: str, names: list[str]) -> list[str]:
    return [f"{folder}/{name}" for name in sorted(names, key=sort_key, reverse=True)]


def _group_by_series(folder: str, names: list[str]) -> dict[str, list[str]]:
    """Only series of saves, and not such as of their conversions or of evaluations."""
    series = defaultdict(list)
    for path in _newest_first(folder, list(filter(_STEP_NAME.fullmatch, names))):
        series[get_series(path)].append(path)
    originals = {
        key: paths for key, paths in series.items() if key.removesuffix("_dcp") == key or key[:-4] not in series
    }
    return {key: paths for key, paths in originals.items() if any(map(_holds_a_save, paths))}


def _holds_a_save(path: str) -> bool:
    is_marked = source.is_folder(path) and not {SAVING, MIRRORED}.isdisjoint(source.list_folder(path).files)
    return is_marked or any(not each.format.is_conversion for each in find_all_checkpoints(path))


def _read_pointers(folder: str, files: list[str]) -> str | None:
    """An empty one is what a kill leaves."""
    if LATEST in files and (text := read_pointer(f"{folder}/{LATEST}")):
        return f"{folder}/{tag}" if (tag := clean_tag(text)) else folder
    if TRACKER in files and (text := read_pointer(f"{folder}/{TRACKER}")):
        names = [get_folder_name(text), f"global_step_{text}", f"global_step{text}"]  # Megatron's, verl's, DeepSpeed's
        return next((path for name in names if name and source.exists(path := f"{folder}/{name}")), folder)
    return None


def was_begun_after_pointer(run: Run, save: str) -> bool:
    """As when a job was killed just before it moved its pointer. A user who moves it back does so after the save."""

    def list_times(path: str) -> list[float]:
        names = source.list_folder(path).files if source.is_folder(path) else []
        return [source.modified(f"{path}/{name}") or 0 for name in names if not name.startswith(".")]

    pointers = [path for name in (LATEST, TRACKER) if source.exists(path := f"{run.folder}/{name}")]
    moved = source.modified(pointers[0]) or 0
    return max(list_times(str(run.pointed)), default=moved) <= moved < min(list_times(save), default=0)
