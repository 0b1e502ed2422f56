import hashlib
import json
import pickle
import zipfile
import zlib
from pathlib import Path

from unickpt.containers import pickler
from unickpt.containers.torch_save import TorchSave
from unickpt.core.dtypes import STORAGE_CLASSES, itemsize
from unickpt.core.objects import Global, Inert, StoredTensor
from unickpt.transfer.reader import ViewReader
from unickpt.transfer.rendering import render
from unickpt.transfer.values import to_python


def plain(value):
    with ViewReader() as reader:
        return to_python(value, reader)


def save(root, path, inner_name="archive"):
    """Write inert data with our own writer."""
    path.write_bytes(render(TorchSave(root, inner_name)))


def edit(path, change):
    """Change what a torch file holds, and leave it a valid file under the same name."""
    from unickpt.containers import torch_load

    root = torch_load.load(str(path)).root
    change(root)
    save(root, path, path.stem)


def digests(folder):
    return {
        str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def tag_of(folder):
    return folder / (folder / "latest").read_text().strip()


def flip_bit(path, record, at=None):
    """In a record of a torch zip, by default in its middle."""
    from unickpt.containers import torch_load

    found = torch_load.load(str(path)).records[record]
    data = bytearray(path.read_bytes())
    data[found.offset + (found.size // 2 if at is None else at)] ^= 1
    path.write_bytes(data)


def save_legacy(root, path):
    """In the format of torch before 1.6, which has no checksums."""
    storages = []

    def substitute(tensor):
        with ViewReader() as reader:
            data = b"".join(map(bytes, reader.fetch(tensor.span)))
        count = len(data) // itemsize(tensor.dtype)
        identity = ("storage", Global("torch", STORAGE_CLASSES[tensor.dtype]), str(len(storages)), "cpu", count, None)
        storages.append(count.to_bytes(8, "little") + data)
        args = (pickler.Reference(identity), 0, tensor.shape, tensor.strides, False, {})
        return Inert(Global("torch._utils", "_rebuild_tensor_v2"), args)

    head = b"".join(pickle.dumps(part, 2) for part in (0x1950A86A20F9469CFC6C, 1001, {"little_endian": True}))
    body = pickler.dumps(root, substitute)
    path.write_bytes(b"".join([head, body, pickle.dumps([str(n) for n in range(len(storages))], 2), *storages]))


def save_pickle(data, path):
    """A torch zip around any bytes as its pickle."""
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(f"{path.stem}/data.pkl", data)


def write_manifest(folder, contents):
    """With its checksum mended."""
    contents = {key: value for key, value in contents.items() if key != "crc32"}
    checksum = zlib.crc32(json.dumps(contents, separators=(",", ":")).encode())
    (folder / "unickpt.json").write_text(json.dumps(contents | {"crc32": checksum}))


def flip_data_bit(path):
    """The lowest of the first number in a file's largest tensor, which only a checksum can notice."""
    from unickpt.containers import torch_load

    records = [record for name, record in torch_load.load(str(path)).records.items() if name.startswith("data/")]
    flip_bit(path, max(records, key=lambda record: record.size).name, 0)


def overwrite(tensor, change):
    """A stored tensor whose elements `change` has altered in place, for use with `edit`."""
    array = plain(tensor).copy()
    change(array)
    return StoredTensor.of(array)
