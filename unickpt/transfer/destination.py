"""What an output may replace."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

from zlib_ng import zlib_ng

from unickpt.core.index import Origin
from unickpt.errors import OutputError, counted, listed
from unickpt.storage import source
from unickpt.storage.store import UNFINISHED, FileStatus
from unickpt.storage.stores import Access, access, own_store_for
from unickpt.transfer.inventory import INVENTORY, find_foreign_files
from unickpt.transfer.plan import Plan
from unickpt.transfer.pointers import PointerGuard
from unickpt.transfer.rendering import render

_COMPARED_BYTES = 64 << 20  # a planned file up to this size is made in memory, to compare it with one in its place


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
        reading = access()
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
        found = dict(own_store_for(folder).survey(folder))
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
    return replace(access(), gathering=None, opened=None)


def _is_written_again(folder: str, name: str, status: FileStatus, plan: Plan, reading: Access) -> bool:
    """Whether the new output has the very same file, so that nothing is lost."""
    file = plan.files.get(name)
    if file is None or not status.is_regular or file.size != status.size or file.size > _COMPARED_BYTES:
        return False
    with reading.in_force():
        planned = zlib_ng.crc32(render(file))
    return planned == source.compute_crc(f"{folder}/{name}")


def _is_empty(folder: str) -> bool:
    """Some object stores go on listing the folders of deleted objects."""
    listing = source.list_folder(folder)
    if listing.files or (listing.folders and not own_store_for(folder).is_far):
        return False
    return all(_is_empty(os.path.join(folder, name)) for name in listing.folders)


def is_inside(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")
