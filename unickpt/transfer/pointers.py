"""Whether a pointer beside an output may be rewritten: it never moves a run back, and a link stays a link."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from unickpt.errors import OutputError
from unickpt.storage import source
from unickpt.storage.store import Stamp
from unickpt.storage.stores import own_store_for

_TRACKER = "latest_checkpointed_iteration.txt"  # it holds a count, where the others hold a folder's name
_COUNTED = re.compile(r"(?:global_step)?([0-9]{1,18})(?:_universal)?")
_LONGEST = 4096
_ELSEWHERE = "Choose another output, in a folder of its own"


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
        if own_store_for(path).is_link(path):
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
