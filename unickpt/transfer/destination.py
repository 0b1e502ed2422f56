"""What an output may replace: only unickpt's own files, and a pointer only if that does not move the run back."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

from zlib_ng import zlib_ng

from unickpt.core.index import Origin
from unickpt.errors import OutputError, counted, listed
from unickpt.storage import source
from unickpt.storage.store import UNFINISHED, FileStatus, Stamp
from unickpt.storage.stores import Access, get_access, get_own_store
from unickpt.transfer.inventory import INVENTORY, find_foreign_files
from unickpt.transfer.plan import Plan
from unickpt.transfer.rendering import render

_TRACKER = "latest_checkpointed_iteration.txt"  # it holds a count, where the others hold a folder's name
_COUNTED = re.compile(r"(?:global_step)?([0-9]{1,18})(?:_universal)?")
_LONGEST = 4096
_ELSEWHERE = "Choose another output, in a folder of its own"
_COMPARED_BYTES = 64 << 20  # a planned file up to this size is made in memory, to compare it with one in its place


@dataclass
class PointerGuard:
    """Judges the pointers of one output. A `step` of None is taken from the output's name, and is else 0."""

    destination: str
    step: int | None
    read_step: Callable[[str], int | None]  # of the checkpoint in a folder; None if it cannot be told
    _steps: dict[tuple[str, Stamp], int | None] = field(default_factory=dict)

    def check(self, name: str, text: str) -> None:
        """Raises unless the pointer `name` may get this text."""
        path = source.absolute(os.path.join(os.path.dirname(self.destination), name))
        if not source.exists(path) or self.is_link_to_output(name):
            return
        present = self._read(path)
        if present == text:
            return
        if get_own_store(path).is_link(path):
            _require_unshared(path)
        if name == _TRACKER:
            old, new = _parse_step(present) or 0, _parse_step(text) or 0  # Megatron starts a release at 0
        else:
            old, new = self._find_step(path, present), (_parse_step(text) or 0) if self.step is None else self.step
        if new < old:
            raise OutputError(
                f"{path}: names {present!r}, at step {old}, and this output is at step {new}, so the next restart "
                f"would go back. {_ELSEWHERE}. To go back on purpose, remove {name} first; --force does not."
            )

    def is_link_to_output(self, name: str) -> bool:
        """Such a pointer is right already, and is left as it is."""
        pointer = os.path.join(os.path.dirname(self.destination), name)
        return source.absolute(pointer, follow_links=True) == source.absolute(self.destination, follow_links=True)

    def _read(self, path: str) -> str:
        if source.is_folder(path) or not source.exists(source.absolute(path, follow_links=True)):
            raise OutputError(
                f"{path}: is a folder, or a link to a folder or to nothing. The loader needs a file of that name, and "
                f"unickpt does not replace it with one. {_ELSEWHERE}."
            )
        if source.stamp(path)[0] > _LONGEST or "\n" in (text := source.read_text(path).strip()):
            raise OutputError(f"{path}: holds more than a checkpoint's name, so it is not overwritten. {_ELSEWHERE}.")
        return text

    def _find_step(self, pointer: str, tag: str) -> int:
        """A tag's number may count anything, so it serves only where the files do not tell."""
        folder = os.path.join(os.path.dirname(pointer), tag)
        if not tag or not source.is_folder(folder) or not any(source.list_folder(folder)):
            return _parse_step(tag) or 0
        real = source.absolute(folder, follow_links=True)
        if real == source.absolute(self.destination, follow_links=True):
            return 0
        if (key := (real, source.stamp(pointer))) not in self._steps:
            self._steps[key] = self.read_step(real)
        if (step := _parse_step(tag) if self._steps[key] is None else self._steps[key]) is None:
            raise OutputError(
                f"{pointer}: names {tag!r}, whose step cannot be read, so this output may be an earlier one. "
                f"{_ELSEWHERE}, or remove {os.path.basename(pointer)} first."
            )
        return step


def _parse_step(text: str) -> int | None:
    return int(match[1]) if (match := _COUNTED.fullmatch(text)) else None


def _require_unshared(link: str) -> None:
    """A link is written through, unless it leads to a pointer that others follow to folders of their own."""
    folder, name = os.path.split(real := source.absolute(link, follow_links=True))
    is_beside = folder == source.absolute(os.path.dirname(link), follow_links=True)
    if name.startswith("latest") and (is_beside or any(each[0] != "." for each in source.list_folder(folder).folders)):
        raise OutputError(f"{link}: is a link to {real}, which is another pointer and has to stay. {_ELSEWHERE}.")


@dataclass(frozen=True)
class WriteRequest:
    """Where a plan is to be written, and what it is made from."""

    destination: str
    origin: Origin
    recipe: str  # whatever decides the output's bytes, beside the files that are read
    force: bool
    is_earlier_output: Callable[[str], bool]  # whether a path holds an output of this kind, which --force may replace
    tensors: int = 0
    step: int | None = None  # of the output
    read_step: Callable[[str], int | None] = lambda folder: None  # of the checkpoint that a pointer names now
    _cleared: set[int] = field(default_factory=set, init=False, compare=False)  # folders as they were found replaceable

    def check(self, plan: Plan) -> bool:
        """Raises unless the output may be written. Returns whether it replaces an earlier one."""
        reading = get_access()
        with _on_own_disk().in_force():
            replaces = [self._replaces(path, plan, reading) for path in self.list_outputs(plan)]
        self.check_pointers(plan)
        return any(replaces)

    def list_outputs(self, plan: Plan) -> list[str]:
        return [self.destination, *(os.path.join(os.path.dirname(self.destination), name) for name in plan.companions)]

    def check_pointers(self, plan: Plan) -> dict[str, str]:
        """Raises unless the pointers may name the output. Returns those that have to be written."""
        with _on_own_disk().in_force():
            for name, text in plan.pointers.items():
                self._guard.check(name, text)
            return {name: text for name, text in plan.pointers.items() if not self._guard.is_link_to_output(name)}

    @cached_property
    def _guard(self) -> PointerGuard:
        return PointerGuard(self.destination, self.step, self.read_step)

    def _replaces(self, destination: str, plan: Plan, reading: Access) -> bool:
        if not source.exists(real := source.absolute(destination, follow_links=True)):
            return False
        with reading.in_force():
            read = [source.absolute(path, follow_links=True) for path in (self.origin.path, *self.origin.files)]
        if is_inside(self.origin.path, destination) or any(is_inside(path, real) for path in read):
            raise OutputError(
                f"{destination}: is the source or holds it, and the source is never changed. Choose another output."
            )
        if (is_folder := source.is_folder(real)) and _is_empty(real):
            return False
        names = source.list_folder(real).files if is_folder else []
        is_same_kind = UNFINISHED in names or self.is_earlier_output(real)
        if is_same_kind and not self.force and UNFINISHED not in names:
            raise OutputError(f"{destination}: already exists. Pass --force to replace it, or choose another output.")
        if is_folder and (is_same_kind or INVENTORY in names):
            self._require_only_ours(real, plan, reading)
        if not is_same_kind:
            raise OutputError(
                f"{destination}: exists, and is not an earlier output of this kind, so not even --force replaces it. "
                "Choose another output, or remove it yourself."
            )
        return True

    def _require_only_ours(self, folder: str, plan: Plan, reading: Access) -> None:
        found = dict(get_own_store(folder).survey(folder))
        if (state := hash(tuple(found.items()))) in self._cleared:
            return
        foreign = find_foreign_files(folder, found)
        if lost := [name for name in foreign if not _is_written_again(folder, name, found[name], plan, reading)]:
            raise OutputError(
                f"{self.destination}: holds {counted(len(lost), 'file')} that unickpt did not write, as far as it can "
                f"tell, or that changed since, so not even --force replaces it: {listed(lost, 20)}. Choose another "
                "output, or move these out of it first."
            )
        self._cleared.add(state)


def _on_own_disk() -> Access:
    """The output goes to this disk alone, and what lies there is no input."""
    return replace(get_access(), gathering=None, opened=None)


def _is_written_again(folder: str, name: str, status: FileStatus, plan: Plan, reading: Access) -> bool:
    """Whether the new output has the very same file, so that nothing is lost."""
    file = plan.files.get(name)
    if file is None or not status.is_regular or file.size != status.size or file.size > _COMPARED_BYTES:
        return False
    with reading.in_force():
        planned = zlib_ng.crc32(render(file))
    return planned == source.compute_crc(f"{folder}/{name}")


def _is_empty(folder: str) -> bool:
    """Some object stores continue listing the folders of deleted objects."""
    listing = source.list_folder(folder)
    if listing.files or (listing.folders and not get_own_store(folder).is_remote):
        return False
    return all(_is_empty(os.path.join(folder, name)) for name in listing.folders)


def is_inside(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")
