"""Prepare a folder for a trainer's save, so that a kill at any moment leaves the old save or the new one."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from unickpt.errors import WriteFailure
from unickpt.storage.save_marks import JOB, MIRRORED, PREVIOUS, SAVING, describe_saving

_CLAIM, _HELD = ".unickpt-claim-", ".unickpt-upload-"
_NOT_OF_THE_SAVE = re.compile(r"\.unickpt-(saving|previous|claim-|upload-|mirrored).*|checkpoint-is-incomplete\.txt")
_ZERO, _DCP = r"[^/]*(model|optim)_states\.pt", r"(__[0-9]+_[0-9]+\.distcp|\.metadata)"
_FSDP = rf"(pytorch_model_fsdp|optimizer)_[0-9]+/{_DCP}"
# What a save on another layout would not overwrite, and what shows that a save is finished.
_OF_ONE_SAVE = {
    "deepspeed": _ZERO,
    "dcp": _DCP,
    "trainer": rf"global_step[0-9]+/{_ZERO}|{_FSDP}|rng_state(_[0-9]+)?\.pth|trainer_state\.json|\{JOB}",
    "accelerate": rf"pytorch_model(_[0-9]+)?/{_ZERO}|{_FSDP}|random_states_[0-9]+\.pkl|\{JOB}",
}
_STATE_FOLDER = re.compile(r"global_step[0-9]+|(pytorch_model(_fsdp)?|optimizer)(_[0-9]+)?")
_OVERWRITTEN = re.compile(
    r"((adapter_|pytorch_)?model|optimizer|scheduler|scaler|sampler|dl_state_dict|custom_checkpoint|training_args)"
    r"[\w.-]*\.(safetensors|bin|pt|pkl|json)|(adapter_)?config\.json|latest"
)


@contextmanager
def writing(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WriteFailure(
            f"{error.filename or path}: cannot be written ({error.strerror}). Check its disk."
        ) from error


def write_file(path: str, data: bytes) -> None:
    """It appears whole."""
    with writing(path):
        with open(partial := f"{path}.part", "wb") as file:
            file.write(data)
        os.replace(partial, path)


def remove_folder(path: str) -> None:
    shutil.rmtree(path, ignore_errors=True)


class SaveFolder:
    """One save's folder on this rank's disk. Of all ranks that see it, only the one that `claim` chose changes it.

    `keep_previous`, `begin`, `finish` and `clear_up` each have to be done on all disks before the next is on any.
    """

    def __init__(self, path: str, token: str, writer: str) -> None:
        self.path, self._claim = path, f"{path}/{_CLAIM}{token}"
        self._is_of_one_save = re.compile(_OF_ONE_SAVE[writer]).fullmatch
        self._previous = f"{path}/{PREVIOUS}/{os.path.basename(path)}"

    def claim(self, rank: int) -> bool:
        """True for one rank on each disk. Comparing paths or hosts could not tell who shares a file system."""
        with writing(self.path):
            os.makedirs(self.path, exist_ok=True)
            with suppress(FileExistsError), open(self._claim, "x") as file:
                return bool(file.write(str(rank)))
        return False

    def read_claim(self) -> int:
        with writing(self.path), open(self._claim) as file:
            return int(file.read())

    def release(self) -> None:
        """Also the claims of killed jobs."""
        for name in os.listdir(self.path):
            if name.startswith(_CLAIM):
                with suppress(FileNotFoundError):
                    os.unlink(f"{self.path}/{name}")

    def is_marked(self) -> bool:
        """Then what is kept is the last whole save, and the folder's own files are a later, torn one's."""
        return os.path.exists(f"{self.path}/{SAVING}")

    def keep_previous(self) -> None:
        with writing(self.path):
            remove_folder(os.path.dirname(self._previous))
            names = self._list_state_files(self.path)
            extra = [MIRRORED] if os.path.exists(f"{self.path}/{MIRRORED}") else []
            if names and link_files(self.path, f"{self._previous}.part", [*names, *extra]):
                os.rename(f"{self._previous}.part", self._previous)

    def begin(self, is_first: bool) -> None:
        with writing(self.path):
            is_kept = os.path.isdir(self._previous)
            write_file(f"{self.path}/{SAVING}", describe_saving(is_first and not is_kept))
            # A trainer writes over its files in place, which would also change their other links.
            for name in self._list_state_files(self.path):
                if self._is_of_one_save(name) or os.path.exists(f"{self._previous}/{name}"):
                    os.unlink(f"{self.path}/{name}")
            with suppress(FileNotFoundError):
                os.unlink(f"{self.path}/{MIRRORED}")

    def finish(self) -> None:
        """It puts back what `begin` took for a part of the old save, and the new one did not write."""
        with writing(self.path):
            for name in self._list_state_files(self._previous) if os.path.isdir(self._previous) else ():
                if not self._is_of_one_save(name) and not os.path.lexists(f"{self.path}/{name}"):
                    os.link(f"{self._previous}/{name}", f"{self.path}/{name}")
            os.unlink(f"{self.path}/{SAVING}")

    def clear_up(self) -> None:
        with writing(self.path):
            remove_folder(os.path.dirname(self._previous))
            self.release()

    def list_sizes(self) -> dict[str, int]:
        """Of its files at any depth, without other saves that are inside it."""
        sizes = {}
        with writing(self.path):
            for folder, folders, files in os.walk(self.path):
                folders[:] = [
                    name
                    for name in folders
                    if not _NOT_OF_THE_SAVE.fullmatch(name) and not os.path.exists(f"{folder}/{name}/{MIRRORED}")
                ]
                for path in (f"{folder}/{name}" for name in files if not _NOT_OF_THE_SAVE.fullmatch(name)):
                    sizes[os.path.relpath(path, self.path)] = os.path.getsize(path)
        return sizes

    def _list_state_files(self, folder: str) -> list[str]:
        """Those that the trainer writes. The script may keep others there."""
        names = os.listdir(folder)
        inner = [name for name in filter(_STATE_FOLDER.fullmatch, names) if os.path.isdir(f"{folder}/{name}")]
        names += [f"{name}/{file}" for name in inner for file in os.listdir(f"{folder}/{name}")]
        return [name for name in names if self._is_of_one_save(name) or _OVERWRITTEN.fullmatch(name)]


def link_files(folder: str, destination: str, names: Iterable[str]) -> bool:
    """Hard links, which cost no time and outlast the originals. False where the file system has none."""
    try:
        for name in names:
            os.makedirs(os.path.dirname(link := f"{destination}/{name}"), exist_ok=True)
            os.link(os.path.realpath(f"{folder}/{name}"), link)
    except OSError:
        remove_folder(destination)
        return False
    return True


def get_held_path(run: str, token: str, rank: int) -> str:
    """Where a rank keeps its links to a save until that is uploaded."""
    return f"{run}/{_HELD}{token}-{rank}"


def remove_held(run: str) -> None:
    """What killed jobs were uploading."""
    for name in os.listdir(run):
        if name.startswith(_HELD):
            remove_folder(f"{run}/{name}")
