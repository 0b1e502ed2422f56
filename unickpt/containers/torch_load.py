"""Opens what `torch.save` wrote, zip or legacy, and reads no tensor data."""

import io
import struct
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from zlib_ng import zlib_ng

from unickpt.containers import rebuild, trust
from unickpt.containers.embedded import StorageForm
from unickpt.containers.unpickler import LARGE_BYTES, Leave, Unpickler, check_nesting
from unickpt.core import limits
from unickpt.core.dtypes import itemsize
from unickpt.core.geometry import as_shape
from unickpt.core.objects import Global, LargeBytes, Storage, walk
from unickpt.core.records import Record
from unickpt.errors import RESTORE, DamagedCheckpointError, UnsafeCheckpointError, UnsupportedCheckpointError, parsing
from unickpt.storage import source

TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
NESTED_STORAGE = Global("torch.storage", "_load_from_bytes")
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_SMALL_RECORD = 8  # steps and other scalars are state, not tensor data, and are read at once
_DEEPEST_NESTED_FILE = 4
_BUFFER_BYTES = 4 << 20
_END_BYTES = 22  # of a zip without a comment
_EDGE_BYTES, _HEADER_BYTES, _HEADERS_AT_ONCE = 32 << 10, 256, 256  # what a far store is told to fetch ahead
PICKLE_RECORD = "data.pkl"


@dataclass
class TorchFile:
    """An opened file: its object as inert data, and its records by name."""

    path: str
    root: Any
    records: dict[str, Record]
    inner_name: str | None  # torch names the zip's one folder after the file, as it was saved
    left_out: dict[Any, UnsafeCheckpointError] = field(default_factory=dict)  # keys that `root` had, and why not now

    @property
    def has_checksums(self) -> bool:
        return PICKLE_RECORD in self.records and self.records[PICKLE_RECORD].crc is not None


def checksum_error(record: Record) -> DamagedCheckpointError:
    return DamagedCheckpointError(
        f"{record.path}: record {record.name} fails its CRC-32 checksum, so the file is corrupt. {RESTORE}"
    )


def load(path: str, needs: Callable[[Any], bool] | None = None) -> TorchFile:
    """Opens a file. With `needs`, an unsafe entry of the saved dict is left out unless its key is needed."""
    with source.open_binary(path) as file:
        loader = _Loader(path, file, is_lenient=needs is not None, start=0)
        loaded = loader.load()
    if needs and loader.has_objections:
        _leave_out_unsafe(loaded, needs)
    return loaded


def _leave_out_unsafe(file: TorchFile, needs: Callable[[Any], bool]) -> None:
    def check(value: Any) -> None:
        check_nesting(file.path, value)
        for found, _ in walk(value):
            if isinstance(found, Global):
                trust.refuse_dangerous(file.path, found)

    for key, value in list(file.root.items()) if isinstance(file.root, dict) else ():
        try:
            check([value])
        except UnsafeCheckpointError as error:
            if needs(key):
                raise
            file.left_out[key] = error
            del file.root[key]
    check(file.root)
    if not file.left_out:  # it is in no entry, as when a call's result was dropped
        load(file.path)


def is_cut_short(path: str) -> bool:
    """By its first and last bytes alone, which tell nothing of a file in the legacy format."""
    with source.open_binary(path) as file:
        head = file.read(2)
    return not head.startswith(b"\x80") and b"PK\x05\x06" not in source.read_tail(path, _END_BYTES)


def load_bytes(data: bytes, path: str, depth: int = 0) -> Any:
    """The object in a file that lies inside the file at `path`. Its tensors are held in memory."""
    limits.check(path, "the nesting of files in it", depth, _DEEPEST_NESTED_FILE)
    return _Loader(path, io.BytesIO(data), depth + 1).load().root


def load_pickle(data: bytes, path: str) -> Any:
    """The object in a plain pickle."""
    with parsing(path, "a pickle"):
        return _Loader(path, io.BytesIO(), 1).unpickle(io.BytesIO(data), len(data))


def load_part(path: str, offset: int, size: int) -> Any:
    """The object in a file that is stored as a range of the file at `path`."""
    with source.open_binary(path, offset, size) as file:
        loaded = (loader := _Loader(path, file, start=offset)).load()
    for record in (*loaded.records.values(), *loader.left):
        record.offset += offset
        record.name += f" of the item at byte {offset}"
    return loaded.root


def list_edges(offset: int, size: int) -> list[tuple[int, int]]:
    """The ranges that opening such a file reads first."""
    edge = min(size, _EDGE_BYTES)
    return [(offset, offset + edge), (offset + size - edge, offset + size)]


@contextmanager
def _buffered(file: Any, offset: int, size: int = _BUFFER_BYTES) -> Iterator[BinaryIO]:
    file.seek(offset)
    buffered = io.BufferedReader(file, size)
    try:
        yield buffered
    finally:
        buffered.detach()


def _crc_of_next(file: BinaryIO, size: int) -> int:
    crc = 0
    for start in range(0, size, _BUFFER_BYTES):
        crc = zlib_ng.crc32(file.read(min(_BUFFER_BYTES, size - start)), crc)
    return crc


class _Loader:
    def __init__(
        self, path: str, file: BinaryIO, depth: int = 0, is_lenient: bool = False, start: int | None = None
    ) -> None:
        self._start = start  # of `file` in the file at `path`; None if it is in memory
        self.has_objections = False
        self.left: list[Record] = []  # the ranges of its pickle that were not read
        self._is_lenient = is_lenient
        self._form: StorageForm | None = None
        self._path = path
        self._file = file
        self._depth = depth
        self._size = file.seek(0, io.SEEK_END)
        self._records: dict[str, Record] = {}
        self._storages: dict[str, Storage] = {}

    def _damaged(self, cause: str, remedy: str = RESTORE) -> DamagedCheckpointError:
        return DamagedCheckpointError(f"{self._path}: {cause}. {remedy}")

    def _read(self, offset: int, size: int) -> bytes:
        if not 0 <= offset <= self._size - size:
            raise self._damaged("is truncated: it ends before the data that it lists")
        self._file.seek(offset)
        return self._file.read(size)

    def _expect(self, ranges: Iterable[tuple[int, int]]) -> None:
        if (at := self._start) is not None:
            source.expect_reads(self._path, ((at + low, at + high) for low, high in ranges))

    def _contents(self, record: Record) -> bytes:
        data = self._read(record.offset, record.size)
        if record.crc is not None and zlib_ng.crc32(data) != record.crc:
            raise checksum_error(record)
        return data

    def load(self) -> TorchFile:
        self._expect(list_edges(0, self._size))
        head = self._read(0, min(self._size, 48))
        if not head:
            raise self._damaged("is empty, as after a save that was cut short")
        if head.startswith(b"version https://git-lfs"):
            raise self._damaged("is a Git LFS pointer, not the data", "Run `git lfs pull`.")
        if not head.startswith((b"PK", b"\x80")):
            raise self._damaged("does not begin as a file from torch.save does")
        with parsing(self._path, "a file from torch.save"):
            loaded = self._load_zip() if head.startswith(b"PK") else self._load_legacy()
        for storage in self._storages.values():
            if self._depth or storage.record.size <= _SMALL_RECORD:
                storage.record.data = self._contents(storage.record)
        return loaded

    def unpickle(self, file: BinaryIO, size: int, leave: Leave | None = None) -> Any:
        unpickler = Unpickler(self._path, self._call, self._storage, self._is_lenient, leave)
        root = unpickler.load(file, size)
        self.has_objections |= unpickler.has_objections
        return root

    def _call(self, maker: Any, args: tuple[Any, ...]) -> Any:
        if maker == NESTED_STORAGE and isinstance(args[0], bytes):
            if self._form and (storage := self._form.match(args[0])):
                return storage
            loaded = load_bytes(args[0], self._path, self._depth)
            self._form = StorageForm.of(args[0], loaded)
            return loaded
        return rebuild.call(maker, args)

    def _storage(self, reference: Any) -> Storage:
        kind, storage_class, key, _device, count, *view = reference
        if kind != "storage" or not isinstance(key, str) or any(view):
            raise ValueError("a reference is not to a whole storage")
        if key not in self._storages:
            limits.check(self._path, "the number of its tensors", len(self._storages), limits.RECORDS)
            dtype = rebuild.get_storage_dtype(storage_class)
            size = as_shape([count])[0] * itemsize(dtype)
            name = f"data/{key}"
            if PICKLE_RECORD not in self._records:  # legacy: its place is known once the pickle has ended
                self._records[name] = Record(self._path, name, -1, size)
            if name not in self._records or self._records[name].size != size:
                raise self._damaged(f"record {name} is absent or does not have the {size} bytes that its tensor needs")
            special = storage_class if storage_class.name in rebuild.QUANTISED_STORAGES else None
            self._storages[key] = Storage(self._records[name], dtype, special)
        return self._storages[key]

    def _load_zip(self) -> TorchFile:
        try:
            with zipfile.ZipFile(self._file) as archive:
                entries = [entry for entry in archive.infolist() if not entry.filename.endswith("/")]
        except (zipfile.BadZipFile, NotImplementedError, struct.error) as error:
            raise self._damaged("is truncated or corrupt: the zip directory at its end is missing or broken") from error
        limits.check(self._path, "the number of its records", len(entries), limits.RECORDS)
        if sum(entry.file_size for entry in entries if entry.compress_type == zipfile.ZIP_STORED) > self._size:
            raise self._damaged("is corrupt: its records overlap, or claim more bytes than it has")
        has_checksums = any(entry.CRC for entry in entries)
        for at, entry in enumerate(entries):
            if not at % _HEADERS_AT_ONCE:
                offsets = (each.header_offset for each in entries[at : at + _HEADERS_AT_ONCE])
                self._expect((offset, offset + _HEADER_BYTES) for offset in offsets)
            if entry.compress_type != zipfile.ZIP_STORED:
                raise UnsupportedCheckpointError(
                    f"{self._path}: has compressed records, which torch.save never writes. If it was zipped again on "
                    "purpose, load it and save it again with torch; otherwise it is corrupt."
                )
            signature, *lengths = _LOCAL_HEADER.unpack(self._read(entry.header_offset, _LOCAL_HEADER.size))
            offset = entry.header_offset + _LOCAL_HEADER.size + sum(lengths)
            name = entry.filename.partition("/")[2]
            if signature != b"PK\x03\x04" or offset + entry.file_size > self._size or name in self._records:
                raise self._damaged(f"the header of record {name} is corrupt")
            self._records[name] = Record(
                self._path, name, offset, entry.file_size, entry.CRC if has_checksums else None
            )
        if "byteorder" in self._records and self._contents(self._records["byteorder"]) != b"little":
            raise self._big_endian()
        pickled = self._records[PICKLE_RECORD]
        limits.check(self._path, "the size of its pickle", pickled.size, limits.PICKLE_BYTES)
        if pickled.size > LARGE_BYTES and not self._depth:
            root = self._unpickle_large(pickled)
        else:
            root = self.unpickle(io.BytesIO(self._contents(pickled)), pickled.size)
        return TorchFile(self._path, root, self._records, entries[0].filename.partition("/")[0])

    def _unpickle_large(self, pickled: Record) -> Any:
        """Straight from the file, where the data of large arrays stays."""

        def leave(file: BinaryIO, size: int) -> LargeBytes:
            self.left.append(Record(self._path, PICKLE_RECORD, file.tell(), size, _crc_of_next(file, size)))
            return LargeBytes(self.left[-1])

        with _buffered(self._file, pickled.offset) as file:
            if pickled.crc not in (None, _crc_of_next(file, pickled.size)):
                raise checksum_error(pickled)
            file.seek(pickled.offset)
            root = self.unpickle(file, pickled.size, leave)
            if file.tell() > pickled.offset + pickled.size:
                raise ValueError("the pickle ends early")
        return root

    def _load_legacy(self) -> TorchFile:
        with _buffered(self._file, 0, io.DEFAULT_BUFFER_SIZE) as buffered:
            if self.unpickle(buffered, self._size) != LEGACY_MAGIC:
                raise self._damaged("is a plain pickle, not a file from torch.save")
            _protocol, system, root, keys = (self.unpickle(buffered, self._size - buffered.tell()) for _ in range(4))
            offset = buffered.tell()
        if not system["little_endian"]:
            raise self._big_endian()
        for key in keys:
            storage = self._storages[key]
            count = int.from_bytes(self._read(offset, 8), "little")
            storage.record.offset = offset + 8
            offset += 8 + storage.record.size
            if count * itemsize(storage.dtype) != storage.record.size or offset > self._size:
                raise self._damaged(f"is truncated or corrupt: storage {key} does not have its stated size")
        if any(record.offset < 0 for record in self._records.values()):
            raise self._damaged("is corrupt: it does not list all its storages")
        return TorchFile(self._path, root, self._records, None)

    def _big_endian(self) -> UnsupportedCheckpointError:
        return UnsupportedCheckpointError(
            f"{self._path}: was saved on a big-endian machine. Load it and save it again with torch on this one."
        )
