"""Files that lie inside other files."""

from dataclasses import dataclass
from typing import Any

from unickpt.core.objects import Storage
from unickpt.core.records import Record


@dataclass
class StorageForm:
    """The header that a plain pickle's storages share, but for a key. Each is a small file of its own."""

    head: bytes
    key: bytes
    storage: Storage

    @classmethod
    def of(cls, data: bytes, storage: Any) -> "StorageForm | None":
        if not isinstance(storage, Storage) or storage.record.offset + storage.record.size != len(data):
            return None
        head, key = data[: storage.record.offset], storage.record.name.removeprefix("data/").encode()
        is_plain = key.isdigit() and head.count(key) == head.count(b"X" + len(key).to_bytes(4, "little") + key) == 2
        return cls(head, key, storage) if is_plain else None

    def match(self, data: bytes) -> Storage | None:
        start, record = self.head.index(self.key), self.storage.record
        key = data[start : start + len(self.key)]
        if len(data) != len(self.head) + record.size or not key.isdigit():
            return None
        if not data.startswith(self.head.replace(self.key, key)):
            return None
        return Storage(Record.of(data[len(self.head) :], record.path), self.storage.dtype)
