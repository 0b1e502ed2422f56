"""Small planned files, as bytes."""

from zlib_ng import zlib_ng

from unickpt.files.output_file import OutputFile
from unickpt.transfer.reader import Reader


def render(file: OutputFile) -> bytes:
    data, crcs = bytearray(file.size), []
    with Reader() as reader:
        for offset, source in file.sources:
            data[offset : offset + source.size] = contents = b"".join(map(bytes, reader.fetch(source)))
            crcs.append(zlib_ng.crc32(contents))
        reader.check()
    for offset, part in file.frame(crcs):
        data[offset : offset + len(part)] = part
    return bytes(data)
