import hashlib
import zlib

from unickpt.files.torch_save import TorchSave
from unickpt.transfer.reader import Reader
from unickpt.transfer.values import to_python


def plain(value):
    with Reader() as reader:
        return to_python(value, reader)


def save(root, path, inner_name="archive"):
    """Write inert data with our own writer."""
    file, crcs = TorchSave(root, inner_name), []
    data = bytearray(file.size)
    with Reader() as reader:
        for offset, source in file.sources:
            data[offset : offset + source.size] = contents = b"".join(map(bytes, reader.fetch(source)))
            crcs.append(zlib.crc32(contents))
    for offset, part in file.frame(crcs):
        data[offset : offset + len(part)] = part
    path.write_bytes(data)


def edit(path, change):
    """Change what a torch file holds, and leave it a valid file under the same name."""
    from unickpt.files import torch_load

    root = torch_load.load(str(path)).root
    change(root)
    save(root, path, path.stem)


def digests(folder):
    return {
        str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }


def tag_of(folder):
    return folder / (folder / "latest").read_text().strip()


def flip_bit(path, record, at=None):
    """In a record of a torch zip, by default in its middle."""
    from unickpt.files import torch_load

    found = torch_load.load(str(path)).records[record]
    data = bytearray(path.read_bytes())
    data[found.offset + (found.size // 2 if at is None else at)] ^= 1
    path.write_bytes(data)
