"""Tells whether two runs, or two workers, make their output from the same inputs.

An input is whatever a command has opened through `storage.source` by the time it has a plan, and whatever that plan
copies. So a new kind of input needs nothing here.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from importlib import resources
from typing import Any

from unickpt.containers.output_file import OutputFile
from unickpt.core.payload import Payload
from unickpt.core.records import Record
from unickpt.storage import source
from unickpt.storage.store import Stamp
from unickpt.storage.stores import get_access, get_store
from unickpt.transfer.destination import WriteRequest, is_inside
from unickpt.transfer.journal import Done
from unickpt.transfer.plan import Plan, Task

_TAIL_BYTES = 4 << 10
_SUMMED_BYTES = 64 << 20  # a larger file is known by its times, as the source's are


@cache
def digest_package() -> str:
    """Its code and its built-in tables. The version alone stays the same from one commit of a clone to the next."""
    digest = hashlib.sha256()

    def add(folder: Any) -> None:
        for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
            if entry.name.endswith((".py", ".toml", ".json")) and not entry.name.startswith("."):
                digest.update(hashlib.sha256(entry.name.encode() + entry.read_bytes()).digest())
            elif entry.name != "__pycache__" and entry.is_dir():
                add(entry)

    add(resources.files("unickpt"))
    return digest.hexdigest()


def digest_plan(plan: Plan) -> str:
    """What each worker works out for itself: the files with their headers, and the code that fills them."""
    digest = hashlib.sha256(digest_package().encode())
    for path, file in plan.files.items():
        digest.update(os.fsencode(path))
        for _, data in file.frame([0] * len(file.sources)):
            digest.update(data)
    return digest.hexdigest()


def stamp_copied_files(plan: Plan) -> dict[str, Stamp]:
    """Those that go into the output whole, such as a tokenizer's."""
    spans = (each for file in plan.files.values() for _, each in file.sources if not isinstance(each, Payload))
    return {span.record.path: source.stamp(span.record.path) for span in spans if _is_whole_file(span.record)}


def _is_whole_file(record: Record) -> bool:
    return not record.name and record.data is None


def digest_inputs(plan_digest: str, request: WriteRequest, copied: Iterable[str], outputs: list[str]) -> str:
    """Under this digest a killed run's work is kept. A writer may look at its own `outputs`, which are no inputs."""
    opened, stamps = dict(get_access().opened or {}), request.origin.stamps
    digest = hashlib.sha256(ascii((plan_digest, request.recipe)).encode())
    for path in sorted({*stamps, *opened, *copied}):
        if path in stamps or not any(is_inside(path, output) for output in outputs):
            digest.update(ascii((path, _identify(path, stamps.get(path), opened.get(path)))).encode())
    return digest.hexdigest()


def _identify(path: str, stamp: Stamp | None, text_digest: bytes | None) -> object:
    """The source's files come with a `stamp`."""
    if text_digest and not stamp:
        return text_digest
    if (store := get_store(path)).is_remote:
        return stamp or source.stamp(path)  # it has the object's version
    if not stamp and source.stamp(path)[0] <= _SUMMED_BYTES:
        return source.compute_crc(path)
    # Archives and some mounts give all files one time. A zip ends with the checksums of its last records.
    tail = hashlib.sha256(source.read_tail(path, _TAIL_BYTES)).digest()
    return stamp or source.stamp(path), store.change_time(path), text_digest, tail


def has_same_checksums(files: Mapping[str, OutputFile], batches: list[Done]) -> bool:
    """Whether the source still stores the checksums that it did when these were made from it."""
    then = {(entry.record.path, entry.record.offset): entry.record.crc for done in batches for entry in done.entries}
    records = (record for done in batches for task in done.crcs for record in _list_records(files, task))
    return all(then.get((record.path, record.offset), record.crc) == record.crc for record in records)


def _list_records(files: Mapping[str, OutputFile], task: Task) -> Iterator[Record]:
    for part in task.parts(files[task.path]) if task.path in files else ():
        if not isinstance(part.source, Payload):
            yield part.source.record
            continue
        for view, elements, _ in part.source.within(part.start, part.stop):
            yield from (span.record for span in view.spans(elements)) if view else ()
