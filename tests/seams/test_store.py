"""A store in memory, whose parts are final once they are closed, as an object store's are."""

from itertools import pairwise
from pathlib import Path

import pytest

import unickpt
from tests.support import jobs
from tests.support.files import files_in, flip_data_bit
from tests.support.jobs import Job
from tests.support.paths import sample
from unickpt.storage import stores
from unickpt.storage.store import Listing, Staging, Store

ROOT = "memory://bucket"
SAVED, WITH_TP = sample("ds0.20-zero2-bf16-dp3-frozen-tied"), sample("megatron-gpt-bf16-tp2pp2dp2")


class Part:
    def __init__(self, closed, start, stop):
        self.closed, self.start, self.data = closed, start, bytearray(stop - start)

    def write(self, offset, data):
        assert self.start not in self.closed and 0 <= offset - self.start <= len(self.data) - len(data)
        self.data[offset - self.start : offset - self.start + len(data)] = data

    def pause(self):
        pass

    def close(self):
        assert self.start not in self.closed
        self.closed[self.start] = bytes(self.data)


class Upload(Staging):
    def __init__(self, store, destination, single_file):
        self.store, self.destination, self.parts = store, destination, {}
        self.parent = destination.rpartition("/")[0]
        self.folder = self.parent if single_file else destination

    def part(self, name, start, stop, is_whole_file):
        assert start % self.store.size_of_parts == 0
        return Part(self.parts.setdefault(name, {}), start, stop)

    def commit(self, replace):
        for path in [path for path in self.store.files if path.startswith(f"{self.destination}/")]:
            del self.store.files[path]
        for name, parts in self.parts.items():
            assert all(start + len(parts[start]) == after for start, after in pairwise(sorted(parts)))
            self.store.files[f"{self.folder}/{name}"] = b"".join(parts[start] for start in sorted(parts))
            self.store.most_parts = max(self.store.most_parts, len(parts))

    def point(self, pointers):
        self.store.files |= {f"{self.parent}/{name}": text.encode() for name, text in pointers.items()}

    def close(self, error):
        self.parts.clear()


class Memory(Store):
    size_of_parts = 1024

    def __init__(self):
        self.files, self.most_parts = {}, 0

    def part_bytes(self, largest_file):
        return self.size_of_parts

    def under(self, folder):
        return {path[len(folder) + 1 :]: data for path, data in self.files.items() if path.startswith(f"{folder}/")}

    def list(self, path):
        names = [name.partition("/") for name in self.under(path)]
        return Listing(*(sorted({name for name, slash, _ in names if slash == wanted}) for wanted in ("", "/")))

    def stat(self, path):
        if path not in self.files and not self.is_folder(path):
            raise unickpt.DamagedCheckpointError(f"{path}: is missing.")
        return len(data := self.files.get(path, b"")), hash(data)

    def exists(self, path):
        return path in self.files or self.is_folder(path)

    def is_folder(self, path):
        return bool(self.under(path))

    def reader(self, open_files):
        return self

    def size_of(self, path):
        return self.stat(path)[0]

    def read_into(self, path, offset, out, until=0):
        out[:] = self.files[path][offset : offset + len(out)]

    def close(self):
        pass

    def stage(self, destination, single_file, companions, part_bytes):
        return Upload(self, destination, single_file)


@pytest.fixture
def memory(monkeypatch, tmp_path):
    store = Memory()
    monkeypatch.setitem(stores.STORES, "memory", lambda: store)
    monkeypatch.chdir(tmp_path)
    store.upload = lambda folder: store.files.update({f"{ROOT}/saved/{k}": v for k, v in files_in(folder).items()})
    return store


@pytest.mark.parametrize(
    ("command", "options"),
    [
        (unickpt.convert, {"to": "universal"}),
        (unickpt.convert, {"to": "safetensors", "dtype": "bf16"}),
        (unickpt.convert, {"to": "dcp"}),
        (unickpt.convert, {"to": "torch", "with_optimizer": True}),
        (unickpt.reshape, {"tp": 4, "dp": 3}),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_from_memory_to_memory_gives_the_bytes_that_a_disk_gets(command, options, memory, tmp_path):
    memory.upload(saved := WITH_TP if "tp" in options else SAVED)
    result = command(f"{ROOT}/saved", f"{ROOT}/new/out.pt", **options)
    assert not list(tmp_path.iterdir()) and memory.most_parts > 2
    command(saved, tmp_path / "new/out.pt", **options)
    assert memory.under(f"{ROOT}/new") == files_in(tmp_path / "new")
    assert unickpt.verify(result).ok
    with pytest.raises(unickpt.OutputError, match="--force"):
        command(f"{ROOT}/saved", result, **options)


def test_a_part_may_hold_a_whole_header(memory, tmp_path):
    memory.size_of_parts = 4096
    unickpt.convert(SAVED, Path(f"{ROOT}/out"), to="safetensors")
    assert memory.under(f"{ROOT}/out") == files_in(unickpt.convert(SAVED, tmp_path / "out", to="safetensors"))


def test_a_damaged_source_leaves_nothing(memory, copy):
    flip_data_bit(min((folder := copy(SAVED)).rglob("*optim_states.pt")))
    memory.upload(folder)
    with pytest.raises(unickpt.DamagedCheckpointError, match="CRC-32"):
        unickpt.convert(f"{ROOT}/saved", f"{ROOT}/new/out", to="dcp")
    assert not memory.under(f"{ROOT}/new")


def test_a_job_resumes_from_it(memory, original):
    memory.upload((run := original(Job())).folder)
    jobs.assert_goes_on(jobs.resumed_by_plugin(Job(dp=3, stage=3), f"{ROOT}/saved"), run)
