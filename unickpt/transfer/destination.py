"""What an output may replace."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace

from unickpt.core.index import Origin
from unickpt.errors import OutputError
from unickpt.storage import source
from unickpt.storage.store import UNFINISHED
from unickpt.storage.stores import Access, access, own_store_for
from unickpt.transfer.plan import Plan


@dataclass(frozen=True)
class WriteRequest:
    """Where a plan is to be written, and what it is made from."""

    destination: str
    origin: Origin
    recipe: str  # whatever decides the output's bytes, beside the source
    force: bool
    is_earlier_output: Callable[[str], bool]  # whether a path holds an output of this kind, which --force may replace
    tensors: int = 0

    def check(self, plan: Plan) -> bool:
        """Raises unless the output may be written. Returns whether it replaces an earlier one."""
        beside = [os.path.join(os.path.dirname(self.destination), name) for name in plan.companions]
        reading = access()
        with replace(reading, gathering=None).in_force():  # the output goes to this disk alone
            return any([self._replaces(path, reading) for path in (self.destination, *beside)])  # noqa: C419

    def _replaces(self, destination: str, reading: Access) -> bool:
        if not source.exists(real := source.absolute(destination, follow_links=True)):
            return False
        with reading.in_force():
            read = [source.absolute(path, follow_links=True) for path in (self.origin.path, *self.origin.files)]
        if is_inside(self.origin.path, destination) or any(is_inside(path, real) for path in read):
            raise OutputError(
                f"{destination}: is the source or holds it, and the source is never changed. Choose another output."
            )
        if source.is_folder(real) and UNFINISHED in source.list_folder(real).files:
            return True
        if source.is_folder(real) and _is_empty(real):
            return False
        if not self.is_earlier_output(real):
            raise OutputError(
                f"{destination}: exists, and is not an earlier output of this kind, so not even --force replaces it. "
                "Choose another output, or remove it yourself."
            )
        if not self.force:
            raise OutputError(f"{destination}: already exists. Pass --force to replace it, or choose another output.")
        return True


def _is_empty(folder: str) -> bool:
    """Some object stores go on listing the folders of deleted objects."""
    listing = source.list_folder(folder)
    if listing.files or (listing.folders and not own_store_for(folder).is_far):
        return False
    return all(_is_empty(os.path.join(folder, name)) for name in listing.folders)


def is_inside(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")
